"""How the trainer's weights get into vLLM's ranks."""

import math
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from syncline.checkpoint.hf import NotFinite, write_weights
from syncline.checkpoint.source import Source, open_source
from syncline.checkpoint.tensorfile import PIECE_NUMEL
from syncline.cluster.base import Cluster
from syncline.cluster.group import WorkerGroup
from syncline.errors import InputError, RunError
from syncline.models.decoder import tensor_shapes
from syncline.processes.supervisor import Supervisor
from syncline.runtime.worker import Worker
from syncline.shards.box import Shard
from syncline.shards.planner import cut
from syncline.topology.topology import Setup
from syncline.vllm.checksums import Checksums, Comparison
from syncline.vllm.server import Refusal, Server

_SHARED_MEMORY = Path("/dev/shm")
_KEY = "rollout.vllm.weights_dir"


class Delivery(Protocol):
    """One version of the trainer's weights, on offer. Each server is served from a thread of its own."""

    @property
    def bytes_per_server(self) -> int: ...

    def load(self, server: Server) -> None:
        """Puts the weights into a paused server."""

    def compare(self, checksums: dict[str, str], tp: int) -> Comparison:
        """With the checksums that a server gave of its live weights."""


class Transport(Protocol):
    def offer(self) -> AbstractContextManager[Delivery]:
        """Does what can be done while the servers still sample."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class _Files:
    weights: Source
    checksums: Checksums

    @property
    def bytes_per_server(self) -> int:
        return sum(math.prod(each.shape) * each.dtype.itemsize for each in self.weights.tensors.values())

    def load(self, server: Server) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(self.weights.path)}}
        try:
            server.call("/collective_rpc", call)
        except Refusal as error:
            raise InputError(
                f"{error}\nIt must serve the run's model, and be able to read {self.weights.path}. "
                f"Set {_KEY} to a folder that it sees at the same path. If it runs as another user, give that "
                "folder a group that both are in, and `chmod g+s` it."
            ) from error

    def compare(self, checksums: dict[str, str], tp: int) -> Comparison:
        return self.checksums.compare(checksums, tp)


class FileTransport:
    """The trainer's ranks write a Hugging Face folder, which lasts for one sync, and each server reads it."""

    def __init__(self, cluster: Cluster, trainers: WorkerGroup[Worker], setup: Setup) -> None:
        self._trainers, self._setup = trainers, setup
        parent = _parent_folder(setup)
        cluster.check_shared(
            trainers, parent, _KEY if setup.config.rollout.vllm.weights_dir else "output_dir"
        )
        self._mode = 0o750 if _is_for_a_group(setup, parent) else 0o700
        folder = parent / f".syncline-weights-{uuid.uuid4().hex}"
        self._supervisor = Supervisor(self._make(folder))

    @contextmanager
    def offer(self) -> Iterator[Delivery]:
        # Never the same path twice: a network file system may answer from its cache.
        folder, spec = self._supervisor.scratch / uuid.uuid4().hex, self._setup.spec
        self._make(folder)
        try:
            for fault in filter(None, self._trainers.call(_write, folder, self._mode & 0o666)):
                raise RunError(f"Weight sync: {fault}")
            weights = open_source(folder, "hf")
            yield _Files(weights, Checksums(weights, spec.config, spec.head_dim))
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        self._supervisor.close()

    def _make(self, folder: Path) -> Path:
        try:
            folder.mkdir(self._mode)
        except OSError as error:
            raise RunError(f"Weight sync: can't make {folder}: {error.strerror}. Set {_KEY}.") from error
        return folder


def _is_for_a_group(setup: Setup, parent: Path) -> bool:
    """The user's own servers may run as another user. A setgid `weights_dir` says which group may read."""
    vllm = setup.config.rollout.vllm
    return bool(vllm.urls and vllm.weights_dir and parent.stat().st_mode & stat.S_ISGID)


def _parent_folder(setup: Setup) -> Path:
    config = setup.config
    if config.rollout.vllm.weights_dir is not None:
        return Path(config.rollout.vllm.weights_dir).absolute()
    size = sum(map(math.prod, tensor_shapes(setup.spec).values())) * setup.sampler_dtype.itemsize
    # Twice the size leaves room for vLLM's own use of it. A container often has only 64 MB.
    if (
        not config.rollout.vllm.urls
        and _SHARED_MEMORY.is_dir()
        and shutil.disk_usage(_SHARED_MEMORY).free > 2 * size
    ):
        return _SHARED_MEMORY
    return Path(config.output_dir or tempfile.gettempdir()).absolute()


def _write(worker: Worker, folder: Path, mode: int) -> str | None:
    """Every rank must call this. What is wrong with the weights is returned, since raising ends the group."""
    policy, dtype = worker.trainers.get("policy"), worker.setup.sampler_dtype
    shards = policy.owned(policy.weights) if policy else []
    try:
        write_weights(folder, shards, dtype, worker.rank.device, mode)
    except NotFinite as error:
        return str(error)
    if not worker.setup.config.sync.validate_:
        return None
    # The servers are compared with the files, so the files must be compared with the live weights.
    files = open_source(folder, "hf")
    for piece in (
        shard.narrow(box)
        for shard in shards
        if shard.spec.box.numel
        for box in cut(shard.spec.box, PIECE_NUMEL)
    ):
        live = piece.tensor.detach().to("cpu", dtype)
        files.read_into([Shard(piece.spec, written := torch.empty_like(live))])
        place = f"{piece.spec.name} {piece.spec.box} on trainer rank {worker.rank.index}"
        if not torch.equal(live, written):
            return f"{place} differs from what {folder} holds. Set {_KEY} to another folder."
    return None
