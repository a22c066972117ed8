model:
  path: /tmp/project/model
  revision: null
  chat_template: null
output_dir: /tmp/project/flow
max_steps: 4
epochs: null
batch_size: 2
seed: 0
device: cpu
dtype: auto
lora: null
data:
  train: /tmp/project/rows.jsonl
  eval: null
  columns: {}
  chat: null
  shuffle: true
  max_length: null
rewards:
- name: /tmp/project/rewards.py:letters
  weight: 1.0
  args:
    api_key: none
  timeout_s: 60.0
episodes:
  tools: []
  environment_factory: null
  max_tool_calling_iterations: null
  timeout_s: 60.0
  max_concurrency: auto
algorithm:
  name: flow
  num_generations: 2
  beta: 0.0
  epsilon: 0.2
  epsilon_high: null
  loss_type: dapo
  scale_rewards: group
  importance_sampling_level: token
  normalize_advantages: false
  gamma: 1.0
  lam: 0.95
  cliprange_value: 0.2
  entropy_coef: 0.0
  mask_truncated_completions: false
  num_minibatches: 1
  num_iterations: 1
  off_policy_correction: auto
  importance_cap: 3.0
  router_aux_loss_coef: 0.0
optimizer:
  name: adamw
  learning_rate: 0.03
  betas:
  - 0.9
  - 0.999
  eps: 0.001
  schedule: linear
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  offload: false
trainer:
  dp: 1
  tp: 1
  pp: 1
  ep: 1
  micro_batch_tokens: auto
  activation_checkpointing: auto
  sharding:
    stage: auto
    group_size: auto
    reduce_avg: true
  pipeline:
    schedule: 1f1b
    num_micro_batches: auto
    num_slots: auto
    chunks: auto
    timeline_step: null
roles:
  critic: null
  reference: null
  reward_model:
    trainer: null
  extra:
    judge:
      model: null
      trainer: null
      optimizer:
        name: adamw
        learning_rate: 0.03
        betas:
        - 0.9
        - 0.999
        eps: 0.001
        schedule: linear
        warmup_steps: 0
        weight_decay: 0.0
        max_grad_norm: 1.0
        offload: false
      head: values
rollout:
  engine: builtin
  vllm:
    executable: vllm
    args: []
    urls: []
    weights_dir: null
  dp: auto
  tp: 1
  pp: 1
  dtype: auto
  kv_cache_mb: auto
  max_completion_length: 4
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  stop: []
driver:
  mode: colocated
  max_staleness: 2
  partial_rollout: true
  dynamic_sampling: false
  max_draw_batches: 4
sync:
  every: 1
  validate: true
  bucket_mb: 64.0
checkpoint:
  every: auto
  keep: 1
  keep_best: null
  save_formats:
  - flex
  load_from: null
  load_format: auto
  load_state: weights
  quantize: none
  remap: []
export:
  dtype: auto
eval:
  every: null
  temperature: 0.0
  num_generations: 1
log:
  samples_per_step: all
  to: []
cluster:
  backend: local
  address: null
  max_restarts: 2
  timeout_s: 60.0
