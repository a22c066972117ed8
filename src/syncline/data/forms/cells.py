"""Flags, numbers and objects, which CSV files and pandas store as text or as NaN."""

import json
from typing import Any

from syncline.data.table import RowError

_FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)


def as_flag(value: Any) -> bool | None:
    """None if it is not true, false, 1 or 0."""
    return _FLAGS.get(str(value).strip().lower())


def number_as_text(value: Any) -> Any:
    if type(value) not in (int, float):
        return value
    return None if is_missing(value) else str(value)


def from_json_text(value: Any, name: str) -> Any:
    """The list or object, however it is stored. None if it is missing. `name` starts the error's sentence."""
    if is_missing(value):
        return None
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value  # pandas holds lists as arrays
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise RowError(f"{name} is not valid JSON ({error}). Mend it.") from None


def maybe_json(value: Any) -> Any:
    """For a column that may mean something else: text that is not a JSON list or object stays text."""
    if isinstance(value, str) and not value.lstrip().startswith(("{", "[")):
        return value
    try:
        return from_json_text(value, "")
    except RowError:
        return value
