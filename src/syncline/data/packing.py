"""A row as the bytes that are held of it, and as a hash, by which a resume tells which rows have changed."""

import pickle
from functools import lru_cache
from typing import Any

from pydantic_core import from_json, to_json
from xxhash import xxh3_64_intdigest

from syncline.data.stored_pictures import Stored
from syncline.data.table import MAX_ROW_BYTES, MAX_ROW_DEPTH, TOO_BIG, TOO_DEEP, Row, RowError, depth

# A template may print these whole, so the order of their keys reaches the model.
_PRINTED_COLUMNS = ("tools", "chat_template_kwargs")
# Keys are hashed in this order and then by name, so that most rows need no second copy as JSON.
_FIRST_KEYS = ("data_source", "prompt", "messages", "completion", "chosen", "rejected", "role", "content")
_MESSAGE = ("role", "content")
_SCALARS = frozenset((str, int, float, bool, type(None)))


def pack(row: Row, is_json: bool) -> tuple[bytes, int, int]:
    """Its bytes, its digest and its size as JSON. `is_json` says that JSON can hold every value."""
    encoded = _encode(row)
    return encoded if is_json else _pickled(row), _digest(row, encoded), len(encoded)


def unpack(packed: bytes) -> Row:
    return from_json(packed) if packed.startswith(b"{") else pickle.loads(packed)


def _encode(row: Row) -> bytes:
    """The row as JSON, checked against the limits. Values that JSON lacks only need to hash the same."""
    try:
        encoded = to_json(row, bytes_mode="hex", fallback=_hashed)
    except ValueError as error:
        if "Circular reference" in str(error):  # also pydantic's word for very deep nesting
            raise RowError(TOO_DEEP) from None
        raise RowError(f"the row holds a value that can't be stored ({error}). Mend or remove it.") from None
    if len(encoded) > MAX_ROW_BYTES and len(encoded) - _byte_count(row) > MAX_ROW_BYTES:
        raise RowError(TOO_BIG)
    if encoded.count(b"[") + encoded.count(b"{") > MAX_ROW_DEPTH and depth(row) > MAX_ROW_DEPTH:
        raise RowError(TOO_DEEP)
    return encoded


def _byte_count(value: Any) -> int:
    """Of its `bytes`, which take twice their size in hex."""
    if isinstance(value, dict | list | tuple):
        return sum(map(_byte_count, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes) else 0


def _hashed(value: Any) -> Any:
    """A picture counts by its bytes, wherever they lie, and not towards the row's size."""
    return {"picture": value.digest} if isinstance(value, Stored) else _pickled(value)


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise RowError(f"the row can't be pickled ({error}). Keep plain data in it.") from None


def _digest(row: Row, encoded: bytes) -> int:
    """`encoded` is the row as JSON. A null column counts as a missing one, as Parquet can't tell them apart."""
    changed = {}
    for column, value in row.items():
        item = value if type(value) in _SCALARS or column in _PRINTED_COLUMNS else _ordered(value)
        if item is None or item is not value:
            changed[column] = item
    if (keys := _reordered(*row)) or changed:
        ordered = {key: changed.get(key, row[key]) for key in keys or row if row[key] is not None}
        encoded = to_json(ordered, bytes_mode="hex", fallback=_hashed)
    return xxh3_64_intdigest(encoded)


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
