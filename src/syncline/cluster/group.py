"""The one interface to a group of workers, and its simplest home: this process."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import torch

from syncline.errors import InputError, RunError, SynclineError

W = TypeVar("W")
R = TypeVar("R")


@dataclass(frozen=True)
class Rank:
    """A worker's place in its group."""

    index: int
    world_size: int
    device: torch.device


class WorkerGroup(ABC, Generic[W]):
    """One worker a rank, all running the same code.

    An error on any rank ends the group. An `InputError` stays one, and anything else becomes a `RunError`.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.closed = False

    def call(self, fn: Callable[..., R], *args: Any) -> list[R]:
        """`fn(worker, *args)` on every rank at once. The results are in rank order."""
        return self.call_each(fn, [args] * self.size)

    def call_each(self, fn: Callable[..., R], args_by_rank: Sequence[tuple[Any, ...]]) -> list[R]:
        """As `call`, with each rank's own arguments."""
        if len(args_by_rank) != self.size:
            raise ValueError(f"Got arguments for {len(args_by_rank)} ranks, but the group has {self.size}.")
        if self.closed:
            raise RunError("This group of workers has ended. Start a new one.")
        try:
            return self._run(fn, args_by_rank)
        except BaseException:
            # The other ranks may be waiting for the failed one in a collective, and only we can end that.
            self.close()
            raise

    def close(self) -> None:
        """Ends the workers, whatever they are doing. Closing again does nothing."""
        if not self.closed:
            self.closed = True
            self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _run(self, fn: Callable[..., R], args_by_rank: Sequence[tuple[Any, ...]]) -> list[R]: ...

    @abstractmethod
    def _end(self) -> None: ...


def rank_error(index: int, error: BaseException) -> SynclineError:
    """What the controller raises for a rank's exception. Unlike the original, it can always be pickled."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    if not isinstance(error, SynclineError):
        return RunError(f"rank {index} failed with {type(error).__name__}: {error}\n\n{trace}")
    # An error raised on purpose says all that a user needs, so its traceback stays out of the message.
    named = (InputError if isinstance(error, InputError) else RunError)(f"rank {index}: {error}")
    named.add_note(trace)
    return named


class InProcessGroup(WorkerGroup[W]):
    """One rank, in the controller's process: no process group, and nothing is pickled."""

    def __init__(self, factory: Callable[[Rank], W], device: torch.device) -> None:
        super().__init__(1)
        self._worker = _as_only_rank(factory, Rank(0, 1, device))

    def _run(self, fn: Callable[..., R], args_by_rank: Sequence[tuple[Any, ...]]) -> list[R]:
        return [_as_only_rank(fn, self._worker, *args_by_rank[0])]

    def _end(self) -> None:
        del self._worker


def _as_only_rank(fn: Callable[..., R], *args: Any) -> R:
    try:
        return fn(*args)
    except SynclineError:
        raise
    except Exception as error:
        raise rank_error(0, error) from error
