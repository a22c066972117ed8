"""The files that hold a source's rows: a path, a glob, or a folder as `datasets` saves or downloads one."""

import codecs
import glob
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from syncline.config.paths import dataset_folder, hub_dataset
from syncline.data.table import Reading, is_held_out, quoted
from syncline.errors import InputError

logger = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv")
COMPRESSIONS = (".gz", ".bz2", ".xz")
_SUFFIXES = [*TEXT_SUFFIXES, ".parquet", ".arrow", *COMPRESSIONS]
END = 2**62
# Of an entry in a README's `configs`: those that change nothing in how its files are read.
_PLAIN_KEYS = ("config_name", "data_files", "data_dir", "default", "description", "version")


@dataclass(frozen=True)
class Part:
    """A file's rows from `start` up to `stop`."""

    path: Path
    name: str  # short, for messages
    start: int = 0
    stop: int = END
    # As a dataset's README gives them.
    separator: str | None = None
    encoding: str | None = None

    @property
    def is_whole(self) -> bool:
        return (self.start, self.stop) == (0, END)

    @property
    def is_compressed(self) -> bool:
        return self.path.suffix.lower() in COMPRESSIONS

    @property
    def suffix(self) -> str:
        return (self.path.with_suffix("") if self.is_compressed else self.path).suffix.lower()


def find_parts(source: str, key: str, count_rows: Callable[[Part], int]) -> list[Part]:
    """Rows are only counted for a slice, such as FOLDER@train[:10%]."""
    source = os.path.expanduser(source)
    named = dataset_folder(source, Path.cwd())
    if named is None:
        return _files(Path(source), key)
    folder = Path(named["name"]).resolve()
    try:
        parts, is_split = _splits(folder, named["subset"])
    except Exception as error:  # a README, its patterns and the JSON files each raise their own kinds
        raise InputError(
            f"{key}={source} did not load as a dataset's folder: {str(error).strip()}\n"
            f"To read its files as they are, name one, or a glob such as {Path(named['name'], '*.jsonl')}."
        ) from None
    asked = named["split"] or (default_split(parts, key, source) if is_split else "train")
    try:
        chosen = parts[asked] if asked in parts else sliced(parts, asked, count_rows)
    except ValueError as error:
        raise InputError(f"{key}={source}: {error}") from None
    # They may be copies of each other, or one may be no data at all.
    if len(kinds := {part.suffix: part.name for part in chosen}) > 1:
        raise InputError(
            f"{key}={source} has files of several formats: {quoted(kinds.values())}. "
            f"Name those to read by a glob, such as {Path(named['name'], '*' + chosen[0].suffix)}."
        )
    return chosen


def default_split(splits: Collection[str], key: str, source: str) -> str:
    wanted = ("test", "validation") if is_held_out(key) else ("train",)
    if split := next((option for option in wanted if option in splits), None):
        return split
    raise InputError(
        f"{key}={source} has no {' or '.join(wanted)} split; it has {', '.join(splits)}. "
        f"Choose one with {key}={source}@SPLIT."
    )


def _files(path: Path, key: str) -> list[Part]:
    if os.path.exists(path):
        return [Part(path, path.name)]
    # Only what lies below the deepest real folder is a pattern: "runs [old]" above it is a name.
    folder = next(parent for parent in path.parents if os.path.isdir(parent))
    names = sorted(glob.glob(str(path.relative_to(folder)), root_dir=folder, recursive=True))
    if files := [Part(folder / name, name) for name in names if not os.path.isdir(folder / name)]:
        return files
    similar = get_close_matches(path.name, glob.glob("*", root_dir=path.parent), n=1)
    fix = "Name a file, a glob, a folder, or a hub dataset as owner/name."
    raise InputError(f"{key}: no file matches {path}. {f'Did you mean {similar[0]}?' if similar else fix}")


def _splits(folder: Path, subset: str | None) -> tuple[dict[str, list[Part]], bool]:
    """The files of each split, and whether the folder names its splits. If not, all is called train."""

    def parts(files: Mapping[str, Any], **options: str) -> dict[str, list[Part]]:
        return {
            str(split): [Part(Path(path), os.path.relpath(path, folder), 0, END, **options) for path in paths]
            for split, paths in files.items()
        }

    if (folder / "dataset_dict.json").exists() and not subset:
        names = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
        return parts({name: _saved_files(folder / name) for name in names}), True
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists() and not subset:
        return parts({"train": _saved_files(folder)}), False

    import datasets
    from datasets.data_files import DataFilesDict, get_data_patterns
    from huggingface_hub import DatasetCard

    card = folder / "README.md"
    has_configs = card.is_file() and re.search(rb"^configs:", card.read_bytes(), re.MULTILINE)
    if has_configs and (entries := DatasetCard.load(card).data.get("configs")):
        config = datasets.load_dataset_builder(str(folder), subset).config
        entry = next(each for each in entries if str(each["config_name"]) == config.name)
        return parts(config.data_files, **_options(entry)), True
    if subset:
        raise ValueError(f'it has no subset "{subset}", as no README.md in it lists `configs`.')
    patterns = get_data_patterns(base := glob.escape(str(folder)))
    files = DataFilesDict.from_patterns(patterns, base, allowed_extensions=_SUFFIXES)
    return parts(files), list(patterns.values()) != [["**"]]


def _options(entry: Mapping[str, Any]) -> dict[str, str]:
    """How an entry of a README's `configs` says to read its files."""
    options = {}
    for key, value in entry.items():
        if key in ("sep", "delimiter") and len(separator := str(value).replace("\\t", "\t")) == 1:
            options["separator"] = separator
        elif key == "encoding":
            options["encoding"] = codecs.lookup(value).name
        elif key not in _PLAIN_KEYS:
            raise ValueError(
                f"its README.md sets `{key}`, which only `datasets` applies. To apply it, load the folder with "
                "`load_dataset`, and give what `save_to_disk` then writes."
            )
    return options


def _saved_files(folder: Path) -> list[Path]:
    files = json.loads((folder / "state.json").read_bytes())["_data_files"]
    return [folder / file["filename"] for file in files]


def sliced(splits: Mapping[str, list[Part]], asked: str, count_rows: Callable[[Part], int]) -> list[Part]:
    """`asked` is such as train[:10%]+test. Raises ValueError if it is not."""
    from datasets import ReadInstruction

    instruction, chosen = ReadInstruction.from_spec(asked), []
    named = {each.splitname for each in instruction.to_absolute(dict.fromkeys(splits, 0))}
    counts = {split: list(map(count_rows, splits[split])) for split in named}
    for each in instruction.to_absolute({split: sum(counts[split]) for split in named}):
        before = 0
        for part, count in zip(splits[each.splitname], counts[each.splitname], strict=True):
            start, stop = max(each.from_ - before, 0), min(each.to - before, count)
            if start < stop:
                chosen.append(replace(part, start=start, stop=END if stop == count else stop))
            before += count
    return chosen


def leave_out(
    parts: list[Part], others: Sequence[Part], source: str, held_out: str, reading: Reading
) -> list[Part]:
    """Keeps the rows of `held_out`, which are `others`, out of training. `parts` are those of `source`."""
    kept, key = _without(parts, others), reading.key
    whole = set(kept)
    if not (shared := [part.name for part in parts if part not in whole]):
        return parts
    names = quoted(shared[:3]) + (f" and {len(shared) - 3} more" if shared[3:] else "")
    # One name for both is a wish to see how well the rows are learnt, but a folder's is a wish for its splits.
    named = dataset_folder(source, Path.cwd()) or hub_dataset(source, Path.cwd())
    if os.path.abspath(source) == os.path.abspath(held_out) and (named is None or named["split"]):
        logger.warning("data.eval is the same as %s, so its scores are of rows that are learnt.", key)
        return parts
    if reading.keeps_every_row:
        logger.warning(
            "%s: this run began with the rows that data.eval has in %s, and keeps them.", key, names
        )
        return parts
    if kept:
        logger.warning("%s: the rows that data.eval has in %s are left out.", key, names)
        return kept
    fix = "or write both keys alike if you mean it"
    if named:
        fix = f"such as data.eval={named['name']}@train[:5%]"
    raise InputError(
        f"{key}={source} has only rows that data.eval={held_out} has too, in {names}. Hold out other rows, {fix}."
    )


def _without(parts: Sequence[Part], others: Sequence[Part]) -> list[Part]:
    """The rows of `parts` that are not among `others`, by whatever path or link they are reached."""
    by_file: dict[object, list[Part]] = {}
    for other in others:
        by_file.setdefault(_file_id(other.path), []).append(other)
    kept = []
    for part in parts:
        start = part.start
        for other in sorted(by_file.get(_file_id(part.path), ()), key=lambda each: each.start):
            kept.append(replace(part, start=start, stop=min(part.stop, other.start)))
            start = max(start, other.stop)
        kept.append(replace(part, start=start))
    return [part for part in kept if part.start < part.stop]


def _file_id(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:  # its reader says why
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()
