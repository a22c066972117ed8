"""The worker's event loop, which knows what call each piece of work belongs to."""

import asyncio
import contextlib
import contextvars
import sys
import threading
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from syncline.processes.pool import report

CALL_ID: contextvars.ContextVar[int] = contextvars.ContextVar("call_id")

Stack = tuple[tuple[str, int], ...]  # files and lines


class ReportingLoop(asyncio.SelectorEventLoop):
    """Says whose code it runs: when one of many async calls blocks the loop, only that one is to blame."""

    def __init__(self, parent: Connection) -> None:
        super().__init__()
        self._parent = parent
        self._call_id: int | None = None
        self._tasks = weakref.WeakKeyDictionary[asyncio.Task[Any], int | None]()
        self._threads: dict[int, int | None] = {}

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
        found = defaultdict(set)
        for task, call_id in list(self._tasks.items()):
            found[call_id].add(tuple((f.f_code.co_filename, f.f_lineno) for f in _frames(task.get_coro())))
        for thread, top in sys._current_frames().items():
            stack = tuple((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(top))
            found[self._threads.get(thread)].add(stack)
        return {call_id: stacks - {()} for call_id, stacks in found.items()}

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        # Every step of a task comes through here, and the tasks that a call starts inherit its context.
        call_id = None if context is None else context.get(CALL_ID)
        if call_id is not None:
            callback = self.running(call_id)(callback)
        return super().call_soon(callback, *args, context=context)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        self._tasks[task] = (options.get("context") or contextvars.copy_context()).get(CALL_ID)
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        if executor is None or isinstance(executor, ThreadPoolExecutor):
            func, args = self._in_thread, (CALL_ID.get(None), func, *args)
        return super().run_in_executor(executor, func, *args)

    def _in_thread(self, call_id: int | None, func: Any, *args: Any) -> Any:
        self._threads[threading.get_ident()] = call_id
        try:
            return func(*args)
        finally:
            del self._threads[threading.get_ident()]


def _frames(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await
