"""Where a run's rewards, tools and flow are written, and digests that show whether they have been edited.

Nothing is imported or run here. Comments, layout and credentials don't count, and neither do other modules.
"""

import ast
import dis
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from itertools import islice
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import xxhash

from syncline.config.credentials import REFERENCE
from syncline.config.inputs import RewardConfig
from syncline.config.secrets import redacted

_MOST_VALUES, _DEEPEST = 10_000, 16  # a function may hold a whole data set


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


def code_digest(entry: Any, *, runs_here: bool) -> str:
    """Code that `runs_here`, in the caller's process, changes its own lists and dicts, so those don't count."""
    described = _Description(with_mutable=not runs_here).of_entry(entry)
    return xxhash.xxh3_64_hexdigest(repr(redacted(described)).encode(errors="replace"))


class _Description:
    """What decides an entry's behaviour, as plain data."""

    def __init__(self, with_mutable: bool) -> None:
        self._with_mutable, self._values_left = with_mutable, _MOST_VALUES
        self._seen: set[int] = set()
        self._module: str | None = None  # of the first function met

    def of_entry(self, entry: Any) -> Any:
        if isinstance(entry, RewardConfig | Mapping):
            fields = {key: value for key, value in dict(entry).items() if key != "workers"}
            name, args = fields.pop("name", None), self._value(fields.get("args"))
            variables = {found[2:-1]: os.environ.get(found[2:-1]) for found in REFERENCE.findall(repr(args))}
            # The fields of a RewardConfig are compared with the rest of the run's config.
            return [
                self.of_entry(name),
                variables,
                None if isinstance(entry, RewardConfig) else self._value(fields),
            ]
        if not isinstance(entry, str | os.PathLike):
            return self._callable(entry, 0)
        if (file := source_file(entry)) is not None:
            with suppress(OSError, SyntaxError, ValueError, RecursionError):  # which its import will report
                return _reachable_source(file, str(entry).rpartition(":")[2])
        return None if os.path.isdir(entry) else str(entry)  # a model's folder counts by its contents

    def _value(self, value: Any, depth: int = 0) -> Any:
        self._values_left -= 1
        if self._values_left < 0 or depth > _DEEPEST:
            return None
        if isinstance(value, bool | int | float | str | bytes):
            return value
        if isinstance(value, re.Pattern):
            return [value.pattern, value.flags]
        if isinstance(value, list | set | dict) and not self._with_mutable:
            return None
        if isinstance(value, set | frozenset):
            return sorted(repr(each) for each in value if isinstance(each, int | float | str))[:_MOST_VALUES]
        if isinstance(value, list | tuple):
            return [self._value(item, depth + 1) for item in value[:_MOST_VALUES]]
        if isinstance(value, dict):
            return self._named(value, depth)
        is_users = isinstance(value, FunctionType | type) and value.__module__ == self._module
        return self._callable(value, depth + 1) if is_users else None

    def _named(self, values: Mapping[Any, Any], depth: int) -> dict[str, Any]:
        items = (
            (key, item) for key, item in islice(values.items(), _MOST_VALUES) if isinstance(key, int | str)
        )
        return {str(key): self._value(item, depth + 1) for key, item in items}

    def _callable(self, value: Any, depth: int) -> Any:
        if id(value) in self._seen or not callable(value):
            return None
        self._seen.add(id(value))
        if isinstance(value, functools.partial):
            return [
                self._callable(value.func, depth),
                self._value(value.args),
                self._named(value.keywords, depth),
            ]
        if isinstance(value, MethodType):
            return [self._callable(value.__func__, depth), self._object(value.__self__, depth)]
        return self._function(value, depth) if isinstance(value, FunctionType) else self._object(value, depth)

    def _object(self, value: Any, depth: int) -> Any:
        """A class, or an instance with its class."""
        kind = value if isinstance(value, type) else type(value)
        self._module = self._module or kind.__module__
        members = {
            name: each for name, each in vars(kind).items() if callable(each) or not name.startswith("__")
        }
        own = getattr(value, "__dict__", {}) if self._with_mutable and value is not kind else {}
        return [kind.__name__, self._named(members, depth), self._named(own, depth)]

    def _function(self, function: FunctionType, depth: int) -> Any:
        """Its code and defaults, and the values and functions of its module that it reads and doesn't assign."""
        self._module = self._module or function.__module__
        codes = list(_codes(function.__code__))
        uses = [(each.opname, each.argval) for code in codes for each in dis.get_instructions(code)]
        read = [
            name for operation, name in uses if operation == "LOAD_GLOBAL" and name in function.__globals__
        ]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        values = {name: function.__globals__[name] for name in read}
        values |= {name: cell.cell_contents for name, cell in cells if cell != CellType()}
        assigned = {name for operation, name in uses if operation in ("STORE_GLOBAL", "STORE_DEREF")}
        return [
            [[code.co_code.hex(), code.co_names, self._value(code.co_consts)] for code in codes],
            self._named(_defaults(function), depth),
            self._named({name: value for name, value in values.items() if name not in assigned}, depth),
        ]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return {**dict(positional), **(function.__kwdefaults__ or {})}


def _reachable_source(file: Path, name: str) -> list[str]:
    """The file's statements, less the plain functions that neither `name` nor the rest can come to call."""
    body = ast.parse(file.read_bytes()).body
    functions = (ast.FunctionDef, ast.AsyncFunctionDef)
    unused = {each: each.name for each in body if isinstance(each, functions) and not each.decorator_list}
    wanted, pending = {name.partition(".")[0]}, [each for each in body if each not in unused]
    while True:
        wanted |= {node.id for each in pending for node in ast.walk(each) if isinstance(node, ast.Name)}
        pending = [each for each, its_name in unused.items() if its_name in wanted or "globals" in wanted]
        if not pending:
            return [name, *(ast.unparse(each) for each in body if each not in unused)]
        unused = {each: its_name for each, its_name in unused.items() if each not in pending}
