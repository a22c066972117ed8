"""Saves one rank's shards: copies them, so that training can go on, and writes them in the background."""

import mmap
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from syncline.checkpoint import flex
from syncline.checkpoint.manifest import Manifest
from syncline.errors import RunError
from syncline.files import replace_file
from syncline.shards.box import Shard, ShardSpec
from syncline.shards.planner import plan


@dataclass(frozen=True)
class SaveJob:
    """One rank's share of a save. The rank answers through a file, since it can't be called as it trains."""

    folder: Path
    rank: int
    specs: Sequence[ShardSpec]
    quantize: str

    @property
    def receipt(self) -> Path:
        """Appears once the rank's shards are on disk, and holds its part of the manifest."""
        return self.folder / f"rank-{self.rank:05}.done"

    @property
    def error_file(self) -> Path:
        return self.folder / f"rank-{self.rank:05}.failed"


def assign_writers(held: Sequence[Sequence[ShardSpec]]) -> list[list[ShardSpec]]:
    """What each rank writes, given what each holds: every element once, replicas spread over the ranks."""
    shapes = {spec.name: spec.shape for specs in held for spec in specs}
    wholes = [ShardSpec.whole(name, shape) for name, shape in shapes.items()]
    wholes.sort(key=lambda spec: -spec.box.numel)  # the small ones then even out the ranks
    shares: list[list[ShardSpec]] = [[] for _ in held]
    for move in plan(held, [wholes]):
        shares[move.source.holder].append(held[move.source.holder][move.source.shard])
    for spec in wholes:
        if not spec.box.numel:  # no move brings it, but the manifest must still list it
            rank = next(rank for rank, specs in enumerate(held) if any(s.name == spec.name for s in specs))
            shares[rank].append(next(s for s in held[rank] if s.name == spec.name))
    return shares


class _ReportedError(RunError):
    """A failed save whose error file is on the disk."""


class ShardWriter:
    """Makes no collective call, so a rank that is slow, dead or has nothing to write holds up no other."""

    def __init__(self) -> None:
        self._buffers: dict[ShardSpec, Tensor] = {}
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint-writer")
        self._pending: Future[None] | None = None

    def prepare(self, shards: Sequence[Shard]) -> list[ShardSpec]:
        """Wait for the last save, and say what this rank holds, for `CheckpointStore.begin`."""
        # The store raises that one. Raised here too, it would end the ranks, and no later save could work.
        with suppress(_ReportedError):
            self.wait()
        return [shard.spec for shard in shards]

    def reserve(self, specs: Sequence[ShardSpec], shards: Sequence[Shard]) -> None:
        """Makes the buffers for a later save of `specs` in the background. That save then only copies."""
        self.wait()
        live = {shard.spec: shard.tensor.detach() for shard in shards}
        self._pending = self._thread.submit(self._reserve, {spec: live[spec] for spec in specs})

    def save(self, job: SaveJob, shards: Sequence[Shard], is_last: bool = False) -> None:
        """Once this returns, the shards are free to change. The last save needs no copy, since they won't."""
        self.wait()
        if not job.specs:
            return
        live = {shard.spec: shard.tensor.detach() for shard in shards}
        if is_last:
            self._pending = self._thread.submit(self._write, job, {spec: live[spec] for spec in job.specs})
            return
        self._buffers = {spec: self._buffer(spec, live[spec]) for spec in job.specs}
        for spec, buffer in self._buffers.items():
            buffer.copy_(live[spec], non_blocking=live[spec].is_cuda)
        for device in {tensor.device for tensor in live.values() if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        self._pending = self._thread.submit(self._write, job, self._buffers)

    def wait(self) -> None:
        """Return once this rank's last save is on disk, or raise its failure."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _reserve(self, live: Mapping[ShardSpec, Tensor]) -> None:
        with suppress(RuntimeError):  # out of memory, which only a save that comes should fail for
            for spec, tensor in live.items():
                with torch.cuda.device_of(tensor):  # or pinning would open a context on the first GPU
                    buffer = self._buffer(spec, tensor)
                if not tensor.is_cuda:  # pinning has mapped its pages
                    buffer.view(-1)[:: mmap.PAGESIZE // buffer.itemsize] = 0
                self._buffers[spec] = buffer

    def _buffer(self, spec: ShardSpec, live: Tensor) -> Tensor:
        """Reused, because first touching fresh memory costs more than the copy."""
        if spec in self._buffers and self._buffers[spec].dtype == live.dtype:
            return self._buffers[spec]
        return torch.empty(live.shape, dtype=live.dtype, device="cpu", pin_memory=live.is_cuda)

    def _write(self, job: SaveJob, tensors: Mapping[ShardSpec, Tensor]) -> None:
        path = job.folder / flex.part_name(job.rank)
        dtypes = {spec: tensor.dtype for spec, tensor in tensors.items()}
        try:
            part = flex.write_part(path, dtypes, lambda spec: tensors[spec].cpu(), job.quantize)
            replace_file(job.receipt, [part.model_dump_json().encode()])
        except Exception as error:
            message = f"Rank {job.rank} could not write {path}: {error}."
            with suppress(OSError):
                path.unlink(missing_ok=True)  # on a full disk, this makes room for the error file
                replace_file(job.error_file, [message.encode()])
                raise _ReportedError(message) from error
            raise RunError(message) from error


def take_receipt(job: SaveJob) -> Manifest | None:
    """The rank's part of the manifest, or None if it is still writing. Raises if it has failed."""
    if job.error_file.exists():
        raise RunError(job.error_file.read_text())
    if not job.receipt.exists():
        return None
    part = Manifest.model_validate_json(job.receipt.read_bytes())
    job.receipt.unlink()
    return part
