"""Scores groups of completions with the run's reward functions."""

import itertools
import logging
import math
import statistics
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from syncline.errors import InputError
from syncline.processes.values import scrubbed
from syncline.rewards.arguments import call_arguments, check_columns, pickled
from syncline.rewards.entries import RewardEntry, read_entries, with_made_names
from syncline.rewards.loading import Reward, TrainerState
from syncline.rewards.names import field_name, metric_name
from syncline.rewards.outcome import MAX_SCORE, Outcome
from syncline.rewards.retries import try_again
from syncline.rewards.runner import CallError, Lost, Results, Runner
from syncline.rewards.verdicts import find_grader, verdicts_of
from syncline.rewards.worker import RewardCall
from syncline.samples import Completion, Group

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Request:
    """What one call is asked to score."""

    reward: Reward
    group: Group
    completions: list[Completion]
    is_split: bool = False  # from a call for several completions, which gave no answer


class Fault(NamedTuple):
    """Why a reward failed on a completion."""

    reward: str
    place: str
    completion: Completion
    reason: str  # to follow "it"


_Answer = tuple[_Request, Outcome | Lost]


class Scorer(AbstractContextManager["Scorer"]):
    """Calls a run's rewards, from any thread. It holds child processes until `close()`. `stop` is `rollout.stop`."""

    def __init__(
        self,
        entries: Sequence[RewardEntry],
        stop: Sequence[str] = (),
        *,
        normalizes_each: bool = False,
        positions: Mapping[str, Sequence[int]] | None = None,
    ) -> None:
        """By each source's key, `positions` has those of the entries that score its rows. By default all do."""
        read, self._stop = read_entries(entries), tuple(stop)
        with ExitStack() as stack:
            self._places = _start_runners([reward for reward in read if not reward.is_model], stack)
            self._stack = stack.pop_all()
        signatures = {at: runner.signatures[index] for at, (runner, index) in self._places.items()}
        self._rewards = with_made_names(read, signatures)
        self._signatures = {self._rewards[at].name: signature for at, signature in signatures.items()}
        self.weights = {each.name: each.weight for each in self._rewards}
        self._normalizes_each = normalizes_each
        self._by_source = {key: [self._rewards[at] for at in own] for key, own in (positions or {}).items()}
        self.names = [reward.name for reward in self._rewards]
        self.models = [reward for reward in self._rewards if reward.is_model]
        # The function that scores with each of those, by name. The run adds them once its workers hold the models.
        self.reward_models: dict[str, Callable[[Sequence[Group]], list[Outcome]]] = {}
        # With a list here, failures go to it in place of warnings, and a function's exception is one more of them.
        self.faults: list[Fault] | None = None
        # Those that any row has: of each source in a list by its key, and under None of the others together.
        self._columns: dict[str | None, set[str]] = {None: set()}
        self._call_ids = itertools.count()
        self._lock = threading.Lock()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def rewards_of(self, key: str) -> list[Reward]:
        """Those that score the rows of the source with that key."""
        return self._by_source.get(key, self._rewards)

    def check_columns(self, columns: set[str], key: str, *, is_listed: bool = False) -> None:
        """Refuses data that lacks a column some function needs. `key` names the data, as in the config."""
        for reward in self.rewards_of(key):
            if not reward.is_model:
                check_columns(reward, self._signatures[reward.name], columns, key)
        # So that a batch whose rows all lack a column still passes it, as None.
        self._columns.setdefault(key if is_listed else None, set()).update(columns)

    def score(self, groups: Sequence[Group], state: TrainerState) -> dict[str, float]:
        """Fills in each completion's `reward`, `scores`, `extras` and `failed`, whatever they held before.

        Returns the means of what the functions logged, and each function's count of failed samples.
        """
        # No reward sees an episode that its environment couldn't finish. It fails with all of them.
        sound = [
            _Request(reward, group, completions)
            for reward in self._rewards
            for group in groups
            if any(reward is own for own in self.rewards_of(group.prompt.source_key))
            and (completions := list(filter(_is_finished, group.completions)))
        ]
        with self._lock:
            answers = self._ask_functions([r for r in sound if not r.reward.is_model], state)
        for reward in self.models:
            if requests := [request for request in sound if request.reward is reward]:
                asked = [replace(request.group, completions=request.completions) for request in requests]
                answers += zip(requests, self.reward_models[reward.name](asked), strict=True)
        for group in groups:
            weights = {reward.name: reward.weight for reward in self.rewards_of(group.prompt.source_key)}
            unscored: dict[str, float | None] = dict.fromkeys(weights, math.nan)
            group.logged, group.weights = {}, weights if self._normalizes_each else None
            for completion in group.completions:
                completion.scores, completion.extras, completion.failed = unscored.copy(), {}, False
        faults = _record(sorted(answers, key=lambda answer: answer[0].reward.position))
        (_warn_of if self.faults is None else self.faults.extend)(faults)
        for group in groups:
            _settle(group, self.rewards_of(group.prompt.source_key))
        return logged_metrics(groups)

    def verdicts(
        self, groups: Sequence[Group], is_asked_for: bool = False
    ) -> list[list[float | None]] | None:
        """For one source's scored groups, how right each completion is, from 0 to 1. None if no reward tells."""
        grader = self.grader(groups, is_asked_for=is_asked_for)
        return None if grader is None else verdicts_of(groups, grader)

    def grader(
        self, groups: Sequence[Group], earlier: str | None = None, is_asked_for: bool = False
    ) -> str | None:
        """The name of the reward that tells right from wrong in these scored groups of one source, if one does."""
        rewards = self.rewards_of(groups[0].prompt.source_key) if groups else self._rewards
        return find_grader(groups, rewards, self._signatures, is_asked_for, earlier)

    def _ask_functions(self, whole: list[_Request], state: TrainerState) -> list[_Answer]:
        """All the calls together, and then a call for each sample of those that gave no answer."""
        columns: dict[str, set[str]] = {}
        for prompt in (request.group.prompt for request in whole):
            known = self._columns.get(prompt.source_key, self._columns[None])
            columns.setdefault(prompt.source_key, set(known)).update(prompt.columns)
        requests = []
        for request in whole:
            per_sample = self._signatures[request.reward.name].per_sample
            requests += _one_by_one(request) if per_sample else [request]
        run = partial(self._run, columns=columns, state=state)
        first = list(zip(requests, run(requests), strict=True))
        _warn_of_retries(first)
        # A function may compare a group's samples, so a group that another may have held up stays whole.
        again = iter(try_again([answer[0] for answer in first if _may_be_held_up(*answer)], run))
        answers = [(answer[0], next(again)) if _may_be_held_up(*answer) else answer for answer in first]
        singles = [part for answer in answers if isinstance(answer[1], Lost) for part in _split(answer[0])]
        last = zip(singles, try_again(singles, run), strict=True)
        found: list[_Answer] = []
        for request, result in answers:
            is_lost = isinstance(result, Lost)
            found += itertools.islice(last, len(request.completions)) if is_lost else [(request, result)]
        return found

    def _run(
        self, requests: list[_Request], columns: Mapping[str, set[str]], state: TrainerState
    ) -> list[Outcome | Lost]:
        calls = [self._call(each, columns[each.group.prompt.source_key], state) for each in requests]
        by_runner: dict[Runner, list[RewardCall]] = defaultdict(list)
        for request, call in zip(requests, calls, strict=True):
            by_runner[self._places[request.reward.position][0]].append(call)
        results: Results = {}
        try:
            for runner, its_calls in by_runner.items():
                results |= runner.run(its_calls)
        except CallError as error:
            request = requests[calls.index(error.call)]
            alone = ", given one completion after its group's call failed" if request.is_split else ""
            raise InputError(
                f'Reward "{request.reward.name}" on {request.group.prompt.place}{alone}: {error}'
            ) from None
        return [results[call.id] for call in calls]

    def _call(self, request: _Request, columns: set[str], state: TrainerState) -> RewardCall:
        reward, prompt, completions = request.reward, request.group.prompt, request.completions
        signature = self._signatures[reward.name]
        arguments = call_arguments(reward, signature, prompt, completions, columns, state)
        if reward.is_built_in and "stop" in signature.named:
            arguments["stop"] = self._stop
        try:
            sent = pickled(arguments)
        except Exception as error:
            raise InputError(
                f'{prompt.place}: a column can\'t be sent to reward "{reward.name}" ({error}). '
                "Keep plain data in rows."
            ) from None
        index, survives = self._places[reward.position][1], self.faults is not None
        return RewardCall(next(self._call_ids), index, reward.name, len(completions), sent, survives)


def _start_runners(functions: Sequence[Reward], stack: ExitStack) -> dict[int, tuple[Runner, int]]:
    """By its position, each function's runner and its index there. Those with one worker share it."""
    places: dict[int, tuple[Runner, int]] = {}
    shared = [reward for reward in functions if reward.workers == 1]
    for rewards in filter(None, [shared, *([reward] for reward in functions if reward.workers > 1)]):
        runner = stack.enter_context(closing(Runner(rewards, rewards[0].workers)))
        places |= {reward.position: (runner, index) for index, reward in enumerate(rewards)}
    return places


def _is_finished(completion: Completion) -> bool:
    return not (completion.episode and completion.episode.fault)


def _one_by_one(request: _Request) -> list[_Request]:
    return [replace(request, completions=[completion]) for completion in request.completions]


def _split(request: _Request) -> list[_Request]:
    return _one_by_one(replace(request, is_split=len(request.completions) > 1))


def _may_be_held_up(request: _Request, result: Outcome | Lost) -> bool:
    return isinstance(result, Lost) and result.in_company and len(request.completions) > 1


def _warn_of_retries(answers: list[_Answer]) -> None:
    places: dict[tuple[str, str], str] = {}
    for request, result in answers:
        if isinstance(result, Lost):
            places.setdefault((request.reward.name, result.reason), request.group.prompt.place)
    for (name, reason), place in places.items():
        logger.warning('Reward "%s" on %s: it %s. The samples are tried again.', name, place, reason)


def _warn_of(faults: Iterable[Fault]) -> None:
    for (name, place, reason), count in Counter((f.reward, f.place, f.reason) for f in faults).items():
        logger.warning('Reward "%s" on %s: it %s. Failed samples: %d.', name, place, reason, count)


def _record(answers: list[_Answer]) -> list[Fault]:
    """Writes results into their groups and completions, and returns the failures, whose scores it leaves."""
    faults = []
    logs = scrubbed([(r.metrics, r.extras) if isinstance(r, Outcome) else ([], {}) for _, r in answers])
    for (request, result), (metrics, extras) in zip(answers, logs, strict=True):
        name, group = request.reward.name, request.group
        for key, value in metrics:
            if math.isfinite(value):
                # A reward model's metrics are the run's own.
                logged_as = key if request.reward.is_model else metric_name(name, key)
                group.logged.setdefault(logged_as, []).append(value)
        most = MAX_SCORE / max(1, abs(request.reward.weight))
        for position, completion in enumerate(request.completions):
            score = result.scores[position] if isinstance(result, Outcome) else math.nan
            if score is None or abs(score) <= most:
                completion.scores[name] = score
            else:
                reason = result.fault_at(position) or _oversize(request, score)
                faults.append(Fault(name, group.prompt.place, completion, reason))
            for key, values in extras.items():
                completion.extras[field_name(name, key, completion.extras)] = values[position]
    return faults


def _oversize(request: _Request, score: float) -> str:
    """A huge penalty only fails its sample, as it may be the distance to a number that the model wrote.

    A huge reward stops the run: as a failure, the best sample would be trained on as the worst.
    """
    reward = request.reward
    weighted = f" with a weight of {reward.weight:g}" if reward.weight != 1 else ""
    fault = f"returned {score:g}{weighted}, and training takes rewards within ±{MAX_SCORE:g}"
    if score * reward.weight > 0:
        raise InputError(
            f'Reward "{reward.name}" on {request.group.prompt.place}: it {fault}. Scale it down.'
        )
    return fault


def _settle(group: Group, rewards: Sequence[Reward]) -> None:
    """Gives each failure, whose score is NaN so far, its failure score, and each completion its reward."""
    group.failed = {}
    for reward in rewards:
        scores = [
            (each, score) for each in group.completions if (score := each.scores[reward.name]) is not None
        ]
        if failures := [each for each, score in scores if math.isnan(score)]:
            given = [score for _, score in scores if not math.isnan(score)]
            worst = (max if reward.weight < 0 else min)([0.0, *given])
            for each in failures:
                each.scores[reward.name] = worst if reward.failure_score is None else reward.failure_score
                each.failed = True
        group.failed[reward.name] = len(failures)
    for completion in group.completions:
        terms = [r.weight * score for r in rewards if (score := completion.scores[r.name]) is not None]
        completion.reward = sum(terms) if terms else None


def logged_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """The means of what reward functions logged about these groups, and each one's count of failed samples."""
    logged: dict[str, list[float]] = defaultdict(list)
    failed: dict[str, float] = defaultdict(float)
    for group in groups:
        for name, values in group.logged.items():
            logged[name] += values
        for name, count in group.failed.items():
            failed[f"rewards/{name}/failed"] += count
    # `fmean` would overflow on a sum of large values.
    return {name: statistics.mean(values) for name, values in logged.items()} | failed
