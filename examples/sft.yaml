# Teaches a small chat model to answer in JSON. offline/make_data.py made the data.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/sft
max_steps: 12
batch_size: 8
data:
  train: offline/chats-train.jsonl
  eval: offline/chats-test.jsonl
algorithm:
  name: sft
optimizer:
  learning_rate: 1e-4
