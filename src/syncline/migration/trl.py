"""What takes more than a new name in a TRL file: the algorithm, the batch, the schedule and the evaluations."""

import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

from syncline.config.algorithm import ALGORITHMS
from syncline.config.foreign.table import TRL
from syncline.errors import InputError
from syncline.migration import shared
from syncline.migration.translation import Translation, as_number
from syncline.migration.trl_data import datasets
from syncline.migration.trl_rewards import rewards

# A file doesn't name its trainer. Each of these keys is a vote for those that read it, and the first wins a tie.
_SIGNS: tuple[tuple[str, tuple[str, ...]], ...] = (
    ("rloo_k normalize_advantages reward_clip_range", ("rloo",)),
    ("vf_coef cliprange_value lam", ("ppo",)),
    (
        "total_episodes num_ppo_epochs num_mini_batches kl_coef response_length sft_model_path",
        ("ppo", "rloo"),
    ),
    ("desirable_weight undesirable_weight", ("kto",)),
    ("center_rewards_coefficient", ("reward_model",)),
    ("reward_funcs reward_model_name_or_path use_vllm", ("grpo", "rloo", "online_dpo")),
    ("num_generations num_iterations epsilon", ("grpo", "rloo")),
    ("reward_model_path missing_eos_penalty", ("online_dpo", "ppo", "rloo")),
    ("max_completion_length", ("grpo", "rloo", "dpo", "kto")),
    ("beta max_prompt_length", ("dpo", "kto", "grpo", "rloo", "online_dpo")),
    ("rpo_alpha label_smoothing precompute_ref_log_probs", ("dpo", "kto")),
    ("packing dataset_text_field assistant_only_loss completion_only_loss max_seq_length", ("sft",)),
    ("max_new_tokens", ("online_dpo",)),
    ("temperature", ("grpo", "rloo", "online_dpo", "ppo")),
)
_OF_GKD = ("lmbda", "max_new_tokens", "seq_kd")
_OF_EARLY_RLOO = (
    "rloo_k",
    "total_episodes",
    "num_ppo_epochs",
    "num_mini_batches",
    "response_length",
    "kl_coef",
)
_WORDS = {"reward_model": "reward|rm", "online_dpo": "online.dpo", "dpo": "(?<!online.)dpo"}
_ANY: tuple[str, ...] = ("sft", "dpo", "kto", "reward_model", "grpo", "rloo")
_METRICS = {"loss": "eval/loss", "reward": "eval/reward", "accuracy": "eval/accuracy"}


def translate(name: str, given: dict[str, Any], algorithm: str | None, gpus: int | None) -> Translation:
    candidates, why = ([algorithm], "--algorithm") if algorithm else _algorithms(Path(name), given)
    chosen, *others = candidates
    variant, signs = {"distill": ("gkd", _OF_GKD), "rloo": ("early_rloo", _OF_EARLY_RLOO)}.get(
        chosen, ("", ())
    )
    t = Translation(TRL, given, chosen, "" if given.keys().isdisjoint(signs) else variant)
    t.put("algorithm.name", chosen, assumed=why)
    if others:
        t.notes.append(
            f"The file doesn't say which trainer it is for, and {chosen} is assumed. For {' or '.join(others)}, "
            "add --algorithm."
        )
    for strategy in ("eval_strategy", "save_strategy"):
        while t.get(strategy) not in (None, False, "no", "steps", "epoch", "best"):
            t.leave(strategy, "It isn't no, steps or epoch.")
    t.copy_rows()
    for rule in (_model, _lora, _loss, _optimizer, _lengths, datasets, rewards):
        rule(t)
    _batch(t, gpus)
    for rule in (_budget, _schedule, _evaluation, _best, _saving):
        rule(t)
    shared.loggers(t, "report_to")
    return t


def _algorithms(file: Path, given: dict[str, Any]) -> tuple[list[str], str]:
    """Those that the file may be for, the likeliest first, and what tells."""
    signs = {key: names for keys, names in _SIGNS for key in keys.split() if key in given}
    if given.get("lora_task_type") == "SEQ_CLS":
        signs = {"lora_task_type": ("reward_model",)}
    if teaching := [key for key in ("teacher_model_name_or_path", "lmbda") if key in given]:
        signs = {teaching[0]: ("distill",)}
    loss = given.get("loss_type")
    loss = loss[0] if isinstance(loss, list) and loss else loss
    if having := tuple(name for name in (*_ANY, "online_dpo") if loss in ALGORITHMS[name].loss_types):
        signs |= {} if teaching else {"loss_type": having}
    votes = Counter(name for names in signs.values() for name in names) or Counter(_ANY)
    candidates = [name for name, count in votes.items() if count == max(votes.values())]
    titles = {
        "its name": file.stem,
        "output_dir": given.get("output_dir"),
        "its folder": file.absolute().parent.name,
    }
    for place, title in titles.items():
        if "dpo" in candidates and (word := _word("orpo|cpo|simpo", title)):
            raise InputError(
                f"{file} seems by {place} to be for {word.upper()}, which isn't built in (docs/methods.md). "
                "To carry its other keys over, add --algorithm dpo."
            )
        named = [name for name in candidates if _word(_WORDS.get(name, name), title)]
        if len(named) == 1 and len(candidates) > 1:
            return named, f"guessed from {place}: --algorithm sets another"
    sign = next((f" from {key}" for key, names in signs.items() if candidates[0] in names), "")
    return candidates, f"guessed{sign}: --algorithm sets another"


def _word(pattern: str, title: Any) -> str | None:
    found = re.search(rf"(?<![a-z])({pattern})(?![a-z])", str(title).lower())
    return found and found[0]


def _model(t: Translation) -> None:
    if template := t.text("chat_template_path"):
        if template.endswith((".jinja", ".j2")):
            t.put("model.chat_template", template, "chat_template_path")
        else:
            t.leave(
                "chat_template_path", "model.chat_template takes Jinja text or a file. Save that model's."
            )
    weights = t.text("dtype")
    if t.flag("bf16") or weights == "bfloat16":
        t.put("dtype", "bfloat16", "bf16", "dtype")
    elif weights == "float16":
        t.leave("dtype", "There is no float16: dtype is bfloat16 or float32.")
    elif t.flag("bf16") is False and not t.flag("fp16"):
        t.put("dtype", "float32", "bf16", "dtype")
    t.agree("bf16", "dtype")
    if policy := t.text("sft_model_path"):
        if t.value("model.path") not in (None, policy):
            t.withdraw(
                "model.path", "TRL takes only its tokenizer. That of sft_model_path is used.", matters=True
            )
        t.put("model.path", policy, "sft_model_path")


def _lora(t: Translation) -> None:
    t.agree("use_peft", "lora_task_type")
    if not t.flag("use_peft"):
        for name in ("lora_dropout", "use_rslora", "use_dora"):
            t.leave(name, "It has no effect without use_peft.", matters=False)
        return
    t.put("lora.rank", t.get("lora_r"), "use_peft", "lora_r")
    t.put("lora.alpha", t.get("lora_alpha"), "lora_alpha")
    targets = t.items("lora_target_modules")
    t.put("lora.target_modules", targets[0] if targets == ["all-linear"] else targets, "lora_target_modules")
    if whole := t.items("lora_modules_to_save"):
        t.put("lora.modules_to_save", whole, "lora_modules_to_save")
    if not t.spelling("lora_dropout"):
        t.notes.append("TRL gives adapters a dropout of 0.05. Here there is none.")


def _loss(t: Translation) -> None:
    if t.algorithm == "distill":
        return _distillation(t)
    if (beta := t.get("beta")) is not None:
        t.put("algorithm.beta", beta[0] if isinstance(beta, list) and len(beta) == 1 else beta, "beta")
    elif t.algorithm == "grpo" and not t.given.keys().isdisjoint(("torch_dtype", "max_prompt_length")):
        t.notes.append(
            "The file is for an older TRL, and sets no beta. Early releases had 0.04, and 1.20 has 0."
        )
    if t.algorithm == "dpo" and (weight := t.number("rpo_alpha")):
        losses = t.items("loss_type") or ["sigmoid"]
        t.put("algorithm.loss_type", [*losses, "sft"], "rpo_alpha")
        t.put(
            "algorithm.loss_weights", [*(t.items("loss_weights") or [1.0] * len(losses)), weight], "rpo_alpha"
        )
    if t.flag("vllm_importance_sampling_correction") is False:
        t.put("algorithm.off_policy_correction", "none", "vllm_importance_sampling_correction")
    t.agree("vllm_importance_sampling_correction")
    if t.algorithm == "dpo" and t.number("label_smoothing") and t.items("loss_type") in ([], ["sigmoid"]):
        t.withdraw(
            "algorithm.label_smoothing",
            "Early TRL smoothed the sigmoid loss with it. Here, as in 1.20, that takes a loss such as robust.",
            matters=True,
        )
    if t.algorithm == "ppo":
        t.put("algorithm.center_values", False, assumed="TRL doesn't centre them")
    if t.algorithm == "sft" and not t.spelling("assistant_only_loss"):
        t.notes.append("Of a conversation TRL learns every token, and this run only the assistant's.")


def _distillation(t: Translation) -> None:
    share = t.number("beta")
    t.put("algorithm.divergence", {0: "forward_kl", 1: "reverse_kl"}.get(share, "jsd"), "beta")
    if share not in (0, 1):
        t.put("algorithm.jsd_weight", share, "beta")
    if (sampled := t.number("lmbda")) is not None:
        t.put("algorithm.on_policy", sampled > 0, "lmbda")
        if 0 < sampled < 1:
            t.notes.append(f"lmbda={sampled} mixes sampled and given completions. Here all are sampled.")
    if t.variant == "gkd" and sampled:
        t.to_do.append("GKD samples in place of a conversation's last answer. Remove that from each row.")
        if t.number("temperature") != 1:
            t.notes.append(
                "GKD compares the models at a temperature of 1, and this run at rollout.temperature."
            )


def _optimizer(t: Translation) -> None:
    name = t.text("optim") or ""
    if name == "sgd":
        t.put("optimizer.name", name, "optim")
    elif re.fullmatch(r"(paged_)?adamw(_32bit|_(torch|hf|apex)[a-z_]*)?", name):
        t.agree("optim")
    else:
        t.leave(
            "optim", "optimizer.name is adamw or sgd, so this is plain AdamW. optimizer.offload saves memory."
        )
    if t.spelling("adam_beta1") or t.spelling("adam_beta2"):
        t.put("optimizer.betas", [t.get("adam_beta1"), t.get("adam_beta2")], "adam_beta1", "adam_beta2")


def _steps_per_count(t: Translation) -> int:
    """TRL's PPO and its early RLOO count batches, where the other trainers count optimizer steps."""
    return shared.steps_per_batch(t) if t.algorithm == "ppo" or t.variant == "early_rloo" else 1


def _schedule(t: Translation) -> None:
    steps = t.number("warmup_steps")
    if t.get("lr_scheduler_type") == "constant":
        for name in ("warmup_steps", "warmup_ratio"):
            t.leave(name, "transformers' constant schedule has no warm-up.", matters=False)
    elif steps and steps < 1:
        t.put("optimizer.warmup_ratio", steps, "warmup_steps")
    elif steps:
        t.put("optimizer.warmup_steps", steps * _steps_per_count(t), "warmup_steps")
    elif ratio := t.number("warmup_ratio"):
        t.put("optimizer.warmup_ratio", ratio, "warmup_ratio")
    if least := t.number("lr_scheduler_kwargs.min_lr"):
        t.put("optimizer.min_learning_rate", least, "lr_scheduler_kwargs.min_lr")
    shared.least_rate(t, "optimizer", "lr_scheduler_kwargs.min_lr_rate")


def _lengths(t: Translation) -> None:
    if ALGORITHMS[t.algorithm].is_online:
        if key := t.null("max_completion_length"):
            t.leave_key(key, "A completion always has a limit. Set rollout.max_completion_length.")
        if t.spelling("max_length"):
            t.put("data.max_length", t.get("max_length"), "max_length")
        else:
            shared.total_length(t, "max_prompt_length")
        return
    if not t.null("max_length"):
        t.put("data.max_length", t.get("max_length"), "max_length")
        if t.algorithm != "reward_model":  # which skips them too
            fate = "split, or skipped if it can't be" if t.algorithm == "sft" else "skipped"
            t.notes.append(f"TRL cuts a row at max_length. Here a longer one is {fate}.")
    for name in ("max_prompt_length", "max_completion_length"):
        t.leave(
            name, "data.max_length bounds prompt and completion together, and neither has a limit of its own."
        )


def _batch(t: Translation, gpus: int | None) -> None:
    devices = gpus or t.count("num_processes") or 1
    stated = [] if gpus else ["num_processes"]
    if gpus:
        t.leave("num_processes", "--gpus takes its place.", matters=False)
    elif not t.spelling("num_processes"):
        t.notes.append(
            "TRL's batch grows with the devices, and 1 is assumed. If the file is for N, add --gpus N."
        )
    if devices > 1:
        t.put("trainer.dp", devices, *stated, assumed="--gpus" if gpus else "")
    names = ["per_device_train_batch_size", "gradient_accumulation_steps"]
    micro, accumulation = t.count(names[0]) * devices, t.count(names[1])
    size = step = micro * accumulation
    how = f"{micro // devices} x {accumulation} x {devices} device{'s' * (devices > 1)}"
    if _steps_per_count(t) > 1 and (parts := t.count("num_mini_batches")):
        size, how = step * parts, f"{how} x {parts} minibatches"
    if t.algorithm in ("grpo", "rloo"):
        if drawn := t.count(name := "generation_batch_size") or micro * (
            t.count(name := "steps_per_generation") or 0
        ):
            names.append(name)
            if drawn > step:  # or else a step takes several draws, all from the same weights
                size, how = drawn, f"{drawn} completions"
                t.put("algorithm.num_minibatches", round(drawn / step), *names)
            if size % step:
                t.notes.append(
                    f"A step's {step} completions don't divide the {size} that are sampled together."
                )
        group = t.count("num_generations")
        if size % group:
            t.notes.append(f"{size} completions aren't whole groups of {group}, so batch_size is rounded up.")
        size, how = -(-size // group), f"{how} / {group} generations"
    t.put("batch_size", size, *names, *stated, assumed=how)


def _budget(t: Translation) -> None:
    if episodes := t.count("total_episodes"):
        completions = t.value("batch_size") * (t.count("num_generations") or 1)
        t.put("max_steps", -(-episodes // completions) * shared.steps_per_batch(t), "total_episodes")
    elif steps := t.count("max_steps"):
        t.put("max_steps", steps, "max_steps")
    else:
        t.put("epochs", t.get("num_train_epochs"), "num_train_epochs")


def _interval(t: Translation, ours: str, strategy: str, steps: str) -> None:
    if t.get(strategy) == "epoch":
        t.put(ours, "epoch", strategy)
    elif (every := t.number(steps)) and every >= 1:
        t.put(ours, int(every) * _steps_per_count(t), strategy, steps)
    elif every and t.value("max_steps"):
        t.put(ours, math.ceil(every * t.value("max_steps")), strategy, steps)
    elif every:
        t.leave(steps, f"{ours} takes steps or epoch, and not a share of the run.", matters=False)


def _evaluation(t: Translation) -> None:
    if "data.eval" not in t.settings:
        return
    if t.get("eval_strategy") == "steps" and not t.spelling("eval_steps"):
        every = as_number(t.given.get("logging_steps")) or 10
        t.put("eval.every", every, "eval_strategy", assumed="logging_steps, as in transformers")
    elif t.get("eval_strategy") in ("steps", "epoch"):
        _interval(t, "eval.every", "eval_strategy", "eval_steps")
    if t.algorithm in ("grpo", "rloo"):
        why = "TRL evaluates as it samples"
        t.put("eval.temperature", t.value("rollout.temperature") or 1.0, assumed=why)
        name = "num_generations_eval" if t.count("num_generations_eval") else "num_generations"
        t.put("eval.num_generations", t.count(name), name)


def _best(t: Translation) -> None:
    """The best checkpoint and early stopping go by one metric."""
    name, stopping = "metric_for_best_model", "eval.early_stopping"
    is_kept, patience = (
        t.flag("load_best_model_at_end") or t.spelling(name),
        t.count("early_stopping_patience"),
    )
    metric = _METRICS.get(t.text(name).removeprefix("eval_"))
    if "data.eval" not in t.settings or metric is None:
        why = "Set checkpoint.keep_best or eval.early_stopping to its name in metrics.jsonl."
        for each in (name, "early_stopping_patience"):
            t.leave(
                each, why if "data.eval" in t.settings else "The file names no held-out rows. Set data.eval."
            )
        return
    if is_kept:
        t.put("checkpoint.keep_best.metric", metric, "load_best_model_at_end", name)
        t.notes.append("The best checkpoint is kept, but final/ has the last step's weights.")
    if stops := bool(patience and "eval.every" in t.settings):
        t.put(f"{stopping}.metric", metric, name)
        t.put(f"{stopping}.patience", patience, "early_stopping_patience")
        if threshold := t.number("early_stopping_threshold"):
            t.put(f"{stopping}.threshold", threshold, "early_stopping_threshold")
    if (greater := t.flag("greater_is_better")) is not None:
        for section in ["checkpoint.keep_best"] * bool(is_kept) + [stopping] * stops:
            t.put(f"{section}.mode", "max" if greater else "min", "greater_is_better")


def _saving(t: Translation) -> None:
    if t.get("save_strategy") in (None, "steps", "epoch"):
        _interval(t, "checkpoint.every", "save_strategy", "save_steps")
    if "checkpoint.every" not in t.settings:
        t.leave(
            "save_strategy", "A run saves every 10 minutes, unless checkpoint.every is set.", matters=False
        )
