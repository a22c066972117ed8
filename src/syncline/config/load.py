"""From a file, a dict or a Config, and any overrides, to one checked Config; and back to YAML."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

from pydantic import BaseModel, ValidationError

from syncline.config.document import MAX_DEPTH, Document, Origin, parse_yaml, to_yaml
from syncline.config.faults import explain
from syncline.config.keys import Key, child, dotted, fields, kinds
from syncline.config.overrides import apply_override
from syncline.config.paths import with_absolute_paths
from syncline.config.schema import Config
from syncline.config.text import read_utf8
from syncline.errors import InputError

MAX_FAULTS_SHOWN = 30


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | Config, overrides: Sequence[str] = ()
) -> Config:
    """The checked config, with local paths made absolute. Its InputError lists every fault, one a line."""
    document = _read(source)
    for override in overrides:
        try:
            apply_override(document, override)
        except InputError as error:
            document.faults.append(str(error))
    try:
        config = Config.model_validate(_as_meant(document.values, Config, (), document))
    except ValidationError as error:
        document.faults += explain(error, document)
    if hidden := document.faults[MAX_FAULTS_SHOWN:]:
        document.faults[MAX_FAULTS_SHOWN:] = [f"... and {len(hidden)} more."]
    if document.faults:
        raise InputError("\n".join(document.faults))
    return with_absolute_paths(config, document)


def dump_config(config: Config) -> str:
    """YAML with every key, which loads back to an equal Config."""
    return to_yaml(config.model_dump(by_alias=True))


def _read(source: str | os.PathLike[str] | Mapping[str, Any] | Config) -> Document:
    if isinstance(source, Mapping | Config):
        return Document(_plain(source, ()), {(): Origin("config", Path.cwd())})
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The config is of type {type(source).__name__}. Pass a path, a dict or a Config.")
    name = os.fspath(source)
    path = Path(os.path.abspath(os.path.expanduser(name)))
    document = parse_yaml(read_utf8(path, name).decode(), name, path.parent)
    if document.values is None:
        document.values = {}
    if not isinstance(document.values, dict):
        raise InputError(
            f'{name}, line 1: a config is made of "key: value" lines, such as "model: owner/name".'
        )
    return document


def _plain(value: Any, key: Key) -> Any:
    """A copy in dicts and lists, which overrides may change without touching the caller's."""
    if len(key) > MAX_DEPTH:
        raise InputError(
            f"config: {dotted(key[:3])} is nested more than {MAX_DEPTH} levels deep. Flatten it."
        )
    if isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True, exclude_unset=True)
    if isinstance(value, Mapping):
        return {name: _plain(item, (*key, name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, (*key, index)) for index, item in enumerate(value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_meant(value: Any, annotation: Any, key: Key, document: Document) -> Any:
    """Settle what YAML can't know without the schema: an empty section, and text that looks like a number."""
    if isinstance(value, list):
        return [_as_meant(item, child(annotation, i), (*key, i), document) for i, item in enumerate(value)]
    if isinstance(value, dict):
        return {
            name: _as_meant(item, child(annotation, name), (*key, name), document)
            for name, item in value.items()
            if item is not None or not _empty_means_default(child(annotation, name))
        }
    if type(value) in (int, float) and kinds(annotation) - {NoneType} == {str}:
        return document.origin(key).text or str(value)  # `revision: 1.10` is not "1.1"
    return value


def _empty_means_default(annotation: Any) -> bool:
    allowed = kinds(annotation)
    return NoneType not in allowed and bool(fields(annotation) or allowed & {dict, tuple, list})
