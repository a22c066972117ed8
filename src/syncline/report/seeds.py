"""Several runs side by side: the settings that differ, and each figure's mean and spread over seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from syncline.report.charts import figure
from syncline.report.excerpts import as_text
from syncline.report.history import Curve, History
from syncline.report.metrics import bounded
from syncline.report.scrubbing import one_line
from syncline.report.sections import ends, main_curve, main_metrics

_MISSING = object()


@dataclass(frozen=True)
class Spread:
    mean: float
    deviation: float | None  # the sample's standard deviation. None for one run
    step: int

    def __str__(self) -> str:
        return figure(self.mean) + ("" if self.deviation is None else f" ± {figure(self.deviation)}")


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in their seed."""

    members: list[int]  # their places among the report's runs
    seeds: list[str]
    settings: dict[str, str]  # those in which groups differ
    figures: dict[str, Spread]  # by metric


def differing(runs: Sequence[History]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key != "output_dir")
    first = runs[0].settings
    return [k for k in keys if any(run.settings.get(k, _MISSING) != first.get(k, _MISSING) for run in runs)]


def seed_groups(runs: Sequence[History]) -> list[SeedGroup]:
    """Two runs with one config and one seed stay apart: they may differ in what Python gave them."""
    keys = [key for key in differing(runs) if key != "seed"]
    found: list[tuple[list[Any], dict[str, int]]] = []  # each group's settings, and its runs by seed
    for index, run in enumerate(runs):
        values, seed = [run.settings.get(key, _MISSING) for key in keys], as_text(run.settings.get("seed"))
        if (
            members := next((own for theirs, own in found if theirs == values and seed not in own), None)
        ) is None:
            found.append((values, members := {}))
        members[seed] = index
    return [
        SeedGroup(
            list(members.values()),
            list(members),
            {key: as_text(value) for key, value in zip(keys, values, strict=True) if value is not _MISSING},
            _figures([runs[index].comparable() for index in members.values()]),
        )
        for values, members in found
    ]


def over_seeds(runs: Sequence[History], metric: str) -> tuple[Curve, Curve]:
    """The mean and the standard deviation, at the steps that all of them have."""
    curves = _shared(runs, metric)
    spreads = [_spread([value for _, value in points], points[0][0]) for points in zip(*curves, strict=True)]
    return [(each.step, each.mean) for each in spreads], [
        (each.step, each.deviation or 0) for each in spreads
    ]


def comparison_lines(
    runs: Sequence[History], labels: Sequence[str], groups: Sequence[SeedGroup]
) -> list[str]:
    lines = [f"Settings that differ: {', '.join(differing(runs)) or 'none'}."]
    if len(groups) < len(runs):
        lines.append("Runs that differ only in seed are one group, with its mean ± standard deviation.")
    for group in groups:
        names = ", ".join(labels[index] for index in group.members)
        lines += ["", f"{names} (seed{'s' * (len(group.seeds) > 1)} {', '.join(group.seeds)})"]
        lines += [f"  {key}={value}" for key, value in group.settings.items()]
        width = max(map(len, group.figures), default=0)
        lines += [f"  {name:<{width}}  {each} at step {each.step}" for name, each in group.figures.items()]
    return [*map(one_line, lines), ""]


def _figures(runs: Sequence[History]) -> dict[str, Spread]:
    """At the last step that all have reached."""
    shared = {name: _shared(runs, name) for name in main_metrics(runs[0].curves)}
    return {
        name: _spread([ends(name, curve)[1] for curve in curves], curves[0][-1][0])
        for name, curves in shared.items()
        if curves[0]
    }


def _shared(runs: Sequence[History], metric: str) -> list[Curve]:
    curves = [dict(main_curve(run, metric)) for run in runs]
    steps = [step for step in curves[0] if all(step in curve for curve in curves)]
    return [[(step, curve[step]) for step in steps] for curve in curves]


def _spread(values: Sequence[float], step: int) -> Spread:
    values = [bounded(value) for value in values]
    mean = values[0] + fmean(value - values[0] for value in values)  # exact, if all are equal
    if len(values) == 1:
        return Spread(mean, None, step)
    return Spread(mean, math.dist(values, [mean] * len(values)) / math.sqrt(len(values) - 1), step)
