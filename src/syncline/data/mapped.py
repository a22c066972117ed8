"""Arrays mapped from files that have no name, so no other user can open them and no kill leaves them behind."""

import logging
import math
import mmap
import os
import shutil
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil

from syncline.errors import InputError

logger = logging.getLogger(__name__)

_MEMORY = ("tmpfs", "ramfs")
_QUIET_BYTES = 2**28  # in a folder that is memory
_FOLDERS = ("/tmp", "/var/tmp", "~")
_BATCH_ROWS, _BATCH_BYTES = 1024, 2**18
_CHUNK = 2**15  # of numbers that are worked on at once
MOVE_IT = "Make room there, or set TMPDIR to a folder on a larger disk."


def scratch_folder() -> str:
    """TMPDIR if that can be written. Otherwise /tmp may be memory, or a small partition."""
    named = os.environ.get("TMPDIR", "")
    return named if os.access(named, os.W_OK | os.X_OK) else _roomiest_folder()


def _is_in_memory(folder: str) -> bool:
    mounts = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = Path(folder).resolve()
    return next((mounts[str(each)] for each in (path, *path.parents) if str(each) in mounts), "") in _MEMORY


@cache
def _roomiest_folder() -> str:
    def merit(folder: str) -> tuple[bool, bool, int]:
        # A home folder is often on the network, with a quota that doesn't show.
        return not _is_in_memory(folder), folder != folders[-1], shutil.disk_usage(folder).free >> 30

    folders = [os.path.realpath(os.path.expanduser(folder)) for folder in _FOLDERS]
    usable = [folder for folder in folders if os.access(folder, os.W_OK | os.X_OK)]
    return max(usable, key=merit) if usable else tempfile.gettempdir()


def scratch_room() -> int:
    with _disk_faults():
        return shutil.disk_usage(scratch_folder()).free


@contextmanager
def _disk_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"The rows are held in {scratch_folder()}, and can't be ({error.strerror}). {MOVE_IT}"
        ) from None


class ScratchFile(AbstractContextManager["ScratchFile"]):
    def __init__(self) -> None:
        with _disk_faults():
            self.file: IO[bytes] = tempfile.TemporaryFile(dir=scratch_folder())  # noqa: SIM115
        self._next_look: float = _BATCH_BYTES  # the size at which to see whether it crowds its folder

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # it tries again to write what a full disk refused
            self.file.close()

    def write(self, data: Any) -> None:
        with _disk_faults():
            self.file.write(data)
            self.file.flush()
        if (size := self.file.tell()) >= self._next_look:
            self._warn_if_crowded(size, scratch_folder())

    def _warn_if_crowded(self, size: int, folder: str) -> None:
        self._next_look = size + size // 4
        if size > scratch_room() or (size > _QUIET_BYTES and _is_in_memory(folder)):
            self._next_look = math.inf
            logger.warning(
                "The rows are held in %s, %s: %d MiB so far. Set TMPDIR to a folder on a large disk.",
                folder,
                "which is memory" if _is_in_memory(folder) else "and take over half of its room",
                size >> 20,
            )

    def mapped(self) -> Any:
        """What has been written. It outlives this object."""
        with _disk_faults():
            return mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) if self.file.tell() else b""


def mapped_rows(rows: Iterable[tuple[bytes, int, int]]) -> Any:
    """An Arrow record batch with the columns `packed`, `digest` and `number`, each in one piece."""
    import pyarrow

    with ExitStack() as stack:
        data, ends, digests, numbers = files = [stack.enter_context(ScratchFile()) for _ in range(4)]
        ends.write(array("q", [0]))
        count = 0
        for batch in _batches(rows):
            packed, batch_digests, batch_numbers = zip(*batch, strict=True)
            ends.write(array("q", accumulate(map(len, packed), initial=data.file.tell()))[1:])
            data.write(b"".join(packed))
            digests.write(array("Q", batch_digests))
            numbers.write(array("q", batch_numbers))
            count += len(batch)
        buffers = [pyarrow.py_buffer(file.mapped()) for file in files]
    columns = [
        pyarrow.Array.from_buffers(pyarrow.large_binary(), count, [None, buffers[1], buffers[0]]),
        pyarrow.Array.from_buffers(pyarrow.uint64(), count, [None, buffers[2]]),
        pyarrow.Array.from_buffers(pyarrow.int64(), count, [None, buffers[3]]),
    ]
    return pyarrow.RecordBatch.from_arrays(columns, ["packed", "digest", "number"])


def _batches(rows: Iterable[tuple[bytes, int, int]]) -> Iterator[list[tuple[bytes, int, int]]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        size += len(row[0])
        if size > _BATCH_BYTES or len(batch) == _BATCH_ROWS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def shuffled(seed: int, epoch: int, count: int, source: int = 0) -> np.ndarray:
    """The stable argsort of PCG64's first `count` outputs, which NumPy keeps across releases, unlike `permutation`."""
    generator = np.random.PCG64([seed, epoch, source] if source else [seed, epoch])
    if count <= _CHUNK:
        return np.argsort(generator.random_raw(count), kind="stable")
    starts = range(0, count, _CHUNK)
    with ScratchFile() as values, ScratchFile() as tops, ScratchFile() as order:
        for start in starts:
            values.write(chunk := generator.random_raw(min(_CHUNK, count - start)))
            tops.write((chunk >> np.uint64(56)).astype(np.uint8))
        noise, top = np.frombuffer(values.mapped(), np.uint64), np.frombuffer(tops.mapped(), np.uint8)
        for byte in range(256):  # so that only that share of the rows is sorted in memory
            rows = np.concatenate([at + np.flatnonzero(top[at : at + _CHUNK] == byte) for at in starts])
            order.write(rows[np.argsort(noise[rows], kind="stable")].astype(np.int64))
        return np.frombuffer(order.mapped(), np.int64)
