"""Checks what a function returned and logged, and reduces it to plain Python values. Runs in the worker."""

import math
from collections.abc import Iterable, Mapping, Set, Sized
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from syncline.errors import InputError
from syncline.processes.values import MAX_DEPTH, TooDeep, encodable, measure, shown

MAX_SCORE = 1e15  # losses and gradient norms square a reward, in float32, which ends at 3e38
MAX_ATTACHED = 2**20  # characters, by one function to one completion
MAX_METRIC_VALUES = 10_000  # for each completion of a call
MAX_METRIC_NAMES = 10_000  # of one function
MAX_NAME_CHARACTERS = 256
_MAX_JSON_BITS = 14_000  # Python writes no whole number of more than 4,300 digits


class GaveUp(Exception):
    """A built-in's way to fail on a sample that it would only fail on again."""


@dataclass
class Outcome:
    """What one call gave. `scores` and each list in `extras` have one entry per completion."""

    size: int
    scores: list[float | None] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    fault: str | None = None  # why its scores are NaN, if that is known

    def fault_at(self, position: int) -> str | None:
        score = self.scores[position]
        return None if score is None or math.isfinite(score) else self.fault or f"returned {score}"


class Collector:
    """Builds one call's outcome. `metric_names` holds those that the function has logged so far."""

    def __init__(self, size: int, metric_names: set[str]) -> None:
        self.outcome, self._size, self._metric_names = Outcome(size), size, metric_names
        self._room = [MAX_ATTACHED] * size

    def log_metric(self, name: str, value: Any) -> None:
        name = _name(name)
        if (number := _number(value)) is None:
            raise InputError(f"it gave {shown(value)} to log_metric({name!r}). Give a number.")
        self._add_metric(name, number)

    def log_extra(self, column: str, values: Any) -> None:
        column = _name(column)
        if not _is_list(values):
            raise InputError(
                f"it gave {shown(values)} to log_extra({column!r}). Give one value per completion."
            )
        self._attach(column, values)

    def read_trl(self, returned: Any) -> None:
        fix = "Return a list with one number, or None, per completion."
        self.outcome.scores = [_score(value, fix) for value in self._one_each(returned, fix)]
        for column, values in self.outcome.extras.items():
            if len(values) != self._size:
                raise self._miscounted(column, len(values))

    def read_verl(self, returned: Any, name: str) -> None:
        """`returned` has a result for each completion, as verl's batch form gives them."""
        fix = 'Return a list with a number, None, or a dict with a "score", per completion.'
        if isinstance(returned, Mapping) and "score" in returned:  # a list for each key
            columns = [self._one_each(values, fix) for values in returned.values()]
            returned = [dict(zip(returned, values, strict=True)) for values in zip(*columns, strict=True)]
        results = self._one_each(returned, fix)
        fix = 'Return a number, None, or a dict with a number under "score".'
        for position, result in enumerate(results):
            entries = result if isinstance(result, Mapping) else {"score": result}
            if "score" not in entries:
                keys = shown(list(islice(entries, 20)))
                raise InputError(f"it returned a dict with the keys {keys}. {fix}")
            self.outcome.scores.append(_score(entries["score"], fix))
            for key, value in entries.items():
                if key != "score":
                    self._attach(key := _name(key), [])
                    attached = self.outcome.extras[key]
                    attached[:] = [*attached, *[None] * position][:position]  # 1 and "1" are one key here
                    self._attach(key, [value])
                    if (number := _number(value)) is not None:
                        self._add_metric(f"rewards/{name}/{key}", number)
        for attached in self.outcome.extras.values():
            attached += [None] * (self._size - len(attached))

    def add_verdicts(self, right_above: float, name: str) -> None:
        """As if the function had returned `acc`."""
        verdicts = [None if score is None else score > right_above for score in self.outcome.scores]
        self.outcome.extras["acc"] = verdicts
        self.outcome.metrics += [
            (f"rewards/{name}/acc", float(each)) for each in verdicts if each is not None
        ]

    def _one_each(self, returned: Any, fix: str) -> list[Any]:
        if callable(returned):
            fix = "If it is a factory, name its parameters in place of **kwargs, and give each in `args`."
        if not _is_list(returned):
            raise InputError(f"it returned {shown(returned)}, not a list. {fix}")
        values = list(islice(returned, self._size + 1))
        if len(values) != self._size:
            count = len(returned) if isinstance(returned, Sized) else self._count(len(values))
            raise InputError(f"it returned {count} scores for {self._size} completions. {fix}")
        return values

    def _add_metric(self, name: str, number: float) -> None:
        if name not in self._metric_names and len(self._metric_names) == MAX_METRIC_NAMES:
            raise InputError(
                f"it logged metrics under more than {MAX_METRIC_NAMES:,} names, which is the limit. "
                f"The last was {name!r}. Use the same names for all samples."
            )
        if len(self.outcome.metrics) == MAX_METRIC_VALUES * self._size:
            raise InputError(
                f"it logged more than {MAX_METRIC_VALUES:,} values for each completion, which is the limit. "
                "Log their mean."
            )
        self._metric_names.add(name)
        self.outcome.metrics.append((name, number))

    def _attach(self, column: str, values: Iterable[Any]) -> None:
        if column not in self.outcome.extras and len(self.outcome.extras) == MAX_METRIC_NAMES:
            raise InputError(f"it attached values under more than {MAX_METRIC_NAMES:,} names. Use fewer.")
        attached = self.outcome.extras.setdefault(column, [])
        for position, value in enumerate(values, len(attached)):
            if position == self._size:
                raise self._miscounted(column, position + 1)
            try:
                self._room[position] -= len(column) + measure(value, self._room[position])
            except TooDeep:
                raise InputError(
                    f"its value for {column!r} holds itself, or is nested deeper than the limit of "
                    f"{MAX_DEPTH}. Attach plain data."
                ) from None
            if self._room[position] < 0:
                raise InputError(
                    f"with {column!r}, it attached more than {MAX_ATTACHED:,} characters to one completion, "
                    "which is the limit. Attach a part, or write the value to a file of your own."
                )
            attached.append(_plain(value))

    def _miscounted(self, column: str, count: int) -> InputError:
        return InputError(
            f"it gave {self._count(count)} values to log_extra({column!r}) for {self._size} completions. "
            "Give one value per completion."
        )

    def _count(self, seen: int) -> str:
        """Nothing is read past the first value too many, since there may be no last."""
        return f"more than {self._size}" if seen > self._size else str(seen)


def _name(name: Any) -> str:
    if len(text := str(name)) > MAX_NAME_CHARACTERS:
        raise InputError(
            f"it logged under a name of {len(text):,} characters, and the limit is {MAX_NAME_CHARACTERS}. "
            "Shorten it."
        )
    return encodable(text)


def _is_list(value: Any) -> bool:
    is_one_value = isinstance(value, str | bytes | Mapping | Set) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not is_one_value


def _number(value: Any) -> float | None:
    """None if it isn't one. Text never is, though float() would parse "1.0"."""
    try:
        value = value.item() if hasattr(value, "item") else value
        return float(value) if hasattr(value, "__float__") else None
    except OverflowError:
        return math.inf
    except (TypeError, ValueError, RuntimeError):  # torch raises the last for a tensor of several numbers
        return None


def _score(value: Any, fix: str) -> float | None:
    number = _number(value)
    if number is None and value is not None:
        raise InputError(f"it returned {shown(value)} as a score. {fix}")
    return number


def _plain(value: Any) -> Any:
    """A value that strict JSON can hold, and that the parent can unpickle without the user's modules."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {encodable(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if type(value) is float:
        return value if math.isfinite(value) else None
    if type(value) is int and value.bit_length() > _MAX_JSON_BITS:
        return hex(value)
    return value if value is None or type(value) in (bool, int) else encodable(str(value))
