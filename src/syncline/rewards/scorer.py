"""Scores groups of completions with the run's reward functions."""

import functools
import itertools
import logging
import math
import statistics
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import cloudpickle
from pydantic import ValidationError

from syncline.config.rewards import RewardConfig
from syncline.errors import InputError
from syncline.rewards.arguments import TrainerState, check_columns, trl_arguments, verl_arguments
from syncline.rewards.loading import Reward
from syncline.rewards.outcome import Outcome
from syncline.rewards.runner import CallError, Lost, Runner
from syncline.rewards.worker import Call
from syncline.samples import Completion, Group

__all__ = ["RewardEntry", "Scorer", "TrainerState", "logged_metrics"]

logger = logging.getLogger(__name__)

RewardEntry = RewardConfig | str | Callable[..., Any] | Mapping[str, Any]


@dataclass(frozen=True)
class _Request:
    """A call, and what its result is for."""

    call: Call
    reward: Reward
    group: Group
    completions: list[Completion]


class Scorer:
    """Holds a child process until `close()`. Any thread may use it."""

    def __init__(self, entries: Sequence[RewardEntry]) -> None:
        if not entries:
            raise InputError("rewards is empty. Name at least one, such as `rewards: [exact_match]`.")
        self._rewards: list[Reward] = []
        for entry in entries:
            self._rewards.append(_read_entry(entry, self._rewards))
        self.names = [reward.name for reward in self._rewards]
        self._columns: set[str] = set()
        self._call_ids = itertools.count()
        self._lock = threading.Lock()
        self._runner = Runner(self._rewards)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._runner.retired = True
        self._runner.close()

    def check_columns(self, columns: set[str], key: str) -> None:
        """Refuses data that lacks a column some function needs. `key` names the data, as in the config."""
        for reward, signature in zip(self._rewards, self._runner.signatures, strict=True):
            check_columns(reward, signature, columns, key)
        self._columns |= columns  # so that a batch whose rows all lack a column still passes it, as None

    def score(self, groups: Sequence[Group], state: TrainerState) -> dict[str, float]:
        """Fills in each completion's `reward`, `scores` and `extras`.

        Returns the means of what the functions logged, and each function's count of failed samples.
        """
        requests = {request.call.id: request for request in self._requests(groups, state)}
        try:
            with self._lock:
                results = self._runner.run([request.call for request in requests.values()])
        except CallError as error:
            request = requests[error.call.id]
            raise InputError(
                f'Reward "{request.reward.name}" on {request.group.prompt.place}: {error}'
            ) from None
        for group in groups:
            group.logged, group.failed = {}, dict.fromkeys(self.names, 0)
            for completion in group.completions:
                completion.scores, completion.extras = {}, {}
        self._record([(request, results[call_id]) for call_id, request in requests.items()])
        return logged_metrics(groups)

    def _requests(self, groups: Sequence[Group], state: TrainerState) -> Iterator[_Request]:
        columns = self._columns.union(*(group.prompt.columns for group in groups))
        for index, (reward, signature) in enumerate(zip(self._rewards, self._runner.signatures, strict=True)):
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
                    yield _Request(call, reward, group, completions)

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
                        completion.extras[f"{name}/{key}" if key in completion.extras else key] = values[
                            position
                        ]
        weights = {reward.name: reward.weight for reward in self._rewards}
        for completion in {id(c): c for request, _ in results for c in request.completions}.values():
            terms = [weights[name] * score for name, score in completion.scores.items() if score is not None]
            completion.reward = sum(terms) if terms and id(completion) not in failed else None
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


def _read_entry(entry: RewardEntry, earlier: list[Reward]) -> Reward:
    place = f"rewards[{len(earlier)}]"
    if isinstance(entry, str) or callable(entry):
        entry = {"name": entry}
    elif not isinstance(entry, RewardConfig | Mapping):
        raise InputError(f"{place} is {entry!r:.80}. Give a name, a function, or a mapping with `name`.")
    fields = dict(entry)
    source = fields.get("name")
    if callable(source):
        fields["name"] = _function_name(source)
    try:
        config = RewardConfig.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(
            f"{place}.{'.'.join(map(str, problem['loc']))}: {problem['msg']}. "
            f"A reward has the keys {', '.join(RewardConfig.model_fields)}."
        ) from None
    stem = config.name.rpartition(":")[2]
    candidates = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(2)))
    name = next(name for name in candidates if all(name != reward.name for reward in earlier))
    return Reward(
        name, source if callable(source) else config.name, config.weight, config.args, config.timeout_s
    )


def _function_name(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")
