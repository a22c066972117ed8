"""A group of workers in other processes, on any back end, and the watch that the controller keeps on them."""

import logging
import pickle
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from syncline.cluster.group import R, W, WorkerGroup
from syncline.cluster.pickling import dumps
from syncline.cluster.process import News
from syncline.cluster.worker import UPDATE, Call, RankSettings, Reply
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
        self._updates: SimpleQueue[bytes | None] = SimpleQueue()  # None only ends a wait
        self._is_streaming = False  # no call has come since the last `stream`
        self._doing: dict[int, str] = {}  # of the ranks that owe a reply, or were last given a stream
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

    def stream(
        self,
        fn: Callable[..., Iterator[Any]],
        args_by_rank: Sequence[tuple[Any, ...]],
        ranks: Collection[int],
    ) -> None:
        """Starts the generator `fn(worker, is_wanted, *args)` on these ranks, and waits for nothing. What it yields
        comes out of `updates`. It must end soon after `is_wanted()` says that another stream or a call is waiting.

        The other ranks go on with their last stream. If a call has ended that, they start this one too.
        """
        with self._calling:
            self.check_open()
            try:
                self._send(fn, args_by_rank, ranks if self._is_streaming else range(self.size), True)
            except BaseException:  # Ctrl-C may have come between two ranks that work together
                self.close()
                raise
            self._is_streaming = True

    def updates(self, timeout_s: float) -> list[Any]:
        """What streams have yielded. Waits for the first that long, until `wake`, or until a call has ended them."""
        payloads = []
        with suppress(Empty):
            payloads.append(self._updates.get(timeout=timeout_s))
            while True:
                payloads.append(self._updates.get_nowait())
        if not self._messages.empty():
            with self._calling:
                self._read_unasked()
        self.check_open()
        return [pickle.loads(memoryview(payload)[len(UPDATE) :]) for payload in payloads if payload]

    def wake(self) -> None:
        self._updates.put(None)

    def _read_unasked(self) -> None:
        """Outside a call, a message is a stream's warning or its error."""
        self.check_open()
        try:
            while not self._messages.empty():
                self._read(self._next_message()[1])
        except BaseException:
            self.close()
            raise

    def _run(self, fn: Callable[..., R], args_by_rank: Sequence[tuple[Any, ...]]) -> list[R]:
        if self._is_streaming:
            self._is_streaming = False
            self.wake()
        self._send(fn, args_by_rank, range(self.size), False)
        return self._collect()

    def _send(
        self,
        fn: Callable[..., Any],
        args_by_rank: Sequence[tuple[Any, ...]],
        ranks: Collection[int],
        streams: bool,
    ) -> None:
        distinct = {id(args_by_rank[rank]): args_by_rank[rank] for rank in ranks}
        payloads = {key: dumps(Call(fn, args, streams)) for key, args in distinct.items()}
        self._doing = self._doing | dict.fromkeys(ranks, f"during {_name(fn)}")
        for rank in ranks:
            self._lines[rank].send(payloads[id(args_by_rank[rank])])

    def _end(self) -> None:
        self._messages.put(None)
        self.wake()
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
            if reply := self._read(payload):
                results[index] = reply.result
                del self._doing[index]
        return [results[index] for index in range(self.size)]

    def _read(self, payload: bytes) -> Reply | None:
        """Passes a log record on, and raises an error."""
        message: Reply | logging.LogRecord = pickle.loads(payload)
        if isinstance(message, logging.LogRecord):
            if (origin := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                origin.handle(message)
            return None
        if message.error is not None:
            if message.unforeseen:
                self._rule_out_a_loss()
            raise message.error
        return message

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
            if news.message is not None and news.message.startswith(UPDATE):
                self._updates.put(news.message)
            elif news.message is not None:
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
