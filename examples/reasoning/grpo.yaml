# Parts 2 and 3 of docs/reasoning.md: sample the problems, and then learn from their tests.
model: ../../runs/reasoning/sft/final
output_dir: runs/reasoning/grpo
max_steps: 24
batch_size: 8
data:
  train: train.jsonl
  eval: test.jsonl
  pass_rate: {max: 0.9}
rewards:
  - {name: code, args: {all_or_nothing: true}}
algorithm:
  name: grpo
  num_generations: 8
optimizer:
  learning_rate: 2e-5
rollout:
  max_completion_length: 48
