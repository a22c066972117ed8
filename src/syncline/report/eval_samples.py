"""eval_samples.jsonl: the completions of each evaluation, as they are written and as they are read back."""

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from syncline.config.secrets import scrub_keys
from syncline.errors import InputError
from syncline.processes.values import scrubbed
from syncline.report.folder import EVAL_SAMPLES, Record, as_line
from syncline.report.history import is_figure, records_at
from syncline.report.metrics import bounded, sample_records
from syncline.report.thumbnails import thumbnail_records
from syncline.samples import Group, by_source

logger = logging.getLogger(__name__)

# A row's set, its index there, and a hash of its prompt, as a resume may change the rows.
RowKey = tuple[str, str, int]

# Only training has a use for these, and ids would spell out a key that the text hides.
_LEFT_OUT = {"group", "advantage", "prompt_ids", "completion_ids", "logprobs", "versions", "tool_mask"}
_ADDED = {"completion_tokens", "verdict", "thumbnails"}
_ROWS_WITH_THUMBNAILS = 32  # of a set


def eval_records(step: int, groups: Sequence[Group], most: int | Literal["all"]) -> Iterator[Record]:
    """Of each set, the first rows that make up `most` completions."""
    for own in by_source(groups).values():
        rows = len(own) if most == "all" else -(-most // len(own[0].completions))
        for place, group in enumerate(own[:rows]):
            for index in range(len(group.completions)):
                yield from _lines(step, group, index, index == 0 and place < _ROWS_WITH_THUMBNAILS)


def require_new_file(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"--save {path} exists, and is not replaced. Name another file.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(
            f"--save {path}: {path.parent} is not a folder that can be written to. Name another."
        )


def save_completions(path: Path, groups: Sequence[Group]) -> None:
    """All of them, for `syncline eval`."""
    with path.open("x", encoding="utf-8") as file:
        file.writelines(map(as_line, eval_records(0, groups, "all")))


def _lines(step: int, group: Group, index: int, with_thumbnails: bool) -> Iterator[Record]:
    sequences = group.completions[index].sequences
    for sequence, record in zip(sequences, sample_records(step, group, index, 0.0), strict=True):
        line = {f"logged/{k}" if k in _ADDED else k: v for k, v in record.items() if k not in _LEFT_OUT}
        line["completion_tokens"] = len(sequence.of_sampled(sequence.token_ids))
        if group.verdicts is not None:
            line["verdict"] = group.verdicts[index]
        pictures = [each.picture for each in sequence.shown(group.prompt) if with_thumbnails]
        yield scrubbed(line, scrub_keys) | next(iter(thumbnail_records(step, pictures)), {})


@dataclass
class ScoredRow:
    """Each list has an entry for each completion that has such a value."""

    text: int  # a hash of its first completion
    completions: int = 0
    rewards: list[float] = field(default_factory=list)
    verdicts: list[float] = field(default_factory=list)
    scores: dict[str, list[float]] = field(default_factory=dict)

    def add(self, line: Record) -> None:
        self.completions += 1
        self.rewards += _figure(line.get("reward"))
        self.verdicts += _figure(line.get("verdict"))
        for name, score in line["scores"].items() if isinstance(line.get("scores"), dict) else ():
            self.scores.setdefault(name, []).extend(_figure(score))


class SavedEvaluations:
    """Seeks to the steps that are asked for, and keeps no text."""

    def __init__(self, run_dir: Path) -> None:
        self._path = run_dir / EVAL_SAMPLES
        self._rows: dict[int, dict[RowKey, ScoredRow]] = {}

    def rows(self, step: int) -> dict[RowKey, ScoredRow]:
        if step not in self._rows:
            rows: dict[RowKey, ScoredRow] = {}
            try:
                for key, lines in self._completions(step):
                    line = next(lines)
                    rows.setdefault(key, ScoredRow(hash(str(line.get("completion"))))).add(line)
            except InputError as error:
                logger.warning("The report shows no completions of step %d. %s", step, error)
                rows = {}
            self._rows[step] = rows
        return self._rows[step]

    def first_completions(
        self, step: int, keys: Collection[RowKey]
    ) -> Iterator[tuple[RowKey, Iterator[Record]]]:
        """The lines of each, for those of these rows that the step has."""
        left = self.rows(step).keys() & keys
        for key, lines in self._completions(step) if left else ():
            if key in left:
                left.remove(key)
                yield key, lines
            if not left:
                return

    def _completions(self, step: int) -> Iterator[tuple[RowKey, Iterator[Record]]]:
        """An agent's episode has a line for each sequence."""
        episodes = groupby(records_at(self._path, step), lambda line: (_key(line), line.get("episode")))
        return ((key, lines) for (key, _), lines in episodes)


def _key(line: Record) -> RowKey:
    return str(line.get("source", "")), str(line.get("row")), hash(str(line.get("prompt")))


def _figure(value: Any) -> list[float]:
    return [value] if is_figure(value) and bounded(value) == value else []
