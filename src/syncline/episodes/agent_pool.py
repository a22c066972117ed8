"""The agent's processes, as the endpoint's event loop uses them: no thread waits for each of hundreds."""

import asyncio
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import psutil

from syncline.config.secrets import scrub
from syncline.episodes.agent_host import STACK_SIGNAL, AgentContents, AgentHost, Ending
from syncline.episodes.endpoint.callers import EpisodeCaller
from syncline.episodes.host import Source
from syncline.errors import InputError, RunError
from syncline.processes.deadline import Deadline
from syncline.processes.pool import LOAD_TIMEOUT_S, Answer, Pool, ProcessLost, UserProcess
from syncline.processes.user_code import remember_bound

_LOOK_S = 0.5  # between two looks at an episode's deadline
_STACK_WAIT_S = 1.0
# After so long with no news, the agents that are still at work are taken to wait for something.
_QUIET_S = 0.2


class AgentPool:
    """Each episode under way has a process to itself, so that what it changes or breaks there is its own.

    `host` is the endpoint's.
    """

    def __init__(self, source: Source, host: str, timeout_s: float) -> None:
        self._host, self._timeout_s, self._is_first = host, timeout_s, True
        self._acting: set[EpisodeCaller] = set()  # the episodes that don't wait for the model
        self._changed_at = 0.0
        self._environment = dict(os.environ)
        remember_bound(source)
        self._pool = Pool(AgentHost, source, self._load, preloads=True)
        self.contents, self.check_stop = self._pool.contents, self._pool.check_stop
        try:
            if self.contents.imports:
                self._pool.preload(self.contents.imports)
        except BaseException:
            self._pool.close()
            raise
        self._starters = ThreadPoolExecutor(psutil.cpu_count() or 1, "syncline_agents")

    def close(self) -> None:
        self._starters.shutdown(wait=False, cancel_futures=True)
        self._pool.close()

    @property
    def is_busy(self) -> bool:
        """Whether agents are at work, and keep arriving at their next calls."""
        return bool(self._acting) and time.monotonic() - self._changed_at < _QUIET_S

    async def run(self, caller: EpisodeCaller, seed: int, arguments: dict[str, Any], place: str) -> Ending:
        """Closes the caller. Raises `Stopped` or `Signalled` if a signal may have changed the episode."""
        self._note(caller, is_acting=True)
        try:
            process = await self._take()
        finally:
            self._note(caller, is_acting=False)
        try:
            try:
                process.send(("run", (seed, arguments)))
                answer = await self._await_end(process, caller)
            finally:
                self._note(caller, is_acting=False)
                await caller.close()
            ending = answer.value if answer.kind == "done" else Ending(fault=answer.value, left_work=True)
            verify = partial(self._pool.verify, failed=bool(ending.fault), ran_programs=answer.ran_programs)
            await asyncio.to_thread(verify, process)
        except BaseException:
            _discard(process)
            raise
        if ending.left_work:
            await asyncio.to_thread(process.kill)
        else:
            self._pool.give_back(process)
        if answer.kind == "error":
            raise InputError(f'The agent "{self.contents.name}" on {place}: {scrub(answer.value)}')
        return ending

    def _load(self, pool: Pool[AgentContents], process: UserProcess) -> AgentContents:
        answer = pool.call(process, LOAD_TIMEOUT_S, "load", self._host, self._is_first, self._environment)
        self._is_first = False
        try:
            return answer.result()
        except ProcessLost as loss:
            raise InputError(f"episodes.agent: loading it {loss}. See what importing it does.") from None

    async def _take(self) -> UserProcess:
        taking = self._starters.submit(self._pool.take)
        try:
            return await asyncio.wrap_future(taking)
        except asyncio.CancelledError:
            taking.add_done_callback(self._give_back)
            raise
        except OSError as error:
            raise RunError(
                f"Another process for the agent can't be started ({error}). Lower episodes.max_concurrency."
            ) from None

    def _give_back(self, taking: Future[UserProcess]) -> None:
        if not taking.cancelled() and not taking.exception():
            self._pool.give_back(taking.result())

    async def _await_end(self, process: UserProcess, caller: EpisodeCaller) -> Answer:
        """The deadline starts again at each reply, and doesn't run while the agent waits for one."""
        timeout_s, answered, woken = self._timeout_s, caller.answered, asyncio.Event()
        deadline, caller.on_change = Deadline(timeout_s, _LOOK_S), woken.set
        while True:
            self._note(caller, is_acting=not caller.waiting)
            wait_s = None if caller.waiting else min(_LOOK_S, timeout_s)
            for message in await _receive(process, wait_s, woken):
                if isinstance(message, Answer):
                    return message
            if caller.answered != answered:
                deadline, answered = Deadline(timeout_s, _LOOK_S), caller.answered
            elif wait_s is None:
                deadline.skip()
            elif deadline.has_passed() and not caller.waiting:
                late = f"neither called the model nor ended in {timeout_s:g} s (episodes.timeout_s).{caller.refusal}"
                return Answer("crashed", late + await _whereabouts(process))

    def _note(self, caller: EpisodeCaller, *, is_acting: bool) -> None:
        if is_acting != (caller in self._acting):
            self._acting ^= {caller}
            self._changed_at = time.monotonic()


async def _receive(process: UserProcess, wait_s: float | None, woken: asyncio.Event) -> list[Any]:
    """Waits no longer once `woken` is set."""
    loop, channel = asyncio.get_running_loop(), process.child.channel.fileno()
    loop.add_reader(channel, woken.set)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await woken.wait()
    finally:
        loop.remove_reader(channel)
    woken.clear()
    return process.receive(0)


async def _whereabouts(process: UserProcess) -> str:
    """Its stack, unless it is stuck where Python can't be interrupted."""
    with suppress(psutil.Error):
        if not process.child.has_ended() and process.child.process:
            process.child.process.send_signal(STACK_SIGNAL)
            messages = await _receive(process, _STACK_WAIT_S, asyncio.Event())
            return "".join(f" It was at:\n{each}" for each in messages if isinstance(each, str))
    return ""


def _discard(process: UserProcess) -> None:
    """Without waiting for its end."""
    process.child.kill()
    with suppress(RuntimeError):  # the interpreter is exiting
        asyncio.get_running_loop().run_in_executor(None, process.kill)
