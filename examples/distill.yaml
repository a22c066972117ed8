# Has a small chat model answer questions as a larger one would. It needs prompts only.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/distill
max_steps: 16
batch_size: 16
data:
  train: records/train.jsonl
  eval: records/test.jsonl
algorithm:
  name: distill
  num_generations: 1
roles:
  teacher:
    model: HuggingFaceTB/SmolLM2-360M-Instruct
optimizer:
  learning_rate: 5e-5
rollout:
  max_completion_length: 24
eval:
  temperature: 1.0
