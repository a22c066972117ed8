"""Ends the processes that some code in this process started, and no others.

Linux lists children by the thread that started them, which tells that code's from those of the program's other
threads. Elsewhere none are found.
"""

import gc
import multiprocessing
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.pool import Pool
from pathlib import Path

import psutil

from syncline.processes.deadline import Deadline
from syncline.processes.parents import adopt_orphans
from syncline.processes.tree import EXIT_TIMEOUT_S, is_alive, kill_all, runs, with_descendants


class Offspring:
    def __init__(self) -> None:
        self._children: set[psutil.Process] = set()
        self._threads: set[threading.Thread] = set()  # those that the code started

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Notes what this thread starts meanwhile, itself or through new threads, and the orphans of that."""
        threads = set(threading.enumerate())
        children = _children_of(threads - self._threads)
        adopted = adopt_orphans()
        try:
            yield
        finally:
            adopt_orphans(adopted)
            self._threads = set(threading.enumerate()) - (threads - self._threads)
            self._children = {child for child in self._children if child.is_running()}
            self._children |= _children_of({threading.current_thread(), *self._threads}) - children

    def end(self) -> None:
        """Kills them and their descendants. Python's resource tracker serves the whole program, and stays."""
        self._children |= _children_of(self._threads)
        deadline = Deadline(EXIT_TIMEOUT_S, poll_s=EXIT_TIMEOUT_S)
        while (family := self._family()) and not deadline.has_passed():
            with self.watching():  # for what they start as they die
                _end_pools({process.pid for process in family})
                # multiprocessing waits for its own, and fails if another has been first.
                theirs = {child.pid or 0 for child in multiprocessing.active_children()}
                theirs |= {process.pid for process in family if runs(process, "multiprocessing.forkserver")}
                kill_all(family, unreaped=theirs)

    def _family(self) -> list[psutil.Process]:
        return with_descendants(c for c in self._children if is_alive(c) and not runs(c, "resource_tracker"))


def _children_of(threads: Collection[threading.Thread]) -> set[psutil.Process]:
    children = set()
    for thread in threads:
        with suppress(OSError):
            for pid in Path(f"/proc/self/task/{thread.native_id}/children").read_text().split():
                with suppress(psutil.Error):
                    children.add(psutil.Process(int(pid)))
    return children


def _end_pools(pids: set[int]) -> None:
    """A pool would replace its killed workers, and at exit wait for ever for a lock that one of them held."""
    if any(child.pid in pids for child in multiprocessing.active_children()):
        for pool in [each for each in gc.get_objects() if issubclass(type(each), Pool)]:
            if any(getattr(worker, "pid", None) in pids for worker in pool._pool):
                pool.terminate()
