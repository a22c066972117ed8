"""The one interface to a group of workers, and its simplest home: this process."""

import threading
import traceback
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from syncline.errors import InputError, RunError, SynclineError, WorkerLost

W = TypeVar("W")
R = TypeVar("R")


@dataclass(frozen=True)
class Rank:
    """A worker's place in its group."""

    index: int
    world_size: int
    device: torch.device


class WorkerGroup(AbstractContextManager["WorkerGroup[W]"], Generic[W]):
    """One worker a rank, all running the same code.

    An error on any rank ends the group. An `InputError` stays one, a rank that dies, stops or is cut
    off raises `WorkerLost`, and anything else becomes a `RunError`. Calls from several threads take turns.
    """

    is_in_process = False

    def __init__(self, size: int) -> None:
        self.size = size
        self.closed = False
        self.on_end: Callable[[], None] = lambda: None
        self.around_call: Callable[[object], AbstractContextManager[None]] = lambda fn: nullcontext()
        self._loss: WorkerLost | None = None
        self._closing, self._calling = threading.RLock(), threading.RLock()
        self._in_call = False

    def call(self, fn: Callable[..., R], *args: Any) -> list[R]:
        """`fn(worker, *args)` on every rank at once. The results are in rank order."""
        return self.call_each(fn, [args] * self.size)

    def call_each(self, fn: Callable[..., R], args_by_rank: Sequence[tuple[Any, ...]]) -> list[R]:
        """As `call`, with each rank's own arguments."""
        if len(args_by_rank) != self.size:
            raise ValueError(f"Got arguments for {len(args_by_rank)} ranks, but the group has {self.size}.")
        with self.around_call(fn), self._calling:
            self.check_open()
            if self._in_call:  # the user's code, on a rank in this process
                raise InputError("a loss can't call a model. Put what it needs in sample.data beforehand.")
            try:
                self._in_call = True
                return self._run(fn, args_by_rank)
            except BaseException:
                # The other ranks may be waiting for the failed one in a collective, and only we can end that.
                self.close()
                raise
            finally:
                self._in_call = False

    def check_open(self) -> None:
        """Raises if the group has ended: `WorkerLost` if that was why."""
        if self.closed:
            self.close()  # another thread may still be ending it
            raise self._why_ended()

    def close(self) -> None:
        """Ends the workers, whatever they are doing, from any thread. Closing again does nothing."""
        self._close(None)

    def _close(self, loss: WorkerLost | None) -> None:
        with self._closing:
            if not self.closed:
                self._loss, self.closed = loss, True
                try:
                    self._end()
                finally:
                    self.on_end()

    def _why_ended(self) -> RunError:
        return self._loss or RunError("This group of workers has ended. Start a new one.")

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _run(self, fn: Callable[..., R], args_by_rank: Sequence[tuple[Any, ...]]) -> list[R]: ...

    @abstractmethod
    def _end(self) -> None: ...


def call_together(*calls: tuple[WorkerGroup[Any], Callable[..., Any], tuple[Any, ...]]) -> list[list[Any]]:
    """Each `group.call(fn, *args)` at once. Returns or raises only when all of them are over.

    A group that fails ends alone. Of several errors, a fault in code or input goes before a lost rank.
    """
    for group, _, _ in calls:
        group.check_open()
    with ThreadPoolExecutor(len(calls)) as pool:
        try:
            futures = [pool.submit(group.call, fn, *args) for group, fn, args in calls]
            errors = [error for future in as_completed(futures) if (error := future.exception())]
        except BaseException:  # Ctrl-C
            for group, _, _ in calls:
                group.close()
            raise
    if errors:
        raise min(errors, key=lambda error: isinstance(error, WorkerLost))
    return [future.result() for future in futures]


def rank_error(label: str, error: BaseException) -> SynclineError:
    """What the controller raises for a rank's exception. Unlike the original, it can always be pickled."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    if not isinstance(error, SynclineError):
        return RunError(f"{label} failed with {type(error).__name__}: {error}\n\n{trace}")
    # An error raised on purpose says all that a user needs, so its traceback stays out of the message.
    kind = next((kind for kind in (InputError, WorkerLost) if isinstance(error, kind)), RunError)
    named = kind(f"{label}: {error}")
    named.add_note(trace)
    return named


class InProcessGroup(WorkerGroup[W]):
    """One rank, in the controller's process: no process group, and nothing is pickled."""

    is_in_process = True

    def __init__(self, factory: Callable[[Rank], W], device: torch.device) -> None:
        super().__init__(1)
        self._worker = _as_only_rank(factory, Rank(0, 1, device))

    def _run(self, fn: Callable[..., R], args_by_rank: Sequence[tuple[Any, ...]]) -> list[R]:
        return [_as_only_rank(fn, self._worker, *args_by_rank[0])]

    def _end(self) -> None:
        del self._worker


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Sets aside the modes that the caller has put torch in, which a rank in another process wouldn't have."""
    on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    exact_cpu, exact_gpu = (torch.autocast(device, enabled=False) for device in ("cpu", "cuda"))
    with on_cpu, exact_cpu, exact_gpu, torch.inference_mode(False):
        yield


def _as_only_rank(fn: Callable[..., R], *args: Any) -> R:
    try:
        with torch_defaults():
            return fn(*args)
    except SynclineError:
        raise
    except Exception as error:
        raise rank_error("rank 0", error) from error
