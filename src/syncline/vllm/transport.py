"""How the trainer's weights get into vLLM's ranks."""

import math
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from syncline.checkpoint.source import Source, open_source
from syncline.errors import InputError, RunError
from syncline.models.decoder import tensor_shapes
from syncline.processes.supervisor import Supervisor
from syncline.vllm.checksums import Checksums, Comparison
from syncline.vllm.server import Refusal, Server
from syncline.vllm.settings import VllmSettings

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

    def __init__(
        self,
        settings: VllmSettings,
        require_shared: Callable[[Path, str], None],
        write: Callable[[Path, int], None],
    ) -> None:
        """`write` has the ranks write their weights to a folder, as files with the given mode."""
        self._spec, self._write = settings.sampler.spec, write
        parent = _parent_folder(settings)
        require_shared(parent, _KEY if settings.rollout.vllm.weights_dir else "output_dir")
        self._mode = 0o750 if _is_for_a_group(settings, parent) else 0o700
        folder = parent / f".syncline-weights-{uuid.uuid4().hex}"
        self._supervisor = Supervisor(self._make(folder))

    @contextmanager
    def offer(self) -> Iterator[Delivery]:
        # Never the same path twice: a network file system may answer from its cache.
        folder, spec = self._supervisor.scratch / uuid.uuid4().hex, self._spec
        self._make(folder)
        try:
            self._write(folder, self._mode & 0o666)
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


def _is_for_a_group(settings: VllmSettings, parent: Path) -> bool:
    """The user's own servers may run as another user. A setgid `weights_dir` says which group may read."""
    vllm = settings.rollout.vllm
    return bool(vllm.urls and vllm.weights_dir and parent.stat().st_mode & stat.S_ISGID)


def _parent_folder(settings: VllmSettings) -> Path:
    if settings.rollout.vllm.weights_dir is not None:
        return Path(settings.rollout.vllm.weights_dir).absolute()
    size = (
        sum(map(math.prod, tensor_shapes(settings.sampler.spec).values())) * settings.sampler.dtype.itemsize
    )
    # Twice the size leaves room for vLLM's own use of it. A container often has only 64 MB.
    if (
        not settings.rollout.vllm.urls
        and _SHARED_MEMORY.is_dir()
        and shutil.disk_usage(_SHARED_MEMORY).free > 2 * size
    ):
        return _SHARED_MEMORY
    return Path(settings.output_dir or tempfile.gettempdir()).absolute()
