"""JSON Lines and JSON. The content decides which it is, since people use either suffix for both."""

import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from syncline.config.text import read_utf8
from syncline.data.table import MAX_ROW_BYTES, TOO_BIG, TOO_DEEP, Table
from syncline.errors import InputError

_OBJECT_ON_ONE_LINE = re.compile(rb"\s*\{[^\n]*\}[ \t]*(\n|\Z)")
_MORE = re.compile(rb"\s*+\S")
_SPACE = re.compile(r"\s*")
_FIX = "JSON takes double quotes, \\n for a line break in text, no comments and no comma after the last item."


def read_json(path: Path, name: str, expected: Collection[str]) -> Table:
    """`expected` has lower-case column names, by which rows are told from an object around them."""
    data = read_utf8(path, name)
    if (first := _OBJECT_ON_ONE_LINE.match(data)) and _MORE.match(data, first.end()):
        return Table(name, "line", _lines(data, name), is_json=True)
    records = list(_spread_out(data.decode(), name))
    if len(records) == 1 and (key := _key_of_rows(records[0][1], expected)):
        return Table(name, f'"{key}" row', enumerate(records[0][1][key], 1), is_json=True)
    if len({line for line, _ in records}) < len(records):  # a line number would not find the row
        return Table(name, "row", enumerate((record for _, record in records), 1), is_json=True)
    return Table(name, "line", records, is_json=True)


def _key_of_rows(whole: Any, expected: Collection[str]) -> str | None:
    """The "data" of {"version": 1, "data": [rows]}. None if the object is a row, or has several such lists."""

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and any(name.strip().lower() in expected for name in value)

    if not isinstance(whole, dict) or is_row(whole):
        return None
    keys = [key for key, value in whole.items() if isinstance(value, list) and value and is_row(value[0])]
    return keys[0] if len(keys) == 1 else None


def _lines(data: bytes, name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(io.BytesIO(data), 1):
        if len(line) > MAX_ROW_BYTES:
            raise InputError(f"{name}, line {number}: {TOO_BIG}")
        if line.isspace():
            continue
        try:
            record = from_json(line)
        except ValueError as error:
            problem = re.sub(r" at line \d+ column 0| line \d+", "", str(error))
            cause = TOO_DEEP if "recursion" in problem else f"not one valid JSON object ({problem}). {_FIX}"
            raise InputError(f"{name}, line {number}: {cause}") from None
        yield number, record


def _spread_out(text: str, name: str) -> Iterator[tuple[int, Any]]:
    """The items of one array, or objects that follow each other, with the line that each starts on."""
    decoder = json.JSONDecoder()
    line, counted = 1, 0
    at = _skip_space(text, 0)
    in_array = text.startswith("[", at)
    if in_array:
        at = _skip_space(text, at + 1)
    try:
        while not text.startswith("]", at) if in_array else at < len(text):
            line, counted = line + text.count("\n", counted, at), at
            record, end = decoder.raw_decode(text, at)
            yield line, record
            at = _skip_space(text, end)
            if in_array and text.startswith(",", at):
                at = _skip_space(text, at + 1)
            elif in_array and not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if in_array and (at := _skip_space(text, at + 1)) < len(text):
            line += text.count("\n", counted, at)
            raise InputError(
                f"{name}, line {line}: more follows the array of rows. Keep one array, or "
                'write one object a line, such as {"messages": [...]}.'
            )
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise InputError(f"{name}, line {error.lineno}: not valid JSON ({problem}). {_FIX}") from None
    except ValueError as error:  # a number with thousands of digits
        raise InputError(f"{name}, line {line}: not valid JSON ({error}).") from None
    except RecursionError:
        raise InputError(f"{name}, line {line}: {TOO_DEEP}") from None


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    assert space is not None
    return space.end()
