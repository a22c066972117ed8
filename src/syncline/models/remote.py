"""The code in a model's own folder, which runs only with `trust_remote_code`."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock
from transformers import dynamic_module_utils

from syncline.errors import InputError
from syncline.shards.files import CONFIG, TOKENIZER_CONFIG, auto_classes, code_files


@dataclass(frozen=True)
class RemoteCode:
    """Unpickling it imports the classes, so it must come before the config in whatever holds both."""

    folder: Path
    digest: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _imported, (self.folder, self.digest)


def find_code(place: str, folder: Path) -> RemoteCode | None:
    """Of a model that the user trusts."""
    for name in auto_classes(folder):
        if "--" in name:
            repository, _, own = name.partition("--")
            raise InputError(
                f"{place} takes code from {repository}, whose revision a run can't record. Copy that code into "
                f"the model's folder, and write {own} for {name} in its auto_map."
            )
    return RemoteCode(folder, _digest(folder)) if code_files(folder) else None


def needs_trust(place: str, part: str) -> InputError:
    return InputError(
        f"{place}: its {part} needs code of its own, which isn't part of transformers. Read that code, and if "
        "you trust it, set trust_remote_code=true for this model: for the policy, model.trust_remote_code=true."
    )


def _digest(folder: Path) -> str:
    digest = xxhash.xxh3_128()
    for name in code_files(folder):
        digest.update(name.encode() + xxhash.xxh3_128_digest((folder / name).read_bytes()))
    return digest.hexdigest()


def _imported(folder: Path, digest: str) -> RemoteCode:
    if _digest(folder) != digest:
        raise InputError(
            f"{folder}: the model's code has changed since the run read it, or isn't on this host."
        )
    # transformers first copies the code to a cache, where another rank could find it half written.
    dynamic_module_utils.init_hf_modules()
    with FileLock(Path(dynamic_module_utils.HF_MODULES_CACHE, "syncline.lock")):
        for name in auto_classes(folder, [CONFIG, TOKENIZER_CONFIG]):
            with suppress(Exception):  # whoever needs this class will say so
                dynamic_module_utils.get_class_from_dynamic_module(name, folder)
    return RemoteCode(folder, digest)
