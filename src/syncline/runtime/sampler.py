"""What the controller asks of a sampler, and its handle on the built-in one's replicas."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol, TypeVar

from syncline.cluster.group import WorkerGroup
from syncline.errors import WorkerLost
from syncline.rollout.engine import Advance, Request
from syncline.rollout.sampling import Sampling
from syncline.runtime.worker import Worker
from syncline.samples import Completion
from syncline.shards.box import split_evenly
from syncline.topology.topology import Setup

T = TypeVar("T")


class SamplerLost(WorkerLost):
    """A sampler with ranks or servers of its own was lost, and the trainer was not."""


@contextmanager
def losing_the_sampler() -> Iterator[None]:
    try:
        yield
    except WorkerLost as error:
        raise SamplerLost(str(error)) from error


class Sampler(Protocol):
    """One thread at a time may call it."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Samples these to their ends."""

    def advance(self, requests: Mapping[Hashable, Request], sampling: Sampling, passes: int) -> Advance:
        """Adds these to the unfinished ones, and has every replica run up to `passes` forward passes."""


class BuiltinSampler:
    def __init__(self, workers: WorkerGroup[Worker], setup: Setup) -> None:
        self.workers, self._layout = workers, setup.sampler
        self._is_apart = setup.trainer is not None and not setup.colocated

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        results = self._call(Worker.generate, [(share, sampling) for share in self._shares(requests)])
        return [completion for completions in results for completion in completions]

    def advance(self, requests: Mapping[Hashable, Request], sampling: Sampling, passes: int) -> Advance:
        shares = self._shares(list(requests.items()))
        results = self._call(Worker.advance, [(dict(share), sampling, passes) for share in shares])
        finished = {ticket: each for result in results for ticket, each in result.finished.items()}
        return Advance(finished, sum(result.unfinished for result in results))

    def _shares(self, requests: Sequence[T]) -> list[Sequence[T]]:
        """Each replica takes a stretch, so that neighbours that share a prompt mostly stay together."""
        layout = self._layout
        spans = (
            split_evenly(len(requests), layout.dp, layout.dp_index(rank)) for rank in range(self.workers.size)
        )
        return [requests[span.start : span.stop] for span in spans]

    def _call(self, method: Callable[..., T], args_by_rank: Sequence[tuple[Any, ...]]) -> list[T]:
        with losing_the_sampler() if self._is_apart else nullcontext():
            return self.workers.call_each(method, args_by_rank)
