# Two sources, each with its own reward and held-out set. One's answers must be right, and the other's only short.
model: HuggingFaceTB/SmolLM2-135M-Instruct
output_dir: runs/mixture
max_steps: 20
batch_size: 4
data:
  train:
    - {path: records/train.jsonl, name: exact, weight: 3}
    - path: rlhf/prompts-train.jsonl
      name: short
      weight: 1
      system_prompt: &brief Be brief.
      rewards: &three_words
        - {name: regex, args: {pattern: '^\S+( \S+){0,2}$'}}
  eval:
    - {path: records/test.jsonl, name: exact}
    - {path: rlhf/prompts-test.jsonl, name: short, system_prompt: *brief, rewards: *three_words}
rewards:
  - exact_match  # for the source and the set that have none of their own
algorithm:
  name: grpo
  num_generations: 8
optimizer:
  learning_rate: 2e-5
rollout:
  max_completion_length: 16
