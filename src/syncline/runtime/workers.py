"""Starts the trainer's and the sampler's ranks, loads their weights, and moves weights from one to the other."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from syncline.checkpoint.hf_writing import NotWritten
from syncline.cluster.group import WorkerGroup, call_together
from syncline.cluster.start import Cluster
from syncline.errors import RunError, WorkerLost
from syncline.parallel.bridge import BridgeBroken
from syncline.runtime.export_files import model_files
from syncline.runtime.inputs import Inputs
from syncline.runtime.loading import Weights
from syncline.runtime.sampler import BuiltinSampler, losing_the_sampler
from syncline.runtime.worker import Worker, surviving
from syncline.sampling import SamplerLost, Sampling
from syncline.vllm.sampler import VllmSampler
from syncline.vllm.server_settings import require_logprobs
from syncline.vllm.settings import VllmSettings, vllm_settings
from syncline.vllm.sleeping import SleepingSampler, memory_share
from syncline.vllm.support import needs_own_folder, require_support
from syncline.vllm.sync import VllmSync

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


@cache
def _announce_general(path: str, reason: str) -> None:
    logger.warning(
        "%s takes the general path, as %s. transformers' own code runs it, which is slower: batches are padded, "
        "training computes a shared prompt for each sample, and there is no tp, pp or ep.",
        path,
        reason,
    )


def start_workers(cluster: Cluster, inputs: Inputs, restarts: Restarts, stack: ExitStack) -> "Workers":
    """They end with the `stack`."""
    sampler = inputs.topology.sampler
    if sampler is None or not sampler.is_apart:
        return Workers(cluster, inputs, restarts, stack)
    kind = _WithVllm if sampler.sleeps else _InVllm if sampler.is_vllm else _Apart
    return kind(cluster, inputs, restarts, stack)


class Workers:
    """A group of workers that train and, if there is a sampler, sample too. Its subclasses have the sampler apart."""

    sampler: Any  # a `Sampler`, and the same object after a restart

    def __init__(self, cluster: Cluster, inputs: Inputs, restarts: Restarts, stack: ExitStack) -> None:
        self._cluster, self._restarts, self._topology = cluster, restarts, inputs.topology
        topology, sampler = inputs.topology, inputs.topology.sampler
        is_apart = sampler is not None and sampler.is_apart
        ranks = topology.trainer_ranks if is_apart else topology.ranks
        tp_sizes = [each.layout.tp for each in (*topology.roles.values(), not is_apart and sampler) if each]
        on_one_host = math.gcd(math.lcm(*tp_sizes), ranks)
        self.trainers = stack.enter_context(self._start(range(ranks), on_one_host, "trainer" * is_apart))
        for key, folder in inputs.model_folders():
            cluster.check_shared(self.trainers, folder, key, read_only=True)
        if sampler and not is_apart:
            self.sampler = BuiltinSampler(self.trainers, sampler)

    def _start(self, seats: range, on_one_host: int, side: str) -> WorkerGroup[Worker]:
        """`side` is "trainer", "sampler", or empty for both."""
        specs = [self._topology.spec, *(role.spec for role in self._topology.roles.values())]
        families = {type(spec.skeleton).__module__ for spec in specs if spec.code is None}
        factory = partial(Worker, self._topology, trains=side != "sampler", samples=side != "trainer")
        return self._cluster.start(factory, seats, [Worker.__module__, *sorted(families)], on_one_host, side)

    def require_support(self, sampling: Sampling) -> None:
        """Refuses settings that the sampler can't take."""

    def require_shared(self, folder: Path, key: str) -> None:
        """Makes a folder, and refuses it unless all the trainer's ranks can write to it."""
        self._cluster.check_shared(self.trainers, folder, key)

    def load(self, weights: Weights) -> None:
        for spec in (self._topology.spec, *(role.spec for role in self._topology.roles.values())):
            if spec.general:
                _announce_general(spec.source.path, spec.general)
        for role, sources in weights.sources.items():
            for source in sources:
                self.trainers.call(Worker.load, role, source)
            is_general = role in self._topology.roles and self._topology.roles[role].spec.general
            if is_general and (refusal := self.trainers.call(Worker.examine, role)[0]):
                raise refusal
            if role in weights.steps:
                self.trainers.call(Worker.load_optimizer, role, sources[-1], weights.steps[role])
        if weights.published is not None:
            self.trainers.call(Worker.load_published, weights.published)
        for name in self._topology.whole_classifiers:
            self.trainers.call(Worker.load_classifier, name)

    def sync(self, version: int) -> int:
        return sum(self.trainers.call(Worker.sync, version))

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
        self._restart_sampler(partial(self._restarts.spend, loss))

    def _restart_sampler(self, spend: Callable[[str], None]) -> None:
        raise AssertionError("A colocated sampler can't be lost alone.")


class _Apart(Workers):
    """The sampler has a group of its own, with a bridge to the trainer's."""

    def __init__(self, cluster: Cluster, inputs: Inputs, restarts: Restarts, stack: ExitStack) -> None:
        super().__init__(cluster, inputs, restarts, stack)
        assert inputs.topology.sampler is not None
        self._role = inputs.topology.sampler
        self.sampler = sampler = BuiltinSampler(self._start_sampler(), self._role)
        stack.callback(lambda: sampler.workers.close())
        self.require_support(Sampling(stop=inputs.config.rollout.stop))

    def _start_sampler(self) -> WorkerGroup[Worker]:
        self._connected = False
        return self._start(range(self.trainers.size, self._topology.ranks), self._role.layout.tp, "sampler")

    def require_support(self, sampling: Sampling) -> None:
        for each in self._role.spec.chain if sampling.stop else ():  # it then reads the tokenizer
            with losing_the_sampler():
                self._cluster.check_shared(self.sampler.workers, each.folder, "model", read_only=True)

    def sync(self, version: int) -> int:
        if not self._connected:
            meeting, size = self._cluster.rendezvous(self.trainers), self._topology.ranks
            self._on_both(Worker.connect, (meeting, 0, size), (meeting, self.trainers.size, size))
            self._connected = True
        return sum(self._on_both(Worker.sync, (version,), (version,)))

    def _restart_sampler(self, spend: Callable[[str], None]) -> None:
        spend("Starting the sampler again")
        self.sampler.workers.close()
        with losing_the_sampler():
            self.sampler.workers = self._start_sampler()

    def _on_both(
        self, method: Callable[..., Any], trainer_args: tuple[Any, ...], sampler_args: tuple[Any, ...]
    ) -> list[Any]:
        """The sampler's results. A broken bridge counts as a lost sampler unless the trainer is lost too."""
        try:
            results = call_together(
                (self.trainers, surviving, (BridgeBroken, method, *trainer_args)),
                (self.sampler.workers, surviving, (BridgeBroken, method, *sampler_args)),
            )
        except WorkerLost as error:
            if self.trainers.closed:
                raise
            raise SamplerLost(str(error)) from error
        for result in (*results[0], *results[1]):
            if isinstance(result, BridgeBroken):
                raise SamplerLost(str(result))
        return results[1]


class _InVllm(Workers):
    """The sampler is servers, which have no seats in the cluster."""

    def __init__(self, cluster: Cluster, inputs: Inputs, restarts: Restarts, stack: ExitStack) -> None:
        self._settings = settings = vllm_settings(inputs.config, inputs.topology)
        require_support(settings)
        super().__init__(cluster, inputs, restarts, stack)
        self._stack = stack
        self._vllm_sync = stack.enter_context(closing(VllmSync(settings, self.require_shared, self._write)))
        self._model_files = model_files(inputs) if needs_own_folder(settings) else {}
        self._needs_trainer = bool(self._model_files) or settings.sampler.sleeps  # to be loaded first
        if not self._needs_trainer:
            self._open_sampler()

    def load(self, weights: Weights) -> None:
        super().load(weights)
        if self._needs_trainer:
            self._open_sampler()

    def require_support(self, sampling: Sampling) -> None:
        for replica in self.sampler.replicas:
            require_logprobs(replica.settings, sampling)

    def sync(self, version: int) -> int:
        try:
            size = self._vllm_sync.stage(self.sampler.replicas, version)
            self._vllm_sync.load(self.sampler.replicas)
        finally:
            self._vllm_sync.discard()
        return size

    def _open_sampler(self) -> None:
        with self._launching() as settings:
            self.sampler = self._stack.enter_context(closing(self._make_sampler(settings)))

    def _make_sampler(self, settings: VllmSettings) -> VllmSampler:
        return VllmSampler(settings)

    def _restart_sampler(self, spend: Callable[[str], None]) -> None:
        spend("Waiting for vLLM" if self._settings.rollout.vllm.urls else "Starting vLLM again")
        self.sampler.close()
        with self._launching() as settings:
            self.sampler.restart(settings)

    @contextmanager
    def _launching(self) -> Iterator[VllmSettings]:
        """Gives the settings of servers that start meanwhile."""
        with self._vllm_sync.as_model(self._model_files) if self._model_files else nullcontext() as folder:
            settings = replace(self._settings, model_folder=folder)
            if settings.sampler.sleeps:
                share = memory_share(settings, self.trainers.call(Worker.free_cached_memory))
                settings = replace(settings, memory_share=share)
            yield settings

    def _write(self, folder: Path, mode: int) -> None:
        role = self._settings.sampler
        if fault := self.trainers.call(surviving, NotWritten, Worker.export, folder, role.dtype, mode)[0]:
            raise RunError(f"Weight sync: {fault}")
        # The servers are compared with the files, so the files must be compared with the live weights.
        if role.sync.validate_:
            for place in filter(None, self.trainers.call(Worker.compare_export, folder, role.dtype)):
                raise RunError(
                    f"Weight sync: {place} differs from what {folder} holds. "
                    "Set rollout.vllm.weights_dir to another folder."
                )


class _WithVllm(_InVllm):
    """The servers lie on the trainer's GPUs, and the two take turns."""

    # The calls that come between a sync and its sampling, and need no room on a GPU. Any other puts the servers to
    # sleep, so one that is missing here costs a waking, and never the run.
    _LIGHT = (Worker.keep_published, Worker.swap_published, Worker.prepare_save, Worker.reserve_save)

    def sync(self, version: int) -> int:
        """Its files stay until the next one: by the next waking, the trainer may have other weights."""
        with self.sampler.asleep():
            size = self._vllm_sync.stage(self.sampler.replicas, version)
            self.sampler.rouse()
        return size

    def _make_sampler(self, settings: VllmSettings) -> VllmSampler:
        sampler = SleepingSampler(
            settings, self._vllm_sync, partial(self.trainers.call, Worker.free_cached_memory)
        )
        self.trainers.around_call = lambda fn: nullcontext() if fn in self._LIGHT else sampler.asleep()
        return sampler

    def _restart_sampler(self, spend: Callable[[str], None]) -> None:
        with self.sampler.asleep():  # vLLM measures the free memory as it starts, so no reward model may run
            self._vllm_sync.discard()
            super()._restart_sampler(spend)
