"""Parquet and Arrow files, and `datasets`, with their values as they were before Arrow stored them."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import copy, deepcopy
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from syncline.data.sources.sizes import (
    BATCH_ROWS,
    arrow_batches,
    arrow_faults,
    check_dataset,
    open_parquet,
    pieces,
)
from syncline.data.table import TOO_BIG, Reading, Row, Table
from syncline.errors import InputError

# What `_restored` must do to the values of a type; None if nothing.
Shape = tuple[str, Any] | None
_UNKNOWN: Shape = ("unknown", None)
_BATCH_BYTES, _PICTURE_ROWS = 2**26, 16  # for rows that hold pictures


def read_parquet(path: Path, name: str) -> Table:
    def batches() -> Iterator[Any]:
        import pyarrow

        with open_parquet(path) as file:
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
            widest = max((each.total_byte_size // max(1, each.num_rows) for each in groups), default=0)
            for batch in file.iter_batches(_batch_rows(widest), use_threads=False):
                yield batch
                pyarrow.default_memory_pool().release_unused()  # which the file's pages come from
        pyarrow.system_memory_pool().release_unused()

    return Table(name, "row", enumerate(_rows(batches(), name), 1), is_json=False, arrow=path)


def read_arrow(path: Path, name: str) -> Table:
    return Table(name, "row", enumerate(_rows(arrow_batches(path), name), 1), is_json=False)


def read_dataset(dataset: Any, name: str, reading: Reading, home: str | None = None) -> Table:
    """`dataset` is a `datasets.Dataset` or a finite `IterableDataset`. `home` begins the URLs of its own files."""
    kind = getattr(dataset, "format", {}).get("type")
    if hasattr(dataset, "data") and kind != "custom":  # a transform makes other rows
        check_dataset(dataset, name)
    if kind not in (None, "custom"):
        dataset = dataset.with_format(None)  # Python values, not tensors
    read, size = dataset, BATCH_ROWS
    if _media(dataset.features):
        size = _PICTURE_ROWS
        # A transform is written for decoded ones, and the first release's rewards got those.
        decodes = kind == "custom" or reading.keeps_every_row
        read = deepcopy(dataset) if kind == "custom" else dataset.with_format(None)  # with its own features
        for column, feature in read.info.features.items():
            for each in _media(feature):
                is_picture = type(each).__name__ == "Image"  # sound, video and the like need other packages
                as_file = not decodes and (not is_picture or column.strip().lower() in reading.undecoded)
                each.decode_example = partial(_decoded, copy(each), as_file, home)
    return Table(name, "index", enumerate(_dataset_rows(read, size)), is_json=False, arrow=dataset)


def _decoded(feature: Any, as_file: bool, home: str | None, value: Any, **options: Any) -> Any:
    """In place of `decode_example`, which fetches any URL."""
    if isinstance(value, dict) and value.get("bytes") is None and "://" in (path := value.get("path") or ""):
        as_file = not (home and re.fullmatch(rf"(zip://[^:]*::)?{re.escape(home)}[^:]*", path, re.I))
    return value if as_file else feature.decode_example(value, **options)


def _media(feature: Any) -> list[Any]:
    """Each feature in it whose values are files, such as `datasets.Image` and `datasets.Audio`."""
    if isinstance(feature, dict | list):
        return [*chain.from_iterable(map(_media, feature.values() if isinstance(feature, dict) else feature))]
    if hasattr(feature, "feature"):
        return _media(feature.feature)
    is_file = hasattr(feature, "decode_example") and "path" in getattr(feature.pa_type, "names", ())
    return [feature] if is_file else []


def _batch_rows(row_bytes: int) -> int:
    return max(1, min(BATCH_ROWS, _BATCH_BYTES // max(1, row_bytes)))


def _dataset_rows(dataset: Any, batch_rows: int) -> Iterator[Row]:
    schema = dataset.features.arrow_schema if dataset.features else ()
    shapes = {column.name: _shape(column.type, "decoded") for column in schema}
    for batch in dataset.iter(batch_size=batch_rows):
        columns = [
            [_restored(value, shape) for value in values] if (shape := shapes.get(name, _UNKNOWN)) else values
            for name, values in batch.items()
        ]
        for values in zip(*columns, strict=True):
            yield dict(zip(batch, values, strict=True))


def _rows(batches: Iterable[Any], name: str) -> Iterator[Row]:
    start = 1
    with arrow_faults(name):
        for batch, is_big in chain.from_iterable(map(pieces, batches)):
            if twice := [column for column, count in Counter(batch.schema.names).items() if count > 1]:
                raise InputError(f'{name}: two columns are named "{twice[0]}". Rename one.')
            if is_big:
                raise InputError(f"{name}, row {start}: {TOO_BIG}")
            start += len(batch)
            odd = {each.name: _shape(each.type) for each in batch.schema if not _is_plain(batch[each.name])}
            for row in batch.to_pylist():
                for column, shape in odd.items():
                    row[column] = _restored(row[column], shape)
                yield row


def _shape(kind: Any, json_is: str = "json") -> Shape:
    """A Dataset gives its JSON values "decoded"."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":  # how `datasets` stores mixed objects
        return json_is, None
    if hasattr(kind, "storage_type"):
        return _shape(kind.storage_type, json_is)
    if types.is_dictionary(kind):
        return _shape(kind.value_type, json_is)
    if types.is_float32(kind) or types.is_float16(kind):
        return "float", np.float32 if types.is_float32(kind) else np.float16
    if types.is_struct(kind):
        return "struct", {member.name: _shape(member.type, json_is) for member in kind}
    if types.is_map(kind):
        return "map", _shape(kind.item_type, json_is)
    if hasattr(kind, "value_type") and (item := _shape(kind.value_type, json_is)):
        return "list", item
    return None


def _is_plain(array: Any) -> bool:
    """Whether `_restored` would leave every value as it is, which Arrow tells far sooner than Python."""
    from pyarrow import types

    if types.is_struct(array.type):
        return all(not member.null_count and _is_plain(member) for member in array.flatten())
    if types.is_list(array.type) or types.is_large_list(array.type):
        return _is_plain(array.flatten())
    return _shape(array.type) is None


def _restored(value: Any, shape: Shape) -> Any:
    """A Dataset's transform may have made the value another kind than its column's."""
    if value is None or shape is None:
        return value
    kind, inner = shape
    if kind == "json":
        return json.loads(value)
    if kind == "decoded":
        return value
    if kind == "map":
        return {name: _restored(item, inner) for name, item in value}
    if isinstance(value, dict):  # Arrow gives each object the keys of all the others, as nulls
        members = inner if kind == "struct" else {}
        return {k: _restored(item, members.get(k, _UNKNOWN)) for k, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_restored(item, inner if kind == "list" else _UNKNOWN) for item in value]
    if kind == "float" and isinstance(value, float | np.floating):
        return _as_written(float(value), inner)
    return value


def _as_written(value: float, narrow: Any) -> float:
    """The shortest decimal that is stored as this float32 or float16: 0.1, and not 0.10000000149."""
    if value.is_integer() and abs(value) < 2**53:  # 2**30 is not 1.0737418e9
        return value
    stored = narrow(value)
    return float(str(stored)) if float(stored) == value else value
