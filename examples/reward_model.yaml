# Teaches a reward model whether an answer fits its question. offline/make_data.py made the data.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/reward_model
max_steps: 24
batch_size: 8
data:
  train: offline/answers-train.jsonl
  eval: offline/answers-test.jsonl
algorithm:
  name: reward_model
