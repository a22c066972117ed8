"""Which checkpoint `checkpoint.keep_best` keeps."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from syncline.checkpoint.manifest import read_manifest
from syncline.config.checkpoint import KeepBest
from syncline.errors import InputError, SynclineError

logger = logging.getLogger(__name__)


class Ranking:
    def __init__(self, keep_best: KeepBest | None, saved: Mapping[int, Path]) -> None:
        """`saved` are the checkpoints that there are already, by step."""
        self._keep_best = keep_best
        self._scores: dict[int, float] = {}  # by step; higher is better. Replaced, as two threads read it
        self._has_scored = self._has_warned = False
        if keep_best is None:
            return
        for step, path in saved.items():
            try:
                metrics = read_manifest(path).metrics
            except SynclineError as error:
                logger.warning("checkpoint.keep_best passes over %s. %s", path.name, error)
                continue
            if keep_best.metric in metrics:
                self.add(step, metrics)

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        if (score := self._score(metrics)) is not None:
            self._scores = {**self._scores, step: score}

    def keep_only(self, is_kept: Callable[[int], bool]) -> None:
        self._scores = {step: score for step, score in self._scores.items() if is_kept(step)}

    def is_new_best(self, metrics: Mapping[str, float]) -> bool:
        score = self._score(metrics)
        return score is not None and score > max(self._scores.values(), default=-math.inf)

    def best_of(self, steps: Sequence[int]) -> int | None:
        return max(
            (step for step in steps if step in self._scores), key=self._scores.__getitem__, default=None
        )

    def _score(self, metrics: Mapping[str, float]) -> float | None:
        best = self._keep_best
        evaluated = sorted(name for name in metrics if name.startswith("eval/"))
        if best is None or not evaluated:
            return None
        if best.metric not in metrics:
            fix = f"Use one of {', '.join(evaluated)}."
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
