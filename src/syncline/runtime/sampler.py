"""The controller's handle on the built-in sampler's replicas."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress

from syncline.cluster.group import WorkerGroup
from syncline.errors import InputError, RunError, WorkerLost
from syncline.runtime.worker import Worker
from syncline.samples import Completion
from syncline.sampling import Request, SamplerLost
from syncline.shards.box import split_evenly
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
        self._is_apart = role.is_apart
        self._unsent: dict[Hashable, Request] = {}
        self._sent: set[Hashable] = set()
        self._cancelled: set[Hashable] = set()
        self._finished: dict[Hashable, Completion] = {}  # outlives a poll that another replica refuses

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        self._unsent |= requests

    def poll(self, request_ids: Collection[Hashable], passes: int) -> dict[Hashable, Completion]:
        paused, cancelled = self._sent.difference(request_ids), self._cancelled
        # As tuples, which pickle several times faster.
        new = [
            (each, (*vars(self._unsent.pop(each)).values(),))
            for each in [*self._unsent]
            if each in request_ids
        ]
        self._sent.update(request_id for request_id, _ in new)
        self._cancelled = set()
        # Each replica takes a stretch, so that neighbours that share a prompt mostly stay together.
        layout = self._layout
        spans = (split_evenly(len(new), layout.dp, layout.dp_index(r)) for r in range(self.workers.size))
        with losing_the_sampler() if self._is_apart else nullcontext():
            results = self.workers.call_each(
                Worker.poll,
                [(dict(new[span.start : span.stop]), cancelled, paused, passes) for span in spans],
            )
        for result in results:
            if not isinstance(result, InputError):
                self._finished |= result
                self._sent.difference_update(result)
        if refusals := [result for result in results if isinstance(result, InputError)]:
            raise refusals[0]
        return {each: self._finished.pop(each) for each in list(self._finished) if each in request_ids}

    def cancel(self, request_ids: Collection[Hashable]) -> None:
        for request_id in request_ids:
            self._unsent.pop(request_id, None)
            self._finished.pop(request_id, None)
        self._cancelled |= self._sent.intersection(request_ids)
        self._sent.difference_update(request_ids)
        if self._cancelled and not self._sent and not self._is_apart:
            # No poll may follow, and the trainer needs the cache's memory. A lost group is reported at its next use.
            with suppress(RunError):
                self.poll((), 0)
