"""What the user's code hands back: its size before it is copied, and its text without credentials."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from syncline.config.secrets import scrub

MAX_DEPTH = 100
_ITEM_SIZE = 8
_LONGEST_CREDENTIAL = 2**14


class TooDeep(Exception):
    """A value holds itself, or is nested more than MAX_DEPTH deep."""


def _text_size(value: Any) -> int:
    return len(str(value))


def measure(value: Any, limit: int, size_of_other: Callable[[Any], int] = _text_size) -> int:
    """Its characters, plus 8 for each item. The count ends soon after `limit`, however large the value is."""
    size, open_ids = 0, set[int]()

    def visit(item: Any) -> None:
        nonlocal size
        size += _ITEM_SIZE
        if item is None or isinstance(item, float):
            return
        if isinstance(item, int):
            size += item.bit_length() // 8
        elif isinstance(item, str | bytes | bytearray):
            size += len(item)
        elif isinstance(item, Mapping):
            enter(item, (part for pair in item.items() for part in pair))
        elif isinstance(item, list | tuple | set | frozenset):
            enter(item, iter(item))
        elif not hasattr(item, "tolist"):
            size += size_of_other(item)
        elif size + (least := _array_size(item)) > limit:
            size += least
        else:
            size -= _ITEM_SIZE
            enter(item, iter([item.tolist()]))

    def enter(container: Any, items: Iterator[Any]) -> None:
        if id(container) in open_ids or len(open_ids) == MAX_DEPTH:
            raise TooDeep
        open_ids.add(id(container))
        for item in items:
            visit(item)
            if size > limit:
                break
        open_ids.remove(id(container))

    visit(value)
    return size


def _array_size(array: Any) -> int:
    shape = array.shape if hasattr(array, "shape") else [len(array)]
    return max(_ITEM_SIZE, getattr(array, "itemsize", 0) // 4) * math.prod(max(1, side) for side in shape)


def encodable(text: str) -> str:
    """Tokenizers and loggers refuse the lone surrogates that undecodable bytes leave in a string."""
    return text.encode(errors="replace").decode()


def clipped(text: str, most: int) -> str:
    """Credentials go first, since one that has been cut is no longer recognised."""
    return scrub(text[: most + _LONGEST_CREDENTIAL])[:most]


def shown(value: Any) -> str:
    """The start of a value, for a message."""
    try:
        is_small = measure(value, _LONGEST_CREDENTIAL, lambda _: 0) <= _LONGEST_CREDENTIAL
    except Exception:
        is_small = False
    return clipped(repr(value), 80) if is_small else f"a large {type(value).__name__}"


def scrubbed(value: Any, hide: Callable[[str], str] = scrub) -> Any:
    """Plain data with its credentials hidden."""
    # Nearly all values have none, and one search through the whole is far quicker than one for each string.
    whole = "\n".join(dict.fromkeys(_strings(value)))
    return value if not whole or hide(whole) == whole else _mapped(value, functools.cache(hide))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _strings(item)


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_mapped(key, change): _mapped(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_mapped(item, change) for item in value)
    return change(value) if isinstance(value, str) else value
