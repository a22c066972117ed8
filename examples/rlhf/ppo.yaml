# Part 3 of the RLHF in docs/algorithms.md: PPO against the reward model.
model: ../../runs/rlhf/sft/final
output_dir: runs/rlhf/ppo
max_steps: 10
batch_size: 8
data:
  train: prompts-train.jsonl
  eval: prompts-test.jsonl
rewards:
  - {name: exact_match, weight: 0}  # only measured: the policy never learns from it
  - ../../runs/rlhf/reward_model/final
algorithm:
  name: ppo
  num_generations: 2
  beta: 0.05
optimizer:
  learning_rate: 1e-5
roles:
  critic:
    model: ../../runs/rlhf/reward_model/final
rollout:
  max_completion_length: 16
eval:
  temperature: 1.0
  num_generations: 2
