"""Copies data between a test and a solution. What arrives is built here from plain parts, and runs no code of theirs.

Pickle won't do, since even one that is limited to a few classes can set their attributes.
"""

import importlib
import sys
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})

_Parts = Callable[[Any], Iterable[Any]]


def _pairs(mapping: Any) -> Iterable[Any]:
    return chain.from_iterable(mapping.items())


def _fields(*names: str) -> _Parts:
    return lambda value: [getattr(value, name) for name in names]


_DAY, _TIME = ("year", "month", "day"), ("hour", "minute", "second", "microsecond", "tzinfo")
# By a class's full name: the items that it holds.
_CONTAINERS: dict[str, _Parts] = {
    **dict.fromkeys(("builtins.list", "builtins.set", "builtins.bytearray", "collections.deque"), iter),
    **dict.fromkeys(("builtins.dict", "collections.Counter", "collections.OrderedDict"), _pairs),
}
# The arguments that make it again.
_CONSTANTS: dict[str, _Parts] = {
    "builtins.range": _fields("start", "stop", "step"),
    "builtins.slice": _fields("start", "stop", "step"),
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": _fields("numerator", "denominator"),
    "datetime.date": _fields(*_DAY),
    "datetime.time": _fields(*_TIME),
    "datetime.datetime": _fields(*_DAY, *_TIME),
    "datetime.timedelta": _fields("days", "seconds", "microseconds"),
    "datetime.timezone": lambda zone: [zone.utcoffset(None)],
}
_FROZEN = ("builtins.tuple", "builtins.frozenset")
_ARRAY = "numpy.ndarray"


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


CLASSES = frozenset({*_CONTAINERS, *_CONSTANTS, *_FROZEN, _ARRAY, *map(name_of, ATOMS - {type(None)})})


def class_named(name: str) -> Any:
    if name not in CLASSES:
        raise ValueError(name)
    module, _, kind = name.partition(".")
    return getattr(importlib.import_module(module), kind)


def plain(value: Any) -> Any:
    """A named tuple as a tuple, and so on. NotImplemented for an object that is no kind of data."""
    if isinstance(value, type({}.keys()) | type({}.items())):
        return set(value)
    if isinstance(value, str):
        return str.__str__(value)
    kinds = (kind for kind in type(value).__mro__ if name_of(kind) in CLASSES)
    return next((kind(value) for kind in kinds), NotImplemented)


class Copier:
    """For one call and its reply. Both sides number containers alike, so one that comes back is the same object.

    Any other kind of value goes through `refer`, and comes through `resolve`.
    """

    def __init__(self, refer: Callable[[Any], Any], resolve: Callable[[Any], Any]) -> None:
        self._refer, self._resolve = refer, resolve
        self.containers: list[Any] = []
        self._numbers: dict[int, int] = {}

    def encode(self, value: Any) -> Any:
        if (kind := type(value)) in ATOMS:
            return value
        if id(value) in self._numbers:
            return "seen", self._numbers[id(value)]
        if (name := name_of(kind)) in _CONTAINERS:
            return name, self.contents(self._note(value)), getattr(value, "maxlen", None)
        if name in _FROZEN or name in _CONSTANTS:
            return name, self._encode_all(_CONSTANTS.get(name, iter)(value))
        if kind.__module__ == "numpy" and _is_array(value):
            return _ARRAY, self.contents(self._note(value)), value.dtype.str, value.shape, name == _ARRAY
        return "object", self._refer(value)

    def decode(self, encoded: Any) -> Any:
        if type(encoded) in ATOMS:
            return encoded
        name, body, *more = encoded
        if name == "seen":
            return self.containers[body]
        if name == "object":
            return self._resolve(body)
        kind = class_named(name)
        if name == _ARRAY:
            array = sys.modules["numpy"].zeros(more[1], str(more[0]))
            return self.fill(self._note(array), body) if more[2] else self.fill(self._note(array), body)[()]
        if name in _CONTAINERS:
            return self.fill(self._note(kind() if more[0] is None else kind(maxlen=more[0])), body)
        return kind(self._decode_all(body)) if name in _FROZEN else kind(*self._decode_all(body))

    def contents(self, container: Any) -> list[Any]:
        parts = _CONTAINERS.get(name_of(type(container)))
        return self._encode_all(parts(container) if parts else container.ravel().tolist())

    def fill(self, container: Any, contents: list[Any]) -> Any:
        """Leaves a dict's, a set's or a deque's own order alone if it can, as a loop may be going through it."""
        items = self._decode_all(contents)
        if isinstance(container, list | bytearray):
            container[:] = items
        elif isinstance(container, dict):
            if list(container) != items[::2]:
                container.clear()
            for key, value in zip(items[::2], items[1::2], strict=True):
                container[key] = value
        elif isinstance(container, set):
            container ^= container.symmetric_difference(items)
        elif _is_array(container):
            if container.ravel().tolist() != items and container.flags.writeable:
                container.flat[:] = items
        elif list(container) != items:
            container.clear()
            container.extend(items)
        return container

    def _note(self, container: Any) -> Any:
        self._numbers[id(container)] = len(self.containers)
        self.containers.append(container)
        return container

    def _encode_all(self, values: Iterable[Any]) -> list[Any]:
        values = list(values)
        return values if ATOMS.issuperset(map(type, values)) else list(map(self.encode, values))

    def _decode_all(self, encoded: list[Any]) -> list[Any]:
        return list(encoded if ATOMS.issuperset(map(type, encoded)) else map(self.decode, encoded))


def refill(container: Any, copy: Any) -> None:
    if type(container) is type(copy):
        copier = Copier(lambda value: value, lambda value: value)
        copier.fill(container, copier.contents(copy))


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcSU")
