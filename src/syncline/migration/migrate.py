"""From a TRL or verl file to a translation that our schema accepts."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from syncline.config.algorithm import ALGORITHMS
from syncline.config.credentials import HIDDEN
from syncline.config.document import Document, Origin, read_yaml
from syncline.config.faults import explain
from syncline.config.foreign.table import TRL, Framework, is_ours, stranger, whose
from syncline.config.schema import Config
from syncline.config.secrets import redacted, remember, scrub
from syncline.errors import InputError
from syncline.migration import trl, verl
from syncline.migration.translation import Translation

_CHOICES = {"TRL": [name for name in ALGORITHMS if name != "flow"], "verl": ["grpo", "rloo", "ppo", "sft"]}


def migrate(name: str, algorithm: str | None = None, gpus: int | None = None) -> Translation:
    document = read_yaml(name)
    values = document.values
    if not isinstance(values, dict):
        raise InputError(
            f'{name}, line 1: a config is made of "key: value" lines. Name a TRL or verl YAML file.'
        )
    remember(values)
    framework = _framework(name, values)
    if algorithm not in (None, *_CHOICES[framework.name]):
        raise InputError(
            f"For {framework.name}, --algorithm is one of {', '.join(_CHOICES[framework.name])}."
        )
    if framework is TRL:
        t = trl.translate(name, dict(TRL.leaves(values)), algorithm, gpus)
    else:
        t = verl.translate(name, values, algorithm, gpus)
    remember(t.given)
    t.notes += [fault.replace("Keep one.", "The last is taken.") for fault in document.faults]
    while _withdraw_one(t):
        pass
    _find_gaps(t)
    return t


def _framework(name: str, values: dict[str, Any]) -> Framework:
    if (tool := stranger(values)) == "accelerate":
        raise InputError(
            f"{name} is accelerate's. Name the recipe instead, and give num_processes as --gpus."
        )
    if tool:
        raise InputError(
            f"{name} is a config for {tool}, which isn't translated. Name a TRL or verl YAML file."
        )
    framework, theirs, ours = whose(values)
    unknown = [key for key, _ in framework.leaves(values) if not (framework.row(key) or is_ours(key))]
    buried = [key for key in unknown if key.rpartition(".")[2] in TRL.by_name]
    if len(buried) > max(theirs, ours):
        raise InputError(
            f"{name}: TRL's keys are in sections that only its own script knows, such as {redacted(buried[0])}. "
            "Move those that the trainer is given to the top level."
        )
    if theirs <= ours:
        kind = "syncline's already" if ours else "neither TRL's nor verl's"
        raise InputError(f"{name}: its keys are {kind}. Name a TRL or verl YAML file.")
    return framework


def nested(t: Translation) -> dict[str, Any]:
    """Our config, with no credential."""
    config: dict[str, Any] = {}
    for key, setting in t.settings.items():
        *sections, last = key.split(".")
        section = config
        for name in sections:
            section = section.setdefault(name, {})
        section[last] = setting.value
    return _scrubbed(redacted(config))


def _scrubbed(value: Any) -> Any:
    """An alias or a `${...}` may bring a credential to a harmless key."""
    if isinstance(value, dict):
        return {name: _scrubbed(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_scrubbed, value))
    return scrub(value) if isinstance(value, str) else value


def _withdraw_one(t: Translation) -> bool:
    """The schema is what knows which values and combinations we take. Its first complaint costs one setting."""
    values = nested(t)
    # What is missing is for `_find_gaps`.
    values["model"] = {"path": "model", **values.get("model", {})}
    if t.algorithm == "distill":
        teacher = values.setdefault("roles", {}).setdefault("teacher", {})
        teacher["model"] = {"path": "model", **teacher.get("model", {})}
    try:
        Config.model_validate(values, context={"runs_algorithm": True})
    except ValidationError as error:
        fault = next(explain(error, Document(values, {(): Origin("", Path())}))).removeprefix(": ")
        place = [part for part in error.errors()[0]["loc"] if isinstance(part, str)]
    else:
        return False
    words = re.findall(r"[a-z_]+(?:\.[a-z_]+)*", fault)
    for word in (name for each in words for name in (".".join([*place, each]), each)):
        for key in t.settings:
            if key != "algorithm.name" and (key == word or ("." in word and key.startswith(f"{word}."))):
                is_idle = "no effect" in fault
                reason = re.sub(r"(\w+(\.\w+)*, )+\w+(\.\w+)* have", "It has", fault) if is_idle else fault
                t.withdraw(key, re.sub(r" Remove (it|them)\b.*", "", reason), matters=not is_idle)
                return True
    t.to_do.append(fault)
    return False


def _find_gaps(t: Translation) -> None:
    needs = {
        "model.path": True,
        "data.train": True,
        "rewards": ALGORITHMS[t.algorithm].is_online and t.algorithm != "distill",
        "roles.teacher.model.path": t.algorithm == "distill",
    }
    t.to_do += [
        f"Set {key}: the file gives none." for key, need in needs.items() if need and key not in t.settings
    ]
    if HIDDEN in str(nested(t)):
        t.to_do.append(f"Replace {HIDDEN}. In a reward's args, ${{NAME}} reads a key from the environment.")
