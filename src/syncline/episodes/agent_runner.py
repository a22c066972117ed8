"""Runs an agent's episodes on any sampler, to which each of its calls is one more request."""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Hashable, Mapping
from functools import partial

from syncline.episodes.agent import Agent
from syncline.episodes.endpoint.queue import SamplerQueue, cancel_all
from syncline.episodes.runner import EpisodeRequest
from syncline.samples import Completion
from syncline.sampling import Sampler
from syncline.stopping import raise_if_overdue

_PAUSE_S = 0.005


class AgentRunner:
    """A `SamplerOf[EpisodeRequest]`: its completions are whole episodes. They run on the endpoint's loop, between
    polls too, but their calls are sampled only while it is polled."""

    def __init__(self, agent: Agent, sampler: Sampler) -> None:
        self._agent, self._queue = agent, SamplerQueue(sampler)
        self._places = asyncio.Semaphore(agent.max_concurrency)
        self._tasks: dict[Hashable, asyncio.Task[Completion]] = {}  # the loop's alone
        self._ended: deque[tuple[Hashable, asyncio.Task[Completion]]] = deque()
        self._finished: dict[Hashable, asyncio.Task[Completion]] = {}  # until they are asked for
        self._unfinished: set[Hashable] = set()

    def submit(self, requests: Mapping[Hashable, EpisodeRequest]) -> None:
        if requests:
            self._unfinished |= requests.keys()
            self._agent.endpoint.start(self._start(dict(requests)))

    def poll(self, request_ids: Collection[Hashable], passes: int) -> dict[Hashable, Completion]:
        self._agent.pool.check_stop()
        raise_if_overdue()  # an episode may take far longer than a stop can wait
        if self._agent.shares_cores and self._agent.pool.is_busy:
            time.sleep(_PAUSE_S)  # all the threads of a pass would stall whenever one of them had to make way
        else:
            self._queue.work(0 if self._ended else passes)
        self._collect()
        given = [each for each in self._finished if each in request_ids]
        self._unfinished.difference_update(given)
        return {each: self._finished.pop(each).result() for each in given}

    def cancel(self, request_ids: Collection[Hashable]) -> None:
        if keys := self._unfinished.intersection(request_ids):
            self._unfinished -= keys
            self._agent.finish(self._cancel(keys))
            self._collect()
            self._finished = {each: task for each, task in self._finished.items() if each not in keys}

    def wake(self) -> None:
        self._queue.wake()

    def close(self) -> None:
        self.cancel(self._unfinished)

    def _collect(self) -> None:
        while self._ended:
            self._finished.update([self._ended.popleft()])
        self._queue.flush()  # which ends their sessions: the trainer may need the cache's memory

    async def _start(self, requests: Mapping[Hashable, EpisodeRequest]) -> None:
        for key, request in requests.items():
            self._tasks[key] = task = asyncio.create_task(self._play(request))
            task.add_done_callback(partial(self._note_end, key))

    async def _play(self, request: EpisodeRequest) -> Completion:
        async with self._places:
            return await self._agent.play(request, self._queue)

    def _note_end(self, key: Hashable, task: asyncio.Task[Completion]) -> None:
        del self._tasks[key]
        if not task.cancelled():
            task.exception()  # only the first of many alike is raised, and asyncio would log the rest
            self._ended.append((key, task))
            self.wake()

    async def _cancel(self, keys: Collection[Hashable]) -> None:
        await cancel_all([self._tasks[key] for key in keys if key in self._tasks])
