"""The small files that go with the weights: the model's config, generation config, tokenizer and licence."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from syncline.checkpoint.tensorfile import DamageError, open_to_read
from syncline.files import fsync
from syncline.shards.box import dtype_name
from syncline.shards.files import CONFIG, MODEL_FILES


def role_folder(role: str) -> str:
    """Where a checkpoint has the files of one of its models, to put before a file's name."""
    return "" if role == "policy" else f"roles/{role}/"


def read_model_files(folder: Path, patterns: Collection[str] = MODEL_FILES) -> dict[str, bytes]:
    files = {}
    for path in sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}):
        with open_to_read(path) as file:
            files[path.relative_to(folder).as_posix()] = file.read()
    return files


def write_model_files(folder: Path, files: Mapping[str, bytes], dtypes: Collection[torch.dtype]) -> None:
    """`dtypes` are the weights'. The config is made to agree, since from_pretrained rounds to its dtype."""
    floats = {dtype_name(dtype) for dtype in dtypes if dtype.is_floating_point}
    config = settings_in(files, CONFIG)
    config.pop("transformers_weights", None)  # it names a file of the source's
    files = with_settings(files, CONFIG, config)
    if len(floats) == 1:
        files = with_dtype(files, *floats)
    for name, data in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        fsync(path)
    for parent in {folder / parent for name in files for parent in Path(name).parents}:
        fsync(parent)


def settings_in(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """The object in a JSON file. Empty if there is no such file."""
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError) as error:
        raise DamageError(f"The model's {name} is not a JSON object ({error}).") from error


def with_settings(files: Mapping[str, bytes], name: str, settings: Mapping[str, Any]) -> dict[str, bytes]:
    """`files`, with `settings` as that JSON file's object. A file that already says so keeps its bytes."""
    if settings == settings_in(files, name):
        return dict(files)
    text = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
    return {**files, name: text.encode(errors="backslashreplace")}


def with_dtype(files: Mapping[str, bytes], dtype: str) -> dict[str, bytes]:
    """Under whichever name the config has for it. With neither, readers take the weights' own dtype."""
    config = _set_dtype(settings_in(files, CONFIG), dtype)
    if isinstance(config.get("text_config"), dict):
        config["text_config"] = _set_dtype(config["text_config"], dtype)
    return with_settings(files, CONFIG, config)


def _set_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    return {**config, **{key: dtype for key in ("dtype", "torch_dtype") if key in config}}
