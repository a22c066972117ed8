model: ./model
max_steps: 4
batch_size: 2
device: cpu
data: {train: rows.jsonl}
rewards: [{name: "rewards.py:letters", args: {api_key: none}}]
optimizer: {learning_rate: 0.03, eps: 1.0e-3, schedule: linear}
rollout: {max_completion_length: 4}
checkpoint: {keep: 1}
log: {samples_per_step: all}
algorithm: {name: flow, num_generations: 2}
roles: {extra: {judge: {head: values, optimizer: {learning_rate: 0.03, eps: 1.0e-3, schedule: linear}}}}
