"""The manifest of a flex checkpoint. It may come from anywhere, so all of it is checked before use."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from syncline.checkpoint.quantize import ENCODINGS
from syncline.checkpoint.tensorfile import (
    CHUNK_BYTES,
    DTYPES,
    ArraySpec,
    DamageError,
    StoredArray,
    checksum,
    is_inside,
    open_to_read,
)
from syncline.config.secrets import redacted
from syncline.errors import InputError
from syncline.files import fsync, replacing
from syncline.shards.box import Box, ShardSpec
from syncline.shards.planner import PlanError, plan

MANIFEST = "manifest.json"
FORMAT = "syncline-flex"
VERSION = 1
BLANK = "0" * 16  # stands in for the manifest's own checksum while that is worked out

Size = Annotated[StrictInt, Field(ge=0, lt=2**48)]
Index = Annotated[tuple[Size, ...], Field(max_length=16)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ShardRecord(Record):
    start: Index
    stop: Index
    file: str
    offset: Size
    encoding: str
    checksums: list[str]

    @property
    def box(self) -> Box:
        return Box(self.start, self.stop)


class TensorRecord(Record):
    shape: Index
    dtype: str
    shards: list[ShardRecord]


class FileRecord(Record):
    size: Size
    checksum: str  # of the bytes before the file's first shard, so of all of a file that has none


class Manifest(Record):
    run_state: dict[str, Any] | None = None
    metrics: dict[str, float] = Field(default_factory=dict)
    files: dict[str, FileRecord]
    tensors: dict[str, TensorRecord]

    def arrays(self, folder: Path) -> Iterator[tuple[str, ShardRecord, StoredArray]]:
        """Each shard's tensor name, its record, and the array that stores it."""
        paths = {file: folder / file for file in self.files}
        for name, tensor in self.tensors.items():
            for shard in tensor.shards:
                spec = stored_spec(name, shard.box, DTYPES[tensor.dtype], shard.encoding)
                yield name, shard, StoredArray(paths[shard.file], shard.offset, spec, shard.checksums)


def stored_spec(name: str, box: Box, dtype: torch.dtype, encoding: str) -> ArraySpec:
    if encoding == "raw":
        return ArraySpec(f"{name}{box}", dtype, box.shape)
    return ArraySpec(f"{name}{box}", torch.uint8, ENCODINGS[encoding].stored_shape(box.numel))


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_bytes(_encode(manifest))
    fsync(folder / MANIFEST)


def _encode(manifest: Manifest) -> bytes:
    fields = {"format": FORMAT, "version": VERSION, "checksum": BLANK, **manifest.model_dump()}
    text = json.dumps(fields, separators=(",", ":")).encode()
    return text.replace(BLANK.encode(), checksum(text).encode(), 1)


def hide_credentials(folder: Path, draft: Path) -> None:
    """Rewrites a manifest without the credentials that the first release stored.

    `draft` names a new file on the same disk.
    """
    try:
        manifest = read_manifest(folder)
    except InputError:
        return  # a new checksum would pass its damage off as sound
    state = manifest.run_state or {}
    if (config := redacted(state.get("config"))) == state.get("config"):
        return
    with replacing(folder / MANIFEST, draft):
        draft.write_bytes(_encode(manifest.model_copy(update={"run_state": state | {"config": config}})))
        shutil.copymode(folder / MANIFEST, draft)
    fsync(folder)


def has_manifest(folder: Path) -> bool:
    """Whether it has one of ours. Other tools leave files called manifest.json in model folders too."""
    if not (folder / MANIFEST).is_file():
        return False
    with open_to_read(folder / MANIFEST) as file:
        return FORMAT.encode() in file.read(256)


def read_manifest(folder: Path) -> Manifest:
    """Raises DamageError, but a plain InputError for a newer version, which may well be whole."""
    path = folder / MANIFEST
    with open_to_read(path) as file:
        text = file.read()
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{path}: truncated, or not JSON ({error}).") from error
    if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
        raise DamageError(f'{path}: its "format" is not "{FORMAT}".')
    version, claimed = fields.pop("version", None), str(fields.pop("checksum", ""))
    intact = checksum(text.replace(claimed.encode(errors="replace"), BLANK.encode(), 1)) == claimed
    if isinstance(version, int) and version > VERSION:
        message = f"format version {version} is newer than {VERSION}, which this reads. Upgrade syncline."
        if not intact:
            message += " The manifest also fails its checksum: if it is damaged, move its folder away."
        raise InputError(f"{path}: {message}")
    try:
        manifest = Manifest.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise DamageError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
    if fault := _fault_in_names(manifest) or _fault_in_boxes(manifest) or _fault_in_offsets(manifest):
        raise DamageError(f"{path}: {fault}")
    if not intact or version != VERSION:
        raise DamageError(f"{path}: the manifest fails its own checksum.")
    return manifest


def _fault_in_names(manifest: Manifest) -> str | None:
    shards = [(name, shard) for name, tensor in manifest.tensors.items() for shard in tensor.shards]
    for file in {*manifest.files, *(shard.file for _, shard in shards)}:
        if not is_inside(file):
            return f"{file!r} is not a file inside the checkpoint's folder."
        if file not in manifest.files:
            return f"{file!r} holds a shard, but is not among the files."
    for name, tensor in manifest.tensors.items():
        if tensor.dtype not in DTYPES:
            return f"{name} has the unknown dtype {tensor.dtype!r}."
    for name, shard in shards:
        if shard.encoding != "raw" and shard.encoding not in ENCODINGS:
            return f"{name} has the unknown encoding {shard.encoding!r}."
    return None


def _fault_in_boxes(manifest: Manifest) -> str | None:
    tensors = manifest.tensors.items()
    held = [ShardSpec(name, tensor.shape, shard.box) for name, tensor in tensors for shard in tensor.shards]
    whole = [ShardSpec.whole(name, tensor.shape) for name, tensor in tensors]
    try:
        plan([held], [whole])
    except PlanError as error:
        return f"the shards don't make up the shape of {error}"
    return None


def _fault_in_offsets(manifest: Manifest) -> str | None:
    """Shards run back to back to the end of their file, so a checksum covers every byte."""
    arrays_in = defaultdict(list)
    for _, shard, array in manifest.arrays(Path()):
        if len(shard.checksums) != -(-array.spec.nbytes // CHUNK_BYTES):
            return f"{array.spec.key} has {len(shard.checksums)} checksums, too few or many for its shape."
        arrays_in[shard.file].append(array)
    for file, arrays in arrays_in.items():
        end = manifest.files[file].size
        for array in sorted(arrays, key=lambda array: -array.offset):
            if array.offset + array.spec.nbytes != end:
                return f"the shape and offset of {array.spec.key} don't fit its place in {file}."
            end = array.offset
    return None
