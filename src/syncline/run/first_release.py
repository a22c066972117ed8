"""Resuming a run of the first release. Its checkpoints have fingerprints, where later ones have an Identity."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from syncline.config.schema import Config
from syncline.data.rows import Rows
from syncline.recipes.inputs import Inputs
from syncline.run.changes import Changes
from syncline.run.provenance import pins_of, stored_run_state

_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


def with_stored_switches(config: Config) -> Config:
    """That release read `no` in a reward's args as false, and a run that it began goes on with that."""
    state = stored_run_state(config)
    if not pins_of(state).first_release:
        return config
    rewards = list(config.rewards)
    for index, stored in enumerate(state.get("config", {}).get("rewards", [])[: len(rewards)]):
        args = _switched(rewards[index].args, stored["args"])
        rewards[index] = rewards[index].model_copy(update={"args": args})
    return config.model_copy(update={"rewards": tuple(rewards)})


def _switched(value: Any, stored: Any) -> Any:
    if type(value) is dict and isinstance(stored, dict):
        return {key: _switched(item, stored.get(key)) for key, item in value.items()}
    if type(value) is list and isinstance(stored, list) and len(value) == len(stored):
        return list(map(_switched, value, stored))
    is_switch = isinstance(value, str) and isinstance(stored, bool)
    return _SWITCHES.get(value.lower(), value) if is_switch else value


def add_fingerprint_changes(changes: Changes, was: Mapping[str, str], inputs: Inputs, rows: Rows) -> None:
    setup = inputs.setup
    now = {
        "model": _sampled_digest(setup.spec.weights_folder),
        "model.chat_template": hashlib.sha256(repr(inputs.tokenizer.chat_template).encode()).hexdigest()[:16],
        "data.train": rows.first_release_fingerprint(),
    }
    if now["model"] == was.get("model"):  # or the roles differ too, as they follow `model` by default
        now["roles.reference.model"] = now["model"]
        now |= {f"{r.key}.model": _sampled_digest(r.spec.weights_folder) for r in setup.companions.values()}
    for name in (name for name, value in now.items() if was.get(name, value) != value):
        key = f"{name}.path" if name.endswith("model") else name
        changes.refused.append(changes.by_key.get(key, f"the contents of {name} have changed"))


def _sampled_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("model*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, size // 256 + 1):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
