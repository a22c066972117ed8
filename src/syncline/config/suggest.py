"""What a person meant by a key that the schema doesn't have."""

from collections.abc import Iterable
from difflib import get_close_matches

from syncline.config.keys import Key, all_keys, dotted
from syncline.config.schema import Config

# Our key, and what TRL and verl call it. Entries whose key is not in the schema are never offered.
_OTHER_NAMES = {
    "model": "model_name_or_path model_name model_id actor_rollout_ref",
    "model.revision": "model_revision",
    "model.chat_template": "chat_template_path custom_chat_template",
    "model.add_tokens": "additional_special_tokens special_tokens new_tokens added_tokens",
    "output_dir": "default_local_dir",
    "max_steps": "total_training_steps steps",
    "epochs": "num_train_epochs total_epochs num_epochs",
    "batch_size": "per_device_train_batch_size train_batch_size generation_batch_size",
    "device": "use_cpu",
    "dtype": "bf16 fp16 torch_dtype",
    "lora": "use_peft peft_config lora_r lora_rank lora_alpha lora_target_modules",
    "lora.modules_to_save": "lora_modules_to_save",
    "lora.adapter": "lora_adapter_path",
    "data.train": "dataset dataset_name train_dataset train_files train_file",
    "data.eval": "eval_dataset val_files validation test",
    "data.columns": "prompt_key dataset_text_field",
    "data.chat": "apply_chat_template",
    "data.shuffle": "shuffle_dataset",
    "data.max_length": "max_prompt_length max_seq_length max_model_len",
    "rewards": "reward_funcs reward_weights custom_reward_function",
    "algorithm.name": "adv_estimator",
    "algorithm.num_generations": "n",
    "algorithm.beta": "kl_coef kl_loss_coef use_kl_loss",
    "algorithm.epsilon": "clip_ratio clip_ratio_low cliprange",
    "algorithm.epsilon_high": "clip_ratio_high",
    "algorithm.delta": "clip_ratio_c",
    "algorithm.loss_type": "loss_agg_mode",
    "algorithm.loss_weights": "rpo_alpha",
    "algorithm.scale_rewards": "norm_adv_by_std_in_grpo",
    "algorithm.num_minibatches": "ppo_mini_batch_size steps_per_generation",
    "algorithm.num_iterations": "ppo_epochs num_ppo_epochs",
    "algorithm.entropy_coef": "entropy_coeff",
    "algorithm.off_policy_correction": "vllm_importance_sampling_mode vllm_importance_sampling_correction",
    "algorithm.importance_cap": "vllm_importance_sampling_clip_max vllm_importance_sampling_cap",
    "algorithm.on_policy": "lmbda",
    "roles.teacher.model": "teacher teacher_model teacher_model_name_or_path",
    "optimizer": "optim",
    "optimizer.learning_rate": "lr",
    "optimizer.betas": "adam_beta1 adam_beta2",
    "optimizer.eps": "adam_epsilon",
    "optimizer.schedule": "lr_scheduler_type warmup_style",
    "optimizer.warmup_steps": "lr_warmup_steps",
    "optimizer.max_grad_norm": "grad_clip clip_grad",
    "trainer.dp": "n_gpus_per_node nnodes",
    "trainer.cp": "context_parallel_size ulysses_sequence_parallel_size cp_size sp_size",
    "trainer.sharding.stage": "deepspeed fsdp",
    "trainer.micro_batch_tokens": "gradient_accumulation_steps ppo_max_token_len_per_gpu micro_batch_size",
    "trainer.activation_checkpointing": "gradient_checkpointing enable_gradient_checkpointing",
    "rollout.engine": "use_vllm",
    "rollout.tp": "tensor_model_parallel_size vllm_tensor_parallel_size",
    "rollout.kv_cache_mb": "gpu_memory_utilization vllm_gpu_memory_utilization",
    "rollout.max_completion_length": "max_response_length response_length max_new_tokens max_tokens",
    "driver.mode": "vllm_mode",
    "driver.dynamic_sampling": "filter_groups",
    "time_limit": "max_time wall_time walltime time_budget",
    "checkpoint.every": "save_steps save_freq",
    "checkpoint.keep": "save_total_limit max_actor_ckpt_to_keep",
    "checkpoint.load_from": "resume_from_checkpoint resume_from_path",
    "eval.every": "eval_steps test_freq",
    "eval.num_generations": "num_generations_eval",
    "log.samples_per_step": "log_completions num_completions_to_print",
    "log.to": "report_to logger",
}


def closest(word: str, candidates: Iterable[str], cutoff: float = 0.7) -> str | None:
    matches = get_close_matches(word.lower().replace("-", "_"), list(candidates), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggest_keys(key: Key, siblings: Iterable[str]) -> list[str]:
    """The likeliest whole keys for an unknown one, given the names that its section does have."""
    name = str(key[-1]).strip(" -\xa0").lower().replace("-", "_").rpartition(".")[2]
    known = {dotted(other): str(other[-1]) for other in all_keys(Config)}

    def beside(cutoff: float) -> list[str]:
        sibling = closest(name, siblings, cutoff)
        return [dotted((*key[:-1], sibling))] if sibling else []

    def anywhere(cutoff: float) -> list[str]:
        match = closest(name, known.values(), cutoff)
        return [whole for whole, last in known.items() if last == match]

    renamed = [ours for ours, theirs in _OTHER_NAMES.items() if ours in known and name in theirs.split()]
    return beside(1.0) or renamed or anywhere(1.0) or beside(0.7) or anywhere(0.8)
