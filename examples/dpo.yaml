# Teaches a small chat model to prefer JSON to prose. offline/make_data.py made the data.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/dpo
max_steps: 12
batch_size: 8
data:
  train: offline/styles-train.jsonl
  eval: offline/styles-test.jsonl
algorithm:
  name: dpo
optimizer:
  learning_rate: 1e-5
