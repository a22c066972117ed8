"""A process group over the ranks of two groups of workers, which either of them can outlive."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from syncline import peers
from syncline.errors import WorkerLost
from syncline.parallel.gather import gather_values

T = TypeVar("T")

_POLL_S = 0.05
_CONNECT_TIMEOUT = timedelta(minutes=5)  # counted from when every rank has arrived
_NCCL_WAIT = "TORCH_NCCL_BLOCKING_WAIT"


class BridgeBroken(WorkerLost):
    """A rank of the bridge was lost. The default process group is unharmed, and a new bridge can be built."""


class MeetingPoint(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def cancel_key(self) -> str: ...

    def connect(self) -> dist.Store: ...


class Bridge:
    """Rank `index` of `size`. All of them must build it, and it has the methods of `transfer.World`.

    Neither gloo nor NCCL can be woken from a wait for a rank that has gone silent. So every wait runs on a
    thread that can be left behind, while the caller looks out for the meeting point's cancellation.
    """

    def __init__(self, rendezvous: MeetingPoint, index: int, size: int, device: torch.device) -> None:
        self.index, self.size, self.device = index, size, device
        self._cancel_key = rendezvous.cancel_key
        self._store = rendezvous.connect()
        self._patience = self._store.underlying_store.timeout  # type: ignore[attr-defined]
        self._group: Any = None
        self._closed = False
        self._store.add("arrived", 1)
        while self._store.add("arrived", 0) < size:
            self._check()
            time.sleep(_POLL_S / 5)
        # A connection of its own, since a blocked one would hold up our look-outs.
        self._group_store = rendezvous.connect()
        self._group = self._guarded(lambda _: self._connect(self._group_store, rendezvous.name))
        if device.type == "cuda":
            # NCCL would make its communicator at the first use, which hangs unless every rank has a part in that.
            self._guarded(lambda group: group.eager_connect_single_device(device))

    def all_gather(self, value: Any) -> list[Any]:
        return self._guarded(lambda group: gather_values(value, group, self.device))

    def all_reduce(self, tensor: Tensor) -> None:
        self._guarded(lambda group: group.allreduce([tensor]).wait())

    def post(self, receives: Sequence[Tensor], giver: int, sends: Sequence[Tensor], taker: int) -> list[Any]:
        """As `batch_isend_irecv`, which takes only groups that torch has registered. On NCCL a batch is one launch
        on the group's communicator, whose sends and receives don't wait for each other."""

        def start(group: Any) -> list[Any]:
            if is_batched := group.supports_coalescing:
                group._start_coalescing()  # for this thread only
            works = [group.recv([buffer], giver, 0) for buffer in receives]
            works += [group.send([buffer], taker, 0) for buffer in sends]
            return [group._end_coalescing()] if is_batched else works

        return self._guarded(start)

    def wait(self, works: Sequence[Any]) -> None:
        self._guarded(lambda _: [work.wait(self._patience) for work in works])

    def close(self) -> None:
        """Frees the connections. Any rank that still uses the bridge gets `BridgeBroken`."""
        group, self._group, self._closed = self._group, None, True
        with suppress(RuntimeError):
            self._store.set(self._cancel_key, "")
        if group is not None and self.device.type == "cuda":
            group.abort()

    def _connect(self, store: dist.Store, name: str) -> Any:
        if self.device.type == "cpu":
            store.set_timeout(_CONNECT_TIMEOUT)
            group = dist.ProcessGroupGloo(store, self.index, self.size, _CONNECT_TIMEOUT)
            peers.check_members(group, name)
            group._set_default_timeout(self._patience)
            return group
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._patience
        # Read when a group is made. Without it, NCCL's watchdog answers a lost peer by ending this process.
        before = os.environ.get(_NCCL_WAIT, "0")
        os.environ[_NCCL_WAIT] = "1"
        try:
            return dist.ProcessGroupNCCL(store, self.index, self.size, options)
        finally:
            os.environ[_NCCL_WAIT] = before

    def _guarded(self, job: Callable[[Any], T]) -> T:
        if self._closed:
            raise self._broken("it has been closed")
        outcome: Future[T] = Future()
        threading.Thread(target=_settle, args=(outcome, job, self._group, self.device), daemon=True).start()
        while not wait([outcome], _POLL_S).done:
            self._check()
        if isinstance(error := outcome.exception(), RuntimeError):
            raise self._broken(str(error).partition("\n")[0])
        return outcome.result()

    def _check(self) -> None:
        if self._store.check([self._cancel_key]):
            raise self._broken("one of its ranks was lost or has left")

    def _broken(self, reason: str) -> BridgeBroken:
        self.close()
        return BridgeBroken(f"The bridge between the trainer and the sampler broke: {reason}.")


def _settle(outcome: "Future[T]", job: Callable[[Any], T], group: Any, device: torch.device) -> None:
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # each thread has its own
        outcome.set_result(job(group))
    except Exception as error:
        outcome.set_exception(error.with_traceback(None))  # the frames would keep the connections open
