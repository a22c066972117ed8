"""From what a config or a caller names to the tables that hold its rows."""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

from syncline.config.paths import hub_dataset
from syncline.config.text import unreadable
from syncline.data.mapped import ScratchFile
from syncline.data.sources.arrow import read_arrow, read_dataset, read_parquet
from syncline.data.sources.csv_files import read_csv
from syncline.data.sources.files import JSON_SUFFIXES, TEXT_SUFFIXES, Part, find_parts, leave_out
from syncline.data.sources.hub import read_hub, revision_key
from syncline.data.sources.json_files import read_json
from syncline.data.sources.sizes import check_files, unpacked
from syncline.data.sources.text_files import TextFile
from syncline.data.table import MAX_ROW_BYTES, Reading, Table, quoted
from syncline.errors import InputError

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_PICTURE_NAME = re.compile(r"\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|heic|avif)\b", re.I)


def read_tables(source: Source, reading: Reading) -> Iterator[Table]:
    """Each table's records can be read until the next table is asked for."""
    key = reading.key
    hub = hub_dataset(os.fspath(source), Path.cwd()) if isinstance(source, str | os.PathLike) else None
    if hub:
        yield read_hub(hub, reading)
    elif reading.revision is not None:
        raise InputError(f"{revision_key(key)} has no effect, as {key} is not on the hub. Remove it.")
    elif not isinstance(source, str | os.PathLike):
        yield _in_memory(source, reading)
    else:
        parts = _not_held_out(os.fspath(source), reading)
        _check_sizes(parts, reading)
        for part in parts:
            with _opened(part, reading) as table:
                if not part.is_whole:
                    table = replace(table, records=islice(table.records, part.start, part.stop), arrow=None)
                if part.path.stem == "metadata" and not reading.keeps_every_row:
                    table = replace(table, records=((at, _with_image(row)) for at, row in table.records))
                yield replace(table, folder=part.path.absolute().parent if part.path.is_file() else None)


def _with_image(row: Any) -> Any:
    """A row of an image folder's metadata file, with the column that `datasets` would give it."""
    if isinstance(row, dict) and row.keys().isdisjoint(("image", "images")):
        for name, column in {"file_name": "image", "file_names": "images"}.items():
            if _PICTURE_NAME.search(str(row.get(name))):
                return row | {column: row[name]}
    return row


def has_text_files(source: str, reading: Reading) -> bool:
    return any(part.suffix in TEXT_SUFFIXES for part in _parts(source, reading))


def _parts(source: str, reading: Reading) -> list[Part]:
    if hub_dataset(source, Path.cwd()):
        return []
    return find_parts(source, reading.key, partial(_count_rows, reading=reading))


def _not_held_out(source: str, reading: Reading) -> list[Part]:
    parts = _parts(source, reading)
    for held_out in reading.held_out:
        others = []
        with suppress(InputError):  # whoever reads data.eval reports it
            others = _parts(held_out, replace(reading, key="data.eval"))
        parts = leave_out(parts, others, source, held_out, reading)
    return parts


def _check_sizes(parts: list[Part], reading: Reading) -> None:
    files = {part.path: part.name for part in parts}
    if reading.is_glance:  # to measure a file is to read it all
        files = {p: name for p, name in files.items() if p.exists() and p.stat().st_size < MAX_ROW_BYTES}
    check_files(list(files.items()), keeps_all=all(part.is_whole for part in parts))


def _count_rows(part: Part, reading: Reading) -> int:
    if part.suffix == ".parquet":
        with suppress(OSError, ValueError):  # its reader says what is wrong
            import pyarrow.parquet

            return int(pyarrow.parquet.read_metadata(part.path).num_rows)
    check_files([(part.path, part.name)], keeps_all=False)
    with _opened(part, reading) as table:
        return sum(1 for _ in table.records)


@contextmanager
def _opened(part: Part, reading: Reading) -> Iterator[Table]:
    if part.suffix in TEXT_SUFFIXES:
        with _seekable(part) as file:
            text = TextFile(file, part.name, part.encoding or reading.encoding)
            if part.suffix in JSON_SUFFIXES:
                yield read_json(text, reading.expected)
            else:
                usual = "\t,;|" if part.suffix == ".tsv" else ",;\t|"
                yield read_csv(text, reading, part.separator or usual)
    elif part.suffix in (".parquet", ".arrow") and not part.is_compressed:
        yield (read_parquet if part.suffix == ".parquet" else read_arrow)(part.path, part.name)
    else:
        raise InputError(
            f"{reading.key}: can't tell how to read {part.name}. "
            "Save it as .jsonl, .json, .csv, .tsv, .parquet or .arrow."
        )


@contextmanager
def _seekable(part: Part) -> Iterator[IO[bytes]]:
    """The readers go back to the start, so a pipe or a compressed file is copied first."""
    with ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(part.path.open("rb"))
        except OSError as error:
            raise unreadable(part.path, part.name, error) from None
        if part.is_compressed or not file.seekable():
            copy = stack.enter_context(ScratchFile())
            with unpacked(file, part.name) as plain:
                shutil.copyfileobj(plain, copy)
            file = copy.file
        yield file


def _in_memory(rows: Any, reading: Reading) -> Table:
    key = reading.key
    datasets = sys.modules.get("datasets")  # whoever passes a Dataset has imported it
    if datasets and isinstance(rows, datasets.Dataset | datasets.IterableDataset):
        return read_dataset(rows, key, reading)
    if isinstance(rows, Mapping):
        raise InputError(
            f"{key} is a mapping with the keys {quoted(rows)}. Pass a list of rows, or a dataset's split."
        )
    if not isinstance(rows, Iterable) or hasattr(rows, "columns"):
        raise InputError(
            f"{key} is of type {type(rows).__name__}. Pass a list of dicts or a datasets.Dataset; "
            'for a DataFrame, pass frame.to_dict("records").'
        )
    return Table(key, "index", enumerate(rows), is_json=False)
