"""Reads the entries of `rewards`, as a config or a script gives them."""

import itertools
import math
import os
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from syncline.config.inputs import RewardConfig, names_model
from syncline.config.secrets import expand
from syncline.errors import InputError
from syncline.processes.user_code import function_name, remember_bound
from syncline.processes.values import shown
from syncline.rewards.builtin import BUILT_IN
from syncline.rewards.loading import Reward, Signature
from syncline.rewards.outcome import MAX_SCORE

RewardEntry = RewardConfig | str | os.PathLike[str] | Callable[..., Any] | Mapping[str, Any]

_MOST_AUTO_WORKERS = 32


def read_entries(entries: Sequence[RewardEntry]) -> list[Reward]:
    rewards: list[Reward] = []
    for entry in entries:
        rewards.append(_read_entry(entry, rewards))
    return rewards


def reward_models(entries: Sequence[RewardEntry]) -> list[Reward]:
    return [reward for reward in read_entries(entries) if reward.is_model]


def _read_entry(entry: RewardEntry, earlier: list[Reward]) -> Reward:
    place = f"rewards[{len(earlier)}]"
    if isinstance(entry, str | os.PathLike) or callable(entry):
        entry = {"name": entry}
    elif not isinstance(entry, RewardConfig | Mapping):
        raise InputError(f"{place} is {shown(entry)}. Give a name, a function, or a mapping with `name`.")
    fields = dict(entry)
    source = fields.get("name")
    if hasattr(source, "save_pretrained"):
        raise InputError(f"{place} is a loaded model. Save it with its tokenizer, and give the folder.")
    if isinstance(source, os.PathLike):
        fields["name"] = os.path.abspath(source)
    if callable(source):
        fields["name"] = function_name(source)
    try:
        config = RewardConfig.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{place}.{'.'.join(map(str, problem['loc']))}: {problem['msg']}. "
            f"A reward has the keys {', '.join(RewardConfig.model_fields)}."
        ) from None
    _check_sizes(config, place)
    is_model = not callable(source) and config.name not in BUILT_IN and names_model(config.name, Path.cwd())
    remember_bound(source)
    expanded = expand(config.args, f"{place}.args")  # which also notes their credentials in this process
    if is_model:
        config = _model_entry(config.model_copy(update={"args": expanded}), place)
    stem = Path(config.name).name if is_model else config.name.rpartition(":")[2]
    name = _unused(stem, [reward.name for reward in earlier])
    fields = dict(config) | {"name": name, "source": source if callable(source) else config.name}
    if config.workers == "auto":
        fields["workers"] = min(_cores(), _MOST_AUTO_WORKERS) if source == "code" else 1
    if source == "code" and not config.changed("timeout_s"):
        fields["timeout_s"] = math.inf
    return Reward(**fields, position=len(earlier), is_model=is_model)


def with_made_names(rewards: Sequence[Reward], signatures: Mapping[int, Signature]) -> list[Reward]:
    """As in TRL, a factory's reward has the name of the function that it made. The others keep theirs."""
    made = {position: each.made_name for position, each in signatures.items() if each.made_name}
    taken, named = [reward.name for reward in rewards if reward.position not in made], []
    for reward in rewards:
        if reward.position in made:
            reward = replace(reward, name=_unused(made[reward.position], taken))
            taken.append(reward.name)
        named.append(reward)
    return named


def _unused(stem: str, taken: Container[str]) -> str:
    candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    return next(name for name in candidates if name not in taken)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _check_sizes(config: RewardConfig, place: str) -> None:
    for key in ("weight", "failure_score"):
        if abs(value := getattr(config, key) or 0) > MAX_SCORE:
            raise InputError(f'{place}, "{config.name}": {key} is {value:g}. Keep it within ±{MAX_SCORE:g}.')
    if abs(config.weight * (config.failure_score or 0)) > MAX_SCORE:
        raise InputError(f'{place}, "{config.name}": keep weight times failure_score within ±{MAX_SCORE:g}.')


def _model_entry(config: RewardConfig, place: str) -> RewardConfig:
    if unknown := config.args.keys() - {"label", "revision", "trust_remote_code"}:
        raise InputError(
            f"{place}: a reward model has no args.{min(unknown)}. It takes label, revision and trust_remote_code."
        )
    if not isinstance(trust := config.args.get("trust_remote_code", False), bool):
        raise InputError(f"{place}.args.trust_remote_code is {trust!r}. Give true or false.")
    if not isinstance(revision := config.args.get("revision", "main"), str) or not revision:
        raise InputError(f"{place}.args.revision is {revision!r}. Give text, in quotes.")
    if config.changed("timeout_s"):
        raise InputError(f"{place}.timeout_s has no effect on a reward model. Remove it.")
    if config.workers not in ("auto", 1):
        raise InputError(
            f"{place}.workers has no effect on a reward model, which runs on the trainer's ranks. Remove it. "
            "roles.reward_model.trainer.dp has more of them score side by side."
        )
    path = os.path.expanduser(config.name)
    return config.model_copy(update={"name": os.path.abspath(path)}) if os.path.isdir(path) else config
