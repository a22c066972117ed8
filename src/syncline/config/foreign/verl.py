"""verl's keys for RL and for SFT, with those of its older releases and of its recipes."""

from syncline.config.foreign import rows
from syncline.config.foreign.rows import OMIT, Row, copied, derived, lacking, moot

MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{part}" for part in ("model", "actor", "rollout"))
RL = ("grpo", "rloo", "ppo")
_STEPS = "It counts optimizer steps, where verl counts batches."
_KL = "The KL is in the loss for grpo, and in the reward for rloo and ppo. 0 turns it off."
_OF_THE_ENGINE = (
    "mode dtype enforce_eager cudagraph_* free_cache_engine max_num_* max_model_len enable_* load_format "
    "disable_log_stats multi_stage_wake_up engine_kwargs.* calculate_log_probs update_weights_* trace.* skip_* "
    "prometheus.* layered_summon checkpoint_engine.*"
)
_SANDBOX = "The code reward runs its tests on this machine, isolated (docs/code.md)."
_TOOLS = "Tools and agents are Python functions here (docs/tools.md), so this run has a single turn."


def _of_model(name: str) -> str:
    return f"{MODEL}.{name} model.{name}"


def _optimizer(owner: str, ours: str, rate: dict[str, float], only: tuple[str, ...] = ()) -> list[Row]:
    """The same keys are under the actor and the critic, and in SFT at the top."""

    def spelt(*names: str) -> str:
        prefixes = [f"{owner}.optim", *["optim"] * (owner == ACTOR)]
        return " ".join(f"{prefix}.{name}" for name in names for prefix in prefixes)

    return [
        copied(spelt("lr"), f"{ours}.learning_rate", default=rate, only=only),
        copied(spelt("weight_decay"), f"{ours}.weight_decay", default=0.01, only=only),
        copied(spelt("betas"), f"{ours}.betas", default={"sft": [0.9, 0.95], "sft_engine": None}, only=only),
        copied(spelt("eps"), f"{ours}.eps", only=only),
        copied(
            spelt("optimizer"), f"{ours}.name", values={"AdamW": OMIT, "adam": OMIT, "SGD": "sgd"}, only=only
        ),
        copied(f"{owner}.grad_clip {spelt('clip_grad')}", f"{ours}.max_grad_norm", only=only),
        copied(
            spelt("lr_scheduler", "warmup_style", "lr_scheduler_type", "lr_decay_style"),
            f"{ours}.schedule",
            default={"sft": "cosine", "sft_engine": None},
            only=only,
        ),
        derived(spelt("lr_warmup_steps"), f"{ours}.warmup_steps", _STEPS),
        derived(
            spelt("lr_warmup_steps_ratio", "warmup_steps_ratio"),
            f"{ours}.warmup_ratio",
            default={"sft": 0.1, "sft_engine": None},
        ),
        derived(spelt("min_lr_ratio"), f"{ours}.min_learning_rate", "It is a rate, not a share of one."),
        lacking(spelt("num_cycles"), "A cosine falls once.", 0.5),
        lacking(spelt("override_optimizer_config.*"), "The optimizer has no such setting."),
        moot(spelt("total_training_steps", "optimizer_impl"), "verl fills it in itself."),
    ]


def _lora(spellings: str, ours: str) -> list[Row]:
    def spelt(name: str) -> str:
        return " ".join(f"{prefix}.{name}" for prefix in spellings.split())

    return [
        derived(spelt("lora_rank"), f"{ours}.rank", "Leave the section out for no adapters."),
        derived(spelt("lora_alpha"), f"{ours}.alpha", default=16),
        derived(spelt("target_modules"), f"{ours}.target_modules"),
        derived(spelt("lora_adapter_path"), f"{ours}.adapter"),
    ]


_MODELS = [
    moot("defaults _target_ *._target_ hydra.* model_engine", "It is for Hydra."),
    copied(f"{_of_model('path')} model.partial_pretrain", "model.path"),
    copied(_of_model("trust_remote_code"), "model.trust_remote_code", values={False: OMIT}),
    copied(f"{_of_model('custom_chat_template')} data.chat_template", "model.chat_template"),
    copied(_of_model("enable_gradient_checkpointing"), "trainer.activation_checkpointing"),
    *_lora(f"{MODEL} model", "lora"),
    *_lora("critic.model", "roles.critic.lora"),
    derived("critic.model.path", "roles.critic.model"),
    derived("actor_rollout_ref.ref.model.path", "roles.reference.model"),
    lacking(f"{ACTOR}.freeze_vision_tower", "A vision tower is frozen unless model.tower=full.", True),
    lacking("*.exclude_modules", "Name the modules to adapt instead.", ours="lora.target_modules"),
    lacking(
        f"*.override_config.* *.hf_config_path {_of_model('tokenizer_path')} data.tokenizer",
        rows.NO_MODEL_CONFIG,
    ),
    lacking("*.external_lib *custom_cls.path data.sampler.class_path data.datagen.path", rows.NO_CODE),
]

_DATA = [
    derived("data.train_files", "data.train"),
    derived("data.val_files", "data.eval"),
    derived("data.prompt_key", "data.columns.prompt", default={"sft": "question"}),
    derived("data.response_key", "data.columns.completion", default={"sft": "answer"}),
    derived("data.prompt_dict_keys", "data.columns.prompt", "Dots reach into an object."),
    derived("data.response_dict_keys", "data.columns.completion", "Dots reach into an object."),
    derived("data.multiturn.enable", "data.columns.messages", "Rows of messages need no switch."),
    derived("data.messages_key data.multiturn.messages_key", "data.columns.messages"),
    copied("data.tools_key data.multiturn.tools_key", "data.columns.tools", values={"tools": OMIT}),
    copied(
        "data.enable_thinking_key data.multiturn.enable_thinking_key",
        "data.columns.enable_thinking",
        values={"enable_thinking": OMIT},
    ),
    copied("data.image_key", "data.columns.images", values={"images": OMIT}),
    copied("data.reward_fn_key", "data.columns.data_source", values={"data_source": OMIT}),
    copied("data.apply_chat_template_kwargs", "data.chat_template_kwargs"),
    copied("data.shuffle", "data.shuffle"),
    copied("data.seed trainer.seed", "seed", default={"sft": 1}),
    copied("data.max_length", "data.max_length", default=1024, only=("sft",)),
    derived(
        f"data.max_prompt_length {ROLLOUT}.prompt_length", "data.max_length", rows.PROMPT_LENGTH, default=512
    ),
    lacking(
        "data.train_max_samples data.val_max_samples", "Every row is used. Cut the file, or the split.", -1
    ),
    lacking("data.truncation", "A row that is too long is skipped in RL, and cut or split in SFT.", "error"),
    lacking("data.filter_overlong_prompts", "A long prompt is skipped only if it fills data.max_length."),
    moot("data.video_key", "A row with a video is refused."),
]

_BUDGET = [
    copied("data.train_batch_size", "batch_size", default={"sft": 256, "": 1024}),
    derived(
        "data.gen_batch_size", "driver.max_draw_batches", "Dynamic sampling draws what a batch still lacks."
    ),
    derived(
        f"{ACTOR}.ppo_mini_batch_size",
        "algorithm.num_minibatches",
        "It counts the parts of a batch: train_batch_size over ppo_mini_batch_size.",
        default=256,
    ),
    copied(f"{ACTOR}.ppo_epochs", "algorithm.num_iterations"),
    derived("trainer.total_epochs", "epochs", default={"sft": 4, "": 30}),
    derived("trainer.total_training_steps", "max_steps", _STEPS),
    derived("trainer.critic_warmup", "algorithm.critic_warmup", _STEPS),
    derived(
        "critic.ppo_mini_batch_size", "algorithm.num_minibatches", "The critic takes the policy's steps."
    ),
    derived("critic.ppo_epochs", "algorithm.num_iterations", "The critic takes the policy's steps."),
    *_optimizer(ACTOR, "optimizer", {"sft": 1e-5, "sft_engine": 1e-3, "": 1e-6}),
    *_optimizer("critic", "roles.critic.optimizer", {"": 1e-5}, ("ppo",)),
]

_ALGORITHM = [
    derived("algorithm.adv_estimator", "algorithm.name", "gae is ppo.", default="gae"),
    copied(
        f"{ROLLOUT}.n",
        "algorithm.num_generations",
        "It counts completions for each row, and batch_size counts rows.",
        default=1,
    ),
    copied(
        "algorithm.norm_adv_by_std_in_grpo",
        "algorithm.scale_rewards",
        "It takes group, batch or none.",
        values={True: "group", False: "none"},
    ),
    copied("algorithm.gamma", "algorithm.gamma"),
    copied("algorithm.lam", "algorithm.lam", default=1.0),
    copied("critic.cliprange_value", "algorithm.cliprange_value", default=0.5),
    derived(f"{ACTOR}.clip_ratio", "algorithm.epsilon", default=0.2),
    derived(f"{ACTOR}.clip_ratio_low", "algorithm.epsilon", default=0.2),
    derived(f"{ACTOR}.clip_ratio_high", "algorithm.epsilon_high", default=0.2),
    derived(f"{ACTOR}.clip_ratio_c", "algorithm.delta", "Only grpo has this second clip.", default=3.0),
    derived(
        f"{ACTOR}.loss_agg_mode",
        "algorithm.loss_type",
        "token-mean is dapo, seq-mean-token-mean is grpo, and seq-mean-token-sum-norm is dr_grpo.",
        default="token-mean",
        values={"token-mean": "dapo", "seq-mean-token-mean": "grpo", "seq-mean-token-sum-norm": "dr_grpo"},
    ),
    derived(
        f"{ACTOR}.policy_loss.loss_mode",
        "algorithm.loss_type",
        "It takes cispo and sapo, and gspo is importance_sampling_level=sequence.",
        default="vanilla",
    ),
    copied(f"{ACTOR}.tau_pos", "algorithm.sapo_temperature_pos"),
    copied(f"{ACTOR}.tau_neg", "algorithm.sapo_temperature_neg"),
    copied(f"{ACTOR}.entropy_coeff", "algorithm.entropy_coef"),
    derived(f"{ACTOR}.use_kl_loss", "algorithm.beta", _KL),
    derived(f"{ACTOR}.kl_loss_coef", "algorithm.beta", _KL, default=0.001),
    derived(
        f"{ACTOR}.kl_loss_type",
        "algorithm.use_bias_correction_kl",
        "low_var_kl is false.",
        default="low_var_kl",
    ),
    derived("algorithm.use_kl_in_reward", "algorithm.beta", _KL),
    derived("algorithm.kl_ctrl.kl_coef", "algorithm.beta", _KL, default=0.001),
    derived("algorithm.kl_penalty", "algorithm.beta", "The KL in a reward is the log-ratio.", default="kl"),
    lacking("algorithm.kl_ctrl.type", "The KL's weight is fixed.", "fixed"),
    moot("algorithm.kl_ctrl.*", "The KL's weight is fixed."),
    derived(
        "algorithm.rollout_correction.rollout_is",
        "algorithm.off_policy_correction",
        "token is token_truncate.",
    ),
    derived("algorithm.rollout_correction.rollout_is_threshold", "algorithm.importance_cap", default=2.0),
    lacking(
        "algorithm.rollout_correction.*",
        "algorithm.off_policy_correction has no such form.",
        False,
        "ppo_clip",
    ),
    copied("algorithm.filter_groups.enable", "driver.dynamic_sampling", values={False: OMIT}),
    derived(
        "algorithm.filter_groups.max_num_gen_batches", "driver.max_draw_batches", "It counts in batch_size."
    ),
    lacking("algorithm.filter_groups.metric", "Groups are compared by their rewards.", "score", "seq_reward"),
    lacking(f"algorithm.use_pf_ppo {ACTOR}.loss_scale_factor", "For this, write a flow."),
    lacking("critic.loss_agg_mode", "The critic's loss is a mean over tokens.", "token-mean"),
    lacking("*.shuffle", "A batch's minibatches have no key for their order."),
    moot(
        f"{ACTOR}.policy_loss.* algorithm.pf_ppo.*", "It tunes a loss that is listed by itself, if it is on."
    ),
    moot(
        "*.router_replay.* *.enable_rollout_routing_replay",
        "It is on where it can be.",
        "algorithm.replay_routing",
    ),
]

_SAMPLING = [
    copied(
        f"data.max_response_length {ROLLOUT}.response_length",
        "rollout.max_completion_length",
        default=512,
        only=RL,
    ),
    copied(f"{ROLLOUT}.temperature", "rollout.temperature"),
    copied(f"{ROLLOUT}.top_p", "rollout.top_p"),
    copied(f"{ROLLOUT}.top_k", "rollout.top_k", values={-1: 0}),
    derived(f"{ROLLOUT}.val_kwargs.do_sample", "eval.temperature", "0 is greedy."),
    derived(f"{ROLLOUT}.val_kwargs.temperature", "eval.temperature"),
    derived(f"{ROLLOUT}.val_kwargs.top_p", "eval.top_p", default=1.0),
    derived(f"{ROLLOUT}.val_kwargs.top_k", "eval.top_k", default=-1),
    derived(f"{ROLLOUT}.val_kwargs.n", "eval.num_generations"),
    lacking(f"{ROLLOUT}.do_sample {ROLLOUT}.repetition_penalty", rows.NO_SUCH_SAMPLING, True),
    lacking(
        f"{ROLLOUT}.ignore_eos {ROLLOUT}.use_fire_sampling {ROLLOUT}.over_sample_rate {ROLLOUT}.quantization*",
        rows.NO_SUCH_SAMPLING,
    ),
    lacking(
        f"{ROLLOUT}.multi_turn.enable *.tool_config_path *.interaction_config_path *.agent_loop_config_path",
        _TOOLS,
        ours="episodes.tools",
    ),
    lacking(f"{ROLLOUT}.agent.default_agent_loop", _TOOLS, "single_turn_agent", ours="episodes.agent"),
    moot(f"{ROLLOUT}.multi_turn.max_*turns", _TOOLS, "episodes.max_tool_calling_iterations"),
    moot(f"{ROLLOUT}.multi_turn.* {ROLLOUT}.agent.*", _TOOLS),
    moot(f"{ROLLOUT}.name", rows.BUILT_IN_SAMPLER, "rollout.engine"),
    moot(f"{ROLLOUT}.tensor_model_parallel_size", rows.LAYOUT, "rollout.tp"),
    moot(
        f"{ROLLOUT}.gpu_memory_utilization",
        "The sampler's cache is sized for you, or in MiB.",
        "rollout.kv_cache_mb",
    ),
    lacking(
        "async_training.*", "This run samples and trains in turns. See docs/drivers.md.", ours="driver.mode"
    ),
]

_REWARDS = [
    derived(
        "reward.custom_reward_function.path custom_reward_function.path", "rewards", "Write FILE.py:FUNCTION."
    ),
    derived(
        "reward.custom_reward_function.name custom_reward_function.name",
        "rewards",
        "Write FILE.py:FUNCTION.",
        default="compute_score",
    ),
    derived(
        "reward.custom_reward_function.reward_kwargs custom_reward_function.reward_kwargs",
        "rewards",
        "They go in its args.",
    ),
    derived("reward.reward_model.enable reward_model.enable", "rewards", "An entry may name a reward model."),
    derived(
        "reward.reward_model.model_path reward_model.model.path",
        "rewards",
        "An entry may name a reward model.",
    ),
    lacking("*overlong_buffer*.enable", "Write the penalty as a reward function.", ours="rewards"),
    moot("*overlong_buffer*", "It counts only with enable."),
    lacking("*.sandbox_fusion.url", _SANDBOX, ours="rewards"),
    moot("*.sandbox_fusion.*", _SANDBOX),
    lacking("*reward_manager *reward_manager.name", rows.NO_CODE, "naive", "dapo", "batch", "prime"),
    lacking("*reward_manager.module.path *.reward_loop_module_path *.reward_kwargs.*", rows.NO_CODE),
]

_OUTPUTS = [
    copied("trainer.default_local_dir", "output_dir"),
    derived(
        "trainer.project_name", "output_dir", rows.RUN_NAME, default={"sft": "gsm8k-sft", "": "verl_examples"}
    ),
    derived("trainer.experiment_name", "output_dir", rows.RUN_NAME, default={"sft": "test", "": "gsm8k"}),
    derived("trainer.logger", "log.to", "It takes tensorboard and wandb."),
    derived("trainer.save_freq", "checkpoint.every", _STEPS),
    derived("trainer.test_freq", "eval.every", _STEPS),
    copied("trainer.max_actor_ckpt_to_keep trainer.max_ckpt_to_keep", "checkpoint.keep"),
    lacking(
        "trainer.resume_from_path trainer.resume_path",
        "The same command again resumes a run. To start from verl's checkpoint, merge it and name it as model.",
    ),
    lacking("trainer.resume_mode", "The same command again resumes a run.", "auto"),
    lacking("trainer.val_only", "Use `syncline eval`."),
    lacking("trainer.default_hdfs_dir", "Checkpoints go only to output_dir."),
    moot("trainer.val_before_train", "A run with data.eval always evaluates first."),
    moot(
        "trainer.log_val_generations trainer.*_data_dir",
        "Completions are saved in output_dir.",
        "log.samples_per_step",
    ),
]

_MACHINE = [
    derived("trainer.n_gpus_per_node", "trainer.dp", "A run has dp x cp x tp x pp ranks."),
    derived(
        "trainer.nnodes",
        "trainer.dp",
        "It counts ranks on all hosts. Several need cluster.address.",
        default=1,
    ),
    derived(
        f"{ACTOR}.ulysses_sequence_parallel_size ulysses_sequence_parallel_size "
        "engine.ulysses_sequence_parallel_size",
        "trainer.cp",
    ),
    moot("trainer.device", "A run takes a GPU if there is one.", "device"),
    moot("*.optimizer_offload", "Set optimizer.offload=true if memory is short.", "optimizer.offload"),
    moot(
        f"{ACTOR}.ppo_max_token_len_per_gpu {ACTOR}.ppo_micro_batch_size_per_gpu data.micro_batch_size "
        "*micro_batch_size* *max_token_len* *use_dynamic_bsz data.val_batch_size",
        rows.MICRO_BATCH,
        "trainer.micro_batch_tokens",
    ),
    moot(
        "*.strategy *fsdp_config.* *.megatron.* engine.* *_parallel_size *.hybrid_engine rollout.nnodes "
        "rollout.n_gpus_per_node ray_* trainer.ray_* transfer_queue.*",
        rows.LAYOUT,
    ),
    moot(
        " ".join(f"{ROLLOUT}.{name}" for name in _OF_THE_ENGINE.split()),
        rows.BUILT_IN_SAMPLER,
    ),
    moot(
        "*reward_model.model.* *reward_model.rollout.* *reward_model.n* *reward_model.enable_resource_pool "
        "*reward_model.max_length *reward_loop* *.num_workers *.launch_reward_fn_async *reward_manager.*",
        "Rewards run in processes of their own, and a reward model on the trainer's ranks.",
    ),
    moot(
        "*profiler.* *checkpoint.* "
        "*nccl_timeout *use_remove_padding *.use_shm *.use_liger *fused_kernel* *.use_torch_compile *.rollout_n "
        "*.enable_activation_offload *.entropy_from_logits_with_chunking *.entropy_checkpointing *.calculate_entropy "
        "*.data_loader_seed *custom_cls.name data.sampler.class_name data.datagen.name data.return_* "
        "data.filter_overlong_prompts_workers "
        "data.dataloader_num_workers data.validation_shuffle data.image_patch_size data.pad_mode data.balance_dp_token "
        "data.trust_remote_code critic.enable critic.model.tokenizer_path critic.model.trust_remote_code "
        "critic.model.enable_gradient_checkpointing trainer.balance_batch trainer.esi_redundant_time "
        "trainer.*_ckpt_* trainer.use_legacy_worker_impl trainer.profile_steps trainer.*_nsight_options.*",
        rows.NO_EFFECT,
    ),
]

VERL = [*_MODELS, *_DATA, *_BUDGET, *_ALGORITHM, *_SAMPLING, *_REWARDS, *_OUTPUTS, *_MACHINE]
