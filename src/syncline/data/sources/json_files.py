"""JSON Lines and JSON. The content decides which it is, since people use either suffix for both."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from typing import Any

from pydantic_core import from_json

from syncline.data.sources.text_files import BLOCK, TextFile
from syncline.data.table import MAX_ROW_BYTES, TOO_BIG, TOO_DEEP, Table
from syncline.errors import InputError

_OBJECT_ON_ONE_LINE_AND_MORE = re.compile(r"\s*+\{[^\n]*\}[ \t]*\n\s*+\S")
_WRAPPED_TOLD_BY_ROWS = 100
_COMMA = re.compile(r"\s*,\s*+(?![\]}])")
_NOT_SPACE = re.compile(r"\S")
_FIX = "JSON takes double quotes, \\n for a line break in text, no comments and no comma after the last item."


def read_json(file: TextFile, expected: Collection[str]) -> Table:
    """`expected` has lower-case column names, by which rows are told from an object around them."""
    if _OBJECT_ON_ONE_LINE_AND_MORE.match("".join(islice(file.blocks(BLOCK), 2))):
        return Table(file.name, "line", _lines(file), is_json=True)
    listed = _listed_rows(_Scanner(file), expected)
    top = list(islice(listed, _WRAPPED_TOLD_BY_ROWS))
    if top and (key := top[0][0]) is not None and key == top[-1][0]:
        rows = _only_under(key, chain(top, listed), file.name)
        return Table(file.name, f'"{key}" row', enumerate(rows, 1), is_json=True)
    records = _spread_out(_Scanner(file))
    first = list(islice(records, 2))
    if len({line for line, _ in first}) < len(first):  # a line number would not find the row
        return Table(file.name, "row", enumerate((row for _, row in chain(first, records)), 1), is_json=True)
    return Table(file.name, "line", chain(first, records), is_json=True)


def _lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if not line or line.isspace():
            continue
        try:
            record = from_json(line)
        except ValueError as error:
            problem = re.sub(r" at line \d+ column 0| line \d+", "", str(error))
            cause = TOO_DEEP if "recursion" in problem else f"not one valid JSON object ({problem}). {_FIX}"
            raise InputError(f"{file.name}, line {number}: {cause}") from None
        yield number, record


class _Scanner:
    """Reads JSON a value at a time, and no further ahead than the value needs or a row's limit allows."""

    def __init__(self, file: TextFile) -> None:
        self.name, self._blocks = file.name, file.blocks(BLOCK)
        self._decode = json.JSONDecoder().raw_decode
        self._text, self._at, self._has_more = "", 0, True
        self._safe_end = 0  # beyond it, a number would decode though its end is not read yet
        self._line, self._counted = 1, 0  # the line of that place in `_text`
        self._columns_before = 0  # of the line that `_text` starts in

    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def peek(self) -> str:
        """The next character that isn't a space, or "" at the end."""
        while True:
            found = _NOT_SPACE.search(self._text, self._at)
            self._at = found.start() if found else len(self._text)
            if not self._has_more or self._at < self._safe_end:
                return self._text[self._at : self._at + 1]
            self._read_more()

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        """The one that `peek` has found."""
        while True:
            try:
                value, self._at = self._decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self._text) - len("-Infinity ")
                if not (self._has_more and (near_end or error.msg.startswith("Unterminated"))):
                    self._at = error.pos
                    raise self.invalid(error.msg.removesuffix(" at")) from None
            except ValueError as error:  # a number with thousands of digits
                raise InputError(f"{self.name}, line {self.line()}: not valid JSON ({error}).") from None
            except RecursionError:
                raise InputError(f"{self.name}, line {self.line()}: {TOO_DEEP}") from None
            if len(self._text) - self._at > MAX_ROW_BYTES:
                raise InputError(f"{self.name}, line {self.line()}: {TOO_BIG}")
            self._read_more()

    def members(self) -> Iterator[str]:
        """Stops before each value of the object that was just opened."""
        for _ in self.each("}"):
            if not isinstance(key := self.value(), str) or not self.take(":"):
                raise self.invalid("Expecting a key and ':'")
            self.peek()
            yield key

    def items(self) -> Iterator[Any]:
        """Of the next value if it is an array. Any other is passed over."""
        if self.take("["):
            for _ in self.each("]"):
                yield self.value()
        else:
            self.value()

    def each(self, closer: str) -> Iterator[int]:
        """Stops before each item of the array or object that was just opened, with its line."""
        while not self.take(closer):
            yield self.line()
            # The same as the rest, only quicker.
            while (comma := _COMMA.match(self._text, self._at)) and comma.end() < self._safe_end:
                self._at = comma.end()
                yield self.line()
            if not self.take(",") and self.peek() != closer:
                raise self.invalid(f"Expecting ',' or '{closer}'")

    def invalid(self, problem: str) -> InputError:
        place = f"{self.name}, line {self.line()}"
        return InputError(f"{place}: not valid JSON ({problem} at column {self._column()}). {_FIX}")

    def _read_more(self) -> None:
        """As much again as is ahead, so that a long value is decoded only a few times."""
        self.line()
        self._columns_before = self._column() - 1
        ahead = self._text[self._at :]
        more = list(islice(self._blocks, 1 + min(len(ahead), max(0, MAX_ROW_BYTES - len(ahead))) // BLOCK))
        self._text, self._at, self._counted, self._has_more = "".join([ahead, *more]), 0, 0, bool(more)
        self._safe_end = len(self._text) - BLOCK // 2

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


def _listed_rows(scanner: _Scanner, expected: Collection[str]) -> Iterator[tuple[str | None, Any]]:
    """The rows of {"version": 1, "data": [rows]}, each with its key. A last key of None: the object is a row itself."""
    if not scanner.take("{"):
        return
    for key in scanner.members():
        if key.strip().lower() in expected:
            break
        items = scanner.items()
        first = next(items, None)
        is_row = isinstance(first, dict) and any(name.strip().lower() in expected for name in first)
        for item in chain([first], items):
            if is_row:
                yield key, item
    else:
        if not scanner.peek():
            return
    yield None, None


def _only_under(wanted: str, listed: Iterator[tuple[str | None, Any]], name: str) -> Iterator[Any]:
    for key, row in listed:
        if key != wanted:
            more = "another row or column" if key is None else f'"{key}"'
            raise InputError(
                f'{name}: {more} follows the rows under "{wanted}". Keep one list of rows in a file, '
                "or write one object a line."
            )
        yield row
