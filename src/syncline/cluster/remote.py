"""A group of workers in other processes, on any back end, and the watch that the controller keeps on them."""

import logging
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from syncline.cluster.group import R, W, WorkerGroup
from syncline.cluster.pickling import dumps
from syncline.cluster.process import News
from syncline.cluster.worker import RankSettings, Reply
from syncline.errors import WorkerLost
from syncline.processes.deadline import Deadline

logger = logging.getLogger(__name__)

_TICK_S = 0.25
_ECHO_S = 0.5  # how long the news of a death may trail the errors that it causes in the peers
_REMINDER_S = 600.0


class Line(Protocol):
    """The way to one rank. `RankProcess` says what each method does. None of them waits for long."""

    place: str

    def send(self, payload: bytes) -> None: ...
    def poll(self, timeout_s: float) -> News: ...
    def kill(self) -> None: ...
    def close(self) -> None: ...


class RemoteGroup(WorkerGroup[W]):
    """Each rank is watched from a thread, between calls too. The first rank to be lost ends the group."""

    def __init__(self, lines: Sequence[Line], settings: Sequence[RankSettings], timeout_s: float) -> None:
        super().__init__(len(lines))
        self._lines, self._settings, self._timeout_s = lines, settings, timeout_s
        self._messages: SimpleQueue[tuple[int, bytes] | None] = SimpleQueue()
        self._doing: dict[int, str] = {}  # of the ranks that owe a reply
        self._seen_alive = [0.0] * self.size
        self._watchers: list[threading.Thread] = []

    def build(self, pickled_factory: bytes) -> None:
        """Has each rank join the others and make its worker."""
        self._doing = dict.fromkeys(range(self.size), "while starting")
        for index, (line, settings) in enumerate(zip(self._lines, self._settings, strict=True)):
            line.send(dumps((settings, pickled_factory)))
            watcher = threading.Thread(target=self._watch, args=(index,), daemon=True)
            watcher.start()
            self._watchers.append(watcher)
        self._collect()

    def _run(self, fn: Callable[..., R], args_by_rank: Sequence[tuple[Any, ...]]) -> list[R]:
        distinct = {id(args): args for args in args_by_rank}
        payloads = {key: dumps((fn, args)) for key, args in distinct.items()}
        self._doing = dict.fromkeys(range(self.size), f"during {_name(fn)}")
        for line, args in zip(self._lines, args_by_rank, strict=True):
            line.send(payloads[id(args)])
        return self._collect()

    def _end(self) -> None:
        self._messages.put(None)
        for line in self._lines:
            line.kill()
        for line in self._lines:
            line.close()
        for watcher in self._watchers:  # none may be inside the back end when that shuts down
            if watcher is not threading.current_thread():
                watcher.join(4 * _TICK_S)

    def _collect(self) -> list[Any]:
        """Every rank's result, or the first failure. A call may take as long as its ranks stay alive."""
        results: dict[int, Any] = {}
        while len(results) < self.size:
            index, payload = self._next_message()
            message: Reply | logging.LogRecord = pickle.loads(payload)
            if isinstance(message, logging.LogRecord):
                if (origin := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                    origin.handle(message)
            elif message.error is None:
                results[index] = message.result
                del self._doing[index]
            else:
                if message.unforeseen:
                    self._rule_out_a_loss()
                raise message.error
        return [results[index] for index in range(self.size)]

    def _next_message(self) -> tuple[int, bytes]:
        while True:
            try:
                entry = self._messages.get(timeout=_REMINDER_S)
            except Empty:
                owing = ", ".join(f"{self._label(index)} {doing}" for index, doing in self._doing.items())
                logger.warning("No answer for %d minutes from live ranks: %s.", _REMINDER_S // 60, owing)
                continue
            if entry is None:
                raise self._why_ended()
            return entry

    def _rule_out_a_loss(self) -> None:
        settled = time.monotonic() + _ECHO_S
        while not self.closed and min(self._seen_alive) < settled:
            time.sleep(_TICK_S / 5)
        if self.closed:
            raise self._why_ended()

    def _watch(self, index: int) -> None:
        patience = Deadline(self._timeout_s, _TICK_S)
        while not self.closed:
            try:
                news = self._lines[index].poll(_TICK_S)
            except Exception as error:  # with its watcher gone, the rank's caller would wait for ever
                news = News(end=f"could not be watched ({error!r})")
            if news.message is not None:
                self._messages.put((index, news.message))
            if news.end is not None:
                self._lose(index, news.end)
            elif news.trouble is None:
                patience, self._seen_alive[index] = Deadline(self._timeout_s, _TICK_S), time.monotonic()
            elif patience.has_passed():
                self._lose(index, f"{news.trouble} for {self._timeout_s:g} s (cluster.timeout_s)")
            del news

    def _lose(self, index: int, what: str) -> None:
        if not self.closed:
            self._close(WorkerLost(f"{self._label(index)} {what} {self._doing.get(index, 'between calls')}."))

    def _label(self, index: int) -> str:
        return f"{self._settings[index].label}{self._lines[index].place}"


def _name(fn: Callable[..., Any]) -> str:
    fn = getattr(fn, "func", fn)  # of a partial
    return getattr(fn, "__qualname__", type(fn).__qualname__)
