"""What a checkpoint holds so that its weights can be written as the model's own files had them."""

import math
import os
import tempfile
import weakref
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from syncline.checkpoint.stored import Stored, assembled
from syncline.checkpoint.tensorfile import PIECE_NUMEL, DamageError, as_bytes, read_box, row_major
from syncline.errors import InputError, RunError
from syncline.shards.assembly import Assembly
from syncline.shards.box import Box
from syncline.shards.planner import cut

ASSEMBLIES = "hf_tensors.json"  # the hf format's tensors that have other names or shapes than the shards'
CARRIED = "carried.safetensors"  # the sources' tensors that no decoder holds, named by role as the shards are
_JSON = TypeAdapter(dict[str, Assembly])


def assembly_files(assemblies: Mapping[str, Assembly]) -> dict[str, bytes]:
    return {ASSEMBLIES: _JSON.dump_json(dict(assemblies))} if assemblies else {}


def assemblies_in(files: Mapping[str, bytes]) -> dict[str, Assembly]:
    try:
        return _JSON.validate_json(files.get(ASSEMBLIES, b"{}"))
    except ValidationError as error:
        raise DamageError(
            f"The checkpoint's {ASSEMBLIES} is not valid: {error.errors()[0]['msg']}."
        ) from error


def in_file_form(tensors: Mapping[str, Stored], assemblies: Mapping[str, Assembly]) -> dict[str, Stored]:
    """Remap rules may have dropped, renamed or resized some of `tensors`."""
    needed: Counter[str] = Counter()
    for part in (part for each in assemblies.values() for part in each.parts):
        needed[part.source] += part.box.numel
    result = {name: each for name, each in tensors.items() if name not in needed}
    for name, assembly in assemblies.items():
        if not any(part.source in tensors for part in assembly.parts):
            continue
        first = assembly.parts[0].source
        if assembly == Assembly.copy_of(first, assembly.shape) and needed[first] == math.prod(assembly.shape):
            result[name] = tensors[first]  # only a name, which fits any shape
            continue
        for _, source, box, _ in assembly.parts:
            whole = Box.whole(tensors[source].shape) if source in tensors else None
            if not whole or whole.numel != needed[source] or whole.intersect(box) != box:
                raise InputError(f"{name} is made from {source}, which the remap rules drop or reshape.")
        result[name] = assembled(assembly, tensors)
    return result


def set_aside(tensors: Mapping[str, Stored], folder: Path | None) -> dict[str, Stored]:
    """Copies them to a file with no name, which lasts as long as the result. None is the temporary folder."""
    if not tensors:
        return {}
    try:
        spool = _Spool(folder)
        return {name: spool.add(each) for name, each in tensors.items()}
    except OSError as error:
        place = folder or f"{tempfile.gettempdir()} (TMPDIR)"
        raise RunError(f"Can't keep the model's other tensors in {place}: {error.strerror}.") from error


class _Spool:
    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, stored: Stored) -> Stored:
        read_flat = partial(self._read, self._file.tell(), stored.dtype)
        for box in cut(Box.whole(stored.shape), PIECE_NUMEL):
            self._file.write(as_bytes(stored.read(box, stored.dtype)))
        self._file.flush()
        return Stored.whole(stored.shape, stored.dtype, partial(read_box, read_flat, row_major(stored.shape)))

    def _read(self, offset: int, dtype: torch.dtype, first: int, length: int) -> Tensor:
        data = os.pread(self._file.fileno(), length * dtype.itemsize, offset + first * dtype.itemsize)
        return torch.frombuffer(bytearray(data), dtype=dtype)
