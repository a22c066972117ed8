"""A batch as a recipe is given it, and the record of the optimizer steps that the recipe makes of it."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from syncline.packed import TOKEN, PackedBatch, joined, spans, starts
from syncline.report.metrics import group_metrics, sample_records
from syncline.report.thumbnails import SAMPLES_PER_STEP, thumbnail_records
from syncline.runtime.logprob_check import mean_and_largest
from syncline.runtime.runtime import NOT_FINITE, Runtime
from syncline.samples import Group, OfflineExample, all_failed
from syncline.shards.box import split_evenly

P = TypeVar("P", bound=PackedBatch)
T = TypeVar("T")
Record = dict[str, Any]
Logs = tuple[Record, list[Record], list[Record]]  # a step's lines of metrics, samples and thumbnails

NOT_SCORED = "no reward function gave any completion a score. Check `rewards`"
ALL_FAILED = "scoring failed on every completion. See the warnings above, and mend the reward"
ALL_BROKEN = "every episode failed. See the warnings above, and mend the agent or the environment"
_PHASES = ("time/sample", "time/score", "time/update", "time/sync")


def why_all_failed(groups: Sequence[Group]) -> str:
    are_broken = all(each.episode and each.episode.fault for group in groups for each in group.completions)
    return ALL_BROKEN if are_broken else ALL_FAILED


class Batch:
    idle_reason = NOT_FINITE  # why it made no step, if it made none
    is_fault = True  # whether that is something gone wrong, and not the lack of anything to learn
    can_train = True
    trains_policy = True  # if not, its steps are another model's, and leave nothing to publish
    has_effect = False  # it may have changed something, even with no step of the policy

    def __init__(self, room: int) -> None:
        self._room, self._clock = room, time.perf_counter()
        self.steps: list[Record] = []

    @property
    def steps_left(self) -> int:
        """Of the run's budget."""
        return self._room - len(self.steps)

    def log_step(self, metrics: Mapping[str, float]) -> bool:
        """Takes what the policy's `optim_step` returned, and any more. Returns whether that step happened."""
        if not math.isfinite(metrics["grad_norm"]):
            self.idle_reason, self.is_fault = NOT_FINITE, True
            return False
        self.steps.append({**metrics, "time/update": self._lap()})
        return True

    def close(self) -> None:
        if self.steps:
            self.steps[-1]["time/update"] += self._lap()

    def logs(self, committed: Mapping[str, float]) -> Iterator[Logs]:
        return ((step | dict(committed), [], []) for step in self.steps)

    def _lap(self) -> float:
        started, self._clock = self._clock, time.perf_counter()
        return self._clock - started


class OfflineBatch(Batch):
    def __init__(self, examples: list[OfflineExample], room: int) -> None:
        super().__init__(room)
        self.examples = examples


class RolloutBatch(Batch):
    """Scored groups. Its arrays have an entry for each completion, unless they are said to be of tokens."""

    applies_correction = True  # if its recipe doesn't, the log has nothing on importance weights

    def __init__(
        self, runtime: Runtime, groups: list[Group], metrics: Record, trainer_version: int | None, room: int
    ) -> None:
        super().__init__(room)
        self.groups, self.metrics = groups, metrics  # every step's line gets those
        self.trainer_version = trainer_version  # samples of this version must have the trainer's log-probs
        self._config = config = runtime.config
        self._check, self._correction = runtime.logprob_check, runtime.inputs.correction
        self._members = [(group, index) for group in groups for index in range(len(group.completions))]
        self.completions = completions = [completion for group in groups for completion in group.completions]
        self.group_ends = list(accumulate(len(group.completions) for group in groups))
        logprobs = [each.sampled_logprobs for each in completions]
        self.lengths = np.array([len(each) for each in logprobs])  # without a tool's tokens
        is_cut = np.array([each.finish_reason == "length" for each in completions])
        # Which are in the loss.
        self.counts = (self.lengths > 0) & ~(is_cut & config.algorithm.mask_truncated_completions)
        self.advantages = np.zeros(len(completions))  # as `samples.jsonl` will have them
        self._sampler_logprobs = joined(logprobs)  # [tokens]
        self._old_logprobs, self._has_old = (
            np.zeros_like(self._sampler_logprobs),
            np.zeros(len(completions), bool),
        )
        self._spans: list[range] = []  # of the completions that each step was the first to train on
        if all_failed(groups):
            self.can_train, self.idle_reason = False, why_all_failed(groups)
        elif config.algorithm.needs_rewards and all(each.reward is None for each in completions):
            self.can_train, self.idle_reason, self.is_fault = False, NOT_SCORED, False

    @property
    def rewards(self) -> list[list[float | None]]:
        return [[completion.reward for completion in group.completions] for group in self.groups]

    def pack(self, chosen: ArrayLike, kind: type[P], **fields: Any) -> P:
        """The sequences of the completions at these places. The places become its `indices`."""
        prompts = {id(group): np.array(group.prompt.token_ids, TOKEN) for group in self.groups}
        sequences, indices, replays = [], [], []
        for index in np.asarray(chosen, dtype=np.int64).tolist():
            group = self._members[index][0]
            for each in self.completions[index].sequences:
                prompt = prompts[id(group)] if each.prompt_ids is None else each.prompt_ids
                sequences.append((prompt, each.token_ids, each.sampled, each.shown(group.prompt)))
                indices.append(index)
                replays.append(each.replay)
        packed = kind.of(sequences, self._config.rollout.temperature, replays=replays, **fields)
        packed.indices = np.array(indices, dtype=np.int64)
        return packed

    def cut(self, *, by_group: bool = False) -> list[range]:
        """The completions of each minibatch."""
        bounds = [0, *self.group_ends] if by_group else range(len(self.completions) + 1)
        count = min(self._config.algorithm.num_minibatches, len(bounds) - 1)
        parts = (split_evenly(len(bounds) - 1, count, index) for index in range(count))
        return [range(bounds[part.start], bounds[part.stop]) for part in parts]

    def passes(self, minibatches: Sequence[T]) -> Iterator[T]:
        """`num_iterations` times through them, for as long as the run has steps left."""
        return (each for each in [*minibatches] * self._config.algorithm.num_iterations if self.steps_left)

    def sampler_logprobs(self, indices: np.ndarray) -> np.ndarray:
        """[tokens]"""
        return self._sampler_logprobs[self._tokens(indices)]

    def old_logprobs(self, indices: np.ndarray) -> np.ndarray | None:
        """[tokens]: the policy's when the batch began, once they are known."""
        return self._old_logprobs[self._tokens(indices)] if self._has_old[indices].all() else None

    def note_logprobs(self, indices: np.ndarray, logprobs: np.ndarray) -> None:
        """Takes the policy's, if it is still as the batch found it, and holds the sampler's to them."""
        if self.steps or self._has_old[indices].all():
            return
        self._old_logprobs[self._tokens(indices)], self._has_old[indices] = logprobs, True
        on_policy = [
            self.completions[index].version_range.start == self.trainer_version for index in indices.tolist()
        ]
        self._check.require(self._gaps(indices[on_policy]), self._config.rollout.temperature)

    def log_minibatch(self, metrics: Mapping[str, float], span: range) -> bool:
        """`log_step`, for a step on that span of the completions."""
        if happened := self.log_step(metrics):
            self._spans.append(range(0) if span in self._spans else span)
        return happened

    def logs(self, committed: Mapping[str, float]) -> Iterator[Logs]:
        """The first step is charged with the sampling and scoring, and the last with the sync."""
        limit = self._config.log.samples_per_step
        shared = self._logprob_metrics() | self.metrics | group_metrics(self.groups)
        for step, span in zip(self.steps, self._spans, strict=True):
            line = (
                step | {name: value for name, value in shared.items() if name not in step} | dict(committed)
            )
            if step is not self.steps[-1]:
                line |= {"sync/bytes": 0, "time/sync": 0.0}
            line["step_time"] = sum(line[phase] for phase in _PHASES)
            shared |= {"time/sample": 0.0, "time/score": 0.0}
            shown = span if limit == "all" else span[:limit]
            records = (
                sample_records(step["step"], *self._members[i], float(self.advantages[i])) for i in shown
            )
            pictures = (
                each.picture
                for i in shown[:SAMPLES_PER_STEP]
                for sequence in self.completions[i].sequences
                for each in sequence.shown(self._members[i][0].prompt)
            )
            yield line, [*chain.from_iterable(records)], thumbnail_records(step["step"], pictures)

    def _logprob_metrics(self) -> Record:
        """How far the sampler was from the trainer."""
        gaps = self._gaps(known := np.flatnonzero(self._has_old))
        names = "sampling/sampling_logp_difference/mean", "sampling/sampling_logp_difference/max"
        metrics = dict(zip(names, mean_and_largest(gaps), strict=True))
        if self._correction and self.applies_correction:
            metrics |= self._correction.metrics(gaps, self.lengths[known])
        return metrics

    def _gaps(self, indices: np.ndarray) -> np.ndarray:
        tokens = self._tokens(indices)
        return self._old_logprobs[tokens] - self._sampler_logprobs[tokens]

    def _tokens(self, indices: np.ndarray) -> np.ndarray:
        return spans(starts(self.lengths)[indices], self.lengths[indices])
