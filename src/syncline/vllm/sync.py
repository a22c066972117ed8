"""A weight sync to vLLM. The trainer's ranks write a Hugging Face folder, which lasts for that sync. Each server then
pauses, loads it, clears its prefix cache, has its checksums compared, and resumes."""

import logging
import math
import shutil
import stat
import tempfile
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from syncline.checkpoint.source import open_source
from syncline.errors import InputError, RunError
from syncline.models.paths import tensor_shapes
from syncline.processes.supervisor import Supervisor
from syncline.vllm.checksums import Checksums
from syncline.vllm.sampler import Replica, on_each
from syncline.vllm.server import Refusal
from syncline.vllm.settings import VllmSettings

logger = logging.getLogger(__name__)

_SHARED_MEMORY = Path("/dev/shm")
_KEY = "rollout.vllm.weights_dir"


class VllmSync:
    def __init__(self, settings: VllmSettings, require_shared: Callable[[Path, str], None]) -> None:
        self._role, self._has_warned = settings.sampler, False
        self._bytes = sum(map(math.prod, tensor_shapes(self._role.spec).values())) * self._role.dtype.itemsize
        parent, vllm = _parent_folder(settings, self._bytes), settings.rollout.vllm
        require_shared(parent, _KEY if vllm.weights_dir else "output_dir")
        # The user's own servers may run as another user. A setgid `weights_dir` says which group may read.
        self._mode = (
            0o750 if vllm.urls and vllm.weights_dir and parent.stat().st_mode & stat.S_ISGID else 0o700
        )
        self._supervisor = Supervisor(self._make(parent / f".syncline-weights-{uuid.uuid4().hex}"))

    def close(self) -> None:
        self._supervisor.close()

    def run(self, replicas: Sequence[Replica], version: int, write: Callable[[Path, int], None]) -> int:
        """`write` has the ranks write their weights to a folder, as files with the given mode.

        Returns the bytes that the servers took in. One that fails is left paused.
        """
        # Never the same path twice: a network file system may answer from its cache.
        folder, spec = self._make(self._supervisor.scratch / uuid.uuid4().hex), self._role.spec
        try:
            write(folder, self._mode & 0o666)  # while the servers still sample
            expected = Checksums(open_source(folder, "hf"), spec.config, spec.head_dim)
            on_each(replicas, partial(self._update, folder, expected, version))
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return self._bytes * len(replicas)

    def _update(self, folder: Path, expected: Checksums, version: int, replica: Replica) -> None:
        server = replica.server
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
        if self._role.sync.validate_:
            self._compare(expected, replica)
        server.call("/update_weight_version", {"new_version": replica.label(version)})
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

    def _make(self, folder: Path) -> Path:
        try:
            folder.mkdir(self._mode)
        except OSError as error:
            raise RunError(f"Weight sync: can't make {folder}: {error.strerror}. Set {_KEY}.") from error
        return folder


def _parent_folder(settings: VllmSettings, size_bytes: int) -> Path:
    vllm = settings.rollout.vllm
    # Twice the size leaves room for vLLM's own use of it. A container often has only 64 MB.
    has_room = _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free > 2 * size_bytes
    usual = _SHARED_MEMORY if has_room and not vllm.urls else settings.output_dir or tempfile.gettempdir()
    return Path(vllm.weights_dir or usual).absolute()
