"""The user's functions that see each step and each evaluation, and may stop the run."""

import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from syncline.errors import InputError
from syncline.processes.user_code import function_name
from syncline.run.resume import Start
from syncline.runtime.state import dump_state, read_state

logger = logging.getLogger(__name__)

STATE = "callbacks.json"  # in a checkpoint's folder
Kind = Literal["step", "evaluation"]
_FORM = "A callback is a function of one argument, with `kind`, `step`, `metrics`, `state` and `stop()`."


@dataclass
class Event:
    """What a callback is given. docs/extending.md is its manual."""

    kind: Kind
    step: int
    metrics: dict[str, Any]  # its line of metrics.jsonl
    _state: dict[str, Any] = field(repr=False)
    _stops: bool = field(default=False, repr=False)

    @property
    def state(self) -> dict[str, Any]:
        """Shared by the run's callbacks, and saved in its checkpoints."""
        return self._state

    def stop(self) -> None:
        """Ends the run after this batch, as if it were the last."""
        self._stops = True


Callback = Callable[[Event], object]


def checked_callbacks(given: Any) -> tuple[Callback, ...]:
    callbacks = tuple(given) if isinstance(given, list | tuple) else () if given is None else (given,)
    for index, callback in enumerate(callbacks):
        kind = callback if isinstance(callback, type) else type(callback)
        place = f"callbacks[{index}], {function_name(callback)},"
        ancestors = {each.__name__ for each in kind.__mro__}
        if "TrainerCallback" in ancestors:
            fix = "Set eval.early_stopping instead." if "EarlyStoppingCallback" in ancestors else _FORM
            raise InputError(f"{place} is a TrainerCallback, which needs transformers' Trainer. {fix}")
        if isinstance(callback, type):
            raise InputError(f"{place} is a class. Give a function, or an instance with `__call__`.")
        if not callable(callback) or not _takes_one_argument(callback):
            raise InputError(f"{place} can't be called with one argument. {_FORM}")
        lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if any(is_lazy(each) for is_lazy in lazy for each in (callback, kind.__call__)):
            raise InputError(f"{place} is async or a generator, so it would never run. Use a plain function.")
    return callbacks


def _takes_one_argument(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # a built-in may have no signature
        pass
    return True


def stays_stopped(start: Start, callbacks: Sequence[Callback]) -> bool:
    """Whether the callback that ended the run is given again, for a run of the same length."""
    is_given = start.state.stopped_by in [function_name(each) for each in callbacks]
    return is_given and not start.changes.by_key.keys() & {"max_steps", "epochs"}


class Callbacks:
    """Calls them in order. What one raises is kept as `fault`, so that the run can save first."""

    def __init__(self, callbacks: Sequence[Callback], resumed: Path | None) -> None:
        self._callbacks = callbacks
        self._state = read_state(resumed, STATE) if resumed else {}
        self.files = dump_state(self._state, STATE)  # for a checkpoint: as of the last event that went well
        self.fault: BaseException | None = None
        self.stopped_by: str | None = None
        self._has_warned = False

    def tell(self, kind: Kind, line: Mapping[str, Any], *, is_closing: bool = False) -> None:
        """A closing evaluation leaves no trace, since a run that is made longer takes it back."""
        if self.fault or not self._callbacks:
            return
        try:
            stoppers = [each for each in self._callbacks if self._call(each, kind, line)]
            if not is_closing:
                self.files = dump_state(self._state, STATE)
        except (Exception, SystemExit) as error:
            self.fault = error
            return
        if stoppers and not is_closing:
            self.stopped_by = self.stopped_by or function_name(stoppers[0])

    def _call(self, callback: Callback, kind: Kind, line: Mapping[str, Any]) -> bool:
        event = Event(kind, line["step"], dict(line), self._state)
        if callback(event) is True and not event._stops and not self._has_warned:
            self._has_warned = True
            logger.warning(
                'The callback "%s" returned True, which does nothing. To end the run, call event.stop().',
                function_name(callback),
            )
        return event._stops
