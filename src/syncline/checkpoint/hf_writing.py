"""Writes a Hugging Face folder's weights a few rows at a time, from the ranks or from tensors on disk."""

import errno
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from syncline.checkpoint.gather import Gatherer
from syncline.checkpoint.stored import Stored, is_moment
from syncline.checkpoint.tensorfile import (
    PIECE_NUMEL,
    ArraySpec,
    as_bytes,
    make_header,
    read_header,
)
from syncline.errors import RunError
from syncline.files import fsync
from syncline.shards.assembly import Assembly
from syncline.shards.box import Box, Shard, ShardSpec, dtype_name
from syncline.shards.files import INDEX, SINGLE, read_index
from syncline.shards.planner import cut

FILE_BYTES = 2 << 30
BATCH_BYTES = 32 << 20  # what a writer holds at a time


class NotWritten(RunError):
    """The disk refused the weights, or they aren't finite. Every rank raises it, so none is left waiting."""


def write_weights(
    folder: Path,
    shards: Sequence[Shard],
    dtype: torch.dtype,
    device: torch.device,
    mode: int = 0o666,
    *,
    buffers: Mapping[str, torch.dtype] = {},
    assemblies: Mapping[str, Assembly] = {},
    change: Callable[[Shard], Shard] = lambda shard: shard,
) -> None:
    """Write the weights that the ranks hold between them, as `dtype`. Moments are left out.

    `buffers` have dtypes of their own. `assemblies` are written in place of the tensors that they are made from.
    `change` gives the values to write for a shard, when its turn comes.

    Every rank of the default process group must call this, or one process that has no group. The ranks
    share out the files, and each gathers a few rows at a time on `device`. All return once all is on disk,
    or all raise `NotWritten`. Files get `mode`, less the umask, and none that is there is replaced.
    """
    gatherer = Gatherer(
        [each for each in shards if not is_moment(each.spec.name)], dtype, buffers, assemblies, change
    )
    world, files = gatherer.world, _share_out(list(gatherer.arrays.values()))
    rank, size = world.index, world.size
    turns = [list(_batches(dict(list(files.items())[writer::size]))) for writer in range(size)]
    own, spoilt, failure = dict(list(files.items())[rank::size]), None, None

    def on_disk(action: Callable[..., None], *args: Any) -> None:
        nonlocal failure
        try:
            if failure is None:
                action(*args)
        except OSError as error:
            failure = f"{folder}: can't write the weights: {error.strerror}."

    on_disk(_start_files, folder, own, mode)
    for turn in zip_longest(*turns, fillvalue=("", [])):
        targets = gatherer.gather([specs for _, specs in turn], device, BATCH_BYTES)
        if targets and not (spoilt := spoilt or _first_not_finite(targets)):
            on_disk(_append, folder / turn[rank][0], targets)
    for file in own:
        on_disk(fsync, folder / file)
    if spoilt := next(filter(None, world.all_gather(spoilt)), None):
        on_disk(_remove, folder, own)
        sources = gatherer.sources_of(spoilt.name)
        raise _not_finite(spoilt.name, dtype, not any(world.all_gather(_first_not_finite(sources))))
    if not any(world.all_gather(failure)) and rank == 0:
        on_disk(_write_index, folder, files, mode)
    if failure := next(filter(None, world.all_gather(failure)), None):
        raise NotWritten(failure)


def write_stored(
    folder: Path, tensors: Mapping[str, Stored], carried: Mapping[str, Stored] = {}
) -> list[str]:
    """In one process, each tensor in its own dtype, and then `add_carried`. Returns the files' names."""

    def read(spec: ShardSpec, dtype: torch.dtype) -> Shard:
        return Shard(spec, tensors[spec.name].read(spec.box, dtype))

    files = _share_out(_arrays(tensors))
    _start_files(folder, files)
    for file, specs in _batches(files):
        shards = [read(spec, tensors[spec.name].dtype) for spec in specs]
        if spoilt := _first_not_finite(shards):
            _remove(folder, files)
            is_overflow = not _first_not_finite([read(spoilt, torch.float64)])
            raise _not_finite(spoilt.name, tensors[spoilt.name].dtype, is_overflow)
        _append(folder / file, shards)
    for file in files:
        fsync(folder / file)
    _write_index(folder, files)
    return add_carried(folder, carried) if carried else [*files, INDEX]


def add_carried(folder: Path, carried: Mapping[str, Stored]) -> list[str]:
    """Adds tensors, with whatever values they have, to weights that were just written. Returns the files' names."""
    old = sorted(set(read_index(folder / INDEX).values()))
    groups = [[array.spec for array in read_header(folder / file)] for file in old]
    files = _named([*groups, *_share_out(_arrays(carried)).values()])
    for index, (file, arrays) in enumerate(files.items()):
        if index < len(old):
            (folder / old[index]).rename(folder / file)
        else:
            write_file(folder / file, {array.key: carried[array.key] for array in arrays})
    (folder / INDEX).unlink()
    _write_index(folder, files)
    return [*files, INDEX]


def write_file(path: Path, tensors: Mapping[str, Stored]) -> None:
    """One safetensors file, a few rows at a time."""
    arrays = [array for group in _share_out(_arrays(tensors)).values() for array in group]
    with path.open("xb") as file:
        file.write(make_header(arrays))
        for name, dtype, shape in arrays:
            for box in cut(Box.whole(shape), PIECE_NUMEL):
                file.write(as_bytes(tensors[name].read(box, dtype)))
    fsync(path)


def _arrays(tensors: Mapping[str, Stored]) -> list[ArraySpec]:
    return [ArraySpec(name, each.dtype, each.shape) for name, each in tensors.items()]


def _first_not_finite(shards: Sequence[Shard]) -> ShardSpec | None:
    for shard in shards:
        if shard.tensor.is_floating_point() and shard.tensor.numel():
            values = shard.tensor.detach()
            values = values.float() if values.itemsize == 1 else values  # float8 has no reductions
            if not torch.stack(values.aminmax()).isfinite().all():
                return shard.spec
    return None


def _not_finite(name: str, dtype: torch.dtype, is_overflow: bool) -> NotWritten:
    if is_overflow:
        return NotWritten(
            f"{name} overflows {dtype_name(dtype)}, whose largest value is "
            f"{torch.finfo(dtype).max:g}, so the weights were not written. Use a wider dtype: for a run, "
            "export.dtype=float32."
        )
    return NotWritten(
        f"{name} is not finite: it holds NaN or inf, so the weights were not written. If training diverged, "
        "lower optimizer.learning_rate."
    )


def _remove(folder: Path, files: Iterable[str]) -> None:
    for file in files:
        (folder / file).unlink()


def _share_out(arrays: Sequence[ArraySpec]) -> dict[str, list[ArraySpec]]:
    """The arrays of each file. Wider dtypes come first, which keeps every array aligned."""
    groups: list[list[ArraySpec]] = [[]]
    used = 0
    for array in sorted(arrays, key=lambda array: (-array.dtype.itemsize, array.key)):
        if groups[-1] and used + array.nbytes > FILE_BYTES:
            groups.append([])
            used = 0
        groups[-1].append(array)
        used += array.nbytes
    return _named(groups)


def _named(groups: Sequence[list[ArraySpec]]) -> dict[str, list[ArraySpec]]:
    if len(groups) == 1:
        return {SINGLE: groups[0]}
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": group for i, group in enumerate(groups, 1)}


def _batches(files: Mapping[str, Sequence[ArraySpec]]) -> Iterator[tuple[str, list[ShardSpec]]]:
    """The files' contents in order, as runs of boxes of about BATCH_BYTES."""
    for file, arrays in files.items():
        batch, used = [], 0
        for array in arrays:
            for box in cut(Box.whole(array.shape), PIECE_NUMEL):
                batch.append(ShardSpec(array.key, array.shape, box))
                used += box.numel * array.dtype.itemsize
                if used >= BATCH_BYTES:
                    yield file, batch
                    batch, used = [], 0
        if batch:
            yield file, batch


def _start_files(folder: Path, files: Mapping[str, Sequence[ArraySpec]], mode: int = 0o666) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file, arrays in files.items():
        _create(folder / file, make_header(arrays), mode)


def _create(path: Path, data: bytes, mode: int) -> None:
    path.touch(mode, exist_ok=False)
    path.write_bytes(data)


def _append(path: Path, shards: Sequence[Shard]) -> None:
    with path.open("ab") as file:
        for shard in shards:
            file.write(as_bytes(shard.tensor.cpu()))


def _write_index(folder: Path, files: Mapping[str, Sequence[ArraySpec]], mode: int = 0o666) -> None:
    """Even one file gets an index: it tells other loaders which safetensors files are the model's."""
    index = {
        "metadata": {"total_size": sum(array.nbytes for arrays in files.values() for array in arrays)},
        "weight_map": {array.key: file for file, arrays in files.items() for array in arrays},
    }
    if SINGLE not in files and (folder / SINGLE).exists():  # loaders would take it for the model
        raise FileExistsError(errno.EEXIST, f"{SINGLE} is already there")
    _create(folder / INDEX, (json.dumps(index, indent=2) + "\n").encode(), mode)
    fsync(folder / INDEX)
    fsync(folder)
