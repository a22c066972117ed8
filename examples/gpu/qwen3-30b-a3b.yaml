# GRPO on maths problems at 16k tokens, for a Ray cluster of four hosts with eight 80 GB GPUs each.
# Not yet run: `syncline plan` says that it fits. See docs/cluster.md.
model: Qwen/Qwen3-30B-A3B
output_dir: runs/qwen3-30b-a3b  # every host must see this folder, and the model's
device: cuda
max_steps: 500
batch_size: 64
data:
  train: agentica-org/DeepScaleR-Preview-Dataset@train
  columns: {prompt: problem}
  chat: true
  max_length: 16384
rewards: [math]
algorithm:
  name: grpo
  num_generations: 8
rollout:
  max_completion_length: 15360
  tp: 4  # one KV head on each rank
trainer:
  dp: 32
  ep: 8  # tokens go to their experts within a host
  sharding: {stage: 2}
cluster:
  backend: ray
  address: auto
