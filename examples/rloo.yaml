# The quickstart's task with RLOO.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/rloo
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
  name: rloo
  num_generations: 8
optimizer:
  learning_rate: 2e-5
