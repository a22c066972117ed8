"""One episode's use of the tools and of its environment, which outlives the process that holds it."""

from typing import Any

from syncline.episodes.pool import Lost, Pool, Process, Signalled
from syncline.errors import InputError, Stopped


class EnvironmentLost(Exception):
    """The environment can't finish this episode."""


class Session:
    """With an environment it holds a process until `close()`, and otherwise only during a call.

    When a tool's call costs the process, the environment is built again: by its reset, and the calls that
    came before. So the model goes on as if the call had done nothing, wherever the deadline cut it.
    """

    def __init__(self, pool: Pool, timeout_s: float, place: str) -> None:
        self._pool, self._timeout_s, self._place = pool, timeout_s, place
        self._process: Process | None = None
        self._history: list[tuple[tuple[Any, ...], Any]] = []
        self._settles_at = 0.0

    def call(self, name: str, arguments: dict[str, Any], seed: int) -> tuple[bool, str]:
        """Whether the tool worked, and its output or its error."""
        try:
            return self._ask("call", seed, name, arguments)
        except Lost as loss:
            return False, f"{name} {loss}."

    def hook(self, method: str, seed: int, *arguments: Any) -> Any:
        """One of the environment's own methods. A mistake in those is the user's, and not the model's."""
        try:
            return self._ask(method, seed, *arguments)
        except Lost as loss:
            raise EnvironmentLost(f"its {method} {loss}") from None
        except InputError as error:
            name = self._pool.contents.environment
            raise InputError(f"{name}.{method} on {self._place}: {error}") from None

    def finish(self) -> None:
        """Closes, and raises Stopped if a stop may have changed any answer."""
        self.close()
        self._pool.settle(self._settles_at)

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
            self._process = self._pool.take()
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
                raise Lost("gave other answers")
        except Signalled:
            raise
        except Lost as loss:
            raise EnvironmentLost(f"it was lost in a call, and when played again it {loss}") from None

    def _send(self, question: tuple[Any, ...]) -> Any:
        assert self._process is not None
        try:
            answer = self._pool.ask(self._process, self._timeout_s, *question)
        except (Lost, Stopped):
            self._process = None
            raise
        self._settles_at = max(self._settles_at, self._process.settles_at)
        return answer
