"""A hash of each row, by which a resume tells which rows have changed."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pydantic_core import to_json
from xxhash import xxh3_64_intdigest

# A template may print these whole, so the order of their keys reaches the model.
_PRINTED_COLUMNS = ("tools", "chat_template_kwargs")
_MESSAGE = ("role", "content")  # in the order that `_ordered` gives
_SCALARS = frozenset((str, int, float, bool, type(None)))


def row_digest(row: dict[str, Any], fallback: Callable[[Any], Any]) -> int:
    """A null column counts as a missing one, as Parquet can't tell them apart."""
    ordered: list[Any] = []
    for column in sorted(row):
        if (value := row[column]) is not None:
            ordered += (
                column,
                value if type(value) in _SCALARS or column in _PRINTED_COLUMNS else _ordered(value),
            )
    return xxh3_64_intdigest(to_json(ordered, bytes_mode="hex", fallback=fallback))


def _ordered(value: Any) -> Any:
    """Written with loops, which spare a call for each scalar."""
    if isinstance(value, dict):
        ordered = {}
        for key in _in_order(*value):
            if type(item := value[key]) not in _SCALARS:
                item = _ordered_calls(item) if key == "tool_calls" else _ordered(item)
            ordered[key] = item
        return ordered
    if isinstance(value, (list, tuple)):
        for item in value:
            if type(item) is not dict or tuple(item) != _MESSAGE or type(item["content"]) is not str:
                return value if _SCALARS.issuperset(map(type, value)) else list(map(_ordered, value))
        return value  # as most conversations are, which saves a copy
    return sorted(value, key=repr) if isinstance(value, set | frozenset) else value


@lru_cache(256, typed=True)
def _in_order(*keys: Any) -> list[Any]:
    return sorted(keys, key=str, reverse=True)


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
