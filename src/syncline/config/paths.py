"""Which config values are local paths, and making those absolute."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from syncline.config.document import Document
from syncline.config.inputs import names_model
from syncline.config.keys import Key

_HUB_MODEL = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_DATASET = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[^@/]+))?(@(?P<split>[^@/]+))?")
_DATA_FOLDER = re.compile(r"(?P<name>.+?)(:(?P<subset>[^@/:]+))?(@(?P<split>[^@/]+))?", re.DOTALL)
_DATA_FILE = re.compile(
    r".*\.(jsonl?|ndjson|csv|tsv|parquet|arrow|txt|xlsx?|gz|bz2|xz|zip|zst)", re.IGNORECASE
)


def hub_dataset(text: str, folder: Path) -> re.Match[str] | None:
    """The `name`, `subset` and `split` of owner/name[:subset][@split], unless the text is a path."""
    path = folder / text
    mistyped_file = path.suffix and os.path.isdir(path.parent)
    if os.path.exists(path) or _DATA_FILE.fullmatch(text) or mistyped_file or dataset_folder(text, folder):
        return None
    return _HUB_DATASET.fullmatch(text)


def dataset_folder(text: str, folder: Path) -> dict[str, Any] | None:
    """The `name`, `subset` and `split` of FOLDER[:subset][@split], if there is such a folder."""
    match = None if os.path.exists(folder / text) else _DATA_FOLDER.fullmatch(text)
    named: dict[str, Any] = match.groupdict() if match else {"name": text, "subset": None, "split": None}
    return named if os.path.isdir(folder / named["name"]) else None


def _absolute(text: str, folder: Path) -> str:
    return os.path.abspath(folder / os.path.expanduser(text))


def _model(text: str, folder: Path) -> str:
    on_hub = _HUB_MODEL.fullmatch(text) and not os.path.isdir(folder / text)
    return text if on_hub else _absolute(text, folder)


def _template(text: str, folder: Path) -> str:
    return text if "{{" in text or "{%" in text else _absolute(text, folder)


def _data(text: str, folder: Path) -> str:
    return text if hub_dataset(text, folder) else _absolute(text, folder)


def _function(text: str, folder: Path) -> str:
    file, _, function = text.rpartition(":")
    return f"{_absolute(file, folder)}:{function}" if file.endswith(".py") else text


def _reward(text: str, folder: Path) -> str:
    return _model(text, folder) if names_model(text, folder) else _function(text, folder)


# By the last two names of the key, so that a role's model follows the same rules as the policy's.
_RULES: dict[tuple[str, ...], Callable[[str, Path], str]] = {
    ("output_dir",): lambda text, _: _absolute(text, Path.cwd()),
    ("model", "path"): _model,
    ("model", "chat_template"): _template,
    ("lora", "adapter"): _model,
    ("data", "train"): _data,
    ("data", "eval"): _data,
    ("train", "path"): _data,
    ("eval", "path"): _data,
    ("rewards", "name"): _reward,
    ("algorithm", "loss"): _function,
    ("episodes", "tools"): _function,
    ("episodes", "environment_factory"): _function,
    ("episodes", "agent"): _function,
    ("checkpoint", "load_from"): _absolute,
    ("vllm", "executable"): lambda text, folder: _absolute(text, folder) if "/" in text else text,
    ("vllm", "weights_dir"): _absolute,
}


def with_absolute_paths(value: Any, document: Document, key: Key = ()) -> Any:
    """A checked config, or a part of one, with each path joined to the folder it was written in."""
    if isinstance(value, BaseModel):
        old = dict(value)
        new = {name: with_absolute_paths(item, document, (*key, name)) for name, item in old.items()}
        changed = {name: item for name, item in new.items() if item is not old[name] and item != old[name]}
        return value.model_copy(update=changed) if changed else value
    if isinstance(value, tuple):
        return tuple(with_absolute_paths(item, document, (*key, i)) for i, item in enumerate(value))
    if isinstance(value, dict) and all(isinstance(item, BaseModel) for item in value.values()):
        return {name: with_absolute_paths(item, document, (*key, name)) for name, item in value.items()}
    rule = _RULES.get(tuple(part for part in key if isinstance(part, str))[-2:])
    return rule(value, document.origin(key).folder) if rule and isinstance(value, str) else value
