"""Reads back what a run wrote, while it is still running or after a kill tore a line."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from syncline.errors import InputError
from syncline.report.folder import CONFIG, METRICS, SAMPLES, Record, parse_line

Curve = list[tuple[int, float]]  # step, value

_SECRET_ARGUMENT = re.compile(
    r".*\.args\.(.*[._])?(\w*key|token|secret|password|auth\w*)(\..*)?", re.IGNORECASE
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")


@dataclass(frozen=True)
class History:
    path: Path
    config: dict[str, Any]  # as written, since another release may have had other keys
    curves: dict[str, Curve]


def read_history(path: Path) -> History:
    if not (path / METRICS).is_file():
        found = sorted(str(file.parent) for file in path.glob(f"*/{METRICS}"))
        advice = f"Did you mean {' '.join(found[:4])}?" if found else "Give a run's output_dir."
        raise InputError(f"{path} is not a run's folder: it has no {METRICS}. {advice}")
    curves = defaultdict(list)
    for record in read_metrics(path):
        for name, value in figures(record).items():
            curves[name].append((record["step"], value))
    return History(path, _read_config(path / CONFIG), dict(curves))


def read_metrics(path: Path) -> Iterator[Record]:
    with (path / METRICS).open("rb") as file:
        yield from _records(file)


def figures(record: Record) -> dict[str, float]:
    """What a line has that can be drawn."""
    return {
        name: value
        for name, value in record.items()
        if name != "step" and isinstance(value, int | float) and math.isfinite(value)
    }


def spread_samples(path: Path, steps: int, per_step: int) -> dict[int, list[Record]]:
    """The first samples of steps spread from the first to the last. It seeks, since the file may be huge."""
    if not (path / SAMPLES).is_file():
        return {}
    found: dict[int, list[Record]] = {}
    with (path / SAMPLES).open("rb") as file:
        if (first := next(_records(file), None)) is None:
            return {}
        _seek_line(file, max(0, _offset_of(file, math.inf) - 1))
        last = next(_records(file), first)["step"]
        for index in range(steps):
            _seek_line(file, _offset_of(file, first["step"] + (last - first["step"]) * index // (steps - 1)))
            records = [record for _, record in zip(range(per_step), _records(file), strict=False)]
            if records:
                found[records[0]["step"]] = [r for r in records if r["step"] == records[0]["step"]]
    return found


def shareable(value: Any, key: str = "") -> dict[str, Any]:
    """A config by dotted key, less the credentials that a reward's arguments or a URL may hold."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        parts = (shareable(item, f"{key}.{name}" if key else str(name)) for name, item in value.items())
        return {name: item for part in parts for name, item in part.items()}
    if _SECRET_ARGUMENT.fullmatch(key) or _URL_LOGIN.search(str(value)):
        return {key: "(hidden)"}
    return {key: value} if key else {}


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    return config if isinstance(config, dict) else {}


def _records(file: BinaryIO) -> Iterator[Record]:
    return (record for line in file if (record := parse_line(line)))


def _seek_line(file: BinaryIO, offset: int) -> None:
    """To the first line that starts at `offset` or later."""
    file.seek(max(0, offset - 1))
    if offset:
        file.readline()


def _offset_of(file: BinaryIO, step: float) -> int:
    """The least offset from which the next record has `step` or a later one, or there is none."""
    low, high = 0, file.seek(0, 2)
    while low < high:
        _seek_line(file, middle := (low + high) // 2)
        record = next(_records(file), None)
        low, high = (middle + 1, high) if record and record["step"] < step else (low, middle)
    return low
