"""A weight sync to vLLM. The trainer's ranks write a Hugging Face folder, whose checksums are worked out. Only then
each server pauses, loads it, clears its prefix cache, has its checksums compared, and resumes."""

import logging
import math
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from syncline.checkpoint.model_files import write_model_files
from syncline.checkpoint.source import open_source
from syncline.errors import InputError, RunError
from syncline.models.paths import tensor_shapes
from syncline.processes.supervisor import Supervisor
from syncline.shards.files import is_adapter
from syncline.topology.topology import SamplerRole
from syncline.vllm.checksums import Checksums
from syncline.vllm.replica import Replica
from syncline.vllm.sampler import on_each
from syncline.vllm.server import Refusal, Server
from syncline.vllm.settings import VllmSettings

logger = logging.getLogger(__name__)

_SHARED_MEMORY = Path("/dev/shm")
_KEY = "rollout.vllm.weights_dir"


class _Staged(NamedTuple):
    folder: Path
    version: int
    expected: Checksums | None


class VllmSync:
    def __init__(
        self,
        settings: VllmSettings,
        require_shared: Callable[[Path, str], None],
        write: Callable[[Path, int], None],
    ) -> None:
        """`write` has the ranks write their weights to a folder, as files with the given mode."""
        self._role, self._write, self._has_warned = settings.sampler, write, False
        self._staged: _Staged | None = None
        self._bytes = weight_bytes(self._role)
        parent, vllm = _parent_folder(settings, self._bytes), settings.rollout.vllm
        require_shared(parent, _KEY if vllm.weights_dir else "output_dir")
        # The user's own servers may run as another user. A setgid `weights_dir` says which group may read.
        self._mode = (
            0o750 if vllm.urls and vllm.weights_dir and parent.stat().st_mode & stat.S_ISGID else 0o700
        )
        self._supervisor = Supervisor(self._make(parent / f".syncline-weights-{uuid.uuid4().hex}"))

    def close(self) -> None:
        self._supervisor.close()

    def stage(self, replicas: Sequence[Replica], version: int) -> int:
        """All of a sync that needs no server, in place of the last one. Returns the bytes that they will take in."""
        self.discard()
        folder, expected = self._new_folder(), None
        try:
            self._write(folder, self._mode & 0o666)
            # After a sleep, what a load leaves out is garbage.
            if self._role.sync.validate_ or self._role.sleeps:
                tp_sizes = {replica.settings.tp for replica in replicas}
                expected = Checksums(open_source(folder, "hf"), self._role.spec, tp_sizes)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._staged = _Staged(folder, version, expected)
        return self._bytes * len(replicas)

    def load(self, replicas: Sequence[Replica]) -> None:
        """Gives them what is staged. One that fails is left paused."""
        assert self._staged is not None
        on_each(replicas, partial(self._update, self._staged))

    def discard(self) -> None:
        if self._staged is not None:
            shutil.rmtree(self._staged.folder, ignore_errors=True)
        self._staged = None

    @contextmanager
    def as_model(self, model_files: Mapping[str, bytes]) -> Iterator[Path]:
        """A folder for servers to start from. Its config and tokenizer stay, since they may read those later."""
        folder = self._new_folder()
        try:
            self._write(folder, self._mode & 0o666)
            try:
                write_model_files(folder, model_files, [self._role.dtype])
            except OSError as error:
                raise RunError(f"Can't write to {folder}: {error.strerror}. Set {_KEY}.") from error
            yield folder
        finally:
            for path in list(folder.glob("*.safetensors")):
                path.unlink()

    def _update(self, staged: _Staged, replica: Replica) -> None:
        server, (folder, version, expected) = replica.server, staged
        if self._role.sleeps:
            _wake(server, "weights")
        else:
            server.call("/pause?mode=keep&clear_cache=true")
        try:
            server.call(
                "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            )
        except Refusal as error:
            raise InputError(
                f"{error}\nIt must serve the run's model, and be able to read {folder}. "
                f"Set {_KEY} to a folder that it sees at the same path. If it runs as another user, give that "
                "folder a group that both are in, and `chmod g+s` it."
            ) from error
        # A load keeps the old weights' keys and values. Unfinished sequences lose theirs too, and redo them.
        if not server.call("/reset_prefix_cache?reset_running_requests=true")["success"]:
            raise RunError(f"Weight sync: {server.name} could not clear its prefix cache.")
        if expected is not None:
            self._compare(expected, replica)
        server.call("/update_weight_version", {"new_version": replica.label(version)})
        if self._role.sleeps:
            _wake(server, "kv_cache")  # last, since it resumes too
        else:
            server.call("/resume")

    def _compare(self, expected: Checksums, replica: Replica) -> None:
        server = replica.server
        checksums = server.call("/weight_checker", {"action": "checksum"})["checksums"]
        found = expected.compare(checksums, replica.settings.tp)
        if found.faults:
            raise RunError(
                f"Weight sync: {server.name} {found.faults[0]}. Tensors that differ: {len(found.faults)} of "
                f"{max(len(checksums), len(found.faults))}."
            )
        if found.packed and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s keeps %d of its %d tensors in a layout of its kernels' own, so their checksums can't be "
                "compared. Only the comparison of log-probs covers those.",
                *(server.name, found.packed, len(checksums)),
            )

    def _new_folder(self) -> Path:
        """Never the same path twice: a network file system may answer from its cache."""
        return self._make(self._supervisor.scratch / uuid.uuid4().hex)

    def _make(self, folder: Path) -> Path:
        try:
            folder.mkdir(self._mode)
        except OSError as error:
            raise RunError(f"Weight sync: can't make {folder}: {error.strerror}. Set {_KEY}.") from error
        return folder


def weight_bytes(role: SamplerRole) -> int:
    shapes = tensor_shapes(role.spec)
    return sum(math.prod(shapes[name]) for name in shapes if not is_adapter(name)) * role.dtype.itemsize


def _wake(server: Server, part: str) -> None:
    try:
        server.call(f"/wake_up?tags={part}")
    except Refusal as error:
        raise RunError(
            f"{error}\nIf the GPU is full, give the server less: set rollout.kv_cache_mb, or --gpu-memory-utilization "
            "in rollout.vllm.args. Between forward_backward and optim_step, the gradient takes room too."
        ) from error


def _parent_folder(settings: VllmSettings, size_bytes: int) -> Path:
    vllm = settings.rollout.vllm
    # Twice the size leaves room for vLLM's own use of it. A container often has only 64 MB.
    has_room = _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free > 2 * size_bytes
    usual = _SHARED_MEMORY if has_room and not vllm.urls else settings.output_dir or tempfile.gettempdir()
    return Path(vllm.weights_dir or usual).absolute()
