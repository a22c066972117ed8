# Teaches a small chat model to look a person up with a tool, and to answer with what it found.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: tools/chat_template.jinja
output_dir: runs/tools
max_steps: 8
batch_size: 4
data:
  train: tools/train.jsonl
  eval: tools/test.jsonl
episodes:
  tools:
    - tools/directory.py:find_room
  max_tool_calling_iterations: 1
rewards:
  - exact_match
  - {name: "tools/directory.py:looked_up", weight: 0.5}
algorithm:
  name: grpo
  num_generations: 8
optimizer:
  learning_rate: 2e-5
rollout:
  max_completion_length: 56
eval:
  temperature: 1.0
  num_generations: 2
