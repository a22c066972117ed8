"""Carries requests from the endpoint's event loop to the one thread that may call the sampler."""

import asyncio
import itertools
import threading
from collections import deque
from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from syncline.samples import Completion, common_prefix
from syncline.sampling import Request, Sampler

_IDLE_S = 0.05  # a publish waits for the poll to end
_numbers = itertools.count()

_Waiting = tuple[Request, asyncio.Future[Completion]]


class SamplerQueue:
    """`sample` and `end` are for the loop, and the rest for the sampler's thread."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self._woken = sampler, threading.Event()
        self._news: deque[tuple[Hashable, _Waiting | None]] = deque()  # None ends the request or session
        self._sampling: dict[Hashable, _Waiting] = {}

    async def sample(self, request: Request) -> Completion:
        key, future = ("call", next(_numbers)), asyncio.get_running_loop().create_future()
        self._news.append((key, (request, future)))
        self.wake()
        try:
            return await future
        except asyncio.CancelledError:
            self.end([key])
            raise

    def end(self, keys: Collection[Hashable]) -> None:
        self._news.extend((key, None) for key in keys)

    def wake(self) -> None:
        """Any thread may call this."""
        self._woken.set()
        self._sampler.wake()

    def work(self, passes: int) -> None:
        """One poll of the sampler, or a short wait if it has nothing to do."""
        self.flush()
        if not self._sampling:
            self._woken.wait(_IDLE_S if passes else 0)
            self._woken.clear()
            return
        for key, completion in self._sampler.poll(self._sampling, passes).items():
            _settle(self._sampling.pop(key)[1], completion)

    def flush(self) -> None:
        """Tells the sampler what is new, and what has ended."""
        new, ended = dict[Hashable, _Waiting](), []
        while self._news:
            key, waiting = self._news.popleft()
            if waiting is not None:
                new[key] = waiting
            elif not new.pop(key, None):
                self._sampling.pop(key, None)
                ended.append(key)
        if ended:
            self._sampler.cancel(ended)
        self._sampling |= new
        if new:
            self._sampler.submit({key: request for key, (request, _) in new.items()})

    def refuse_longest(self, error: Exception) -> None:
        """For when the sampler has no room for some request. The others start again."""
        waiting, self._sampling = self._sampling, {}
        self._sampler.cancel(waiting)
        lengths = {key: len(each.prompt_ids) + each.max_new_tokens for key, (each, _) in waiting.items()}
        if lengths:
            _settle(waiting.pop(max(lengths, key=lengths.__getitem__))[1], error)
        self._news.extendleft(waiting.items())


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Returns once they have ended."""
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)


def _settle(future: asyncio.Future[Completion], result: Completion | Exception) -> None:
    def settle() -> None:
        if future.done():
            return
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)

    future.get_loop().call_soon_threadsafe(settle)


class Sessions:
    """Gives each request the sampler's session that holds the most of its prompt. It keeps `most_idle` of them."""

    def __init__(self, queue: SamplerQueue, most_idle: int) -> None:
        self._queue, self._most_idle = queue, most_idle
        self._idle: dict[Hashable, list[int]] = {}  # with each one's last prompt, the oldest first

    @contextmanager
    def taken(self, prompt_ids: list[int]) -> Iterator[Hashable]:
        shared = {key: common_prefix(held, prompt_ids) for key, held in self._idle.items()}
        # A session gives up all that its next prompt lacks, and a sub-agent's shouldn't cost its caller that.
        usable = [key for key, held in self._idle.items() if 2 * shared[key] >= len(held)]
        session = max(usable, key=shared.__getitem__, default=("session", next(_numbers)))
        self._idle.pop(session, None)
        try:
            yield session
        finally:
            self._idle[session] = prompt_ids
            if len(self._idle) > self._most_idle:
                del self._idle[oldest := next(iter(self._idle))]
                self._queue.end([oldest])

    def close(self) -> None:
        """Those that are taken end as they are given back."""
        self._most_idle = 0
        self._queue.end([*self._idle])
        self._idle.clear()
