"""The small files that go with the weights: the model's config, generation config and tokenizer."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

from syncline.checkpoint.manifest import MANIFEST
from syncline.checkpoint.tensorfile import DamageError, fsync, open_to_read

CONFIG = "config.json"
PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "additional_chat_templates/*.jinja")


def role_folder(role: str) -> str:
    """Where a checkpoint has the files of one of its models, to put before a file's name."""
    return "" if role == "policy" else f"roles/{role}/"


def read_model_files(folder: Path) -> dict[str, bytes]:
    files = {}
    for path in sorted(path for pattern in PATTERNS for path in folder.glob(pattern)):
        if path.name != MANIFEST and not path.name.endswith(".index.json"):
            with open_to_read(path) as file:
                files[path.relative_to(folder).as_posix()] = file.read()
    return files


def write_model_files(folder: Path, files: Mapping[str, bytes], dtypes: Collection[torch.dtype]) -> None:
    """`dtypes` are the weights'. The config is made to agree, since from_pretrained rounds to its dtype."""
    floats = {dtype for dtype in dtypes if dtype.is_floating_point}
    for name, data in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_with_dtype(data, *floats) if name == CONFIG and len(floats) == 1 else data)
        fsync(path)
    for parent in {folder / parent for name in files for parent in Path(name).parents}:
        fsync(parent)


def _with_dtype(data: bytes, dtype: torch.dtype) -> bytes:
    try:
        config = dict(json.loads(data))
    except (ValueError, TypeError) as error:
        raise DamageError(f"The model's {CONFIG} is not a JSON object ({error}).") from error
    config.pop("torch_dtype", None)  # the key's name before transformers 5
    return json.dumps({**config, "dtype": str(dtype).removeprefix("torch.")}, indent=2).encode() + b"\n"
