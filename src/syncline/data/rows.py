"""A dataset in memory-mapped Arrow: rows with standard names and shapes, each of which knows where it came from."""

import os
import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from syncline.data.first_release import fingerprint
from syncline.data.forms.columns import TEXT_COLUMNS, Renamer
from syncline.data.forms.pictures import PICTURE_COLUMNS, check_column
from syncline.data.forms.standard import standard_row
from syncline.data.mapped import mapped_rows
from syncline.data.packing import pack, unpack
from syncline.data.sources.reading import Source, read_tables
from syncline.data.stored_pictures import PictureReader, Stored, with_loaded
from syncline.data.table import (
    MAX_TEXT_BYTES,
    TOO_DEEP,
    DataSource,
    Reading,
    Row,
    RowError,
    Table,
    is_held_out,
    quoted,
)
from syncline.errors import InputError
from syncline.pictures import Picture


class Rows:
    """Each row is packed as one value, as Arrow's own objects would lose the order of keys, nulls and mixed types.

    Each reader gets its own copy of a row. A forked process shares the mapping, and a pickle holds the rows.
    """

    def __init__(self, source: DataSource, first_release_fingerprint: Callable[[], str]) -> None:
        # Without what a pickle of the rows might not hold.
        self.key, self.source = source.key, replace(source, origin=None, rewards=None)
        # The entries of data.columns that no row has. One source of a list may do without them.
        self.unmatched: dict[str, InputError] = {}
        # What that release's checkpoints hold in place of `digests`. It reads the source again.
        self.first_release_fingerprint = first_release_fingerprint
        self.column_names: set[str] = set()
        self.revision: str | None = None  # the commit that was read, if they are from the hub
        self.large: list[int] = []  # the rows that may have more text than can be tokenised
        self.has_pictures = False
        self.scored_by: set[str] | None = None  # the names of its rewards, where those are known
        self.reads_ids = True  # False in a run that the first release began, which read only text
        self._batch: Any = None  # of `mapped_rows`
        self._table_starts: list[int] = []
        self._table_labels: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"first_release_fingerprint": None}  # the source may be a generator

    def __len__(self) -> int:
        return len(self._batch)

    def __getitem__(self, index: int) -> Row:
        return unpack(self._batch.column(0)[index].as_py())

    def loaded(self, index: int, load: Callable[[Stored], Picture] = Stored.load) -> Row:
        """The row with a `Picture` for each that is `Stored`. Raises RowError."""
        return with_loaded(self[index], load) if self.has_pictures else self[index]

    def __iter__(self) -> Iterator[Row]:
        return map(unpack, self._packed())

    @property
    def digests(self) -> np.ndarray:
        """A uint64 for each row: the same in any file or format, and in any order of keys the model can't see."""
        return np.frombuffer(self._batch["digest"].buffers()[1], np.uint64, len(self))

    def matching(self, pattern: str) -> Iterator[int]:
        """The rows that hold a match as they are packed, where a quote or a line break may be escaped."""
        search = re.compile(pattern.encode()).search
        return (index for index, packed in enumerate(self._packed()) if search(packed))

    def place(self, index: int) -> str:
        """Where a person finds the row, such as "train.jsonl, line 412"."""
        table = bisect_right(self._table_starts, index) - 1
        return f"{self._table_labels[table]} {self._batch['number'][index].as_py()}"

    def fault(self, index: int, error: RowError) -> InputError:
        return InputError(f"{self.place(index)}: {error}")

    def _packed(self) -> Iterator[bytes]:
        """Several times as fast as through Arrow's scalars."""
        _, offsets, data = self._batch["packed"].buffers()
        view = memoryview(data)
        for start, end in pairwise(memoryview(offsets).cast("q")):
            yield view[start:end].tobytes()

    def _pack(
        self, tables: Iterator[Table], standard: Callable[[Any], Row], pictures: PictureReader
    ) -> Iterator[tuple[bytes, int, int]]:
        """Each row, its digest and its number in its table."""
        count = 0
        for table in tables:
            label = f"{table.name}, {table.unit}"
            self._table_starts.append(count)
            self._table_labels.append(label)
            self.revision = table.revision
            pictures.folder = table.folder
            for number, record in table.records:
                try:
                    row = standard(record)
                    packed, digest, json_bytes = pack(row, table.is_json and not pictures.has_read)
                except RowError as error:
                    raise InputError(f"{label} {number}: {error}") from None
                except RecursionError:
                    raise InputError(f"{label} {number}: {TOO_DEEP}") from None
                if json_bytes > MAX_TEXT_BYTES:
                    self.large.append(count)
                self.column_names.update(row)
                count += 1
                yield packed, digest, number


def load_rows(
    source: Source,
    columns: Mapping[str, str],
    key: str | DataSource,
    *,
    chat: bool | None = None,
    first: int | None = None,
    as_written: bool = False,
    **options: Any,
) -> Rows:
    """Read a file, a glob, a folder, a hub dataset or rows in memory, or only the `first` few rows of it.

    `columns` maps our names to the source's. `options` are fields of `Reading`. With `as_written`, the rows keep
    the source's names and forms, and aren't checked.
    """
    entry = DataSource(key, key) if isinstance(key, str) else key
    key = entry.key
    rename = Renamer(columns)
    reading = Reading(
        key,
        rename.expected,
        rename.sources((*PICTURE_COLUMNS, *TEXT_COLUMNS, "conversations")),
        is_glance=first is not None,
        **options,
    )

    def read_again(expected: Collection[str]) -> Iterator[Table]:
        held_out = () if reading.keeps_every_row else reading.held_out
        return read_tables(source, replace(reading, expected=expected, held_out=held_out))

    rows = Rows(entry, partial(fingerprint, read_again, columns, bool(chat)))
    name = f"{key}={os.fspath(source)}" if isinstance(source, str | os.PathLike) else key
    pictures = PictureReader(reads_columns=not reading.keeps_every_row)
    standard = dict if as_written else partial(standard_row, rename=rename, chat=chat, pictures=pictures)
    try:
        rows._batch = mapped_rows(islice(rows._pack(read_tables(source, reading), standard, pictures), first))
    except MemoryError:
        raise InputError(
            f"{name} takes more memory than this process may have, the limit. Use less."
        ) from None
    if not rows:
        raise InputError(f"{name} has no rows. Add some, or name other data.")
    if len(rows) != first and not as_written:  # or a later row may have the column
        _check_mapping(rename, rows, name)
    rows.has_pictures, rows.reads_ids = pictures.has_read, not reading.keeps_every_row
    for column in sorted(pictures.columns & pictures.other_columns):
        for index, row in enumerate(rows):
            try:
                check_column(row, column)
            except RowError as error:
                raise rows.fault(index, error) from None
    return rows


def _check_mapping(rename: Renamer, rows: Rows, name: str) -> None:
    for new, old in rename.unmatched.items():
        is_own = new in rows.source.columns
        if new in rows.column_names and is_held_out(rows.key) and not is_own:
            continue  # one mapping serves both sets, and this one already has our name
        key = rows.key if is_own else "data"
        fix = "Name one of those."
        if new in rows.column_names and old in (*TEXT_COLUMNS, "answer"):
            fix = f"The name in the data goes on the right: {key}.columns.{old}={new}."
        rows.unmatched[new] = InputError(
            f'{key}.columns.{new}={old}, but {name} has no "{old}" column; '
            f"found {quoted(rename.written)}. {fix}"
        )
        if is_own or not rows.source.is_listed:
            raise rows.unmatched[new]
