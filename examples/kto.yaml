# Teaches a small chat model to answer in JSON, from answers marked good or bad. offline/make_data.py made the data.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/kto
max_steps: 12
batch_size: 8
data:
  train: offline/labels-train.jsonl
  eval: offline/labels-test.jsonl
algorithm:
  name: kto
optimizer:
  learning_rate: 1e-5
