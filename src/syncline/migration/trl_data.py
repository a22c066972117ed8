"""TRL's dataset, and the three ways to write a mixture: TRL's, open-r1's and the alignment handbook's first."""

import re
from itertools import zip_longest
from typing import Any

from syncline.migration import shared
from syncline.migration.translation import Translation, as_number

_READERS = ("json", "csv", "parquet", "arrow", "text")  # what load_dataset takes in place of a name
_ENTRY_KEYS = ("path", "id", "name", "config", "split", "data_files", "fraction", "weight")


def datasets(t: Translation) -> None:
    evaluates = t.get("eval_strategy") in ("steps", "epoch") or t.flag("do_eval")
    train: list[dict[str, Any]]
    if t.items("datasets"):
        names, train = ["datasets"], _mixture(t)
        held_out, held_by = _held_out(t, train) if evaluates else [], ["test_split_size"]
    elif isinstance(mixer := t.get("dataset_mixer"), dict):
        names = held_by = ["dataset_mixer", "dataset_configs", "dataset_splits"]
        train, held_out = _mixer(t, mixer)
    elif path := t.text("dataset_name"):
        names, subset = ["dataset_name", "dataset_config", "dataset_train_split"], t.text("dataset_config")
        train = [{"path": _source(path, subset, t.text("dataset_train_split"))}]
        held_out = [{"path": _source(path, subset, t.text("dataset_test_split"))}]
        held_by = ["dataset_test_split"]
    else:
        return t.leave("dataset_mixer", "It isn't a mapping.")
    if train:
        t.put("data.train", shared.sources(train), *names)
    if evaluates and held_out:
        t.put("data.eval", shared.sources(held_out), *held_by, "do_eval", "eval_strategy")
    elif not evaluates:
        t.agree("do_eval", "eval_strategy")
        t.leave("test_split_size", "Nothing is evaluated, so no rows are held out.")
    if t.value("data.system_prompt"):
        t.put("data.chat", True, "system_prompt")
    else:
        t.leave(
            "system_prompt", "open-r1 reads it only in RL. To show it to the model, set data.system_prompt."
        )


def _source(path: str, subset: Any, split: str | None) -> str:
    subset = "" if subset in (None, "default") else f":{subset}"
    return path + subset + ("" if split in (None, "train") else f"@{split}")


def _part(t: Translation, share: Any) -> str:
    """The slice for a share of a set's rows, which is what open-r1 and the handbook mean by a weight."""
    share = as_number(share)
    if share is None or share >= 1:
        return ""
    t.notes.append(
        "A share of a dataset is its first rows, in whole percent, and not a random choice of them."
    )
    return f"[:{max(1, round(100 * share))}%]"


def _mixer(t: Translation, mixer: dict[str, Any]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    splits = list(map(str, t.items("dataset_splits")[:10]))
    train, held_out = [], []
    for (path, share), subset in zip_longest(mixer.items(), t.items("dataset_configs")[: len(mixer)]):
        for split in splits:
            if "train" in split and as_number(share) != 0:
                train.append({"path": _source(path, subset, split + _part(t, share))})
            elif "test" in split:
                held_out.append({"path": _source(path, subset, split)})
    return train, held_out


def _mixture(t: Translation) -> list[dict[str, Any]]:
    sources = []
    for at, entry in enumerate(t.items("datasets")):
        key = f"{t.spelling('datasets')}.{at}"
        if not isinstance(entry, dict) or not (path := entry.get("path") or entry.get("id")):
            t.leave_key(key, "It names no dataset.")
            continue
        for other in (name for name in entry if name not in _ENTRY_KEYS and entry[name] is not None):
            why = "Every column is read. Rename one that is in the way with data.columns."
            why = why if other == "columns" else "A source has no such key. Name its files with a glob."
            t.leave_key(f"{key}.{other}", why, matters=other != "columns")
        if 0 in (entry.get("weight"), entry.get("fraction")):
            t.leave_key(key, "Its share is 0.", matters=False)
            continue
        weight = {"weight": entry["fraction"]} if entry.get("fraction") else {}
        files, split = entry.get("data_files"), str(entry.get("split") or "train")
        if path in _READERS and isinstance(files, dict):
            files = files.get(split.partition("[")[0], files)
        if path in _READERS and isinstance(files, str | list):
            files = files if isinstance(files, list) else [files]
            if weight and len(files) > 1:
                weight = {"weight": (as_number(weight["weight"]) or 1) / len(files)}
            sources += [{"path": str(file), **weight} for file in files]
            for name, is_part in {
                "weight": entry.get("weight") not in (None, 1),
                "split": "[" in split,
            }.items():
                if is_part:
                    t.leave_key(f"{key}.{name}", "A file is read whole.")
            continue
        if files:
            t.leave_key(
                f"{key}.data_files", "A hub dataset is read by subset and split. Download these files."
            )
        if "[" not in split:
            split += _part(t, entry.get("weight"))
        elif entry.get("weight") not in (None, 1):
            t.leave_key(f"{key}.weight", "Its split is a slice already. Make that smaller.")
        sources.append(
            {"path": _source(str(path), entry.get("name") or entry.get("config"), split), **weight}
        )
    if any("weight" in source for source in sources):
        t.notes.append(
            "TRL cuts a mixture where its first source runs out. Here that source starts again, and an epoch has as "
            "many rows as all the sources."
        )
    return sources


def _held_out(t: Translation, train: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if not (size := t.number("test_split_size")):
        return []
    paths = [source["path"] for source in train]
    if any(path.endswith((".json", ".jsonl", ".csv", ".parquet", ".arrow", ".txt", ".gz")) for path in paths):
        t.leave(
            "test_split_size", "A file can't be sliced. Move some rows to another, and name it as data.eval."
        )
        return []
    parts = [re.fullmatch(r"([^[]*)(?:\[:(\d{1,18})(%?)\])?", path) for path in paths]
    if None in parts:
        t.leave("test_split_size", "A source is a slice that starts late. Name a part of it as data.eval.")
        return []
    t.notes.append(
        "The held-out rows are each source's first, in whole percent, and not a random choice. Training leaves "
        "them out."
    )
    held_out = []
    for whole, end, unit in (part.groups() for part in parts if part):
        if size >= 1:
            stop = f"{-(-int(size) // len(paths))}"
        else:
            stop = f"{max(1, round(int(end or 100) * size))}{unit if end else '%'}"
        held_out.append({"path": f"{whole}{'@train' * ('@' not in whole)}[:{stop}]"})
    return held_out
