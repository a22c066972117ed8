"""Which checkpoint `checkpoint.keep_best` keeps."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from syncline.checkpoint.manifest import read_manifest
from syncline.config.checkpoint import SETUP_CHANGES, KeepBest
from syncline.errors import InputError, SynclineError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Entry:
    setup: float  # only scores of one setup compare
    score: float  # higher is better
    # It closed a run that has since been made longer, which takes it out of the log.
    is_taken_back: bool


class Ranking:
    def __init__(self, keep_best: KeepBest | None, saved: Mapping[int, Path]) -> None:
        """`saved` are the checkpoints that there are already, by step."""
        self._keep_best = keep_best
        self._entries: dict[int, _Entry] = {}  # by step. Replaced, as two threads read it
        self._has_scored = self._has_warned = False
        if keep_best is None:
            return
        for step, path in saved.items():
            try:
                manifest = read_manifest(path)
            except SynclineError as error:
                logger.warning("checkpoint.keep_best passes over %s. %s", path.name, error)
                continue
            if keep_best.metric in manifest.metrics:
                self.add(step, manifest.metrics, bool((manifest.run_state or {}).get("evaluated_to_close")))

    def add(self, step: int, metrics: Mapping[str, float], is_taken_back: bool = False) -> None:
        if (score := self._score(metrics)) is not None:
            entry = _Entry(metrics.get(SETUP_CHANGES, 0), score, is_taken_back)
            self._entries = {**self._entries, step: entry}

    def keep_only(self, is_kept: Callable[[int], bool]) -> None:
        self._entries = {step: entry for step, entry in self._entries.items() if is_kept(step)}

    def is_new_best(self, metrics: Mapping[str, float]) -> bool:
        score, setup = self._score(metrics), metrics.get(SETUP_CHANGES, 0)
        rivals = (each for each in self._entries.values() if each.setup == setup and not each.is_taken_back)
        return score is not None and all(score > each.score for each in rivals)

    def best_of(self, steps: Sequence[int]) -> set[int]:
        """Under each setup: the best, and the best that the log has. Of equals, the earliest."""
        entries, best = self._entries, dict[tuple[float, bool], int]()
        for step in sorted(filter(entries.__contains__, steps), key=lambda step: -entries[step].score):
            best.setdefault((entries[step].setup, True), step)
            best.setdefault((entries[step].setup, entries[step].is_taken_back), step)
        return set(best.values())

    def _score(self, metrics: Mapping[str, float]) -> float | None:
        best = self._keep_best
        evaluated = sorted(name for name in metrics if name.startswith("eval/"))
        if best is None or not evaluated:
            return None
        if best.metric not in metrics:
            fix = best.alternatives(evaluated)
            of, is_accuracy, _ = best.metric.partition("/pass@")
            if (
                is_accuracy
                and any(name.startswith(f"{of}/") for name in evaluated)
                and f"{of}/pass@1" not in metrics
            ):
                fix = f"No reward told right from wrong: give the one that does `accuracy: true`. {fix}"
                # That follows from the scores, which mustn't end a run that is under way.
                if self._has_scored:
                    if not self._has_warned:
                        logger.warning(
                            "checkpoint.keep_best passes over evaluations with no accuracy. %s", fix
                        )
                    self._has_warned = True
                    return None
            raise InputError(f"checkpoint.keep_best is {best.metric}. {fix}")
        self._has_scored = True
        value = metrics[best.metric]
        return (value if best.mode == "max" else -value) if math.isfinite(value) else None
