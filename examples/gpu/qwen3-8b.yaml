# GRPO on maths problems at 16k tokens, for one host with eight 80 GB GPUs.
# Not yet run: `syncline plan` says that it fits. See docs/cluster.md.
model: Qwen/Qwen3-8B
output_dir: runs/qwen3-8b
device: cuda
max_steps: 500
batch_size: 32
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
trainer:
  dp: 8
  sharding: {stage: 2}
