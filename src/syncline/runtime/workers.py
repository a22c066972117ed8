"""Starts the trainer's and the sampler's ranks, loads their weights, and moves weights from one to the other."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from syncline.cluster.group import WorkerGroup, call_together
from syncline.cluster.start import Cluster
from syncline.errors import RunError, WorkerLost
from syncline.parallel.bridge import BridgeBroken
from syncline.runtime.inputs import Inputs
from syncline.runtime.loading import Weights
from syncline.runtime.sampler import BuiltinSampler, losing_the_sampler
from syncline.runtime.worker import Worker
from syncline.sampling import Sampler, SamplerLost, Sampling
from syncline.topology.topology import SamplerRole, Topology
from syncline.vllm.sampler import VllmSampler
from syncline.vllm.settings import vllm_settings
from syncline.vllm.support import require_logprobs, require_support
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


class Workers:
    """A group of workers that train, and a sampler: on those same workers, on a group of its own, or in vLLM."""

    def __init__(self, cluster: Cluster, inputs: Inputs, restarts: Restarts) -> None:
        self._cluster, self._restarts, self._topology = cluster, restarts, inputs.topology
        topology, sampler = inputs.topology, inputs.topology.sampler
        if sampler and sampler.is_vllm:
            require_support(vllm_settings(inputs.config, topology))
        together = sampler if sampler and not sampler.is_apart else None
        ranks = topology.ranks if together else topology.trainer_ranks
        tp_sizes = [each.layout.tp for each in (*topology.roles.values(), together) if each]
        on_one_host = math.gcd(math.lcm(*tp_sizes), ranks)
        self.trainers = _start(
            cluster, topology, range(ranks), on_one_host, True, bool(together) or not sampler
        )
        self._side: _SamplerSide | None = None
        try:
            for key, folder in inputs.model_folders():
                cluster.check_shared(self.trainers, folder, key, read_only=True)
            if sampler:
                side = _InVllm if sampler.is_vllm else _Apart if sampler.is_apart else _Together
                self._side = side(cluster, inputs, sampler, self.trainers)
        except BaseException:
            self.trainers.close()
            raise

    def close(self) -> None:
        if self._side:
            self._side.close()
        self.trainers.close()

    @property
    def side(self) -> "_SamplerSide":
        assert self._side is not None
        return self._side

    @property
    def sampler(self) -> Sampler:
        return self.side.sampler

    def require_shared(self, folder: Path, key: str) -> None:
        """Makes a folder, and refuses it unless all the trainer's ranks can write to it."""
        self._cluster.check_shared(self.trainers, folder, key)

    def load(self, weights: Weights) -> None:
        for role, sources in weights.sources.items():
            for source in sources:
                self.trainers.call(Worker.load, role, source)
            if role in weights.steps:
                self.trainers.call(Worker.load_optimizer, role, sources[-1], weights.steps[role])
        if weights.published is not None:
            self.trainers.call(Worker.load_published, weights.published)
        for name in self._topology.whole_classifiers:
            self.trainers.call(Worker.load_classifier, name)

    def sync(self, version: int) -> int:
        """A sampler that is only evaluated has read the weights itself."""
        return self.side.sync(version) if "policy" in self._topology.roles else 0

    def keep_published(self) -> None:
        """Has the trainer keep a copy of its weights as they are, for checkpoints and `republish`."""
        self.trainers.call(Worker.keep_published)

    def republish(self, version: int) -> None:
        """Gives the sampler that copy."""
        self.trainers.call(Worker.swap_published)
        try:
            self.sync(version)
        finally:
            if not self.trainers.closed:
                self.trainers.call(Worker.swap_published)

    def replace_sampler(self, loss: SamplerLost) -> None:
        """Starts a sampler with no weights yet, or raises if too many have been lost."""
        self.trainers.check_open()  # if both sides are lost, that is one restart of the whole run
        self._restarts.spend(loss, self.side.remedy)
        self.side.restart()


class _SamplerSide(Protocol):
    remedy: str  # what `restart` does, for a message

    @property
    def sampler(self) -> Sampler:
        """The same object after a restart."""

    def require_support(self, sampling: Sampling) -> None:
        """Refuses settings that it can't sample with."""

    def sync(self, version: int) -> int: ...
    def restart(self) -> None: ...
    def close(self) -> None: ...


class _Together:
    """The sampler lives and ends with the trainer."""

    remedy = ""

    def __init__(
        self, cluster: Cluster, inputs: Inputs, role: SamplerRole, trainers: WorkerGroup[Worker]
    ) -> None:
        self.sampler = BuiltinSampler(trainers, role)

    def require_support(self, sampling: Sampling) -> None:
        return None

    def sync(self, version: int) -> int:
        return sum(self.sampler.workers.call(Worker.sync, version))

    def restart(self) -> None:
        raise AssertionError("A colocated sampler can't be lost alone.")

    def close(self) -> None:
        self.sampler.workers.close()


class _Apart:
    """The sampler has a group of its own, with a bridge to the trainer's."""

    remedy = "Starting the sampler again"

    def __init__(
        self, cluster: Cluster, inputs: Inputs, role: SamplerRole, trainers: WorkerGroup[Worker]
    ) -> None:
        self._cluster, self._topology, self._role, self._trainers = cluster, inputs.topology, role, trainers
        self._connected = False
        self.sampler = BuiltinSampler(self._start_workers(), role)
        self.require_support(Sampling(stop=inputs.config.rollout.stop))

    def require_support(self, sampling: Sampling) -> None:
        for each in self._role.spec.chain if sampling.stop else ():  # it then reads the tokenizer
            with losing_the_sampler():
                self._cluster.check_shared(self.sampler.workers, each.folder, "model", read_only=True)

    def sync(self, version: int) -> int:
        if not self._connected:
            meeting, size = self._cluster.rendezvous(self._trainers), self._topology.ranks
            self._on_both(Worker.connect, (meeting, 0, size), (meeting, self._trainers.size, size))
            self._connected = True
        return sum(self._on_both(Worker.sync, (version,), (version,)))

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
        seats = range(self._trainers.size, self._topology.ranks)
        return _start(self._cluster, self._topology, seats, self._role.layout.tp, trains=False, samples=True)


class _InVllm:
    """The sampler is servers, which have no seats in the cluster."""

    def __init__(
        self, cluster: Cluster, inputs: Inputs, role: SamplerRole, trainers: WorkerGroup[Worker]
    ) -> None:
        settings, self._role, self._trainers = vllm_settings(inputs.config, inputs.topology), role, trainers
        self.remedy = "Waiting for vLLM" if settings.rollout.vllm.urls else "Starting vLLM again"
        with ExitStack() as stack:
            transport = FileTransport(settings, partial(cluster.check_shared, trainers), self._write)
            stack.callback(transport.close)
            self.sampler = stack.enter_context(closing(VllmSampler(settings)))
            self._stack = stack.pop_all()
        self._sync = VllmSync(self.sampler, transport, role.sync.validate_)

    def require_support(self, sampling: Sampling) -> None:
        for replica in self.sampler.replicas:
            require_logprobs(replica.settings.logprob_mode, sampling)

    def sync(self, version: int) -> int:
        return self._sync.publish(version)

    def restart(self) -> None:
        self.sampler.restart()

    def close(self) -> None:
        self._stack.close()

    def _write(self, folder: Path, mode: int) -> None:
        for fault in filter(None, self._trainers.call(Worker.export, folder, self._role.dtype, mode)):
            raise RunError(f"Weight sync: {fault}")
        # The servers are compared with the files, so the files must be compared with the live weights.
        if self._role.sync.validate_:
            for place in filter(None, self._trainers.call(Worker.compare_export, folder, self._role.dtype)):
                raise RunError(
                    f"Weight sync: {place} differs from what {folder} holds. "
                    "Set rollout.vllm.weights_dir to another folder."
                )


def _start(
    cluster: Cluster, topology: Topology, seats: range, together: int, trains: bool, samples: bool
) -> WorkerGroup[Worker]:
    specs = [topology.spec, *(role.spec for role in topology.roles.values())]
    families = {type(spec.config).__module__.replace(".configuration_", ".modeling_") for spec in specs}
    factory = partial(Worker, topology, trains=trains, samples=samples)
    name = "" if trains and samples else "trainer" if trains else "sampler"
    return cluster.start(factory, seats, [Worker.__module__, *sorted(families)], together, name)


def _surviving(method: Callable[..., Any], worker: Worker, *args: Any) -> Any:
    """An exception would end this rank's group, which must outlive the other side."""
    try:
        return method(worker, *args)
    except BridgeBroken as error:
        return error
