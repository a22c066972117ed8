"""The controller's handle on the built-in sampler's replicas."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress

from syncline.cluster.group import WorkerGroup
from syncline.errors import InputError, RunError, WorkerLost
from syncline.runtime.worker import Worker
from syncline.samples import Completion
from syncline.sampling import Request, Router, SamplerLost
from syncline.topology.topology import SamplerRole


@contextmanager
def losing_the_sampler() -> Iterator[None]:
    try:
        yield
    except WorkerLost as error:
        raise SamplerLost(str(error)) from error


class BuiltinSampler:
    """A `Sampler`. New and cancelled requests reach the ranks with the next poll, which is one round trip."""

    def __init__(self, workers: WorkerGroup[Worker], role: SamplerRole) -> None:
        self.workers, self._layout = workers, role.layout
        self._replicas = [role.layout.dp_index(rank) for rank in range(workers.size)]
        self._is_apart = role.is_apart
        self._router = Router(role.layout.dp)
        self._unsent: dict[Hashable, Request] = {}
        self._sent: set[Hashable] = set()
        self._cancelled: set[Hashable] = set()
        self._finished: dict[Hashable, Completion] = {}  # outlives a poll that another replica refuses

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        self._unsent |= requests

    def poll(self, request_ids: Collection[Hashable], passes: int) -> dict[Hashable, Completion]:
        paused, cancelled = self._sent.difference(request_ids), self._cancelled
        new = {each: self._unsent.pop(each) for each in [*self._unsent] if each in request_ids}
        self._sent.update(new)
        self._cancelled = set()
        shares: list[dict[Hashable, tuple]] = [{} for _ in range(self._layout.dp)]
        for (request_id, request), replica in zip(new.items(), self._router.route(new), strict=True):
            shares[replica][request_id] = (*vars(request).values(),)  # which pickles several times faster
        calls = [(share, cancelled, paused, passes) for share in shares]
        with losing_the_sampler() if self._is_apart else nullcontext():
            results = self.workers.call_each(Worker.poll, [calls[each] for each in self._replicas])
        for result in results:
            if not isinstance(result, InputError):
                self._finished |= result
                self._sent.difference_update(result)
                self._router.finish(result)
        if refusals := [result for result in results if isinstance(result, InputError)]:
            raise refusals[0]
        return {each: self._finished.pop(each) for each in list(self._finished) if each in request_ids}

    def cancel(self, request_ids: Collection[Hashable]) -> None:
        for request_id in request_ids:
            self._unsent.pop(request_id, None)
            self._finished.pop(request_id, None)
        self._cancelled.update(
            each for each in request_ids if each in self._sent or each in self._router.sessions
        )
        self._router.cancel(request_ids)
        self._sent.difference_update(request_ids)
        if self._cancelled and not self._sent and not self._router.sessions and not self._is_apart:
            # No poll may follow, and the trainer needs the cache's memory. A lost group is reported at its next use.
            with suppress(RunError):
                self.poll((), 0)
