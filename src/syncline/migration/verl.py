"""What takes more than a new name in a verl file: the algorithm, the KL, the clips, and steps for batches."""

from typing import Any

from syncline.config.foreign.table import VERL
from syncline.config.foreign.verl import ACTOR, MODEL, ROLLOUT
from syncline.migration import shared
from syncline.migration.hydra import Composition, interpolated
from syncline.migration.translation import Translation

_ESTIMATORS = {
    "gae": "ppo",
    "grpo": "grpo",
    "rloo": "rloo",
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
}
_ESTIMATOR = "algorithm.adv_estimator"
_OF_SFT = ("optim.", "engine.", "model.", "data.max_length", "data.response_key", "data.messages_key")


def translate(name: str, values: dict[str, Any], algorithm: str | None, gpus: int | None) -> Translation:
    files = Composition(name, values)
    keys = [key for key, _ in VERL.leaves(files.values)]
    is_sft = any(key.startswith(_OF_SFT) for key in keys) or any("sft" in stem for stem in files.missing)
    is_sft = is_sft and not any(key.startswith("actor_rollout_ref") for key in keys)
    is_sft = algorithm == "sft" if algorithm else is_sft
    given = dict(VERL.leaves(interpolated(name, files.values, "sft" if is_sft else "")))
    given |= {"defaults": values["defaults"]} if "defaults" in values else {}
    estimator = str(given.get(_ESTIMATOR) or "gae")
    has_engine = any(
        stem.startswith(("engine/", "sft_trainer_engine")) for stem in files.found + files.missing
    )
    chosen = algorithm or ("sft" if is_sft else _ESTIMATORS.get(estimator, "grpo"))
    t = Translation(VERL, given, chosen, "sft_engine" if is_sft and has_engine else "")
    if files.found:
        t.notes.append(f"Its defaults were read from {', '.join(dict.fromkeys(files.found))}.")
    if files.missing:
        t.notes.append(
            f"No file was found for its defaults {', '.join(files.missing)}, so verl's own are assumed."
        )
    if algorithm or is_sft:
        t.put("algorithm.name", t.algorithm, assumed="--algorithm" if algorithm else "it has the keys of SFT")
        t.leave(_ESTIMATOR, "--algorithm takes its place.", matters=False)
    else:
        if estimator not in _ESTIMATORS:
            t.leave(
                _ESTIMATOR, "That estimator isn't built in, and grpo stands in for it. See docs/methods.md."
            )
        t.put("algorithm.name", t.algorithm, *[_ESTIMATOR] * (estimator in _ESTIMATORS))
    t.copy_rows()
    _data(t)
    _lora(t, MODEL, "lora")
    if is_sft:
        _demonstrations(t)
    else:
        _loss(t, is_whole=not files.missing)
        for rule in (_minibatches, _correction, _other_models, _rewards, _evaluation):
            rule(t)
        _kl(t, is_whole=not files.missing)
    _steps(t)
    _schedule(t, ACTOR, "optimizer")
    _layout(t, gpus)
    shared.loggers(t, "trainer.logger")
    names = ("trainer.project_name", "trainer.experiment_name")
    t.put("output_dir", t.value("output_dir") or "/".join(["checkpoints", *map(t.text, names)]), *names)
    return t


def _data(t: Translation) -> None:
    for ours, name in {"data.train": "data.train_files", "data.eval": "data.val_files"}.items():
        if files := [str(file) for file in t.items(name)]:
            t.put(ours, shared.sources([{"path": file} for file in files]), name)
    if t.algorithm != "sft":
        _column(t, "prompt", t.text("data.prompt_key") or "prompt", "data.prompt_key")
        shared.total_length(t, "data.max_prompt_length")


def _column(t: Translation, ours: str, theirs: str, *names: str) -> None:
    if theirs == ours:
        t.agree(*names)
    else:
        t.put(f"data.columns.{ours}", theirs, *names)


def _demonstrations(t: Translation) -> None:
    if t.flag("data.multiturn.enable") or not (
        t.spelling("data.prompt_key") or t.spelling("data.response_key")
    ):
        messages = t.text("data.messages_key") or "messages"
        return _column(t, "messages", messages, "data.messages_key", "data.multiturn.enable")
    t.put("data.chat", True, assumed="verl makes each prompt a user's turn")
    for ours, theirs in {"prompt": "data.prompt", "completion": "data.response"}.items():
        column, inner = t.text(f"{theirs}_key"), list(map(str, t.items(f"{theirs}_dict_keys")))
        # verl's own file repeats the column's name there, and means the column.
        path = [column] if inner == [column] else [column, *inner]
        _column(t, ours, ".".join(path), f"{theirs}_key", f"{theirs}_dict_keys")


def _lora(t: Translation, model: str, ours: str) -> None:
    if adapter := t.text(f"{model}.lora_adapter_path"):
        t.put(f"{ours}.adapter", adapter, f"{model}.lora_adapter_path")
    elif rank := t.count(f"{model}.lora_rank"):
        t.put(f"{ours}.rank", rank, f"{model}.lora_rank")
        t.put(f"{ours}.alpha", t.get(f"{model}.lora_alpha"), f"{model}.lora_alpha")
        if targets := t.get(f"{model}.target_modules"):
            t.put(f"{ours}.target_modules", targets, f"{model}.target_modules")


def _minibatches(t: Translation) -> None:
    name = f"{ACTOR}.ppo_mini_batch_size"
    rows, part = t.count("data.train_batch_size"), t.count(name)
    t.put("algorithm.num_minibatches", -(-rows // part), name, assumed=f"{rows} / {part} rows")
    if rows > part and rows % part:
        t.notes.append(f"Minibatches are of equal size here, and {part} rows don't divide {rows}.")
    for critic, actor in {
        "critic.ppo_mini_batch_size": part,
        "critic.ppo_epochs": t.get(f"{ACTOR}.ppo_epochs") or 1,
    }.items():
        if t.algorithm == "ppo" and t.get(critic) != actor:
            t.leave(critic, VERL.by_name[critic].note)
        t.agree(critic)
    limit = "algorithm.filter_groups.max_num_gen_batches"
    if t.value("driver.dynamic_sampling"):
        if draws := t.count(limit):
            each = t.count("data.gen_batch_size") or rows
            t.put("driver.max_draw_batches", -(-draws * each // rows), limit, "data.gen_batch_size")
        else:
            t.notes.append(
                "verl draws without limit to fill a batch. Here driver.max_draw_batches is the limit."
            )
    else:
        t.leave("algorithm.filter_groups.metric", "It has no effect without enable.", matters=False)


def _clip(t: Translation, side: str, *, is_whole: bool) -> str:
    """The key that sets one side. verl's defaults have both sides, so under them clip_ratio is never read."""
    name = f"{ACTOR}.clip_ratio_{side}"
    return f"{ACTOR}.clip_ratio" if t.null(name) or (is_whole and not t.spelling(name)) else name


def _loss(t: Translation, *, is_whole: bool) -> None:
    mode_key, mean_key, dual = (
        f"{ACTOR}.policy_loss.loss_mode",
        f"{ACTOR}.loss_agg_mode",
        f"{ACTOR}.clip_ratio_c",
    )
    mode, mean = t.text(mode_key), VERL.by_name[mean_key].values.get(t.text(mean_key))
    if mode != "vanilla" and (t.algorithm != "grpo" or mode not in ("gspo", "cispo", "sapo")):
        t.leave(
            mode_key, f"{t.algorithm} has no such loss, so this is PPO's clipped one. See docs/methods.md."
        )
        mode = "vanilla"
    t.agree(mode_key, mean_key)
    if mode in ("gspo", "sapo"):  # verl averages these over each completion, whatever loss_agg_mode says
        mean = "grpo"
    low, high = (_clip(t, side, is_whole=is_whole) for side in ("low", "high"))
    if f"{ACTOR}.clip_ratio" not in (low, high) and t.number(f"{ACTOR}.clip_ratio") != t.number(low):
        t.leave(f"{ACTOR}.clip_ratio", "verl reads clip_ratio_low and clip_ratio_high in its place.")
    if mode == "cispo":
        t.put("algorithm.epsilon_high", 1 + t.number(high), high, assumed="as the largest ratio")
        t.leave(f"{ACTOR}.clip_ratio_low", "cispo has no lower clip here.")
    elif mode != "sapo" and (t.spelling(low) or t.spelling(high)):
        for ours, name in {"algorithm.epsilon": low, "algorithm.epsilon_high": high}.items():
            t.put(ours, t.get(name), name)
    if t.algorithm != "grpo":
        t.leave(dual, VERL.by_name[dual].note)
        if t.algorithm == "rloo":
            t.notes.append(
                "rloo takes its ratio over a whole completion, as TRL does. verl takes each token's."
            )
        if t.algorithm == "rloo" or mean != "dapo":
            t.leave(mean_key, "ppo averages over tokens, and rloo over completions.")
    elif mode in ("cispo", "sapo"):
        t.put("algorithm.loss_type", mode, mode_key)
        if mode == "cispo" and mean != "dapo":
            t.leave(mean_key, "cispo averages over tokens.")
    elif mode == "gspo":
        t.put("algorithm.loss_type", mean, mode_key)
        t.put("algorithm.importance_sampling_level", "sequence", mode_key)
    else:
        if mean is None:
            t.leave(mean_key, f"No loss averages so. {VERL.by_name[mean_key].note}")
        t.put("algorithm.loss_type", mean or "dapo", mean_key)
        t.put("algorithm.delta", t.get(dual), dual)


def _kl(t: Translation, *, is_whole: bool) -> None:
    """verl may put a KL in the loss and another in the reward. Each algorithm here has one of the two."""
    in_loss = (f"{ACTOR}.use_kl_loss", f"{ACTOR}.kl_loss_coef", f"{ACTOR}.kl_loss_type")
    in_reward = ("algorithm.use_kl_in_reward", "algorithm.kl_ctrl.kl_coef", "algorithm.kl_penalty")
    used = {"loss": t.flag(in_loss[0]), "reward": t.flag(in_reward[0])}
    if used["reward"] is None and is_whole:  # before that switch, the KL was in the one or the other
        used["reward"] = bool(t.spelling(in_reward[1])) and not used["loss"]
    here, there = ("loss", "reward") if t.algorithm == "grpo" else ("reward", "loss")
    t.agree(in_loss[0], in_reward[0])
    if not any(used.values()):
        return
    keys = {"loss": in_loss, "reward": in_reward}
    switch, weight, estimator = keys[here if used[here] else there]
    t.put("algorithm.beta", t.get(weight), switch, weight)
    if not used[here]:
        t.notes.append(
            f"The file puts the KL in the {there}. In {t.algorithm} it is in the {here}, with that weight."
        )
    elif used[there]:
        for name in keys[there]:
            t.leave(name, f"{t.algorithm} has a KL only in the {here}.")
    kind = t.text(estimator)
    if here == "loss" and kind.rstrip("+") in ("low_var_kl", "k3") and used[here]:
        # With "+", verl's gradient is that of the true KL, as TRL's correction makes it.
        t.put("algorithm.use_bias_correction_kl", kind.endswith("+"), estimator)
    elif here == "reward" and kind in ("kl", "k1"):
        t.agree(estimator)
    else:
        t.leave(estimator, "The KL's estimate is k3 in a loss, and k1 in a reward.")


def _correction(t: Translation) -> None:
    name = "algorithm.rollout_correction.rollout_is"
    if level := t.text(name):
        t.put("algorithm.off_policy_correction", f"{level}_truncate", name)
        t.put("algorithm.importance_cap", t.get(f"{name}_threshold"), f"{name}_threshold")


def _other_models(t: Translation) -> None:
    roles = {"reference": "actor_rollout_ref.ref.model.path"}
    if t.algorithm == "ppo":
        roles["critic"] = "critic.model.path"
        t.put("algorithm.center_values", False, assumed="verl doesn't centre them")
        _lora(t, "critic.model", "roles.critic.lora")
        _schedule(t, "critic", "roles.critic.optimizer")
    for role, name in roles.items():
        if t.text(name) not in (None, t.value("model.path")):
            t.put(f"roles.{role}.model", t.text(name), name)
        t.agree(name)


def _rewards(t: Translation) -> None:
    file, function, args = (f"custom_reward_function.{part}" for part in ("path", "name", "reward_kwargs"))
    if t.flag("reward_model.enable") and (model := t.text("reward_model.model.path")):
        t.put("rewards", [model], "reward_model.enable", "reward_model.model.path")
        t.leave(file, "The reward model's score is used. Add this function to rewards if it counts too.")
    elif path := t.text(file):
        module = path.removeprefix("pkg://").replace("/", ".") if path.startswith("pkg://") else None
        name = f"{module or path.removeprefix('file://')}:{t.text(function)}"
        t.put("rewards", [{"name": name, "args": t.get(args)} if t.get(args) else name], file, function, args)
    else:
        t.put("rewards", ["math"], assumed="assumed")
        t.notes.append(
            "verl picks a scorer by each row's data_source. The built-in math stands in, and reads "
            "reward_model.ground_truth. For other tasks, name a compute_score as FILE.py:FUNCTION."
        )


def _evaluation(t: Translation) -> None:
    prefix = f"{ROLLOUT}.val_kwargs"
    if "data.eval" not in t.settings or not t.number(f"{prefix}.temperature"):
        return t.agree(*(f"{prefix}.{name}" for name in ("do_sample", "temperature")))
    if t.flag(f"{prefix}.do_sample") is False:
        return t.agree(f"{prefix}.do_sample")
    t.put(
        "eval.temperature", t.number(f"{prefix}.temperature"), f"{prefix}.temperature", f"{prefix}.do_sample"
    )
    t.put("eval.top_p", t.get(f"{prefix}.top_p"), f"{prefix}.top_p")
    t.put("eval.top_k", max(0, t.number(f"{prefix}.top_k")), f"{prefix}.top_k")
    if count := t.count(f"{prefix}.n"):
        t.put("eval.num_generations", count, f"{prefix}.n")


def _in_steps(t: Translation, ours: str, name: str) -> bool:
    """verl counts batches, each of which may be several optimizer steps."""
    if batches := t.count(name):
        steps = shared.steps_per_batch(t)
        t.put(ours, batches * steps, name, assumed=f"{batches} batches of {steps} steps" * (steps > 1))
    return bool(batches)


def _steps(t: Translation) -> None:
    if not _in_steps(t, "max_steps", "trainer.total_training_steps"):
        t.put("epochs", t.get("trainer.total_epochs"), "trainer.total_epochs")
    else:
        t.leave(
            "trainer.total_epochs", "verl stops at whichever comes first. This run makes all of max_steps."
        )
    _in_steps(t, "algorithm.critic_warmup", "trainer.critic_warmup")
    for ours, name in {"checkpoint.every": "trainer.save_freq", "eval.every": "trainer.test_freq"}.items():
        if ours == "eval.every" and "data.eval" not in t.settings:
            t.leave(name, "There are no held-out rows to evaluate.", matters=False)
        elif t.get(name) == "after_each_epoch":
            t.put(ours, "epoch", name)
        else:
            _in_steps(t, ours, name)


def _schedule(t: Translation, owner: str, ours: str) -> None:
    ratio = f"{owner}.optim.lr_warmup_steps_ratio"
    if not _in_steps(t, f"{ours}.warmup_steps", f"{owner}.optim.lr_warmup_steps") and t.number(ratio):
        t.put(f"{ours}.warmup_ratio", t.number(ratio), ratio)
    t.agree(ratio)
    shared.least_rate(t, ours, f"{owner}.optim.min_lr_ratio")


def _layout(t: Translation, gpus: int | None) -> None:
    names = ["trainer.n_gpus_per_node", "trainer.nnodes"]
    sequence = f"{ACTOR}.ulysses_sequence_parallel_size"
    hosts = 1 if gpus else t.count(names[1])
    devices, cp = gpus or (t.count(names[0]) or 0) * hosts, t.count(sequence) or 1
    if devices % cp:
        t.leave(sequence, f"It doesn't divide the {devices} devices.")
        cp = 1
    if cp > 1:
        t.put("trainer.cp", cp, sequence)
    t.agree(sequence)
    if gpus:
        t.put("trainer.dp", devices // cp, assumed="--gpus")
        for name in names:
            t.leave(name, "--gpus takes its place.", matters=False)
    elif devices:
        t.put("trainer.dp", devices // cp, *names)
    if hosts > 1:
        t.put("cluster.backend", "ray", names[1])
        t.put("cluster.address", "auto", names[1])
