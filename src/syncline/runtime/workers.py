"""Which ranks the trainer and the sampler run on, and how weights get from one to the other."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

from syncline.cluster.group import WorkerGroup, call_together
from syncline.cluster.start import Cluster, open_cluster
from syncline.errors import RunError, WorkerLost
from syncline.parallel.bridge import BridgeBroken
from syncline.runtime.model import preloaded_modules
from syncline.runtime.sampler import BuiltinSampler, losing_the_sampler
from syncline.runtime.worker import Worker
from syncline.sampling import Sampler, SamplerLost
from syncline.topology.topology import Setup
from syncline.vllm.sampler import VllmSampler
from syncline.vllm.support import require_support
from syncline.vllm.sync import VllmSync
from syncline.vllm.transport import FileTransport

logger = logging.getLogger(__name__)


@dataclass
class Restarts:
    """One allowance for the whole run, whichever side is lost."""

    limit: int
    used: int = 0

    def spend(self, loss: Exception, remedy: str) -> None:
        if self.used == self.limit:
            raise RunError(
                f"{loss}\nThe run has used its cluster.max_restarts={self.limit}. "
                "The same command resumes from the last checkpoint."
            ) from loss
        self.used += 1
        logger.warning("%s %s (restart %d of %d).", loss, remedy, self.used, self.limit)


class Placement:
    """A group of workers that train, and a sampler: on those same workers, on a group of its own, or in vLLM."""

    def __init__(self, cluster: Cluster, setup: Setup, restarts: Restarts) -> None:
        self._restarts = restarts
        uses_vllm = setup.uses_vllm
        if uses_vllm:
            require_support(setup)
        apart = setup.trainer is not None and not setup.colocated and not uses_vllm
        samples = not apart and not uses_vllm
        ranks = setup.ranks - setup.sampler.ranks * apart
        tp_sizes = [*(role.layout.tp for role in setup.roles.values()), setup.sampler.tp if samples else 1]
        together = math.gcd(math.lcm(*tp_sizes), ranks)
        self.trainers = _start(cluster, setup, range(ranks), together, trains=True, samples=samples)
        try:
            for each in setup.spec.chain:
                cluster.check_shared(self.trainers, each.folder, "model", read_only=True)
            side = _InVllm if uses_vllm else _Apart if apart else _Together
            self._side: _SamplerSide = side(cluster, setup, self.trainers)
        except BaseException:
            self.trainers.close()
            raise
        self.sampler = self._side.sampler

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._side.close()
        self.trainers.close()

    def publish(self, version: int) -> int:
        return self._side.publish(version)

    def keep_published(self) -> None:
        self.trainers.call(Worker.keep_published)

    def republish(self, version: int) -> None:
        self.trainers.call(Worker.swap_published)
        try:
            self.publish(version)
        finally:
            if not self.trainers.closed:
                self.trainers.call(Worker.swap_published)

    def replace_sampler(self, loss: SamplerLost) -> None:
        self.trainers.check_open()  # if both sides are lost, that is one restart of the whole run
        self._restarts.spend(loss, self._side.remedy)
        self._side.restart()


class _SamplerSide(Protocol):
    remedy: str  # what `restart` does, for a message

    @property
    def sampler(self) -> Sampler:
        """The same object after a restart."""

    def publish(self, version: int) -> int: ...
    def restart(self) -> None: ...
    def close(self) -> None: ...


class _Together:
    """The sampler lives and ends with the trainer."""

    remedy = ""

    def __init__(self, cluster: Cluster, setup: Setup, trainers: WorkerGroup[Worker]) -> None:
        self.sampler = BuiltinSampler(trainers, setup)

    def publish(self, version: int) -> int:
        return sum(self.sampler.workers.call(Worker.publish, version))

    def restart(self) -> None:
        raise AssertionError("A colocated sampler can't be lost alone.")

    def close(self) -> None:
        self.sampler.workers.close()


class _Apart:
    """The sampler has a group of its own, with a bridge to the trainer's."""

    remedy = "Starting the sampler again"

    def __init__(self, cluster: Cluster, setup: Setup, trainers: WorkerGroup[Worker]) -> None:
        self._cluster, self._setup, self._trainers = cluster, setup, trainers
        self._connected = False
        self.sampler = BuiltinSampler(self._start_workers(), setup)

    def publish(self, version: int) -> int:
        if not self._connected:
            meeting, size = self._cluster.rendezvous(self._trainers), self._setup.ranks
            self._on_both(Worker.connect, (meeting, 0, size), (meeting, self._trainers.size, size))
            self._connected = True
        return sum(self._on_both(Worker.publish, (version,), (version,)))

    def restart(self) -> None:
        self.close()
        self._connected = False
        with losing_the_sampler():
            self.sampler.workers = self._start_workers()

    def close(self) -> None:
        self.sampler.workers.close()

    def _on_both(
        self, method: Callable[..., Any], trainer_args: tuple[Any, ...], sampler_args: tuple[Any, ...]
    ) -> list[Any]:
        """The sampler's results. A broken bridge counts as a lost sampler unless the trainer is lost too."""
        try:
            results = call_together(
                (self._trainers, partial(_surviving, method), trainer_args),
                (self.sampler.workers, partial(_surviving, method), sampler_args),
            )
        except WorkerLost as error:
            if self._trainers.closed:
                raise
            raise SamplerLost(str(error)) from error
        for result in (*results[0], *results[1]):
            if isinstance(result, BridgeBroken):
                raise SamplerLost(str(result))
        return results[1]

    def _start_workers(self) -> WorkerGroup[Worker]:
        cluster, setup = self._cluster, self._setup
        seats = range(self._trainers.size, setup.ranks)
        workers = _start(cluster, setup, seats, setup.sampler.tp, trains=False, samples=True)
        if setup.config.rollout.stop:  # it reads the tokenizer
            for each in setup.spec.chain:
                cluster.check_shared(workers, each.folder, "model", read_only=True)
        return workers


class _InVllm:
    """The sampler is servers, which have no seats in the cluster."""

    def __init__(self, cluster: Cluster, setup: Setup, trainers: WorkerGroup[Worker]) -> None:
        self.remedy = "Waiting for vLLM" if setup.config.rollout.vllm.urls else "Starting vLLM again"
        with ExitStack() as stack:
            transport = stack.enter_context(closing(FileTransport(cluster, trainers, setup)))
            self.sampler = stack.enter_context(closing(VllmSampler(setup)))
            self._stack = stack.pop_all()
        self._sync = VllmSync(self.sampler, transport, setup.config.sync.validate_)

    def publish(self, version: int) -> int:
        return self._sync.publish(version)

    def restart(self) -> None:
        self.sampler.restart()

    def close(self) -> None:
        self._stack.close()


def _start(
    cluster: Cluster, setup: Setup, seats: range, together: int, trains: bool, samples: bool
) -> WorkerGroup[Worker]:
    factory = partial(Worker, setup, trains=trains, samples=samples)
    name = "" if trains and samples else "trainer" if trains else "sampler"
    return cluster.start(factory, seats, preloaded_modules(setup), together, name)


@contextmanager
def placed(setup: Setup) -> Iterator[Placement]:
    """Workers for a short job, which a lost rank simply ends."""
    with (
        open_cluster(setup.config.cluster, setup.device_type, setup.ranks) as cluster,
        Placement(cluster, setup, Restarts(0)) as placement,
    ):
        yield placement


def _surviving(method: Callable[..., Any], worker: Worker, *args: Any) -> Any:
    """An exception would end this rank's group, which must outlive the other side."""
    try:
        return method(worker, *args)
    except BridgeBroken as error:
        return error
