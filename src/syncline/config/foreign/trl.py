"""TRL's keys, with those of its older releases, of open-r1 and of the alignment handbook. Defaults are TRL 1.20's."""

from syncline.config.foreign import rows
from syncline.config.foreign.rows import OMIT, copied, derived, lacking, moot, same

ONLINE = ("grpo", "rloo", "ppo", "online_dpo", "distill")
_POLICY = ("grpo", "rloo", "ppo")
_BATCH = (
    "batch_size counts a step's rows over all ranks: per_device_train_batch_size x devices x "
    "gradient_accumulation_steps, and in GRPO and RLOO that over num_generations."
)
_FACTORY = "A reward's own settings go in its args."

_MODEL = [
    copied("model_name_or_path model_name", "model.path"),
    copied("model_revision model_init_kwargs.revision", "model.revision", values={"main": OMIT}),
    copied("trust_remote_code model_init_kwargs.trust_remote_code", "model.trust_remote_code"),
    copied("chat_template", "model.chat_template"),
    derived(
        "chat_template_path", "model.chat_template", "It takes Jinja text or a file, not a model's name."
    ),
    copied("eos_token", "model.eos_token"),
    copied("additional_special_tokens", "model.add_tokens"),
    derived("sft_model_path", "model.path", "The reference starts from it too."),
    copied("ref_model_name_or_path", "roles.reference.model.path"),
    copied("teacher_model_name_or_path", "roles.teacher.model.path"),
    copied(
        "teacher_model_revision", "roles.teacher.model.revision", values={"main": OMIT}, only=("distill",)
    ),
    derived("bf16", "dtype", "It takes bfloat16 or float32."),
    derived("dtype torch_dtype model_init_kwargs.dtype", "dtype", "It is of compute: weights stay float32."),
    copied("use_cpu no_cuda", "device", "It takes cpu or cuda.", values={True: "cpu", False: OMIT}),
    derived("use_peft", "lora", "That section turns adapters on, even as {}."),
    derived("lora_r", "lora.rank", default=16),
    derived("lora_alpha", "lora.alpha", default=32),
    derived("lora_target_modules", "lora.target_modules", default=["q_proj", "v_proj"]),
    derived("lora_modules_to_save", "lora.modules_to_save"),
    derived("lora_task_type", "algorithm.name", "It follows from that: reward_model adds a head for scores."),
    lacking("fp16", "There is no float16: dtype is bfloat16 or float32.", ours="dtype"),
    lacking("lora_dropout", "There is no dropout."),
    lacking("disable_dropout", "There is no dropout.", True),
    lacking("use_rslora use_dora lora_target_parameters", "Adapters are plain LoRA, scaled by alpha / rank."),
    lacking(
        "load_in_4bit load_in_8bit", "There is no QLoRA: the base isn't quantised, and needs more memory."
    ),
    moot(
        "bnb_4bit_* use_bnb_nested_quant",
        "There is no QLoRA: the base isn't quantised, and needs more memory.",
    ),
    moot("*attn_implementation use_flash_attention_2 *use_cache", rows.NO_EFFECT),
    lacking("tokenizer_name_or_path model_init_kwargs.* teacher_model_init_kwargs.*", rows.NO_MODEL_CONFIG),
]

_DATA = [
    derived("dataset_name", "data.train", "Write it as owner/name[:subset][@split], or name a file."),
    derived("dataset_config dataset_config_name", "data.train", "Write owner/name:subset."),
    derived("dataset_train_split", "data.train", "Write owner/name@split."),
    derived("dataset_test_split", "data.eval", "Write owner/name@split.", default="test"),
    derived(
        "datasets dataset_mixture.datasets",
        "data.train",
        "It takes a list, whose weights are shares of rows.",
    ),
    derived(
        "dataset_mixer", "data.train", "It takes a list. For a part of a set, write owner/name@train[:50%]."
    ),
    derived("dataset_configs", "data.train", "Write owner/name:subset."),
    derived("dataset_splits", "data.train", "Write owner/name@split.", default=["train", "test"]),
    derived(
        "test_split_size dataset_mixture.test_split_size",
        "data.eval",
        "Name a slice, such as owner/name@train[:5%]: its rows are left out of training.",
    ),
    copied(
        "dataset_text_field text_column",
        "data.columns.text",
        values={"text": OMIT, "messages": OMIT},
        only=("sft",),
    ),
    copied("dataset_prompt_column", "data.columns.prompt", values={"prompt": OMIT}, only=ONLINE),
    copied("system_prompt", "data.system_prompt", "It is for rows that have none.", only=ONLINE),
    copied("chat_template_kwargs", "data.chat_template_kwargs", "A row's own win."),
    copied("shuffle_dataset", "data.shuffle", only=ONLINE),
    derived("max_length max_seq_length", "data.max_length", default=1024),
    derived("max_prompt_length", "data.max_length", rows.PROMPT_LENGTH),
    lacking(
        "packing",
        "batch_size counts rows, not packed sequences, so a step has fewer tokens. Multiply it by the rows that "
        "fit in max_length. A step is never padded.",
    ),
    lacking("assistant_only_loss", "Of a conversation, only the assistant's tokens are learnt.", True),
    lacking("completion_only_loss", "Of a prompt and its completion, only the completion is learnt.", True),
    lacking(
        "truncation_mode", "No row is cut: a long one is split or skipped (docs/tokens.md).", "keep_start"
    ),
    lacking("auto_insert_empty_system_msg", "Only data.system_prompt adds a system message."),
    lacking("dataset_kwargs.*", "Rows are prepared by their form (docs/rows.md)."),
    lacking("dataloader_drop_last", "No row is dropped to fill a batch."),
    lacking("train_sampling_strategy", "Rows are shuffled, or in order with data.shuffle=false.", "random"),
    moot("data_seed dataset_mixture.seed", "One seed orders the rows and all else.", "seed"),
    moot("dataset_streaming streaming", "Rows are always read as a stream, to disk, before the first step."),
    moot(
        "pad_token pad_to_multiple_of padding_free packing_strategy eval_packing", "A step is never padded."
    ),
]

_BUDGET = [
    copied("output_dir", "output_dir", default="trainer_output"),
    copied("seed", "seed", default=42),
    derived("max_steps", "max_steps"),
    derived("num_train_epochs", "epochs", default=3),
    derived("total_episodes", "max_steps", "It counts optimizer steps, not rows."),
    derived("per_device_train_batch_size", "batch_size", _BATCH, default=8),
    derived("gradient_accumulation_steps", "batch_size", f"{_BATCH} Memory is bounded apart.", default=1),
    derived("generation_batch_size", "batch_size", "It counts rows, so divide by num_generations."),
    derived(
        "steps_per_generation",
        "algorithm.num_minibatches",
        "It counts optimizer steps, so divide by gradient_accumulation_steps.",
    ),
    derived(
        "num_processes", "trainer.dp", "The run starts its own ranks, and batch_size doesn't grow with them."
    ),
]

_OPTIMIZER = [
    copied(
        "learning_rate",
        "optimizer.learning_rate",
        default={
            "sft": 2e-5,
            "reward_model": 1e-4,
            "ppo": 3e-6,
            "early_rloo": 3e-6,
            "online_dpo": 5e-7,
            "gkd": 2e-5,
            "": 1e-6,
        },
    ),
    derived("optim", "optimizer.name", "It takes adamw or sgd."),
    derived("adam_beta1", "optimizer.betas", "It is a list of both.", default=0.9),
    derived("adam_beta2", "optimizer.betas", "It is a list of both.", default=0.999),
    copied("adam_epsilon", "optimizer.eps"),
    copied("weight_decay", "optimizer.weight_decay"),
    copied("max_grad_norm", "optimizer.max_grad_norm", values={0: None, -1: None, None: None}),
    copied(
        "lr_scheduler_type",
        "optimizer.schedule",
        default="linear",
        values={
            "constant_with_warmup": "constant",
            "cosine_with_min_lr": "cosine",
            "cosine_warmup_with_min_lr": "cosine",
        },
    ),
    derived("warmup_steps", "optimizer.warmup_steps"),
    derived("warmup_ratio", "optimizer.warmup_ratio"),
    derived("lr_scheduler_kwargs.min_lr", "optimizer.min_learning_rate"),
    derived(
        "lr_scheduler_kwargs.min_lr_rate", "optimizer.min_learning_rate", "It is a rate, not a share of one."
    ),
    lacking("lr_scheduler_kwargs.* optim_args optim_target_modules", "The optimizer has no such setting."),
    lacking(
        "neftune_noise_alpha label_smoothing_factor",
        "For this, write a loss of your own.",
        ours="algorithm.loss",
    ),
    lacking("average_tokens_across_devices", "A loss is always averaged over the whole step.", True),
]

_ALGORITHM = [
    copied(
        "loss_type",
        "algorithm.loss_type",
        "Each algorithm has its own: sigmoid, ipo and DPO's others need algorithm.name=dpo.",
        values={"nll": OMIT, "chunked_nll": OMIT, "aot_pair": "aot_unpaired"},
    ),
    derived(
        "beta kl_coef",
        "algorithm.beta",
        default={"rloo": 0.05, "ppo": 0.05, "distill": 1.0, "gkd": 0.5},
    ),
    copied(
        "num_generations rloo_k",
        "algorithm.num_generations",
        default={"grpo": 8, "rloo": 2, "online_dpo": 2, "ppo": 1, "distill": 1},
    ),
    copied("num_iterations num_ppo_epochs", "algorithm.num_iterations", default={"ppo": 4, "early_rloo": 4}),
    copied("num_mini_batches", "algorithm.num_minibatches", "They are parts of batch_size."),
    copied("epsilon cliprange", "algorithm.epsilon"),
    *same(
        "algorithm",
        "epsilon_high delta scale_rewards importance_sampling_level mask_truncated_completions entropy_coef "
        "top_entropy_quantile use_adaptive_entropy entropy_target entropy_coef_delta entropy_coef_min "
        "entropy_coef_max sapo_temperature_pos sapo_temperature_neg vespo_k_pos vespo_k_neg vespo_lambda_pos "
        "vespo_lambda_neg off_policy_mask_threshold multi_objective_aggregation use_bias_correction_kl "
        "normalize_advantages gamma lam cliprange_value loss_weights label_smoothing f_divergence_type "
        "f_alpha_divergence_coef ld_alpha discopop_tau use_weighting desirable_weight undesirable_weight "
        "center_rewards_coefficient router_aux_loss_coef",
    ),
    derived(
        "rpo_alpha", "algorithm.loss_weights", "Add sft to algorithm.loss_type, with this as its weight."
    ),
    derived("lmbda", "algorithm.on_policy", "It is true or false, not a share.", default={"gkd": 0.5}),
    copied(
        "vllm_importance_sampling_mode",
        "algorithm.off_policy_correction",
        "Any sampler has it.",
        only=_POLICY,
    ),
    derived("vllm_importance_sampling_correction", "algorithm.off_policy_correction", "none turns it off."),
    copied("vllm_importance_sampling_clip_max vllm_importance_sampling_cap", "algorithm.importance_cap"),
    lacking("vllm_importance_sampling_clip_min", "Importance weights have no lower bound."),
    lacking("vf_coef", "Ours scales the critic's learning rate, not its loss, so leave it at 1."),
    lacking("kl_estimator", "The KL in a reward is the log-ratio, k1.", "k1"),
    lacking("whiten_rewards reward_clip_range", "Rewards are used as they are scored."),
    lacking("missing_eos_penalty", "Write it as a reward function.", ours="rewards"),
    lacking("sync_ref_model reference_free", "The reference is a model that stays as it started."),
    moot("ref_model_mixup_alpha ref_model_sync_steps", "The reference is a model that stays as it started."),
    lacking("seq_kd", "Write the teacher's answers with `syncline sample`, and train on those."),
    lacking("cast_lm_head_to_fp32", "The head computes in dtype, as the rest does."),
]

_SAMPLING = [
    copied(
        "max_completion_length max_new_tokens response_length",
        "rollout.max_completion_length",
        default={"ppo": 53, "early_rloo": 53, "online_dpo": 64, "gkd": 128, "": 512},
        only=ONLINE,
    ),
    copied(
        "temperature",
        "rollout.temperature",
        default={"ppo": 0.7, "early_rloo": 0.7, "online_dpo": 0.9, "gkd": 0.9},
        only=ONLINE,
    ),
    copied("top_p", "rollout.top_p", only=ONLINE),
    copied("top_k", "rollout.top_k", values={-1: 0}, only=ONLINE),
    copied("generation_kwargs.stop generation_kwargs.stop_strings", "rollout.stop", only=ONLINE),
    copied("max_tool_calling_iterations", "episodes.max_tool_calling_iterations", only=ONLINE),
    lacking("repetition_penalty", rows.NO_SUCH_SAMPLING, 1),
    lacking("min_p generation_kwargs.* vllm_*_regex stop_token_id", rows.NO_SUCH_SAMPLING),
    lacking("stop_token", "A completion stops at the model's end tokens.", "eos", ours="rollout.stop"),
    moot("use_vllm", rows.BUILT_IN_SAMPLER, "rollout.engine"),
    moot("vllm_mode", "driver.mode=disaggregated gives the sampler devices of its own.", "driver.mode"),
    moot("vllm_tensor_parallel_size", rows.LAYOUT, "rollout.tp"),
    moot(
        "vllm_gpu_memory_utilization",
        "The sampler's cache is sized for you, or in MiB.",
        "rollout.kv_cache_mb",
    ),
    moot("vllm_*", rows.BUILT_IN_SAMPLER),
]

_REWARDS = [
    derived("reward_funcs", "rewards", "Each is a built-in, FILE.py:FUNCTION or MODULE:FUNCTION."),
    derived("reward_weights", "rewards", "Each entry has its own weight."),
    derived("reward_model_name_or_path reward_model_path", "rewards", "An entry may name a reward model."),
    derived("cosine_min_value_wrong", "rewards", _FACTORY, default=0.0),
    derived("cosine_max_value_wrong", "rewards", _FACTORY, default=-0.5),
    derived("cosine_min_value_correct", "rewards", _FACTORY, default=0.5),
    derived("cosine_max_value_correct", "rewards", _FACTORY, default=1.0),
    derived("cosine_max_len", "rewards", _FACTORY, default=1000),
    derived("repetition_n_grams", "rewards", _FACTORY, default=3),
    derived("repetition_max_penalty", "rewards", _FACTORY, default=-1.0),
    derived("code_language", "rewards", _FACTORY, default="python"),
    derived("max_completion_len", "rewards", _FACTORY, default=16384),
    derived("soft_punish_cache", "rewards", _FACTORY, default=4096),
    derived("code_eval_test_batch_size", "rewards", _FACTORY, default=1),
    derived("code_eval_scoring_mode", "rewards", _FACTORY, default="weighted_sum"),
    derived("ioi_provider", "rewards", _FACTORY, default="piston"),
    derived("code_provider", "rewards", _FACTORY),
    derived("e2b_router_url", "rewards", _FACTORY),
    derived("morph_router_url", "rewards", _FACTORY),
    derived("parallel_code_exec_per_proc", "rewards", _FACTORY),
]

_OUTPUTS = [
    derived(
        "eval_strategy evaluation_strategy", "eval.every", "It takes steps or epoch, and needs data.eval."
    ),
    derived("do_eval", "data.eval", "A run evaluates if that is set."),
    derived("eval_steps", "eval.every"),
    derived("num_generations_eval", "eval.num_generations"),
    derived("save_strategy", "checkpoint.every", "It takes steps, a time or epoch."),
    derived("save_steps", "checkpoint.every"),
    copied("save_total_limit", "checkpoint.keep"),
    derived(
        "load_best_model_at_end", "checkpoint.keep_best", "That checkpoint is kept, and final/ is the last."
    ),
    derived("metric_for_best_model", "checkpoint.keep_best.metric", default="loss"),
    derived("greater_is_better", "checkpoint.keep_best.mode", "It takes max or min."),
    derived("early_stopping_patience", "eval.early_stopping.patience"),
    derived("early_stopping_threshold", "eval.early_stopping.threshold"),
    derived("report_to", "log.to", "It takes tensorboard and wandb."),
    copied("num_completions_to_print", "log.samples_per_step", only=ONLINE),
    moot("log_completions log_unique_prompts", "Some always go to samples.jsonl.", "log.samples_per_step"),
    lacking(
        "resume_from_checkpoint",
        "The same command again resumes a run. To start from the weights of TRL's checkpoint, name it as model.",
    ),
    lacking(
        "push_to_hub",
        "Nothing is uploaded until you set export.push_to_hub=OWNER/NAME, as a recipe often names its author's.",
        ours="export.push_to_hub",
    ),
    moot(
        "hub_model_id", "export.push_to_hub takes OWNER/NAME, and turns the upload on.", "export.push_to_hub"
    ),
    moot("hub_private_repo", "An upload is private by default.", "export.private"),
    moot("hub_token token", "A config holds no token. Log in with `hf auth login`, or set HF_TOKEN."),
    moot("hub_* *_hub_revision", "Only the final model can be uploaded."),
    moot("run_name project wandb_* trackio_*", rows.RUN_NAME),
    moot("logging_*", "Every step is logged."),
    moot("overwrite_output_dir", "A run never overwrites its folder: the same command again resumes."),
    lacking("callbacks", "Callbacks are given from Python, to syncline.train."),
    moot("benchmarks", "Name held-out sets to score instead.", "data.eval"),
    lacking("env.*", "Export these variables before the run."),
]

_MACHINE = [
    copied("gradient_checkpointing activation_checkpointing", "trainer.activation_checkpointing"),
    moot("deepspeed* fsdp* accelerate_config* accelerator_config*", rows.LAYOUT, "trainer.sharding.stage"),
    moot("parallelism_config* num_machines ddp_* ds3_gather_for_generation local_rank", rows.LAYOUT),
    moot("per_device_eval_batch_size eval_accumulation_steps auto_find_batch_size", rows.MICRO_BATCH),
    moot(
        "*_checkpointing_kwargs* activation_offloading use_liger* liger_* torch_* tf32 *_full_eval dataloader_* "
        "dataset_num_proc preprocessing_num_workers remove_unused_columns precompute_ref_* cache_implementation "
        "*transformers_* local_rollout_forward_batch_size num_sample_generations log_* disable_tqdm debug "
        "skip_memory_metrics include_* save_only_model save_on_each_node save_safetensors enable_jit_checkpoint "
        "do_train do_predict eval_on_start eval_delay eval_do_concat_batches eval_use_gather_object "
        "batch_eval_metrics prediction_loss_only generate_during_eval ignore_bias_buffers ignore_data_skip "
        "restore_callback_states_from_checkpoint full_determinism label_names length_column_name",
        rows.NO_EFFECT,
    ),
]

TRL = [*_MODEL, *_DATA, *_BUDGET, *_OPTIMIZER, *_ALGORITHM, *_SAMPLING, *_REWARDS, *_OUTPUTS, *_MACHINE]
