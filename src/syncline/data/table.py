"""The options and the result that all readers of data share, and the limits on a row."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAX_ROW_BYTES = 16 * 2**20
MAX_ROW_DEPTH = 64
MAX_TEXT_BYTES = 4 * 2**20  # about a million tokens
TOO_BIG = "the row is over 16 MiB, the limit. Shorten or remove it."
TOO_MUCH_TEXT = "the row has over 4 MiB of text to tokenise, the limit. Shorten, split or remove it."
TOO_DEEP = f"the row is nested more than {MAX_ROW_DEPTH} levels deep. Flatten or remove it."

Row = dict[str, Any]


class RowError(Exception):
    """A fault in one row. Whoever knows the row's place adds it and raises InputError."""


@dataclass(frozen=True)
class DataSource:
    """A source of training rows, or a held-out set. Its other fields are those of an entry of data.train."""

    key: str  # as messages call it: "data.train", "data.eval.1", "dataset" and so on
    name: str
    origin: Any = None  # a path, a hub id or the rows
    is_listed: bool = False  # it is one of a list or a dict, even if the only one
    weight: float | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    rewards: Sequence[Any] | None = None
    chat: bool | None = None
    system_prompt: str | None = None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    revision: str | None = None


def whole_key(key: str) -> str:
    """That of the list or the dict which has the source, if any."""
    return re.split(r"\.\d|\[", key)[0]


def is_held_out(key: str) -> bool:
    return whole_key(key) in ("data.eval", "eval_dataset")


@dataclass(frozen=True)
class Reading:
    """How to read a source."""

    key: str  # a `DataSource`'s
    expected: Collection[str] = ()  # the lower-case column names that a header is likely to hold
    undecoded: Collection[str] = ()  # the lower-case names of those whose pictures are wanted as their files
    revision: str | None = None
    encoding: str | None = None
    held_out: Sequence[str] = ()  # the paths of the held-out sets, whose rows are to be left out
    is_glance: bool = False  # only the first few rows are wanted
    # The run was begun by the first release, which left no row out, and its place in the rows must hold.
    # It also took no column for pictures.
    keeps_every_row: bool = False


@dataclass(frozen=True)
class Table:
    """The records of one file or dataset, as written."""

    name: str
    unit: str  # what the numbers count: "line" or "row" from 1, "index" from 0
    records: Iterable[tuple[int, Any]]
    is_json: bool  # whether JSON can hold every value
    revision: str | None = None  # the commit of a hub dataset
    arrow: Any = None  # the Parquet file or the Dataset whose values were converted to make the records
    folder: Path | None = None  # where its pictures' paths start; None: the current one


def depth(value: Any) -> int:
    if not isinstance(value, dict | list | tuple):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


def quoted(names: Iterable[Any]) -> str:
    return ", ".join(f'"{name}"' for name in names) or "none"


def excerpt(value: Any) -> str:
    text = "null" if value is None else repr(value)
    return text if len(text) <= 60 else f"{text[:60]}..."
