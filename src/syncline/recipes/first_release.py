"""Checks a checkpoint of the first release against the fingerprints that it has. Its next one gets an Identity."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from syncline.data.rows import Rows
from syncline.recipes.changes import Changes
from syncline.recipes.inputs import Inputs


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
