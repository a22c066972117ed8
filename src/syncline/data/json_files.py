"""JSON Lines and JSON. The content decides which it is, since people use either suffix for both."""

import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from syncline.config.text import read_bytes, read_utf8
from syncline.data.table import MAX_ROW_BYTES, TOO_BIG, TOO_DEEP, Table
from syncline.errors import InputError

_OBJECT_ON_ONE_LINE = re.compile(rb"\s*\{[^\n]*\}[ \t]*(\n|\Z)")
_MORE = re.compile(rb"\s*+\S")
_SPACE = re.compile(r"\s*")
_FIX = "JSON takes double quotes, \\n for a line break in text, no comments and no comma after the last item."


def read_json(path: Path, name: str, expected: Collection[str]) -> Table:
    """`expected` has lower-case column names, by which rows are told from an object around them."""
    _refuse_huge_first_row(path, name, expected)
    data = read_utf8(path, name)
    if (first := _OBJECT_ON_ONE_LINE.match(data)) and _MORE.match(data, first.end()):
        return Table(name, "line", _lines(data, name), is_json=True)
    try:
        records = list(_spread_out(_Scanner(data, name)))
    except _TooBigError:
        if table := _wrapped(_Scanner(data, name), expected):
            return table
        raise
    if len(records) == 1 and (key := _key_of_rows(records[0][1], expected)):
        return Table(name, f'"{key}" row', enumerate(records[0][1][key], 1), is_json=True)
    if len({line for line, _ in records}) < len(records):  # a line number would not find the row
        return Table(name, "row", enumerate((record for _, record in records), 1), is_json=True)
    return Table(name, "line", records, is_json=True)


def _refuse_huge_first_row(path: Path, name: str, expected: Collection[str]) -> None:
    """From the file's start alone, since reading a gigabyte takes seconds."""
    size = 4 * MAX_ROW_BYTES
    start = read_bytes(path, name, size) if path.is_file() and path.stat().st_size > size else b""
    if start.startswith(b'{"') and b"\n" not in start:
        start = start.decode(errors="ignore").encode()  # it may end within a character
        try:
            (scanner := _Scanner(start, name)).peek()
            scanner.value()
        except _TooBigError:
            if _wrapped(_Scanner(start, name), expected) is None:
                raise


def _is_row(value: Any, expected: Collection[str]) -> bool:
    return isinstance(value, dict) and any(name.strip().lower() in expected for name in value)


def _key_of_rows(whole: Any, expected: Collection[str]) -> str | None:
    """The "data" of {"version": 1, "data": [rows]}. None if the object is a row, or has several such lists."""
    if not isinstance(whole, dict) or _is_row(whole, expected):
        return None
    lists = {key: value for key, value in whole.items() if isinstance(value, list) and value}
    keys = [key for key, value in lists.items() if _is_row(value[0], expected)]
    return keys[0] if len(keys) == 1 else None


def _lines(data: bytes, name: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(iter(partial(io.BytesIO(data).readline, MAX_ROW_BYTES + 1), b""), 1):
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


class _TooBigError(InputError):
    pass


class _Scanner:
    """Reads JSON a value at a time. It sees little more than a row's limit ahead, so no value can be larger."""

    def __init__(self, data: bytes, name: str) -> None:
        self.name = name
        self._file = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._at, self._has_more = "", 0, True
        self._line, self._counted = 1, 0  # the line of that place in `_text`
        self._columns_before = 0  # of the line that `_text` starts in

    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def peek(self) -> str:
        """The next character that isn't a space, or "" at the end."""
        while True:
            self._at = _skip_space(self._text, self._at)
            if not self._has_more or len(self._text) - self._at > MAX_ROW_BYTES:
                return self._text[self._at : self._at + 1]
            self.line()
            self._columns_before = self._column() - 1
            more = self._file.read(MAX_ROW_BYTES // 2)
            self._text, self._at, self._counted, self._has_more = (
                self._text[self._at :] + more,
                0,
                0,
                bool(more),
            )

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        """The one that `peek` has found."""
        try:
            value, self._at = self._decode(self._text, self._at)
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - len("-Infinity ")
            if is_cut and self._has_more:
                raise _TooBigError(f"{self.name}, line {self.line()}: {TOO_BIG}") from None
            self._at = error.pos
            raise self.invalid(error.msg.removesuffix(" at")) from None
        except ValueError as error:  # a number with thousands of digits
            raise InputError(f"{self.name}, line {self.line()}: not valid JSON ({error}).") from None
        except RecursionError:
            raise InputError(f"{self.name}, line {self.line()}: {TOO_DEEP}") from None
        return value

    def first_item(self) -> Any:
        """Of the array that comes next, if one does. It stays to be read."""
        if self.peek() != "[":
            return None
        with suppress(ValueError, RecursionError):
            return self._decode(self._text, _skip_space(self._text, self._at + 1))[0]

    def each(self, closer: str) -> Iterator[int]:
        """Stops before each item of the array or object that was just opened, with its line."""
        while not self.take(closer):
            yield self.line()
            if not self.take(",") and self.peek() != closer:
                raise self.invalid(f"Expecting ',' or '{closer}'")

    def invalid(self, problem: str) -> InputError:
        place = f"{self.name}, line {self.line()}"
        return InputError(f"{place}: not valid JSON ({problem} at column {self._column()}). {_FIX}")

    def _column(self) -> int:
        start = self._text.rfind("\n", 0, self._at)
        return self._at - start + (self._columns_before if start < 0 else 0)


def _spread_out(scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    """The items of one array, or objects that follow each other, with the line that each starts on."""
    if not scanner.take("["):
        while scanner.peek():
            yield scanner.line(), scanner.value()
        return
    for line in scanner.each("]"):
        yield line, scanner.value()
    if scanner.peek():
        raise InputError(
            f"{scanner.name}, line {scanner.line()}: more follows the array of rows. Keep one array, or "
            'write one object a line, such as {"messages": [...]}.'
        )


def _wrapped(scanner: _Scanner, expected: Collection[str]) -> Table | None:
    """As `_key_of_rows`, for an object that is too large to be a row."""
    if not scanner.take("{"):
        return None
    too_big = InputError(f"{scanner.name}, line {scanner.line()}: {TOO_BIG}")

    def lists_of_rows() -> Iterator[tuple[str, Iterator[Any]]]:
        for _ in scanner.each("}"):
            if not isinstance(key := scanner.value(), str) or not scanner.take(":"):
                raise scanner.invalid("Expecting a key and ':'")
            if key.strip().lower() in expected:
                raise too_big
            if _is_row(scanner.first_item(), expected):
                scanner.take("[")
                yield key, (scanner.value() for _ in scanner.each("]"))
            else:
                scanner.value()

    def rows(items: Iterator[Any]) -> Iterator[Any]:
        yield from items
        if next(found, None) or scanner.peek():
            raise too_big

    key, items = next(found := lists_of_rows(), (None, iter(())))
    return (
        None if key is None else Table(scanner.name, f'"{key}" row', enumerate(rows(items), 1), is_json=True)
    )


def _skip_space(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    assert space is not None
    return space.end()
