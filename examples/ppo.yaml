# The quickstart's task with PPO. The critic starts as the same model with a new head.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/ppo
max_steps: 30
batch_size: 8
data:
  train: records/train.jsonl
  eval: records/test.jsonl
rewards:
  - exact_match
rollout:
  max_completion_length: 16
algorithm:
  name: ppo
  num_generations: 4
  beta: 0.1
  critic_warmup: 4
optimizer:
  learning_rate: 2e-5
roles:
  critic:
    optimizer:
      learning_rate: 1e-4
