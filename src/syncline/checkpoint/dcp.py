"""PyTorch Distributed Checkpoint: a pickled index, and files that are runs of `torch.save` archives."""

import io
import json
import pickle
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from syncline.checkpoint.pickles import reader_of
from syncline.checkpoint.stored import Piece, Stored, role_of, split_name
from syncline.checkpoint.tensorfile import DTYPES, PIECE_NUMEL, DamageError, is_inside, open_to_read
from syncline.errors import InputError
from syncline.files import fsync
from syncline.shards.box import Box, ShardSpec
from syncline.shards.planner import PlanError, cut, plan

INDEX = ".metadata"
DATA = "__0_0.distcp"
RUN_STATE = "syncline_run_state"
OPTIMIZER_KEY = re.compile(r"(?:.*?\.)??state\.(?P<weight>.+)\.(?P<field>exp_avg|exp_avg_sq|step)")
RECORDS = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}
# What readers of zip files and of pickles raise when the bytes are not what they expect.
MALFORMED = (
    *(pickle.UnpicklingError, zipfile.BadZipFile, struct.error, EOFError, MemoryError, OverflowError),
    *(AttributeError, LookupError, RuntimeError, TypeError, ValueError, PlanError),
)


class _IndexUnpickler(pickle.Unpickler):
    """Imports and calls nothing that the pickle names: each allowed class becomes a bag of fields."""

    def find_class(self, module: str, name: str) -> Any:
        class Fields:
            def __init__(self, *args: Any) -> None:
                pass

            def __setstate__(self, state: Any) -> None:
                # TensorProperties pickles a tuple, with the dtype first.
                self.__dict__.update(state if isinstance(state, dict) else {"dtype": state[0]})

        values = {"torch.Size": tuple, **{str(dtype): dtype for dtype in DTYPES.values()}}
        if f"{module}.{name}" in values:
            return values[f"{module}.{name}"]
        if name in RECORDS.get(module, ()):
            return Fields
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not on the allow-list")


class _Window(io.RawIOBase):
    """A stretch of a file, as a file."""

    def __init__(self, file: BinaryIO, offset: int, length: int) -> None:
        self._file, self._offset, self._length, self._position = file, offset, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = 0) -> int:
        self._position = max(0, position + (0, self._position, self._length)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        data = self._file.read(max(0, min(len(buffer), self._length - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Archive(NamedTuple):
    """One saved value."""

    key: str
    path: Path
    offset: int
    length: int

    @contextmanager
    def open(self) -> Iterator[Any]:
        with open_to_read(self.path) as file:
            try:
                yield _Window(file, self.offset, self.length)
            except MALFORMED as error:
                raise DamageError(
                    f"{self.path}: {self.key} is not a sound torch.save archive: {error}"
                ) from error

    def load(self) -> Any:
        with self.open() as window:
            return torch.load(window, map_location="cpu", weights_only=True)

    def read(self, shape: tuple[int, ...], box: Box, out: Tensor) -> None:
        """Read rows straight from the archive's one storage, which is not compressed."""
        with self.open() as window:
            layout = torch.load(window, map_location="meta", weights_only=True)
            if layout.shape != shape:
                raise ValueError(f"it has shape {list(layout.shape)}, and the index says {list(shape)}")
            read = reader_of(layout, self.key, self.path, self.offset)
        read(box, out)


@contextmanager
def _index(folder: Path) -> Iterator[tuple[Any, dict[tuple[str, Any], _Archive]]]:
    """The index, and the archive of each key and corner. Using a malformed one raises DamageError."""
    try:
        with open_to_read(folder / INDEX) as file:
            index = _IndexUnpickler(file).load()
        archives = {}
        for item, place in index.storage_data.items():
            if not is_inside(place.relative_path):
                raise ValueError(f"{place.relative_path!r} is not a file inside this folder")
            if transforms := getattr(place, "transform_descriptors", None):
                raise InputError(f"{folder} was saved with {transforms}. Save it without extensions.")
            archive = _Archive(item.fqn, folder / place.relative_path, place.offset, place.length)
            if not archive.path.is_file() or archive.path.stat().st_size < place.offset + place.length:
                raise DamageError(f"{archive.path}: the file is missing or truncated.")
            archives[item.fqn, getattr(item, "offset", None)] = archive
        yield index, archives
    except MALFORMED as error:
        raise DamageError(f"{folder / INDEX}: not an index that can be read safely: {error}") from error


def read_tensors(folder: Path) -> tuple[dict[str, Stored], dict[str, Any] | None]:
    """The tensors under syncline's names, and the run state, or failing that Adam's step count."""
    tensors, step = {}, None
    with _index(folder) as (index, archives):
        archive_of = {key: archive for (key, _), archive in archives.items()}
        for key, saved in index.state_dict_metadata.items():
            name = _name(key, (index.planner_data or {}).get(key, ()))
            if name.endswith("@step"):
                step = archive_of[key]
            elif hasattr(saved, "chunks"):
                if name in tensors:
                    raise InputError(f"{folder} holds two models or optimizers that both have {name}.")
                tensors[name] = _stored(key, saved, archives)
        if RUN_STATE in archive_of:
            return tensors, json.loads(archive_of[RUN_STATE].load())
        return tensors, dict.fromkeys(("step", "optimizer_steps"), int(step.load())) if step else None


def _name(key: str, path: tuple[Any, ...]) -> str:
    """`path` is where the value was in the nested dict that was saved, and `key` is that with dots."""
    if tuple(path[-2:-1]) == ("model",):
        return str(path[-1])
    if match := OPTIMIZER_KEY.fullmatch(key):
        return f"{match['weight']}@{match['field']}"
    return key


def _stored(key: str, saved: Any, archives: Mapping[tuple[str, Any], _Archive]) -> Stored:
    pieces = []
    for chunk in saved.chunks:
        box = Box(chunk.offsets, tuple(a + n for a, n in zip(chunk.offsets, chunk.sizes, strict=True)))
        if box.numel:
            archive = archives[key, chunk.offsets]
            if box.numel * saved.properties.dtype.itemsize > archive.length:
                raise ValueError(f"the shape of {key}{box} is larger than its bytes")
            pieces.append(Piece(box, partial(archive.read, box.shape)))
    whole = ShardSpec.whole(key, saved.size)
    plan([[whole._replace(box=piece.box) for piece in pieces]], [[whole]])  # refuses gaps and overlaps
    return Stored(saved.size, saved.properties.dtype, pieces)


def verify(folder: Path) -> None:
    """Check the CRC-32 of each member of each archive. Nothing in the format covers the other bytes."""
    with _index(folder) as (_, archives):
        for archive in archives.values():
            with archive.open() as window:
                if member := zipfile.ZipFile(window).testzip():
                    raise ValueError(f"{member} fails its checksum")


def write(folder: Path, tensors: Mapping[str, Stored], run_state: Mapping[str, Any] | None) -> None:
    """Write a few rows at a time. PyTorch's own writer holds a whole file's tensors until it ends."""
    from torch.distributed.checkpoint import filesystem, metadata  # slow to import, and only needed here

    paths: dict[str, tuple[str, ...]] = {}
    index = metadata.Metadata({}, planner_data=paths, storage_data={}, version=filesystem.CURRENT_DCP_VERSION)

    def append(key: str, corner: tuple[int, ...] | None, value: Any) -> None:
        offset = file.tell()
        torch.save(value, file)
        place = filesystem._StorageInfo(DATA, offset, file.tell() - offset)
        index.storage_data[metadata.MetadataIndex(key, corner)] = place

    def add(path: tuple[str, ...], stored: Stored) -> None:
        key, chunks = ".".join(path), []
        for box in cut(Box.whole(stored.shape), PIECE_NUMEL):
            append(key, box.start, stored.read(box, stored.dtype))
            chunks.append(metadata.ChunkStorageMetadata(torch.Size(box.start), torch.Size(box.shape)))
        properties, size = metadata.TensorProperties(stored.dtype), torch.Size(stored.shape)
        index.state_dict_metadata[key] = metadata.TensorStorageMetadata(properties, size, chunks)
        paths[key] = path

    state = run_state or {}
    steps = {"policy": state.get("optimizer_steps", 0), **state.get("role_steps", {})}
    with (folder / DATA).open("wb") as file:
        for name, stored in tensors.items():
            weight, moment = split_name(name)
            add(("optimizer", "state", weight, moment[1:]) if moment else (name,), stored)
            if moment == "@exp_avg":
                count = torch.tensor(steps.get(role_of(weight), 0), dtype=torch.float32)
                add(("optimizer", "state", weight, "step"), Stored.of(count))
        if run_state is not None:
            append(RUN_STATE, None, json.dumps(run_state))
            index.state_dict_metadata[RUN_STATE] = metadata.BytesStorageMetadata()
            paths[RUN_STATE] = (RUN_STATE,)
    (folder / INDEX).write_bytes(pickle.dumps(index))
    fsync(folder / DATA)
    fsync(folder / INDEX)
