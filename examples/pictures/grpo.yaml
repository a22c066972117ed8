# First draw the pictures: python examples/pictures/make_data.py
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  processor:
    do_image_splitting: false  # 64 tokens a picture, where its tiles would take 1,088
output_dir: runs/pictures
max_steps: 40
batch_size: 16
data:
  train: data/train.jsonl
  eval: data/test.jsonl
rewards:
  - rewards.py:names_colour
rollout:
  max_completion_length: 12
optimizer:
  learning_rate: 3e-6
