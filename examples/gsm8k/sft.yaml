# Teaches GSM8K's worked answers, which end in "#### 18". docs/data.md has the commands.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/gsm8k-sft
epochs: 1
batch_size: 8
data:
  train: openai/gsm8k:main@train  # or a file with the same columns
  eval: openai/gsm8k:main@test[:100]
  columns: {prompt: question, completion: answer}
  chat: true
algorithm:
  name: sft
optimizer:
  learning_rate: 1e-4
