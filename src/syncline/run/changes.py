"""How the run that is asked for differs from the one in a checkpoint, in words."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from syncline.config.algorithm import AlgorithmConfig, with_defaults
from syncline.config.credentials import HIDDEN, REFERENCE
from syncline.run.code_digest import code_digest
from syncline.run.first_release import BEGAN_WITHOUT
from syncline.runtime.identity import changed_models, flattened, model_changes
from syncline.runtime.saved_state import Identity, ModelIdentity

TEXT_AFTER_SYSTEM = "data.chat=false beside a system prompt"
# A change to these makes it another run.
_FIXED = re.compile(
    r"algorithm\.(?!loss$).*|seed|(roles\.critic\.)?lora|model\.(add_tokens|eos_token)"
    r"|data\.(shuffle|max_length|system_prompt|chat_template_kwargs)( of each source)?|optimizer\.name"
    f"|{re.escape(TEXT_AFTER_SYSTEM)}"
)
# These leave the updates as they are, or count by the contents that they lead to. Any other key steers the run.
_FREE = re.compile(
    r"output_dir|max_steps|epochs|time_limit|device|(model|trainer|checkpoint|export|eval|log|cluster)\..*"
    r"|data\.(train|eval|revision|eval_revision|encoding|columns|chat)|(.*\.)?optimizer\.offload"
    r"|episodes\.(host|max_concurrency|timeout_s)"
    r"|rollout\.(dp|tp|pp|kv_cache_mb|vllm\.(executable|urls|weights_dir))|sync\.(validate|bucket_mb)"
    r"|roles\.(\w+|extra\.\w+)(\.optimizer|\.(model|trainer)(\..*)?)?"
)
# What these were, in effect, for a run from before there were such keys.
_ONCE_ABSENT: dict[str, Any] = {
    "data.system_prompt": None,
    "data.chat_template_kwargs": {},
    "data.system_prompt of each source": None,
    "data.chat_template_kwargs of each source": None,
    "optimizer.warmup_ratio": 0.0,
    "optimizer.min_learning_rate": 0.0,
}


@dataclass
class Changes:
    refused: list[str] = field(default_factory=list)
    # By config key. They are allowed while there are steps left for them to steer.
    steering: dict[str, str] = field(default_factory=dict)
    by_key: dict[str, str] = field(default_factory=dict)  # every key that differs


def config_changes(
    saved: Mapping[str, Any], asked: Mapping[str, Any], was: Identity | None, now: Identity
) -> Changes:
    resolved = was.resolved if was else {}
    # A newer key of a loss would change it, as an older one would.
    defaults = AlgorithmConfig().model_dump(mode="json", exclude=BEGAN_WITHOUT)
    before = _ONCE_ABSENT | (
        flattened({**saved, "algorithm": defaults | with_defaults(saved.get("algorithm", {}))}) | resolved
    )
    known = resolved | _ONCE_ABSENT
    after = flattened(asked) | {key: now.resolved[key] for key in known if key in now.resolved}
    changes = Changes()
    for key, value in after.items():
        if key not in before or before[key] == value:  # a key that a checkpoint lacks is newer than it
            continue
        changes.by_key[key] = change = f"{key} was {before[key]!r} and is now {value!r}"
        if _FIXED.fullmatch(key):
            changes.refused.append(change)
        elif not _FREE.fullmatch(key) and not _is_same(before[key], value):
            changes.steering[key] = change
    return changes


def add_content_changes(changes: Changes, was: Identity, now: Identity) -> None:
    """Of the models and the user's code."""
    for key, found in changed_models(was, now).items():
        causes = (f"{key}.path", f"{key}.revision", f"{key}.chat_template")
        changes.refused += [changes.by_key[cause] for cause in causes if cause in changes.by_key]
        changes.refused += [f"{key}: {change}" for change in found]
    gone, new = (
        _unmatched(was.reward_models, now.reward_models),
        _unmatched(now.reward_models, was.reward_models),
    )
    for old_name, name in zip(gone, new, strict=False):
        found = list(model_changes(was.reward_models[old_name], now.reward_models[name]))
        changes.refused += [f'the reward model "{name}": {change}' for change in found]
    # A run from before there were agents had none.
    code = was.code and {"episodes.agent": [code_digest(None, runs_here=False)]} | was.code
    for key, digests in now.code.items():
        if code.get(key, digests) != digests:
            changes.steering.setdefault(key, f"the code or the arguments of {key} have changed")


def _unmatched(models: Mapping[str, ModelIdentity], others: Mapping[str, ModelIdentity]) -> list[str]:
    return [
        name for name, model in models.items() if all(any(model_changes(model, o)) for o in others.values())
    ]


def _is_same(before: Any, after: Any) -> bool:
    """But for the folder that a file lies in, a credential, and keys that only one release knows."""
    if isinstance(before, list) and isinstance(after, list):
        return len(before) == len(after) and all(map(_is_same, before, after))
    if isinstance(before, dict) and isinstance(after, dict):
        if "args" in before and "timeout_s" in before:  # a reward. These two are like the machine's speed
            keys = (before.keys() & after.keys()) - {"timeout_s", "workers"}
            if all(os.path.isabs(each["name"]) and ":" not in each["name"] for each in (before, after)):
                keys.remove("name")  # a model's folder, which counts by its contents
            return all(_is_same(before[key], after[key]) for key in keys)
        return before.keys() == after.keys() and all(_is_same(before[key], after[key]) for key in before)
    if not isinstance(before, str) or not isinstance(after, str):
        return before == after
    if HIDDEN in before or HIDDEN in after:
        return _hiding(before) == _hiding(after)
    return _file_name(before) == _file_name(after)


def _hiding(text: str) -> str:
    return re.sub(r"^(Bearer|Basic|Token) +", "", REFERENCE.sub(HIDDEN, text))


def _file_name(text: str) -> str:
    return text.rpartition("/")[2] if re.fullmatch(r"/.*\.py:[\w.]+", text) else text
