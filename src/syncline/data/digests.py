"""A hash of each row, by which a resume tells which rows have changed."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic_core import to_json
from xxhash import xxh3_64_intdigest

# A template may print these whole, so the order of their keys reaches the model.
_PRINTED_COLUMNS = ("tools", "chat_template_kwargs")
# Keys are hashed in this order and then by name, so that most rows need no second copy as JSON.
_FIRST_KEYS = ("data_source", "prompt", "messages", "completion", "chosen", "rejected", "role", "content")
_MESSAGE = ("role", "content")
_SCALARS = frozenset((str, int, float, bool, type(None)))


def row_digest(row: dict[str, Any], encoded: bytes, fallback: Callable[[Any], Any]) -> int:
    """`encoded` is the row as JSON. A null column counts as a missing one, as Parquet can't tell them apart."""
    keys = _reordered(*row)
    ordered = {key: row[key] for key in keys} if keys else row
    for column, value in row.items():
        if value is None:
            item = None
        elif type(value) in _SCALARS or column in _PRINTED_COLUMNS or (item := _ordered(value)) is value:
            continue
        if ordered is row:
            ordered = dict(row)
        if item is None:
            del ordered[column]
        else:
            ordered[column] = item
    return xxh3_64_intdigest(
        encoded if ordered is row else to_json(ordered, bytes_mode="hex", fallback=fallback)
    )


def _ordered(value: Any) -> Any:
    """The value itself, where that is quick to see."""
    if isinstance(value, dict):
        keys = _reordered(*value)
        if not keys and _SCALARS.issuperset(map(type, value.values())):
            return value
        ordered = {}
        for key in keys or value:
            if type(item := value[key]) not in _SCALARS:
                item = _ordered_calls(item) if key == "tool_calls" else _ordered(item)
            ordered[key] = item
        return ordered
    if isinstance(value, (list, tuple)):
        for item in value:
            if type(item) is not dict or tuple(item) != _MESSAGE or type(item["content"]) is not str:
                return value if _SCALARS.issuperset(map(type, value)) else list(map(_ordered, value))
        return value
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else value


@lru_cache(256, typed=True)
def _reordered(*keys: Any) -> tuple[Any, ...]:
    """Empty if they are in order."""
    first = [key for key in _FIRST_KEYS if key in keys]
    ordered = (*first, *sorted((key for key in keys if key not in first), key=str))
    return () if ordered == keys else ordered


def _ordered_calls(calls: Any) -> Any:
    """Mistral's template prints each call's function whole, and most others its arguments."""
    if not isinstance(calls, list):
        return calls
    return [
        {key: call[key] for key in sorted(call, key=str)}
        if isinstance(call, dict) and "function" in call
        else call
        for call in calls
    ]
