# The SFT example, with only adapters trained. offline/make_data.py made the data.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/lora
max_steps: 12
batch_size: 8
lora: {rank: 16, alpha: 32}
data:
  train: offline/chats-train.jsonl
  eval: offline/chats-test.jsonl
algorithm:
  name: sft
optimizer:
  learning_rate: 1e-3
