"""The event loop of a reward's worker, which tells the parent what each call is doing."""

import asyncio
import contextlib
import contextvars
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from syncline.processes.inspection import awaiting
from syncline.processes.pool import report

CALL_ID: contextvars.ContextVar[int] = contextvars.ContextVar("call_id")
LOOK_S = 0.05  # between looks at which calls are queued

Stack = tuple[tuple[str, int], ...]  # files and lines


@dataclass
class _Work:
    """A task, or a job for a thread."""

    call_id: int | None
    starter: int | None  # the `id` of the task that started it
    thread: int | None = None  # a job's, once it has one


class ReportingLoop(asyncio.SelectorEventLoop):
    """Says whose code it runs: when one of many async calls blocks the loop, only that one is to blame."""

    def __init__(self, parent: Connection) -> None:
        super().__init__()
        self._parent = parent
        self._call_id: int | None = None
        self._work = weakref.WeakKeyDictionary[asyncio.Future[Any], _Work]()

    def close(self) -> None:
        """A plain function may close what `get_event_loop` gave it, and later calls still need the loop."""

    def run_calls(self, tasks: Sequence[asyncio.Task[Any]]) -> None:
        """Each task awaits one call, which may have started its work before there was a task."""
        by_call = {self._work[task].call_id: task for task in tasks}
        for future, work in self._unfinished():
            if work.starter is None and (task := by_call.get(work.call_id, future)) is not future:
                work.starter = id(task)
        self.run_until_complete(self._report_queued(tasks))

    async def _report_queued(self, tasks: Sequence[asyncio.Task[Any]]) -> None:
        said, ended = frozenset[int | None](), asyncio.gather(*tasks, return_exceptions=True)
        while (await asyncio.wait([ended], timeout=LOOK_S))[1]:
            if (queued := self._queued()) != said:
                report(self._parent, ("queued", None, said := queued))

    def _queued(self) -> frozenset[int | None]:
        """The calls all of whose work waits its turn. A task that has started other work is taken to wait for that."""
        unfinished = self._unfinished()
        starters = {work.starter for _, work in unfinished}
        leaves = [(future, work) for future, work in unfinished if id(future) not in starters]
        served = {work.call_id for future, work in leaves if not _waits_its_turn(future, work)}
        return frozenset(work.call_id for _, work in leaves) - served

    def _unfinished(self) -> list[tuple[asyncio.Future[Any], _Work]]:
        return [(future, work) for future, work in list(self._work.items()) if not future.done()]

    @contextlib.contextmanager
    def running(self, call_id: int) -> Iterator[None]:
        outer, self._call_id = self._call_id, call_id  # a plain function may run the loop itself
        report(self._parent, ("running", call_id, None))
        try:
            yield
        finally:
            self._call_id = outer
            report(self._parent, ("running", outer, None))

    def stacks(self) -> dict[int | None, set[Stack]]:
        """Where the tasks and threads of each call stand."""
        found, tops = defaultdict(set), sys._current_frames()
        for future, work in self._unfinished():
            in_thread = traceback.walk_stack(tops[work.thread]) if work.thread in tops else ()
            frames = [*awaiting(future), *(frame for frame, _ in in_thread)]
            found[work.call_id].add(tuple((frame.f_code.co_filename, frame.f_lineno) for frame in frames))
        return {call_id: stacks - {()} for call_id, stacks in found.items()}

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        # Every step of a task comes through here, and the tasks that a call starts inherit its context.
        call_id = None if context is None else context.get(CALL_ID)
        if call_id is not None:
            callback = self.running(call_id)(callback)
        return super().call_soon(callback, *args, context=context)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        self._work[task] = self._new_work(options.get("context"))
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        if executor is not None and not isinstance(executor, ThreadPoolExecutor):
            return super().run_in_executor(executor, func, *args)
        work = self._new_work(None)

        def job() -> Any:
            work.thread = threading.get_ident()
            return func(*args)

        self._work[future := super().run_in_executor(executor, job)] = work
        return future

    def _new_work(self, context: contextvars.Context | None) -> _Work:
        starter = asyncio.current_task(self)
        return _Work((context or contextvars.copy_context()).get(CALL_ID), id(starter) if starter else None)


def _waits_its_turn(future: asyncio.Future[Any], work: _Work) -> bool:
    """For a thread, or in `acquire`, as locks, semaphores, rate limiters and pools all name it."""
    if isinstance(future, asyncio.Task):
        return any(frame.f_code.co_name == "acquire" for frame in awaiting(future))
    return work.thread is None
