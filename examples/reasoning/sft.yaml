# Part 1 of docs/reasoning.md: a base model learns two new tags, and to answer with a program.
model:
  path: HuggingFaceTB/SmolLM2-135M
  add_tokens: ["<think>", "</think>"]
lora: {}
output_dir: runs/reasoning/sft
batch_size: 4
data:
  train: demonstrations.jsonl
algorithm:
  name: sft
optimizer:
  learning_rate: 3e-3  # the new rows have far to go, and LoRA keeps so high a rate off the rest
  schedule: linear
