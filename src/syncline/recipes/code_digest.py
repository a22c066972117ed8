"""Where a run's rewards, tools and flow are written, and digests that show whether they have been edited.

Nothing is imported or run here. Comments and layout don't count, and neither do the files that one imports.
"""

import ast
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import xxhash

from syncline.config.rewards import RewardConfig
from syncline.config.secrets import redacted

_PLAIN = (bool, int, float, bytes, type(None))


def source_file(entry: Any) -> Path | None:
    """Of an entry that is, or has as its `name`, FILE.py:FUNCTION or MODULE:FUNCTION."""
    name = dict(entry).get("name") if isinstance(entry, RewardConfig | Mapping) else entry
    location = name.rpartition(":")[0] if isinstance(name, str) else ""
    if location.endswith(".py"):
        return Path(location)
    paths, origin = [os.getcwd(), *sys.path], None
    for part in location.split(".") if location else ():
        if (spec := PathFinder.find_spec(part, paths)) is None:
            return None
        paths, origin = [str(Path(path, part)) for path in paths if Path(path, part).is_dir()], spec.origin
    return Path(origin) if origin and origin.endswith(".py") else None


def code_digest(entry: Any) -> str:
    return xxhash.xxh3_64_hexdigest(repr(list(_parts(entry, set()))).encode(errors="replace"))


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    """What decides an entry's behaviour, less the state that may differ from one process to the next."""
    if isinstance(value, RewardConfig):  # the rest of it is in the run's config
        yield from _parts(value.name, seen)
    elif isinstance(value, Mapping):
        yield from _parts(value.get("name"), seen)
        yield from _plain_items(redacted({key: item for key, item in value.items() if key != "name"}))
    elif not isinstance(value, str | os.PathLike):
        yield from _callable_parts(value, seen)
    elif (file := source_file(value)) is not None and file.is_file():
        with suppress(OSError, SyntaxError, ValueError, RecursionError):  # which its import will report
            yield str(value).rpartition(":")[2], redacted(ast.unparse(ast.parse(file.read_bytes())))
    elif not os.path.isdir(value):  # a built-in or a hub id; a model's folder counts by its contents
        yield value


def _callable_parts(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen or not callable(value):
        return
    seen.add(id(value))
    if isinstance(value, functools.partial):
        yield from _callable_parts(value.func, seen)
        yield from _plain_items(redacted({**dict(enumerate(value.args)), **value.keywords}))
    elif isinstance(value, MethodType):
        yield from _callable_parts(value.__func__, seen)
    elif isinstance(value, FunctionType):
        yield from _function_parts(value, seen)
    else:
        kind = value if isinstance(value, type) else type(value)
        yield kind.__name__
        for method in vars(kind).values():
            if isinstance(method, FunctionType):
                yield from _callable_parts(method, seen)


def _function_parts(function: FunctionType, seen: set[int]) -> Iterator[Any]:
    """Its code, its defaults, and the functions of its own module that it calls."""
    codes = list(_codes(function.__code__))
    for code in codes:
        yield code.co_code, code.co_names, list(_plain_items(dict(enumerate(code.co_consts))))
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closed = {name: cell.cell_contents for name, cell in cells if cell != CellType()}
    defaults: dict[Any, Any] = {
        **dict(enumerate(function.__defaults__ or ())),
        **(function.__kwdefaults__ or {}),
    }
    names = [name for code in codes for name in code.co_names if name in function.__globals__]
    constants = {name: function.__globals__[name] for name in names if name.isupper()}
    yield from _plain_items(redacted(_only_plain(constants | closed | defaults)))
    for used in (*closed.values(), *(function.__globals__[name] for name in names)):
        if isinstance(used, FunctionType) and used.__module__ == function.__module__:
            yield from _callable_parts(used, seen)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _only_plain(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """A list or a dict that a function holds is likely its state, and no setting."""
    return {name: value for name, value in values.items() if isinstance(value, (str, tuple, *_PLAIN))}


def _plain_items(values: Mapping[Any, Any]) -> Iterator[Any]:
    for name, value in values.items():
        if isinstance(value, list | tuple | dict):
            yield name, list(_plain_items(value if isinstance(value, dict) else dict(enumerate(value))))
        elif isinstance(value, (str, *_PLAIN)):
            yield name, redacted(value) if isinstance(value, str) else value
