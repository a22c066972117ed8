# Rewards the right final number on GSM8K. docs/data.md has the commands.
# A model this small is seldom right: for a real run, name a larger one.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/gsm8k-grpo
max_steps: 100
batch_size: 8
data:
  train: openai/gsm8k:main@train  # or a file with the same columns
  eval: openai/gsm8k:main@test[:100]
  columns: {prompt: question}
  chat: true
rewards:
  - math  # compares with the number after "####" in the answer column
  - {name: regex, weight: 0.1, args: {pattern: '#### -?[\d,.]+\s*$'}}  # for ending as the answers do
algorithm:
  name: grpo
  num_generations: 8
rollout:
  max_completion_length: 256
