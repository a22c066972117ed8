"""From a file, a dict or a Config, and any overrides, to one checked Config."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, islice
from pathlib import Path
from types import NoneType
from typing import Any

from pydantic import BaseModel, Tag, ValidationError

from syncline.config.checkpoint import Rule
from syncline.config.credentials import HIDDEN
from syncline.config.document import MAX_DEPTH, Document, Origin, read_yaml
from syncline.config.faults import explain
from syncline.config.foreign.table import stranger, whose
from syncline.config.keys import Key, child, dotted, fields, kinds, options
from syncline.config.overrides import apply_override
from syncline.config.paths import with_absolute_paths
from syncline.config.schema import Config
from syncline.config.secrets import remember, scrub
from syncline.errors import InputError

MAX_FAULTS_SHOWN = 30
MAX_DICT_VALUES = 1_000_000  # more than in a file, since a script may pass a table to a reward


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | Config,
    overrides: Sequence[str] = (),
    *,
    runs_algorithm: bool = True,
) -> Config:
    """The checked config, with local paths made absolute. Its InputError lists every fault, one a line."""
    document = _read(source)
    for override in overrides:
        try:
            apply_override(document, override)
        except InputError as error:
            document.faults.append(str(error))
    remember(document.values)
    config: Config = with_absolute_paths(_checked(document, runs_algorithm), document)
    if any(HIDDEN in url for url in config.rollout.vllm.urls):
        raise InputError(
            f"rollout.vllm.urls has {HIDDEN}, which a run stores in place of a key. Give the whole address again."
        )
    return config.with_source_file(_source_file(source))


def _source_file(source: str | os.PathLike[str] | Mapping[str, Any] | Config) -> Path | None:
    if isinstance(source, Config):
        return source.source_file
    return None if isinstance(source, Mapping) else Path(os.path.abspath(os.path.expanduser(source)))


def load_rules(path: str | os.PathLike[str]) -> list[Rule]:
    """A file that holds the value of checkpoint.remap, read and refused just as that key of a config is."""
    name, key = os.fspath(path), ("checkpoint", "remap")
    document = read_yaml(name, key)
    if not document.values or not isinstance(document.values, list):
        raise InputError(
            f'{name}, line 1: not a list of remap rules. Write one a line, as in - {{drop: "lm_head.*"}}'
        )
    document.values = {"model": "any", "checkpoint": {"load_from": "any", "remap": document.values}}
    document.origins[()] = document.origins[key]
    return list(_checked(document).checkpoint.remap)


def _checked(document: Document, runs_algorithm: bool = True) -> Config:
    try:
        values = _as_meant(document.values, Config, (), document)
        config = Config.model_validate(values, context={"runs_algorithm": runs_algorithm})
    except ValidationError as error:
        document.faults += islice(explain(error, document), MAX_FAULTS_SHOWN + 1)
    if len(document.faults) > MAX_FAULTS_SHOWN:
        document.faults[MAX_FAULTS_SHOWN:] = ["... and more."]
    if document.faults:
        raise InputError(scrub("\n".join(document.faults)))
    return config


def _read(source: str | os.PathLike[str] | Mapping[str, Any] | Config) -> Document:
    if isinstance(source, Mapping | Config):
        return Document(_plain(source, (), count()), {(): Origin("config", Path.cwd())})
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The config is of type {type(source).__name__}. Pass a path, a dict or a Config.")
    name = os.fspath(source)
    document = read_yaml(name)
    if document.values is None:
        document.values = {}
    if not isinstance(document.values, dict):
        raise InputError(
            f'{name}, line 1: a config is made of "key: value" lines, such as "model: owner/name".'
        )
    if not document.values.keys() <= fields(Config).keys() and not stranger(document.values):
        framework, theirs, ours = whose(document.values)
        if theirs > 2 + 4 * ours:  # a few such keys in a config of ours get a hint each
            raise InputError(
                f"{name} is a config for {framework.name}. Translate it, and train the result: "
                f"syncline migrate {shlex.quote(name)} > syncline.yaml"
            )
    return document


def _plain(value: Any, key: Key, counter: Iterator[int]) -> Any:
    """A copy in dicts and lists, which overrides may change without touching the caller's."""
    if len(key) > MAX_DEPTH:
        raise InputError(
            f"config: {dotted(key[:3])} is nested more than {MAX_DEPTH} levels deep. Flatten it."
        )
    if next(counter) > MAX_DICT_VALUES:
        raise InputError(
            f"config: {dotted(key[:3])} takes it over the limit of {MAX_DICT_VALUES:,} values. Make it smaller."
        )
    if isinstance(value, BaseModel):
        value = value.model_dump(by_alias=True, exclude_unset=True)
    if isinstance(value, Mapping):
        return {name: _plain(item, (*key, name), counter) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, (*key, index), counter) for index, item in enumerate(value)]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_meant(value: Any, annotation: Any, key: Key, document: Document) -> Any:
    """Settle what YAML can't know without the schema: an empty section, and text that looks like a number."""
    if isinstance(value, list):
        return [_as_meant(item, child(annotation, i), (*key, i), document) for i, item in enumerate(value)]
    if isinstance(value, dict):
        # Of several kinds of section, such as remap rules, a key tells which this is.
        tagged = (kind for kind, notes in options(annotation) if any(Tag(name) in notes for name in value))
        annotation = next(tagged, annotation)
        return {
            name: _as_meant(item, child(annotation, name), (*key, name), document)
            for name, item in value.items()
            if item is not None or not _empty_means_default(child(annotation, name))
        }
    if type(value) in (int, float) and kinds(annotation) - {NoneType, tuple} == {str}:
        return document.origin(key).text or str(value)  # `revision: 1.10` is not "1.1"
    return value


def _empty_means_default(annotation: Any) -> bool:
    allowed = kinds(annotation)
    return NoneType not in allowed and bool(fields(annotation) or allowed & {dict, tuple, list})
