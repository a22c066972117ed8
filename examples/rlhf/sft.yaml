# Part 1 of the RLHF in docs/algorithms.md: imitate demonstrations, of which a third are in the wanted style.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/rlhf/sft
epochs: 1
batch_size: 12
data:
  train: demonstrations.jsonl
algorithm:
  name: sft
optimizer:
  learning_rate: 1e-4
  schedule: linear
