"""Which checkpoint of a run is the best: by what metric, by how much, and whether it is still on disk."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from syncline.report.eval_samples import RowKey, SavedEvaluations, ScoredRow
from syncline.report.history import History
from syncline.report.metrics import pass_metrics
from syncline.report.scrubbing import one_line
from syncline.report.sections import split_source

_BY_DEFAULT = {"eval/pass@1": "max", "eval/reward": "max", "eval/divergence": "min", "eval/loss": "min"}


@dataclass(frozen=True)
class Rival:
    """Another evaluation of the run."""

    step: int
    role: str
    value: float
    lead: float  # the best's value less this one's
    noise: float | None  # of that lead, if it can be told

    @property
    def verdict(self) -> str:
        if not self.lead:
            return "a tie"
        if self.noise is None:
            return ""
        return f"{'beyond' if abs(self.lead) > self.noise else 'within'} the noise of ±{self.noise:.2g}"


@dataclass(frozen=True)
class Best:
    metric: str
    step: int
    reason: str
    place: str  # where it is, or what there is in its place
    rivals: list[Rival]
    notes: list[str]

    def lines(self) -> list[str]:
        rivals = (
            f"against step {each.step} ({each.role}, {each.value:.4g}): {each.lead:+.4g}, {each.verdict}"
            for each in self.rivals
        )
        details = [self.place, *(text.removesuffix(", ") for text in rivals), *self.notes]
        heading = f"The best checkpoint is step {self.step}: {self.reason}"
        return [one_line(heading), *(f"  {one_line(text)}" for text in details)]


def find_best(run: History, saved: SavedEvaluations) -> Best | None:
    """None until trained weights have been evaluated."""
    if (chosen := _criterion(run)) is None:
        return None
    metric, mode, key = chosen
    values, sign = dict(run.curves[metric]), 1 if mode == "max" else -1
    if not (steps := [step for step in values if step != run.start]):
        return None
    places = _on_disk(run.path, steps)
    # Of equals, keep_best keeps the earliest. Without it, the latest is the nearest to `final/`.
    order = -1 if key == "checkpoint.keep_best" else 1
    ranked = sorted(steps, key=lambda step: (sign * values[step], step in places, order * step), reverse=True)
    best, kept = ranked[0], next((step for step in ranked if step in places), None)
    others = dict.fromkeys(ranked[1:2], "the next best") | {max(steps): "the last", run.start: "the start"}
    rivals = [
        Rival(
            step, role, values[step], values[best] - values[step], _noise(saved, metric, values, best, step)
        )
        for step, role in sorted(others.items())
        if step != best and step in values
    ]
    rank = f"the {'highest' if sign > 0 else 'lowest'} of the {len(steps)} evaluated"
    reason = f"{metric} is {values[best]:.4g}, {rank if steps[1:] else 'the only one evaluated'}"
    place = f"It is in {places[best]}" if best in places else "It is not on disk."
    if best not in places and kept is not None:
        place += f" The best that is, with {values[kept]:.4g}, is step {kept} in {places[kept]}"
    notes = []
    if best not in places and key != "checkpoint.keep_best":
        notes.append(f"checkpoint.keep_best={metric} would keep the best.")
    if run.start in values and sign * values[run.start] >= sign * values[best]:
        notes.append("It is no better than the model that the run started from.")
    if run.comparable_from:
        notes.append(
            f"Evaluations before step {run.comparable_from} measured something else, and are left out."
        )
    if any(each.lead and each.noise is None for each in rivals):
        notes.append("Noise can't be told, as no file has this metric for every row.")
    return Best(metric, best, reason + (f" (the metric of {key})." if key else "."), place, rivals, notes)


def _criterion(run: History) -> tuple[str, str, str | None] | None:
    """The metric, its mode, and the config key that names it. By default, the first that tells steps apart."""
    for key in ("checkpoint.keep_best", "eval.early_stopping"):
        if (metric := str(run.settings.get(f"{key}.metric"))) in run.curves:
            return metric, str(run.settings.get(f"{key}.mode", "max")), key
    if not (found := [name for name in _BY_DEFAULT if name in run.curves]):
        return None
    metric = max(found, key=lambda name: (len(run.curves[name]), len({v for _, v in run.curves[name]}) > 1))
    return metric, _BY_DEFAULT[metric], None


def _on_disk(run_dir: Path, steps: list[int]) -> dict[int, Path]:
    folders = {step: run_dir / "checkpoints" / f"step-{step:06}" for step in steps}
    places = {step: folder for step, folder in folders.items() if (folder / "manifest.json").is_file()}
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if (step := json.loads((run_dir / "final" / ".syncline-step").read_bytes())["step"]) in folders:
            places[step] = run_dir / "final"
    return places


def _noise(saved: SavedEvaluations, metric: str, values: dict[int, float], *steps: int) -> float | None:
    """Twice the standard error of the mean difference by row, if two steps were equally good.

    For answers that are right or wrong, that is McNemar's test.
    """
    first, second = found = [_by_row(saved.rows(step), metric) for step in steps]
    if not first or first.keys() != second.keys():
        return None
    for step, rows in zip(steps, found, strict=True):
        if not math.isclose(fmean(rows.values()), values[step], abs_tol=1e-12):  # only some were saved
            return None
    return 2 * math.dist(first.values(), [second[key] for key in first]) / len(first)


def _by_row(rows: dict[RowKey, ScoredRow], metric: str) -> dict[RowKey, float]:
    source, name = split_source(metric.removeprefix("eval/"))
    values = {key: _value(row, name) for key, row in rows.items() if source in (None, key[0])}
    return {key: value for key, value in values.items() if value is not None}


def _value(row: ScoredRow, name: str) -> float | None:
    if name.startswith("pass@"):
        return pass_metrics([row.verdicts]).get(name) if row.verdicts else None
    named = {"reward": row.rewards} | {f"rewards/{each}/mean": own for each, own in row.scores.items()}
    return fmean(named[name]) if named.get(name) else None
