# Teaches a small chat model to answer in one word. Runs on a laptop's CPU.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/quickstart
max_steps: 20
batch_size: 4
data:
  train: records/train.jsonl
  eval: records/test.jsonl
rewards:
  - exact_match
algorithm:
  name: grpo
  num_generations: 8
optimizer:
  learning_rate: 2e-5
rollout:
  max_completion_length: 16
