"""Reads back what a run wrote, while it is still running or after a kill tore a line."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice, takewhile
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import ValidationError

from syncline.config.checkpoint import SETUP_CHANGES
from syncline.config.document import OverLimit, read_yaml
from syncline.config.schema import Config
from syncline.config.secrets import redacted, remember
from syncline.errors import InputError
from syncline.report.diagnosis import Diagnosis
from syncline.report.folder import CONFIG, METRICS, SAMPLES, Record, parse_line

T = TypeVar("T")
Curve = list[tuple[int, float]]  # step, value

_MOST_METRICS_GIB, _MOST_LINE_MIB = 1, 16
_MOST_SEQUENCES = 2_000  # of an episode, that are read
_MOST_NAMES, _MOST_TORN_LINES, _LAST_STEP = 100_000, 1000, 10**15


@dataclass(frozen=True)
class History:
    path: Path
    config: dict[str, Any]  # not checked, since another release may have had other keys
    curves: dict[str, Curve]
    warnings: list[str]  # those that the run's diagnosis gave

    @cached_property
    def settings(self) -> dict[str, Any]:
        return by_dotted_key(self.config)

    @cached_property
    def start(self) -> int:
        """The step of the weights that it began with: 0, unless it took over a checkpoint's count."""
        firsts = (curve[0][0] for name, curve in self.curves.items() if not name.startswith("eval/"))
        return max(0, min(firsts, default=1) - 1)

    @cached_property
    def comparable_from(self) -> int:
        """The first step whose evaluation compares with the last: 0, unless a resume changed what is measured."""
        changes = self.curves.get(SETUP_CHANGES, [])
        return next((step for step, count in changes if count == changes[-1][1]), 0)

    def comparable(self) -> "History":
        """Without the evaluations before that."""
        curves = {
            name: [point for point in curve if point[0] >= self.comparable_from]
            if name.startswith("eval/")
            else curve
            for name, curve in self.curves.items()
        }
        return replace(self, curves={name: curve for name, curve in curves.items() if curve})


def read_history(path: Path) -> History:
    if not (path / METRICS).is_file():
        found = sorted(str(file.parent) for file in path.glob(f"*/{METRICS}"))
        advice = f"Did you mean {' '.join(found[:4])}?" if found else "Give a run's output_dir."
        raise InputError(f"{path} is not a run's folder: it has no {METRICS}. {advice}")
    if (path / METRICS).stat().st_size > _MOST_METRICS_GIB * 2**30:
        raise InputError(
            f"{path / METRICS} is over {_MOST_METRICS_GIB} GiB, the limit for a report. Report on a part of it."
        )
    config, diagnosis = {}, None
    # A script's config may be larger than a file's, or of another release. Its run still gets a report.
    with suppress(OverLimit, ValidationError):
        config = read_config(path)
        diagnosis = Diagnosis(Config.model_validate(config))
    curves = defaultdict(list)
    warnings: list[str] = []
    for record in read_metrics(path):
        step, values = record["step"], figures(record)
        for name, value in values.items():
            curves[name].append((step, value))
        if len(curves) > _MOST_NAMES:
            raise InputError(f"{path / METRICS} has over {_MOST_NAMES:,} metrics, the limit for a report.")
        if diagnosis and diagnosis.note(values | {"step": step}):
            warnings += diagnosis.warnings()
    if diagnosis:
        warnings += diagnosis.warnings(has_ended=True)
    return History(path, config, dict(curves), warnings)


def read_config(run_dir: Path) -> dict[str, Any]:
    """A run's config, without the credentials that the first release stored. Empty if it is missing or damaged."""
    try:
        config = read_yaml(str(run_dir / CONFIG)).values if (run_dir / CONFIG).is_file() else None
    except OverLimit:
        raise
    except InputError:
        return {}
    remember(config)
    return redacted(config) if isinstance(config, dict) else {}


def read_metrics(path: Path) -> Iterator[Record]:
    with (path / METRICS).open("rb") as file:
        yield from _records(file)


def figures(record: Record) -> dict[str, float]:
    """A record's finite numbers, without its step."""
    return {name: value for name, value in record.items() if name != "step" and is_figure(value)}


def is_figure(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def spread_samples(
    path: Path, steps: int, per_step: int, shown: Callable[[Iterator[Record]], T]
) -> dict[int, list[T]]:
    """The first samples of steps spread from the first to the last, each as `shown` gives it from its lines.

    It seeks, since the file may be huge.
    """
    if not (path / SAMPLES).is_file():
        return {}
    found: dict[int, list[T]] = {}
    with (path / SAMPLES).open("rb") as file:
        if (first := next(_records(file), None)) is None:
            return {}
        _seek_line(file, max(0, _offset_of(file, math.inf) - 1))
        last = next(_records(file), first)["step"]
        for index in range(steps):
            _seek_line(file, _offset_of(file, first["step"] + (last - first["step"]) * index // (steps - 1)))
            for step, records in islice(groupby(_records(file), lambda record: record["step"]), 1):
                # An agent's episode has a line for each sequence.
                samples = groupby(
                    records, lambda each: each.get("episode") if "prompt_messages" in each else object()
                )
                found[step] = [
                    shown(islice(lines, _MOST_SEQUENCES)) for _, lines in islice(samples, per_step)
                ]
    return found


def records_at(log: Path, step: int) -> Iterator[Record]:
    if log.is_file():
        with log.open("rb") as file:
            _seek_line(file, _offset_of(file, step))
            yield from takewhile(lambda record: record["step"] == step, _records(file))


def by_dotted_key(value: Any, key: str = "") -> dict[str, Any]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        parts = (by_dotted_key(item, f"{key}.{name}" if key else str(name)) for name, item in value.items())
        return {name: item for part in parts for name, item in part.items()}
    return {key: value} if key else {}


def _records(file: BinaryIO) -> Iterator[Record]:
    torn = 0
    while line := _read_line(file):
        record = None
        with suppress(RecursionError):
            record = parse_line(line)
        if record and 0 <= record["step"] <= _LAST_STEP:
            yield record
        elif (torn := torn + 1) > _MOST_TORN_LINES:
            raise InputError(f"{file.name} is not a run's log: over {_MOST_TORN_LINES:,} lines have no step.")


def _read_line(file: BinaryIO) -> bytes:
    line = file.readline(_MOST_LINE_MIB * 2**20 + 1)
    if len(line) > _MOST_LINE_MIB * 2**20:
        raise InputError(f"{file.name} has a line of over {_MOST_LINE_MIB} MiB, the limit. Remove that line.")
    return line


def _seek_line(file: BinaryIO, offset: int) -> None:
    """To the first line that starts at `offset` or later."""
    file.seek(max(0, offset - 1))
    if offset:
        _read_line(file)


def _offset_of(file: BinaryIO, step: float) -> int:
    """The least offset from which the next record has `step` or a later one, or there is none."""
    low, high = 0, file.seek(0, 2)
    while low < high:
        _seek_line(file, middle := (low + high) // 2)
        record = next(_records(file), None)
        low, high = (middle + 1, high) if record and record["step"] < step else (low, middle)
    return low
