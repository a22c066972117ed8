"""vLLM servers as a sampler: starts them, routes requests among them, and collects what they finish."""

import resource
import threading
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from syncline.errors import InputError
from syncline.samples import Completion
from syncline.sampling import Request, Router
from syncline.vllm.launch import open_servers
from syncline.vllm.replica import Replica
from syncline.vllm.server import Server
from syncline.vllm.settings import VllmSettings
from syncline.vllm.support import refused_report, without_reports

T = TypeVar("T")

_MAX_IN_FLIGHT = 1024  # on one replica: as many as vLLM decodes at once on a large GPU
_SPARE_FILES = 256
_PASS_S = 0.02


class VllmSampler:
    """A `Sampler`. The servers decode on their own, between calls too."""

    def __init__(self, settings: VllmSettings) -> None:
        self._settings = settings
        self._calls: dict[Hashable, tuple[Server, Future[Completion]]] = {}  # by request id
        self._answered: set[Hashable] = set()
        self._changed, self._is_woken = threading.Condition(), False
        self._refused: list[str] = []  # reports, which later starts don't ask for
        self._start(is_restart=False)
        self._router = Router(len(self.replicas))

    def restart(self, settings: VllmSettings) -> None:
        """As with any group of ranks, one lost replica ends them all. They are left in need of a sync."""
        self.close()
        self._settings = settings
        self._start(is_restart=True)

    def close(self) -> None:
        self._stack.close()

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        """A session's turns go to one server, whose prefix cache has the earlier ones."""
        for (request_id, request), index in zip(requests.items(), self._router.route(requests), strict=True):
            future = self.replicas[index].submit(request)
            self._calls[request_id] = self.replicas[index].server, future
            future.add_done_callback(partial(self._note_answer, request_id))

    def poll(self, request_ids: Collection[Hashable], passes: int) -> dict[Hashable, Completion]:
        """Returns once one of these has finished, or after about as long as `passes` would take."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._is_woken or any(each in request_ids for each in self._answered),
                passes * _PASS_S,
            )
            ready, self._is_woken = [each for each in self._answered if each in request_ids], False
        finished = {each: Server.result(*self._calls[each]) for each in ready}
        self._router.finish(finished)
        self._drop(finished)
        return finished

    def cancel(self, request_ids: Collection[Hashable]) -> None:
        self._router.cancel(request_ids)
        self._drop(request_ids)

    def wake(self) -> None:
        with self._changed:
            self._is_woken = True
            self._changed.notify()

    def _drop(self, request_ids: Collection[Hashable]) -> None:
        with self._changed:
            for request_id in request_ids:
                self._answered.discard(request_id)
                if call := self._calls.pop(request_id, None):
                    call[1].cancel()

    def _note_answer(self, request_id: Hashable, future: Future[Completion]) -> None:
        with self._changed:
            if future in self._calls.get(request_id, ()):
                self._answered.add(request_id)
                self._changed.notify()

    def _start(self, is_restart: bool) -> None:
        while report := self._try_to_start(without_reports(self._settings, self._refused), is_restart):
            self._refused.append(report)

    def _try_to_start(self, settings: VllmSettings, is_restart: bool) -> str | None:
        """Gives the report to do without, if the servers refuse one."""
        with ExitStack() as stack:
            servers = open_servers(settings, stack)
            connections = _connections_each(len(servers))
            try:
                for server in servers:
                    server.wait_until_up(is_restart)
            except InputError:
                if report := refused_report(servers, settings):
                    return report
                raise
            self.replicas: list[Replica] = on_each(
                servers, lambda server: Replica(server, settings, connections)
            )
            self._stack: ExitStack = stack.pop_all()
        return None


def on_each(items: Sequence[Any], action: Callable[[Any], T]) -> list[T]:
    """At once. The first error doesn't wait for the others, whose calls end when their servers are closed."""
    pool = ThreadPoolExecutor(len(items), "syncline_vllm")
    try:
        futures = [pool.submit(action, item) for item in items]
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False)


def _connections_each(replicas: int) -> int:
    """Each request in flight holds a socket, and the usual limit on open files is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = replicas * _MAX_IN_FLIGHT + _SPARE_FILES
    if 0 <= soft < wanted:
        soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return _MAX_IN_FLIGHT if soft < 0 else max(1, min(_MAX_IN_FLIGHT, (soft - _SPARE_FILES) // replicas))
