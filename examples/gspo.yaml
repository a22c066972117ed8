# The quickstart's task with GSPO. A batch's second step is off-policy, which is where GSPO differs from GRPO.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/gspo
max_steps: 20
batch_size: 8
data:
  train: records/train.jsonl
  eval: records/test.jsonl
rewards:
  - exact_match
rollout:
  max_completion_length: 16
algorithm:
  name: grpo
  importance_sampling_level: sequence
  loss_type: grpo
  epsilon: 3e-4
  epsilon_high: 4e-4
  num_generations: 8
  num_minibatches: 2
optimizer:
  learning_rate: 2e-5
