"""From what a config or a caller names to the tables that hold its rows."""

import glob
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from syncline.config.paths import hub_dataset
from syncline.data.arrow import read_dataset, read_parquet
from syncline.data.csv_files import read_csv
from syncline.data.hub import read_hub, revision_key
from syncline.data.json_files import read_json
from syncline.data.sizes import check_files
from syncline.data.table import Table, quoted
from syncline.errors import InputError

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


def read_tables(source: Source, key: str, expected: Collection[str], revision: str | None) -> Iterator[Table]:
    """`expected` has the lower-case column names that a header is likely to hold."""
    hub = hub_dataset(os.fspath(source), Path.cwd()) if isinstance(source, str | os.PathLike) else None
    if hub:
        yield read_hub(hub, key, revision)
    elif revision is not None:
        raise InputError(f"{revision_key(key)} has no effect, as {key} is not on the hub. Remove it.")
    elif not isinstance(source, str | os.PathLike):
        yield _in_memory(source, key)
    else:
        files = _files(Path(os.path.expanduser(source)), key)
        check_files(files)
        for path, name in files:
            yield _read_file(path, name, key, expected)


def _in_memory(rows: Any, key: str) -> Table:
    datasets = sys.modules.get("datasets")  # whoever passes a Dataset has imported it
    if datasets and isinstance(rows, datasets.Dataset | datasets.IterableDataset):
        return read_dataset(rows, key)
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


def _files(path: Path, key: str) -> list[tuple[Path, str]]:
    """The files of a path or a glob, each with the short name that messages give it."""
    if os.path.isdir(path):
        raise InputError(
            f"{key}={path} is a folder. Name a file in it, or a glob such as {path / '*.jsonl'}."
        )
    if os.path.exists(path):
        return [(path, path.name)]
    # Only what lies below the deepest real folder is a pattern: "runs [old]" above it is a name.
    folder = next(parent for parent in path.parents if os.path.isdir(parent))
    names = sorted(glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True))
    if files := [(folder / name, name) for name in names if not os.path.isdir(folder / name)]:
        return files
    similar = get_close_matches(path.name, glob.glob("*", root_dir=path.parent), n=1)
    fix = f"Did you mean {similar[0]}?" if similar else "Name a file, a glob, or a hub dataset as owner/name."
    raise InputError(f"{key}: no file matches {path}. {fix}")


def _read_file(path: Path, name: str, key: str, expected: Collection[str]) -> Table:
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return read_json(path, name, expected)
        case ".csv" | ".tsv":
            return read_csv(path, name, expected)
        case ".parquet":
            return read_parquet(path, name)
    raise InputError(
        f"{key}: can't tell how to read {name}. Save it as .jsonl, .json, .csv, .tsv or .parquet."
    )
