"""Refuses data of absurd size before it is unpacked."""

import bz2
import gzip
import lzma
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from syncline.data.mapped import MOVE_IT, scratch_folder, scratch_room
from syncline.data.sources.files import TEXT_SUFFIXES
from syncline.data.table import MAX_ROW_BYTES, TOO_BIG
from syncline.errors import InputError

MAX_LINE_BYTES = 2**30  # for JSON with all its rows on one line
# Packed files may unpack to the greater of these two: so many bytes, and so many times their size.
FREE_UNPACKED_BYTES, MAX_RATIO = 2**30, 500
# The part that rows and values may take, as they are far slower to make than text.
FREE_OBJECT_BYTES = 256 * 2**20
ROW_BYTES, LEVEL_BYTES = 100, 16  # beside the data: for a row, and for each level of a value's nesting
BATCH_ROWS = 1024
_BLOCK_BYTES, _BATCH_BYTES = 2**20, 2**28
_UNPACKERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class _Gauge:
    """Adds up what the files of one source unpack to. With `keeps_all`, every row is to be held."""

    def __init__(self, stored_bytes: int, keeps_all: bool) -> None:
        self.row_limit = MAX_ROW_BYTES if keeps_all else math.inf
        self._room = scratch_room() if keeps_all else math.inf
        self._stored_bytes, self._total, self._objects = stored_bytes, 0, 0

    def add(self, size: int, name: str) -> None:
        self._total += size
        self._check(self._total, FREE_UNPACKED_BYTES, f"{name}: the data unpacks")
        _check_fits(self._total, self._room, name)

    def add_objects(self, size: int, name: str) -> None:
        self._objects += size
        self._check(self._objects, FREE_OBJECT_BYTES, f"{name}: the data has so many values that it unpacks")
        self.add(size, name)

    def _check(self, size: int, free: int, subject: str) -> None:
        if size > (limit := max(free, MAX_RATIO * self._stored_bytes)):
            raise InputError(
                f"{subject} to over {limit >> 20:,} MiB, the limit for {self._stored_bytes:,} bytes of files. "
                "If it is meant to, save it as plain JSON Lines."
            )


def _check_fits(size: int, room: float, name: str) -> None:
    if size > room:
        raise InputError(
            f"{name}: the data takes over {room / 2**20:,.0f} MiB, the limit, which is the room in "
            f"{scratch_folder()}. {MOVE_IT}"
        )


def check_files(files: Sequence[tuple[Path, str]], *, keeps_all: bool = True) -> None:
    """Each has its path, and its name for messages. Without `keeps_all`, only a split or a slice is kept."""
    files = [(path, name) for path, name in files if os.access(path, os.R_OK) and not path.is_fifo()]
    gauge = _Gauge(sum(path.stat().st_size for path, _ in files), keeps_all)
    for path, name in files:
        suffix = Path(name).suffix.lower()
        if suffix == ".parquet":
            with arrow_faults(name):
                _check_parquet(path, name, gauge)
        elif suffix == ".arrow":
            with arrow_faults(name):
                for batch in arrow_batches(path):
                    gauge.add_objects(len(batch) * ROW_BYTES, name)
                    gauge.add(_least_json_bytes(batch), name)
        elif suffix in (*TEXT_SUFFIXES, ".txt", *_UNPACKERS):
            with path.open("rb") as stored, unpacked(stored, name) as file:
                _check_text(file, name, gauge)
        elif not keeps_all:
            import fsspec

            if compression := fsspec.utils.infer_compression(name):
                with fsspec.open(path, compression=compression) as file:
                    _check_text(file, name, gauge)


def _check_text(file: IO[bytes], name: str, gauge: _Gauge) -> None:
    """Looks for a long stretch in which no row starts. The readers hold rows to the exact limit."""
    line, in_line, in_row, is_json = 1, 0, 0, "json" in "".join(Path(name).suffixes[-2:]).lower()
    while block := file.read(_BLOCK_BYTES):
        line += block.count(b"\n")
        in_line = 0 if b"\n" in block or b"\r" in block else in_line + len(block)
        in_row = (0 if b"{" in block else in_row + len(block)) if is_json else in_line
        if in_row > 4 * gauge.row_limit:  # in UTF-32, a row is four times its size
            raise InputError(f"{name}, line {line}: {TOO_BIG}")
        if in_line > MAX_LINE_BYTES:
            raise InputError(f"{name}, line {line}: the line is over 1 GiB, the limit. Write one row a line.")
        gauge.add(len(block), name)


@contextmanager
def unpacked(file: IO[bytes], name: str) -> Iterator[IO[bytes]]:
    unpack = _UNPACKERS.get(Path(name).suffix.lower())
    try:
        yield unpack(file) if unpack else file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{name}: can't be read ({error}). Export or download it again.") from None


@contextmanager
def arrow_faults(name: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        kind = "Arrow" if name.lower().endswith(".arrow") else "Parquet"
        raise InputError(
            f"{name}: not a readable {kind} file ({error}). Export or download it again."
        ) from None


def open_parquet(path: Path, **options: Any) -> Any:
    """By default pyarrow reads a row group at once, which may be the whole file."""
    import pyarrow.parquet

    # The reader keeps the pool that it is made with, and the default one holds on to tens of freed megabytes.
    usual = pyarrow.default_memory_pool()
    pyarrow.set_memory_pool(pyarrow.system_memory_pool())
    try:
        return pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False, **options)
    finally:
        pyarrow.set_memory_pool(usual)


def arrow_batches(path: Path) -> Iterator[Any]:
    """Of a file in Arrow's stream format, which `datasets` writes, or in its file format."""
    import pyarrow.ipc

    with pyarrow.memory_map(str(path)) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)  # Arrow trusts a file's offsets, and would crash on damaged ones
            for start in range(0, len(batch), BATCH_ROWS):
                yield batch.slice(start, BATCH_ROWS)


def _check_parquet(path: Path, name: str, gauge: _Gauge) -> None:
    import pyarrow.parquet

    metadata, widest = pyarrow.parquet.read_metadata(path), 0
    # The columns that store a text once, however often it comes. Arrow can read only the first kind that way.
    coded: set[str] = set()
    expanded: set[str] = set()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        gauge.add_objects(group.num_rows * ROW_BYTES, name)
        for index in range(group.num_columns):
            chunk, column = group.column(index), metadata.schema.column(index)
            if chunk.total_uncompressed_size > max(1, group.num_rows) * gauge.row_limit:
                raise InputError(f'{name}, column "{column.path}": {TOO_BIG.replace("the row", "a row")}')
            levels = [level for level in column.path.split(".") if level not in ("element", "item")]
            value_bytes = sum(LEVEL_BYTES + len(level) for level in levels or [""])
            gauge.add_objects(chunk.num_values * value_bytes, name)
            gauge.add(chunk.total_uncompressed_size + chunk.num_values * max(0, column.length), name)
            encodings = " ".join(chunk.encodings) if chunk.physical_type == "BYTE_ARRAY" else ""
            is_coded = "DICTIONARY" in encodings
            if "DELTA_BYTE_ARRAY" in encodings or (is_coded and column.logical_type.type == "JSON"):
                expanded.add(column.path)
                row_bytes = chunk.total_uncompressed_size * chunk.num_values // max(1, group.num_rows)
                widest = max(widest, row_bytes)
            elif is_coded:
                coded.add(column.path)
    # Only reading tells their size. No text is longer than its chunk, which bounds a batch.
    rows = max(1, min(BATCH_ROWS, _BATCH_BYTES // (widest + 1)))
    with open_parquet(path, read_dictionary=list(coded - expanded)) as file:
        for column in sorted(coded | expanded):
            _measure_column(file, column, rows, name, gauge)
            pyarrow.system_memory_pool().release_unused()


def _measure_column(file: Any, column: str, rows: int, name: str, gauge: _Gauge) -> None:
    end = 1
    for number in range(file.num_row_groups):  # a nested column can't span two dictionaries
        start, end, first_bytes = end, end + file.metadata.row_group(number).num_rows, None
        for batch in file.iter_batches(rows, row_groups=[number], columns=[column], use_threads=False):
            gauge.add(size := _least_json_bytes(batch), name)
            if size > gauge.row_limit and (big := _first_big_row([batch])) is not None:
                raise InputError(f"{name}, row {start + big}: {TOO_BIG}")
            start += len(batch)
            # It grows once the writer has given up on it: the rest is stored as it is, and counted already.
            first_bytes = _dictionary_bytes(batch.column(0)) if first_bytes is None else first_bytes
            if _dictionary_bytes(batch.column(0)) > first_bytes:
                break


def _dictionary_bytes(array: Any) -> int:
    """Of an array with one leaf."""
    while hasattr(array, "values") or hasattr(array, "field"):
        array = array.values if hasattr(array, "values") else array.field(0)
    return int(array.dictionary.nbytes) if hasattr(array, "dictionary") else 0


def _least_json_bytes(array: Any) -> int:
    """Of an Arrow array, batch or table. Python's copy is at most a few dozen times that."""
    import pyarrow.compute
    from pyarrow import types

    if hasattr(array, "columns") or hasattr(array, "chunks"):
        return sum(map(_least_json_bytes, array.columns if hasattr(array, "columns") else array.chunks))
    if hasattr(array, "storage"):  # of an extension type
        return _least_json_bytes(array.storage)
    kind, count = array.type, len(array)
    if types.is_struct(kind):
        members = array.flatten()
        keys = [len(f'"{key.name}":') for key in kind]
        sizes = (key * (count - each.null_count) for key, each in zip(keys, members, strict=True))
        return count + sum(sizes) + sum(map(_least_json_bytes, members))
    if types.is_map(kind):  # which has no `flatten`
        first, last = (array.offsets[at].as_py() for at in (0, -1)) if count else (0, 0)
        return count + sum(_least_json_bytes(part[first:last]) for part in (array.keys, array.items))
    if types.is_nested(kind):
        return count + (0 if types.is_union(kind) else _least_json_bytes(array.flatten()))
    values = array.dictionary if types.is_dictionary(kind) else array
    if not any(word in str(values.type) for word in ("string", "binary")) or "view" in str(values.type):
        return count
    lengths = pyarrow.compute.binary_length(values)
    total = pyarrow.compute.sum(lengths if values is array else lengths.take(array.indices))
    return count + (total.as_py() or 0)


def pieces(batch: Any) -> Iterator[tuple[Any, bool]]:
    """Slices of an Arrow batch that are safe to copy into Python, but for those marked: one row over the limit."""
    is_big, half = _least_json_bytes(batch) > MAX_ROW_BYTES, len(batch) // 2
    if is_big and half:
        yield from pieces(batch.slice(0, half))
        yield from pieces(batch.slice(half))
    else:
        yield batch, is_big


def check_dataset(dataset: Any, name: str) -> None:
    """`dataset` is a `datasets.Dataset`, whose table may be on disk."""
    table = dataset.data.table
    size = len(dataset) * (ROW_BYTES + table.nbytes // max(1, len(table)))
    _check_fits(size, scratch_room(), name)
    # The table is quick to search, but also has the rows that `filter` and `select` left out.
    if _first_big_row(table.to_batches()) is not None:
        index = _first_big_row(dataset.with_format("arrow").iter(batch_size=64))
        if index is not None:
            raise InputError(f"{name}, index {index}: {TOO_BIG}")


def _first_big_row(batches: Iterable[Any]) -> int | None:
    start = 0
    for batch in batches:
        for piece, is_big in pieces(batch):
            if is_big:
                return start
            start += len(piece)
    return None
