"""Checks what a function returned and logged, and reduces it to plain Python values. Runs in the worker."""

import math
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from syncline.errors import InputError


@dataclass
class Outcome:
    """What one call gave. `scores` and each list in `extras` have one entry per completion."""

    size: int
    scores: list[float | None] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)

    def log_metric(self, name: str, value: Any) -> None:
        if (number := _number(value)) is None:
            raise InputError(f"it gave {value!r:.80} to log_metric({name!r}). Give a number.")
        self.metrics.append((str(name), number))

    def log_extra(self, column: str, values: Any) -> None:
        if not _is_list(values):
            raise InputError(
                f"it gave {values!r:.80} to log_extra({column!r}). Give one value per completion."
            )
        self.extras.setdefault(str(column), []).extend(_plain(value) for value in values)

    def read_trl(self, returned: Any) -> None:
        fix = "Return a list with one number, or None, per completion."
        if not _is_list(returned):
            raise InputError(f"it returned {returned!r:.80}, not a list. {fix}")
        self.scores = [_score(value, fix) for value in returned]
        if len(self.scores) != self.size:
            raise InputError(f"it returned {len(self.scores)} scores for {self.size} completions. {fix}")
        for column, values in self.extras.items():
            if len(values) != self.size:
                raise InputError(
                    f"it gave {len(values)} values to log_extra({column!r}) for {self.size} completions. "
                    "Give one value per completion."
                )

    def read_verl(self, returned: Any, name: str) -> None:
        fix = 'Return a number, None, or a dict with a number under "score".'
        entries = dict(returned) if isinstance(returned, Mapping) else {"score": returned}
        if "score" not in entries:
            raise InputError(f"it returned a dict with the keys {list(entries)}. {fix}")
        self.scores = [_score(entries.pop("score"), fix)]
        for key, value in entries.items():
            self.extras[str(key)] = [_plain(value)]
            if (number := _number(value)) is not None:
                self.metrics.append((f"rewards/{name}/{key}", number))


def _is_list(value: Any) -> bool:
    is_scalar_array = getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not (
        isinstance(value, str | bytes | Mapping | Set) or is_scalar_array
    )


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
        raise InputError(f"it returned {value!r:.80} as a score. {fix}")
    return number


def _plain(value: Any) -> Any:
    """A value that strict JSON can hold, and that the parent can unpickle without the user's modules."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if type(value) is float:
        return value if math.isfinite(value) else None
    return value if value is None or type(value) in (bool, int) else str(value)
