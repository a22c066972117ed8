"""The held-out rows that a report shows side by side, before and after training."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from syncline.report.eval_samples import RowKey, SavedEvaluations, ScoredRow
from syncline.report.excerpts import clipped, excerpt
from syncline.report.history import History
from syncline.report.sections import MOST_SOURCES

_ROWS, _OF_A_KIND = 8, 3  # of a set; and of those, how many that got better, or worse, come first


@dataclass(frozen=True)
class Answer:
    """A row's first completion at one step, and its figures over all of them."""

    sample: dict[str, Any]
    completions: int
    reward: float | None
    accuracy: float | None


@dataclass(frozen=True)
class HeldOutSet:
    name: str
    columns: dict[int, str]  # each step's title
    counts: dict[str, int]  # of the rows that are better, worse and the same in the last column
    rows: list[tuple[str, list[Answer | None]]]  # each with which of those it is


def before_and_after(run: History, saved: SavedEvaluations, best: int | None) -> list[HeldOutSet]:
    steps = sorted(
        {step for name, curve in run.curves.items() if name.startswith("eval/") for step, _ in curve}
    )
    if not steps or not saved.rows(last := steps[-1]):
        return []
    first = next(step for step in steps if saved.rows(step))
    titles = {best: "Best", last: "After", first: "Before" if first == run.start else "First saved"}
    columns = {step: titles[step] for step in steps if step in titles and saved.rows(step)}
    before, after = saved.rows(first), saved.rows(last)
    kinds: dict[str, dict[RowKey, str]] = defaultdict(dict)
    for key, row in after.items():
        kinds[key[0]][key] = _change(before[key], row) if key in before and first != last else ""
    shown = {name: _chosen(own, before, after) for name, own in list(kinds.items())[:MOST_SOURCES]}
    keys = {key for own in shown.values() for key in own}
    answers = [
        {
            key: _answer(excerpt(lines), saved.rows(step)[key])
            for key, lines in saved.first_completions(step, keys)
        }
        for step in columns
    ]
    return [
        HeldOutSet(
            clipped(name, 100),
            columns,
            {kind: [*kinds[name].values()].count(kind) for kind in ("better", "worse", "the same")},
            [(kinds[name][key], [at_step.get(key) for at_step in answers]) for key in own],
        )
        for name, own in shown.items()
    ]


def _change(before: ScoredRow, after: ScoredRow) -> str:
    """By accuracy, and then by reward. Empty if the row has neither."""
    both = ((before.verdicts, after.verdicts), (before.rewards, after.rewards))
    if not (gains := [fmean(new) - fmean(old) for old, new in both if old and new]):
        return ""
    gain = next(filter(None, gains), 0)
    return "better" if gain > 0 else "worse" if gain < 0 else "the same"


def _chosen(
    kinds: dict[RowKey, str], before: dict[RowKey, ScoredRow], after: dict[RowKey, ScoredRow]
) -> list[RowKey]:
    """The first that got better, the first that got worse, and then others, of which first those with new text."""
    better, worse = (
        [key for key in kinds if kinds[key] == kind][:_OF_A_KIND] for kind in ("better", "worse")
    )
    others = sorted(kinds, key=lambda key: key not in before or before[key].text == after[key].text)
    return list(dict.fromkeys([*better, *worse, *others]))[:_ROWS]


def _answer(sample: dict[str, Any], row: ScoredRow) -> Answer:
    reward, accuracy = (fmean(each) if each else None for each in (row.rewards, row.verdicts))
    return Answer(sample, row.completions, reward, accuracy)
