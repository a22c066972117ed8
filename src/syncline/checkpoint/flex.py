"""The flex format: safetensors files of shards, and a manifest. See docs/checkpoint-format.md."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from syncline.checkpoint.manifest import FileRecord, Manifest, ShardRecord, TensorRecord, stored_spec
from syncline.checkpoint.quantize import ENCODINGS, encode, encoding_for, read_decoded
from syncline.checkpoint.stored import Piece, Stored
from syncline.checkpoint.tensorfile import (
    CHUNK_BYTES,
    DTYPE_CODES,
    DTYPES,
    DamageError,
    StoredArray,
    as_bytes,
    checksum,
    make_header,
    open_to_read,
    read_box,
    row_major,
)
from syncline.shards.box import ShardSpec

PART_PATTERN = "rank-*.safetensors"


def part_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def write_part(
    path: Path, dtypes: Mapping[ShardSpec, torch.dtype], get: Callable[[ShardSpec], Tensor], quantize: str
) -> Manifest:
    """Write and fsync one file of shards, and describe it. `get` gives each shard as a CPU tensor."""
    encodings = {spec: encoding_for(spec.name, quantize) for spec in dtypes}
    arrays = {spec: stored_spec(spec.name, spec.box, dtypes[spec], encodings[spec]) for spec in dtypes}
    tensors = {
        spec.name: TensorRecord(shape=spec.shape, dtype=DTYPE_CODES[dtype], shards=[])
        for spec, dtype in dtypes.items()
    }
    # Wider dtypes come first, which keeps every array aligned.
    specs = sorted((spec for spec in dtypes if spec.box.numel), key=lambda spec: -arrays[spec].dtype.itemsize)
    header = make_header(arrays[spec] for spec in specs)
    with path.open("wb") as file:
        offset = file.write(header)
        for spec in specs:
            values, encoding = get(spec), encodings[spec]
            data = as_bytes(values.contiguous() if encoding == "raw" else encode(values, ENCODINGS[encoding]))
            sums = [checksum(data[low : low + CHUNK_BYTES]) for low in range(0, len(data), CHUNK_BYTES)]
            start, stop = spec.box
            tensors[spec.name].shards.append(
                ShardRecord(
                    start=start, stop=stop, file=path.name, offset=offset, encoding=encoding, checksums=sums
                )
            )
            offset += file.write(data)
        file.flush()
        os.fsync(file.fileno())
    return Manifest(files={path.name: FileRecord(size=offset, checksum=checksum(header))}, tensors=tensors)


def join_parts(parts: Iterable[Manifest]) -> Manifest:
    whole = Manifest(files={}, tensors={})
    for part in parts:
        whole.files.update(part.files)
        for name, tensor in part.tensors.items():
            joined = whole.tensors.setdefault(name, tensor.model_copy(update={"shards": []}))
            joined.shards.extend(tensor.shards)
    return whole


def describe_files(folder: Path, names: Iterable[str]) -> dict[str, FileRecord]:
    """Records for files that hold no shards."""
    sizes = {name: (folder / name).stat().st_size for name in names}
    return {name: FileRecord(size=size, checksum=_hash(folder / name, size)) for name, size in sizes.items()}


def read_tensors(folder: Path, manifest: Manifest) -> dict[str, Stored]:
    _raise_all(_wrong_sizes(folder, manifest).values())
    tensors = {name: Stored(t.shape, DTYPES[t.dtype], []) for name, t in manifest.tensors.items()}
    for name, shard, array in manifest.arrays(folder):
        if shard.encoding == "raw":
            piece = Piece(shard.box, array.read)
        else:
            read_flat = partial(read_decoded, array, ENCODINGS[shard.encoding])
            piece = Piece(shard.box, partial(read_box, read_flat, row_major(shard.box.shape)))
        tensors[name].pieces.append(piece)
    return tensors


def verify(folder: Path, manifest: Manifest, only: Sequence[str] | None = None) -> None:
    """Check every byte of the manifest's files, or of `only` some. The DamageError names each bad one."""
    _verify(folder, manifest, only, _fault_in)


def verify_all_but_tensors(folder: Path, manifest: Manifest) -> None:
    """Check all sizes, the shards' headers, and the files without tensors. Whoever reads a shard checks it."""
    sharded = {shard.file for tensor in manifest.tensors.values() for shard in tensor.shards}
    names = [name for name in manifest.files if name in sharded or not name.endswith(".safetensors")]
    _verify(folder, manifest, names, _fault_in_head)


def _verify(
    folder: Path,
    manifest: Manifest,
    only: Sequence[str] | None,
    fault_in: Callable[[Path, FileRecord, Sequence[StoredArray]], str | None],
) -> None:
    faults = _wrong_sizes(folder, manifest)
    arrays_in: dict[str, list[StoredArray]] = {
        name: [] for name in manifest.files if name not in faults and (only is None or name in only)
    }
    for _, shard, array in manifest.arrays(folder):
        if shard.file in arrays_in:
            arrays_in[shard.file].append(array)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(
            lambda name: fault_in(folder / name, manifest.files[name], arrays_in[name]), arrays_in
        )
        _raise_all([*faults.values(), *filter(None, found)])


def _wrong_sizes(folder: Path, manifest: Manifest) -> dict[str, str]:
    faults = {}
    for name, record in manifest.files.items():
        path = folder / name
        if not os.path.isfile(path):
            faults[name] = f"{path}: the file is missing."
        elif (size := path.stat().st_size) != record.size:
            how = "truncated" if size < record.size else "too long"
            faults[name] = f"{path}: the file is {how}: {size} bytes, and {record.size} were written."
    return faults


def _fault_in_head(path: Path, record: FileRecord, arrays: Sequence[StoredArray]) -> str | None:
    if _hash(path, min((array.offset for array in arrays), default=record.size)) != record.checksum:
        return f"{path}: the {'header' if arrays else 'file'} fails its checksum."
    return None


def _fault_in(path: Path, record: FileRecord, arrays: Sequence[StoredArray]) -> str | None:
    if fault := _fault_in_head(path, record, arrays):
        return fault
    chunk = memoryview(bytearray(CHUNK_BYTES))
    try:
        for array in arrays:
            for low in range(0, array.spec.nbytes, CHUNK_BYTES):
                array.read_bytes(low, chunk[: array.spec.nbytes - low])
    except DamageError as error:
        return str(error)
    return None


def _hash(path: Path, length: int) -> str:
    digest = xxhash.xxh3_64()
    with open_to_read(path) as file:
        for low in range(0, length, CHUNK_BYTES):
            digest.update(file.read(min(CHUNK_BYTES, length - low)))
    return digest.hexdigest()


def _raise_all(faults: Iterable[str]) -> None:
    if message := "\n".join(faults):
        raise DamageError(message)
