model: ./model
max_steps: 6
batch_size: 2
device: cpu
data: {train: rows.jsonl, eval: rows.jsonl}
rewards: [{name: "rewards.py:letters", args: {api_key: a-made-up-key-0123456789}}]
algorithm: {num_generations: 2, beta: 0.05}
optimizer: {learning_rate: 0.03, eps: 1.0e-5}
rollout: {max_completion_length: 4}
driver: {mode: one_step_off}
checkpoint: {keep: 1}
eval: {every: 2}
log: {samples_per_step: all}
