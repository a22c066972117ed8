"""What the user's code hands back: its size before it is copied, and its text without credentials."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

from syncline.config.secrets import scrub

MAX_DEPTH = 100
_ITEM_SIZE = 8
_LONGEST_CREDENTIAL = 2**14


class TooDeep(Exception):
    """A value holds itself, or is nested more than MAX_DEPTH deep."""


def measure(
    value: Any,
    limit: int,
    size_of_other: Callable[[Any], int] = lambda other: len(str(other)),
    outer_ids: tuple[int, ...] = (),
) -> int:
    """Its characters, plus 8 for each item. The count ends soon after `limit`, however large the value is."""
    size = _ITEM_SIZE
    if value is None or isinstance(value, float):
        return size
    if isinstance(value, int):
        return size + value.bit_length() // 8
    if isinstance(value, str | bytes | bytearray):
        return size + len(value)
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        items = chain.from_iterable(value.items()) if isinstance(value, Mapping) else value
    elif not hasattr(value, "tolist"):
        return size + size_of_other(value)
    elif (least := size + _array_size(value)) > limit:
        return least
    else:
        size, items = 0, [value.tolist()]
    if id(value) in outer_ids or len(outer_ids) == MAX_DEPTH:
        raise TooDeep
    outer_ids += (id(value),)
    for item in items:
        if (size := size + measure(item, limit - size, size_of_other, outer_ids)) > limit:
            break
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


def without_middle(text: str, most: int) -> str:
    """As for a traceback, whose ends say the most. Credentials go first here too."""
    text, half = scrub(text), most // 2
    return text if len(text) <= most else f"{text[:half]} [...] {text[-half:]}"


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
