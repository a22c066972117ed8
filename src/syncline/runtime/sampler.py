"""The controller's handle on the built-in sampler's replicas."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import filterfalse

from syncline.cluster.group import WorkerGroup
from syncline.cluster.remote import RemoteGroup
from syncline.errors import InputError, RunError, WorkerLost
from syncline.placeholders import Shown
from syncline.runtime.replica import News, Update
from syncline.runtime.worker import Worker
from syncline.samples import Completion
from syncline.sampling import Request, Router, SamplerLost
from syncline.topology.topology import SamplerRole

_PASS_S = 0.01  # what a poll waits for each of its passes, while replicas decode on their own


@contextmanager
def losing_the_sampler() -> Iterator[None]:
    try:
        yield
    except WorkerLost as error:
        raise SamplerLost(str(error)) from error


class BuiltinSampler:
    """A `Sampler`. New and cancelled requests reach the ranks with the next poll.

    Replicas in other processes decode on their own, between polls too. None waits for another, and each hears from
    the controller only when there is news for it. Any call of their group, such as a sync, stops them between two
    passes until the next poll. A rank in this process is `stepped`: it makes a poll's passes during the poll.
    """

    def __init__(self, workers: WorkerGroup[Worker], role: SamplerRole) -> None:
        self.workers, self.stepped, self._is_apart = workers, workers.is_in_process, role.is_apart
        self._replicas = [role.layout.dp_index(rank) for rank in range(workers.size)]  # of each rank
        self._router = Router(role.layout.dp)
        self._unsent: dict[Hashable, Request] = {}
        self._sent: dict[Hashable, int] = {}  # with the number of that news, as an id may be used again
        self._cancelled: set[Hashable] = set()
        self._paused: set[Hashable] | None = set()  # as the replicas know it. None: they must hear it again
        self._finished: dict[Hashable, Completion] = {}  # until they are asked for
        self._number = 0  # of the last news
        self._told = [0] * role.layout.dp  # and of the last that was meant for each replica

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        self._unsent |= requests

    def poll(self, request_ids: Collection[Hashable], passes: int) -> dict[Hashable, Completion]:
        with losing_the_sampler() if self._is_apart else nullcontext():
            updates = self._tell(request_ids, passes)
            if isinstance(self.workers, RemoteGroup) and not self.stepped:
                is_ready = any(each in request_ids for each in self._finished)
                updates = self.workers.updates(0 if is_ready else passes * _PASS_S)
        refusals = []
        for rank, number, sampled in updates:
            if not isinstance(sampled, InputError):
                self._receive(number, sampled)
            # Or else the request may have been cancelled since.
            elif number >= self._told[self._replicas[rank]]:
                refusals.append(sampled)
        if refusals:
            self._paused = None
            raise refusals[0]
        return {each: self._finished.pop(each) for each in list(self._finished) if each in request_ids}

    def cancel(self, request_ids: Collection[Hashable]) -> None:
        for each in request_ids:
            self._unsent.pop(each, None)
            self._finished.pop(each, None)
            if self._sent.pop(each, None) or each in self._router.sessions:
                self._cancelled.add(each)
        self._router.cancel(request_ids)
        if self._cancelled and not self._sent and not self._router.sessions:
            # No poll may follow, and the trainer may need the cache's memory. A lost group is reported at its next use.
            with suppress(RunError):
                self._tell((), 0)

    def wake(self) -> None:
        if isinstance(self.workers, RemoteGroup):
            self.workers.wake()

    def _tell(self, request_ids: Collection[Hashable], passes: int) -> list[Update]:
        """Gives the replicas their news. Returns the answers of stepped ones."""
        paused = set(filterfalse(request_ids.__contains__, self._sent))
        new = {each: self._unsent.pop(each) for each in [*self._unsent] if each in request_ids}
        self._number += 1
        self._sent |= dict.fromkeys(new, self._number)
        news = [News(self._number, {}, self._cancelled, paused) for _ in self._told]
        firsts: dict[Shown, Shown] = {}  # pickle writes an object once, but equal ones each in full
        for (request_id, request), replica in zip(new.items(), self._router.route(new), strict=True):
            if request.pictures:
                request = replace(
                    request, pictures=tuple(firsts.setdefault(each, each) for each in request.pictures)
                )
            news[replica].new[request_id] = (*vars(request).values(),)
        for replica, each in enumerate(news):
            if each.new or self._cancelled or paused != self._paused:
                self._told[replica] = self._number
        self._cancelled, self._paused = set(), paused
        if isinstance(self.workers, RemoteGroup) and not self.stepped:
            ranks = [
                rank for rank, replica in enumerate(self._replicas) if self._told[replica] == self._number
            ]
            arguments = [(each,) for each in news]
            self.workers.stream(Worker.decode, [arguments[replica] for replica in self._replicas], ranks)
            return []
        results = self.workers.call_each(Worker.poll, [(news[replica], passes) for replica in self._replicas])
        return [Update(rank, self._number, sampled) for rank, sampled in enumerate(results)]

    def _receive(self, number: int, sampled: Mapping[Hashable, Completion]) -> None:
        current = [each for each in sampled if self._sent.get(each, number + 1) <= number]
        for request_id in current:
            self._finished[request_id] = sampled[request_id]
            del self._sent[request_id]
        self._router.finish(current)
