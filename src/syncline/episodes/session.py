"""One episode's use of the tools and of its environment, which outlives the process that holds it."""

import time
from typing import Any

from syncline.config.secrets import scrub, scrub_keys
from syncline.episodes.content import Content
from syncline.episodes.host import Contents, Sources, ToolHost
from syncline.errors import InputError, RunError, Stopped
from syncline.processes.pool import LOAD_TIMEOUT_S, SIGNAL_SPREAD_S, Pool, ProcessLost, Signalled, UserProcess
from syncline.processes.user_code import remember_bound
from syncline.processes.values import scrubbed

ToolPool = Pool[Contents]


def open_pool(sources: Sources) -> ToolPool:
    for source in (*sources.tools, sources.environment_factory):
        remember_bound(source)
    return Pool(ToolHost, sources, _load)


def _load(pool: ToolPool, process: UserProcess) -> Contents:
    answer = pool.call(process, LOAD_TIMEOUT_S, "seeded", "load", 0)
    try:
        return answer.result()
    except ProcessLost as loss:
        raise InputError(f"episodes: loading the tools {loss}. See what importing them does.") from None


class EnvironmentLost(Exception):
    """The environment can't finish this episode."""


class Session:
    """With an environment it holds a process until `close()`, and otherwise only during a call.

    When a tool's call costs the process, the environment is built again: by its reset, and the calls that
    came before. So the model goes on as if the call had done nothing, wherever the deadline cut it.
    """

    def __init__(self, pool: ToolPool, timeout_s: float, place: str) -> None:
        self._pool, self._timeout_s, self._place = pool, timeout_s, place
        self._process: UserProcess | None = None
        self._history: list[tuple[tuple[Any, ...], Any]] = []
        self._settles_at = 0.0  # by when a stop that changed an answer will be known

    def call(self, name: str, arguments: dict[str, Any], seed: int) -> tuple[bool, Content]:
        """Whether the tool worked, and its output or its error."""
        try:
            return self._ask("call", seed, name, arguments)
        except ProcessLost as loss:
            return False, f"{name} {loss}."

    def hook(self, method: str, seed: int, *arguments: Any) -> Any:
        """One of the environment's own methods. A mistake in those is the user's, and not the model's."""
        try:
            return self._ask(method, seed, *arguments)
        except ProcessLost as loss:
            raise EnvironmentLost(f"its {method} {loss}") from None
        except InputError as error:
            name = self._pool.contents.environment
            raise InputError(f"{name}.{method} on {self._place}: {error}") from None

    def finish(self) -> None:
        """Closes, and raises Stopped if a stop may have changed any answer."""
        self.close()
        time.sleep(max(0.0, self._settles_at - time.monotonic()))
        self._pool.check_stop()

    def close(self) -> None:
        if self._process is not None:
            self._pool.give_back(self._process)
            self._process = None

    def _ask(self, *question: Any) -> Any:
        try:
            return self._ask_once(question)
        except Signalled:
            return self._ask_once(question)

    def _ask_once(self, question: tuple[Any, ...]) -> Any:
        if self._process is None:
            try:
                self._process = self._pool.take()
            except OSError as error:
                raise RunError(
                    f"Another process for tools can't be started ({error}). Lower episodes.max_concurrency."
                ) from None
            self._replay()
        answer = self._send(question)
        if self._pool.contents.environment is None:
            self.close()
        else:
            self._history.append((question, answer))
        return answer

    def _replay(self) -> None:
        try:
            if any(self._send(question) != answer for question, answer in self._history):
                raise ProcessLost("gave other answers")
        except Signalled:
            raise
        except ProcessLost as loss:
            raise EnvironmentLost(f"it was lost in a call, and when played again it {loss}") from None

    def _send(self, question: tuple[Any, ...]) -> Any:
        assert self._process is not None
        method = question[0]
        try:
            answer = self._pool.call(self._process, self._timeout_s, "seeded", *question)
            # A tool's text is the task's own, and any other error is for the user.
            value = answer.result(scrub_keys if method == "call" else scrub)
        except (ProcessLost, Stopped):
            self._process = None
            raise
        failed = method == "call" and not value[0]
        self._pool.check_stop(failed=failed)
        if failed or answer.ran_programs:
            self._settles_at = time.monotonic() + SIGNAL_SPREAD_S
        # The attributes go to the user's own rewards.
        return value if method == "attributes" else scrubbed(value, scrub_keys)
