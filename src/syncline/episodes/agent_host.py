"""What holds the user's agent, in a pool's process. It runs one episode at a time."""

import asyncio
import inspect
import os
import signal
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

import psutil

from syncline.episodes.host import Source, as_reward, blaming
from syncline.errors import InputError
from syncline.processes.forkserver import ForkRequest
from syncline.processes.inspection import Parameters, awaiting, users_stack, users_traceback
from syncline.processes.parents import adopt_orphans
from syncline.processes.pool import report
from syncline.processes.user_code import (
    Programs,
    ending_forks,
    find_function,
    function_name,
    loading,
    seed_globals,
)

STACK_SIGNAL = signal.SIGQUIT  # asks where the agent is
GIVEN = ("base_url", "api_key", "prompt")
# The usual clients all build on openai, which would import these at each process's first call.
_OPENAI = (
    *(
        f"openai.resources.{name}"
        for name in ("chat.chat", "chat.completions.completions", "responses.responses")
    ),
    *("httpcore2", "anyio._backends._asyncio", "encodings.idna"),
)
_LIBRARIES = (sysconfig.get_path("stdlib"), "/site-packages/", "/dist-packages/")
_LAST_TASKS_S = 0.05  # for such as close a client


@dataclass(frozen=True)
class AgentContents:
    """What loading found."""

    name: str
    parameters: Parameters
    imports: ForkRequest | None  # the libraries that other processes can start with


@dataclass(frozen=True)
class Ending:
    reward: float | None = None
    fault: str | None = None
    left_work: bool = False  # programs, threads or tasks, which would run on in the next episode


class AgentHost:
    def __init__(self, source: Source, parent: Connection) -> None:
        self._source, self._parent = source, parent
        self._loop = asyncio.new_event_loop()  # one for the whole run, since clients bind themselves to it
        self._task: asyncio.Future[Any] | None = None

    def load(self, host: str, is_first: bool, environment: dict[str, str]) -> AgentContents:
        """`host` is the endpoint's. `environment` undoes what the first loading changed before the preload."""
        os.environ.update(environment)
        _bypass_proxy(host)
        adopt_orphans()
        asyncio.set_event_loop(self._loop)
        with loading(), blaming("episodes.agent", self._source):
            self._function = function = find_function(self._source)
            parameters = Parameters.of(function)
            missing = [name for name in GIVEN[:2] if name not in parameters.named]
            if missing and not parameters.takes_any:
                raise InputError(
                    f'it has no parameter "{missing[0]}". Write run(base_url, api_key, prompt, **row).'
                )
        self._programs = Programs()
        self._own_children = self._children()
        while isinstance(function, partial):
            function = function.func
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        imports = _libraries(function, self._package) if is_first else None
        return AgentContents(function_name(function), parameters, imports)

    def run(self, seed: int, arguments: dict[str, Any]) -> Ending:
        seed_globals(seed)
        signal.signal(STACK_SIGNAL, self._report_stack)
        returned = fault = self._task = None
        if self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)  # which asyncio.run() unsets
        threads, tasks = set(sys._current_frames()), asyncio.all_tasks(self._loop)
        try:
            with ending_forks():
                if inspect.isawaitable(returned := self._function(**arguments)):
                    self._task = asyncio.ensure_future(returned, loop=self._loop)
                    returned = self._loop.run_until_complete(self._task)
        except BaseException as error:  # sys.exit() in an agent is a mistake like any other
            returned, fault = None, f"raised:\n{users_traceback(error)}"
        signal.alarm(0)
        left_work = self._has_tasks(tasks) or self._has_threads(threads)
        return Ending(as_reward(returned), fault, left_work or not self._children() <= self._own_children)

    def _has_tasks(self, known: set[asyncio.Task[Any]]) -> bool:
        with suppress(BaseException):  # the loop may be closed, or a task may exit
            if tasks := asyncio.all_tasks(self._loop) - known:
                self._loop.run_until_complete(asyncio.wait(tasks, timeout=_LAST_TASKS_S))
        return not asyncio.all_tasks(self._loop) <= known

    def _has_threads(self, known: set[int]) -> bool:
        """Timers, and those in the agent's own code. Libraries keep idle ones for good."""
        return any(
            each.f_code is threading.Timer.run.__code__
            or str(each.f_globals.get("__name__")).partition(".")[0] == self._package
            or not _is_library(each.f_code.co_filename)
            for thread, frame in sys._current_frames().items()
            if thread not in known
            for each, _ in traceback.walk_stack(frame)
        )

    def _children(self) -> set[psutil.Process]:
        # Listing them reads all of /proc.
        return set(psutil.Process().children()) if self._programs.have_run() else set()

    def _report_stack(self, number: int, frame: FrameType | None) -> None:
        outwards = (each for each, _ in traceback.walk_stack(frame))
        frames = [*takewhile(lambda each: each.f_code.co_filename != __file__, outwards)][::-1]
        if isinstance(self._task, asyncio.Task) and asyncio.current_task(self._loop) is None:
            frames = list(awaiting(self._task))
        report(self._parent, users_stack(frames))


def _bypass_proxy(host: str) -> None:
    """Clients send even loopback's requests to HTTP_PROXY."""
    names = ("no_proxy", "NO_PROXY")
    direct = next(filter(None, map(os.environ.get, names)), "")
    if direct != "*" and host not in direct.split(","):
        os.environ.update(dict.fromkeys(names, f"{direct},{host}".lstrip(",")))


def _is_library(file: object) -> bool:
    return any(folder in str(file) for folder in _LIBRARIES)


def _libraries(function: Callable[..., Any], own: str) -> ForkRequest | None:
    """None if importing has started a thread or opened a connection, which forks can't share."""
    if threading.active_count() > 1 or psutil.Process().net_connections():
        return None
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in [*sys.modules.items()]}
    names = [
        name
        for name, file in files.items()
        if name.partition(".")[0] not in (own, "__main__") and _is_library(file)
    ]
    uses_openai = "openai" in names or "openai" in getattr(
        getattr(function, "__code__", None), "co_names", ()
    )
    return ForkRequest.here("", *names, *_OPENAI * uses_openai)
