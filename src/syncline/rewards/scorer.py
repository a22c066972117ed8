"""Scores groups of completions with the run's reward functions."""

import itertools
import logging
import math
import statistics
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle

from syncline.errors import InputError
from syncline.rewards.arguments import TrainerState, check_columns, trl_arguments, verl_arguments
from syncline.rewards.entries import RewardEntry, read_entries
from syncline.rewards.loading import Reward
from syncline.rewards.outcome import Outcome
from syncline.rewards.runner import CallError, Lost, Runner
from syncline.rewards.worker import Call
from syncline.samples import Completion, Group

__all__ = ["RewardEntry", "Scorer", "TrainerState", "logged_metrics"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Request:
    """What a result is for."""

    reward: Reward
    group: Group
    completions: list[Completion]


class Scorer:
    """Holds a child process until `close()`. Any thread may use it."""

    def __init__(self, entries: Sequence[RewardEntry]) -> None:
        if not entries:
            raise InputError("rewards is empty. Name at least one, such as `rewards: [exact_match]`.")
        self._rewards = read_entries(entries)
        self.names = [reward.name for reward in self._rewards]
        self.models = [reward for reward in self._rewards if reward.is_model]
        # By name, what scores for each of those. The run fills it in once it has workers to hold them.
        self.judges: dict[str, Callable[[Sequence[Group]], list[Outcome]]] = {}
        self._functions = [reward for reward in self._rewards if not reward.is_model]
        self._columns: set[str] = set()
        self._call_ids = itertools.count()
        self._lock = threading.Lock()
        self._runner = Runner(self._functions)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._runner.retired = True
        self._runner.close()

    def check_columns(self, columns: set[str], key: str) -> None:
        """Refuses data that lacks a column some function needs. `key` names the data, as in the config."""
        for reward, signature in zip(self._functions, self._runner.signatures, strict=True):
            check_columns(reward, signature, columns, key)
        self._columns |= columns  # so that a batch whose rows all lack a column still passes it, as None

    def score(self, groups: Sequence[Group], state: TrainerState) -> dict[str, float]:
        """Fills in each completion's `reward`, `scores` and `extras`.

        Returns the means of what the functions logged, and each function's count of failed samples.
        """
        calls = list(self._requests(groups, state))
        requests = {call.id: request for call, request in calls}
        try:
            with self._lock:
                results = self._runner.run([call for call, _ in calls])
        except CallError as error:
            request = requests[error.call.id]
            raise InputError(
                f'Reward "{request.reward.name}" on {request.group.prompt.place}: {error}'
            ) from None
        answers = [(request, results[call_id]) for call_id, request in requests.items()]
        for reward in self.models if groups else ():
            for group, outcome in zip(groups, self.judges[reward.name](groups), strict=True):
                answers.append((_Request(reward, group, group.completions), outcome))
        for group in groups:
            group.logged, group.failed = {}, dict.fromkeys(self.names, 0)
            for completion in group.completions:
                completion.scores, completion.extras = {}, {}
        self._record(sorted(answers, key=lambda answer: answer[0].reward.position))
        return logged_metrics(groups)

    def _requests(self, groups: Sequence[Group], state: TrainerState) -> Iterator[tuple[Call, _Request]]:
        columns = self._columns.union(*(group.prompt.columns for group in groups))
        for index, reward in enumerate(self._functions):
            signature = self._runner.signatures[index]
            for group in groups:
                if signature.per_sample:
                    parts = [
                        ([completion], verl_arguments(reward, signature, group.prompt, completion, columns))
                        for completion in group.completions
                    ]
                else:
                    parts = [(group.completions, trl_arguments(signature, group, columns, state))]
                for completions, arguments in parts:
                    pickled = _pickle(arguments, reward, group.prompt.place)
                    call = Call(next(self._call_ids), index, group.draw, len(completions), pickled)
                    yield call, _Request(reward, group, completions)

    def _record(self, results: list[tuple[_Request, Outcome | Lost]]) -> None:
        """Writes results into their groups and completions, and warns of the failures."""
        faults: Counter[tuple[str, str, str]] = Counter()
        failed: set[int] = set()
        for request, result in results:
            name, group = request.reward.name, request.group
            for key, value in result.metrics if isinstance(result, Outcome) else ():
                if math.isfinite(value):
                    group.logged.setdefault(key, []).append(value)
            for position, completion in enumerate(request.completions):
                completion.scores[name], fault = _score_or_fault(result, position)
                if fault:
                    faults[name, group.prompt.place, fault] += 1
                    group.failed[name] += 1
                    failed.add(id(completion))
                if isinstance(result, Outcome):
                    for key, values in result.extras.items():
                        unique = f"{name}/{key}" if key in completion.extras else key
                        completion.extras[unique] = values[position]
        weights = {reward.name: reward.weight for reward in self._rewards}
        for completion in {id(c): c for request, _ in results for c in request.completions}.values():
            terms = [weights[name] * score for name, score in completion.scores.items() if score is not None]
            completion.failed = id(completion) in failed
            completion.reward = sum(terms) if terms and not completion.failed else None
        for (name, place, fault), count in faults.items():
            logger.warning('Reward "%s" on %s: it %s. Samples left unscored: %d.', name, place, fault, count)


def _score_or_fault(result: Outcome | Lost, position: int) -> tuple[float | None, str | None]:
    if isinstance(result, Lost):
        return None, result.reason
    score = result.scores[position]
    return (score, None) if score is None or math.isfinite(score) else (None, f"returned {score}")


def logged_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """The means of what reward functions logged about these groups, and each one's count of failed samples."""
    logged: dict[str, list[float]] = defaultdict(list)
    failed: dict[str, float] = defaultdict(float)
    for group in groups:
        for name, values in group.logged.items():
            logged[name] += values
        for name, count in group.failed.items():
            failed[f"rewards/{name}/failed"] += count
    return {name: statistics.fmean(values) for name, values in logged.items()} | failed


def _pickle(arguments: dict[str, Any], reward: Reward, place: str) -> bytes:
    try:
        # The entry's args are bound in the worker, and win over a column of the same name.
        return cloudpickle.dumps(
            {name: value for name, value in arguments.items() if name not in reward.args}
        )
    except Exception as error:
        raise InputError(
            f'{place}: a column can\'t be sent to reward "{reward.name}" ({error}). Keep plain data in rows.'
        ) from None
