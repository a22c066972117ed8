model: ./model
max_steps: 2
batch_size: 2
device: cpu
data: {train: rows.jsonl, eval: rows.jsonl}
rewards: ["rewards.py:letters"]
algorithm: {num_generations: 2, beta: 0.05}
optimizer: {learning_rate: 0.03, eps: 1.0e-5}
rollout: {max_completion_length: 4}
eval: {every: 2}
log: {samples_per_step: all}
