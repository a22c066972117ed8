"""What the user's functions take, and where they stand or failed."""

import asyncio
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple, Self

from syncline.processes.values import encodable, without_middle

_OURS = (f"{Path(__file__).parents[1]}/", f"{Path(asyncio.__file__).parent}/")
_MOST_CHARACTERS = 2**16  # of a traceback


class Parameters(NamedTuple):
    """Those that a function takes by keyword."""

    named: tuple[str, ...]
    required: frozenset[str]
    takes_any: bool  # it has **kwargs

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        every = inspect.signature(function).parameters.values()
        named = [p for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        required = frozenset(p.name for p in named if p.default is p.empty)
        return cls(tuple(p.name for p in named), required, any(p.kind is p.VAR_KEYWORD for p in every))

    def taken(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self.takes_any or name in self.named}


def awaiting(task: asyncio.Future[Any]) -> Iterator[FrameType]:
    """Its coroutines' frames, from the outside in."""
    coroutine: Any = task.get_coro() if isinstance(task, asyncio.Task) else None
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def users_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(_OURS)]
    return _shortened("".join(summary.format()))


def users_stack(frames: list[FrameType]) -> str:
    theirs = [(each, each.f_lineno) for each in frames if not each.f_code.co_filename.startswith(_OURS)]
    return _shortened("".join(traceback.StackSummary.extract(theirs).format()))


def _shortened(text: str) -> str:
    """Only this process knows the credentials that the code has put in its environment, as from a .env file."""
    return encodable(without_middle(text, _MOST_CHARACTERS)).rstrip()
