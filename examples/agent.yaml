# The task of tools.yaml, for an agent that is written on the `openai` client: pip install openai
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: tools/chat_template.jinja
output_dir: runs/agent
max_steps: 8
batch_size: 4
data:
  train: tools/train.jsonl
  eval: tools/test.jsonl
episodes:
  agent: tools/agent.py:run
algorithm:
  name: grpo
  num_generations: 8
optimizer:
  learning_rate: 2e-5
rollout:
  max_completion_length: 40
eval:
  temperature: 1.0
  num_generations: 2
