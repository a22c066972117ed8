"""Which ranks the trainer and the sampler run on, and how weights get from one to the other."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from syncline.cluster.group import WorkerGroup, call_together
from syncline.cluster.start import Cluster, open_cluster
from syncline.driver.roles import preloaded_modules
from syncline.driver.sampler import Sampler, SamplerLost, losing_the_sampler
from syncline.driver.setup import Setup
from syncline.driver.worker import Worker
from syncline.errors import RunError, WorkerLost
from syncline.parallel.bridge import BridgeBroken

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
    """Colocated, one group of workers holds both roles. Otherwise each has its own, with a bridge between."""

    def __init__(self, cluster: Cluster, setup: Setup, restarts: Restarts) -> None:
        self._cluster, self._setup, self._restarts = cluster, setup, restarts
        self._apart = setup.trainer is not None and not setup.colocated
        self._trainer_ranks = setup.ranks - setup.sampler.ranks * self._apart
        tp_sizes = (setup.trainer.tp if setup.trainer else 1, 1 if self._apart else setup.sampler.tp)
        together = math.gcd(math.lcm(*tp_sizes), self._trainer_ranks)
        self.trainers = self._start(
            range(self._trainer_ranks), together, trains=True, samples=not self._apart
        )
        self._connected = False
        try:
            cluster.check_shared(self.trainers, setup.spec.folder, "model", read_only=True)
            self.sampler = Sampler(self._start_sampler() if self._apart else self.trainers, setup)
        except BaseException:
            self.trainers.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.sampler.workers.close()
        self.trainers.close()

    def publish(self, version: int) -> int:
        if not self._apart:
            return sum(self.trainers.call(Worker.publish, version))
        if not self._connected:
            meeting, size = self._cluster.rendezvous(self.trainers), self._setup.ranks
            self._on_both(Worker.connect, (meeting, 0, size), (meeting, self._trainer_ranks, size))
            self._connected = True
        return sum(self._on_both(Worker.publish, (version,), (version,)))

    def replace_sampler(self, loss: SamplerLost) -> None:
        self.trainers.check_open()  # if both sides are lost, that is one restart of the whole run
        self._restarts.spend(loss, "Starting the sampler again")
        self.sampler.workers.close()
        self._connected = False
        with losing_the_sampler():
            self.sampler.workers = self._start_sampler()

    def _on_both(
        self, method: Callable[..., Any], trainer_args: tuple[Any, ...], sampler_args: tuple[Any, ...]
    ) -> list[Any]:
        """The sampler's results. A broken bridge counts as a lost sampler unless the trainer is lost too."""
        try:
            results = call_together(
                (self.trainers, partial(_surviving, method), trainer_args),
                (self.sampler.workers, partial(_surviving, method), sampler_args),
            )
        except WorkerLost as error:
            if self.trainers.closed:
                raise
            raise SamplerLost(str(error)) from error
        for result in (*results[0], *results[1]):
            if isinstance(result, BridgeBroken):
                raise SamplerLost(str(result))
        return results[1]

    def _start_sampler(self) -> WorkerGroup[Worker]:
        seats = range(self._trainer_ranks, self._setup.ranks)
        workers = self._start(seats, self._setup.sampler.tp, trains=False, samples=True)
        if self._setup.config.rollout.stop:  # it reads the tokenizer
            self._cluster.check_shared(workers, self._setup.spec.folder, "model", read_only=True)
        return workers

    def _start(self, seats: range, together: int, trains: bool, samples: bool) -> WorkerGroup[Worker]:
        factory = partial(Worker, self._setup, trains=trains, samples=samples)
        name = "" if trains and samples else "trainer" if trains else "sampler"
        return self._cluster.start(factory, seats, preloaded_modules(self._setup), together, name)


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
