"""Warnings that take a whole run's curves: of each reward by itself, and of entropy."""

import math
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from syncline.config.schema import Config
from syncline.report.folder import Record
from syncline.report.metrics import bounded

# Metrics don't say what a reward is for, so its name has to.
_OF_FORM = re.compile(r"(?<!in)format|regex|xml|think|style|(^|_)tags?(_|$)", re.IGNORECASE)
_A_PENALTY = re.compile(r"penal|length|overlong|brevity|repet|(^|_)len(_|$)", re.IGNORECASE)
_OF_TRUTH = re.compile(r"exact_match|math|code|accura|correct", re.IGNORECASE)
_BEST_AT_ZERO = re.compile(r"penal|overlong", re.IGNORECASE)

_WINDOW = 10  # batches
_LEAST_FOR_A_TREND = 12
# A format is often learnt first, so a run that goes on is given this long, and is then judged at each doubling.
_FIRST_LOOK = 128
_CLEAR_CHANGE, _NO_CHANGE = 4.0, 1.0  # in standard errors
_MASTERED, _HARDLY_EVER = 0.8, 0.05
_LOW_ENTROPY, _NO_ENTROPY, _MOSTLY_UNIFORM = 0.1, 0.02, 0.75  # the first two as shares of the run's first
_MOST_REWARDS = 100


@dataclass
class _Curve:
    means: "array[float]" = field(default_factory=lambda: array("d"))  # a batch's each
    has_varied: bool = False

    @property
    def recent(self) -> float:
        return fmean(self.means[-_WINDOW:])

    @property
    def is_mastered(self) -> bool:
        """Near 1 or, for one that began below 0, near that."""
        first = fmean(self.means[:3])
        return self.recent >= (_MASTERED if first >= 0 else (1 - _MASTERED) * first)


class Trends:
    """Takes the first step of each batch, and gives each warning at most once."""

    def __init__(self, config: Config) -> None:
        self._needs_rewards = config.algorithm.needs_rewards
        self._has_costs = any(reward.weight < 0 for reward in config.every_reward.values())
        self._rewards: dict[str, _Curve] = {}
        self._total, self._entropy, self._uniform = _Curve(), _Curve(), _Curve()
        self._batches = self._step = 0
        self._is_choosy = False  # rows that are learnt leave the draw, so rewards stay level in a healthy run
        self._told: set[str] = set()

    def note(self, batch: Record) -> None:
        self._batches, self._step = self._batches + 1, batch["step"]
        self._is_choosy |= bool(batch.get("passed_over_rows"))
        curves = {"reward": self._total, "entropy": self._entropy, "frac_reward_zero_std": self._uniform}
        for key in batch:
            name = key.removeprefix("rewards/").removesuffix("/mean")
            is_reward = key == f"rewards/{name}/mean" and "/" not in name
            if is_reward and (name in self._rewards or len(self._rewards) < _MOST_REWARDS):
                curves[key] = self._rewards.setdefault(name, _Curve())
        for key, curve in curves.items():
            if (value := batch.get(key)) is not None:
                curve.means.append(bounded(value))
                spread = batch.get(key.removesuffix("/mean") + "/std")
                curve.has_varied |= bool(spread) or curve.means[-1] != curve.means[0]

    def warnings(self, has_ended: bool) -> Iterator[str]:
        found = list(self._collapsed())
        if self._needs_rewards and (has_ended or self._batches >= _WINDOW):
            found += self._constant()
        if self._needs_rewards and (
            has_ended or (self._batches >= _FIRST_LOOK and self._batches.bit_count() == 1)
        ):
            found += self._left_behind()
        for subject, warning in found:
            if subject not in self._told:
                self._told.add(subject)
                yield f"Up to step {self._step}, {warning}"

    def _constant(self) -> Iterator[tuple[str, str]]:
        """Where no reward varies, the run has been told that it has nothing to learn from."""
        if not (varied := [name for name, curve in self._rewards.items() if curve.has_varied]):
            return
        for name, curve in self._rewards.items():
            if curve.has_varied or len(curve.means) < min(self._batches, _WINDOW):
                continue
            score = curve.means[0]
            if _is_auxiliary(name) if score > 0 else score == 0 and _BEST_AT_ZERO.search(name):
                continue  # never incurred, or mastered before the run
            advice = (
                "give partial credit, use easier rows or begin with SFT" if score <= 0 else "use harder rows"
            )
            warning = (
                f'the reward "{name}" gave every completion {score:g}, so the model learns only from '
                f"{_quoted(varied)}. Read some in samples.jsonl. If that score is wrong, check the function and "
                f"the columns that it reads. If it is right, {advice}."
            )
            yield f"rewards/{name}", warning

    def _left_behind(self) -> Iterator[tuple[str, str]]:
        curves = {
            n: c for n, c in self._rewards.items() if c.has_varied and len(c.means) >= _LEAST_FOR_A_TREND
        }
        learnt = [name for name, curve in curves.items() if self._is_learnt(curve.means)]
        for name, curve in curves.items() if learnt else ():
            third = len(curve.means) // 3
            before, after = curve.means[:third], curve.means[-third:]
            if (
                name in learnt
                or _is_auxiliary(name)
                or curve.is_mastered
                or (any(map(_is_of_truth, learnt)) and not _is_of_truth(name))
                or self._may_be_learning(curve)
                or self._gain(before, after) > _NO_CHANGE
            ):
                continue
            warning = (
                f'the model has learnt only the reward {_quoted(learnt)}: "{name}" went from {fmean(before):.2g} '
                f"to {fmean(after):.2g}. Read some completions in samples.jsonl. Lower the weight of "
                f'{_quoted(learnt)}, or train on rows where "{name}" differs within a group (data.pass_rate.min).'
            )
            yield f"rewards/{name}", warning

    def _collapsed(self) -> Iterator[tuple[str, str]]:
        """Entropy also falls as a task is learnt, which is no fault."""
        entropies, rewards = self._entropy.means, self._total.means
        if len(entropies) < 3 + _WINDOW // 2 or len(rewards) < _WINDOW or not self._uniform.means:
            return
        first, last = fmean(entropies[:3]), max(entropies[-_WINDOW // 2 :])
        share = _LOW_ENTROPY if self._uniform.recent >= _MOSTLY_UNIFORM else _NO_ENTROPY
        main = [curve for name, curve in self._rewards.items() if curve.means and not _is_auxiliary(name)]
        if last >= share * first or all(
            c.is_mastered or self._may_be_learning(c) for c in main or [self._total]
        ):
            return
        recent = rewards[-2 * _WINDOW :]
        if _change(recent[: len(recent) // 2], recent[len(recent) // 2 :]) <= _NO_CHANGE:
            warning = (
                f"entropy has collapsed from {first:.2g} to {entropies[-1]:.2g}, and the reward has stalled at "
                f"{self._total.recent:.2g}, so the model tries nothing new. Go back to an earlier checkpoint, with "
                "a lower optimizer.learning_rate, a higher rollout.temperature or a KL term (algorithm.beta)."
            )
            yield "entropy", warning

    def _may_be_learning(self, curve: _Curve) -> bool:
        return self._is_choosy and abs(curve.recent) > _HARDLY_EVER

    def _is_learnt(self, means: Sequence[float]) -> bool:
        """The first few batches may be all that it took."""
        starts = (means[:count] for count in (3, len(means) // 3))
        return any(self._gain(start, means[-len(means) // 3 :]) > _CLEAR_CHANGE for start in starts)

    def _gain(self, before: Sequence[float], after: Sequence[float]) -> float:
        """With a negative weight, a score that falls is learnt."""
        return abs(_change(before, after)) if self._has_costs else _change(before, after)


def _change(before: Sequence[float], after: Sequence[float]) -> float:
    """Of the mean, in standard errors."""
    means = fmean(before), fmean(after)
    squares = sum(
        (each - mean) ** 2 for part, mean in zip((before, after), means, strict=True) for each in part
    )
    variance = squares / (len(before) + len(after) - 2) * (1 / len(before) + 1 / len(after))
    return (means[1] - means[0]) / (math.sqrt(variance) + 1e-9)


def _is_auxiliary(name: str) -> bool:
    return bool(_OF_FORM.search(name) or _A_PENALTY.search(name))


def _is_of_truth(name: str) -> bool:
    return bool(_OF_TRUTH.search(name)) and not _is_auxiliary(name)


def _quoted(names: Sequence[str]) -> str:
    return " and ".join(f'"{name}"' for name in names)
