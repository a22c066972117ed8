# The quickstart's task with online DPO: a right answer is preferred to a wrong one.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/online_dpo
max_steps: 20
batch_size: 4
data:
  train: records/train.jsonl
  eval: records/test.jsonl
rewards:
  - exact_match
rollout:
  max_completion_length: 16
algorithm:
  name: online_dpo
  num_generations: 8
  beta: 0.1
optimizer:
  learning_rate: 1e-5
