# Part 2 of the RLHF in docs/algorithms.md: learn which of two answers is preferred.
model: ../../runs/rlhf/sft/final
output_dir: runs/rlhf/reward_model
epochs: 1
batch_size: 8
data:
  train: preferences-train.jsonl
  eval: preferences-test.jsonl
algorithm:
  name: reward_model
optimizer:
  learning_rate: 5e-5
