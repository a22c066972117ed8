"""safetensors files, read and written a piece at a time.

The safetensors library maps whole files and writes only whole dicts. Ranks need plain reads of a few
rows, with checksums over the same bytes, and writers need to stream.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from syncline.errors import InputError
from syncline.shards.box import Box
from syncline.shards.planner import cut

CHUNK_BYTES = 1 << 20  # each checksum covers this much, so that part of a shard can be checked alone
PIECE_NUMEL = 1 << 22  # the most that is staged at a time
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


class DamageError(InputError):
    """A file is missing, or doesn't hold what was written to it."""


class ArraySpec(NamedTuple):
    """An array's name, dtype and shape, as a file's header lists it."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class StoredArray:
    """A row-major array in a file, with a checksum for each chunk if the format has them."""

    path: Path
    offset: int
    spec: ArraySpec
    checksums: Sequence[str] | None = None

    def read(self, box: Box, out: Tensor) -> None:
        """Fill `out` with `box` of the array. `out` may have any strides, dtype and device."""
        strides = row_major(self.spec.shape)
        first, length = _span(box, strides)
        if length == box.numel and out.is_cpu and out.dtype == self.spec.dtype and out.is_contiguous():
            self.read_bytes(first * out.itemsize, as_bytes(out))
        else:
            read_box(self.read_flat, strides, box, out)

    def read_flat(self, first: int, length: int) -> Tensor:
        values = torch.empty(length, dtype=self.spec.dtype, device="cpu")
        self.read_bytes(first * values.itemsize, as_bytes(values))
        return values

    def read_bytes(self, start: int, out: memoryview) -> None:
        stop = start + len(out)
        with open_to_read(self.path) as file:
            if self.checksums is None:
                self._fill(file, start, out)
                return
            for low in range(start - start % CHUNK_BYTES, stop, CHUNK_BYTES):
                high = min(low + CHUNK_BYTES, self.spec.nbytes)
                inside = start <= low and high <= stop
                chunk = out[low - start : high - start] if inside else memoryview(bytearray(high - low))
                self._fill(file, low, chunk)
                if checksum(chunk) != self.checksums[low // CHUNK_BYTES]:
                    raise DamageError(f"{self.path}: the bytes of {self.spec.key} fail their checksum.")
                if not inside:
                    a, b = max(low, start), min(high, stop)
                    out[a - start : b - start] = chunk[a - low : b - low]

    def _fill(self, file: BinaryIO, start: int, out: memoryview) -> None:
        done = 0
        while done < len(out):
            count = os.preadv(file.fileno(), [out[done:]], self.offset + start + done)
            if not count:
                raise DamageError(f"{self.path}: the file is truncated, inside {self.spec.key}.")
            done += count


def read_box(read_flat: Callable[[int, int], Tensor], strides: Sequence[int], box: Box, out: Tensor) -> None:
    """Fill `out` with `box` of an array, of which `read_flat(first, length)` gives any run of elements."""
    for part in cut(box, max(1, PIECE_NUMEL * box.numel // _span(box, strides)[1])):
        out[part.within(box)].copy_(read_flat(*_span(part, strides)).as_strided(part.shape, strides))


def row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def _span(box: Box, strides: Sequence[int]) -> tuple[int, int]:
    """The flat index of the box's first element, and the length from there to its last."""
    first = sum(start * stride for start, stride in zip(box.start, strides, strict=True))
    return first, 1 + sum((size - 1) * stride for size, stride in zip(box.shape, strides, strict=True))


def as_bytes(tensor: Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    # NumPy has no bfloat16. The stride is spelt out because a lone element may have any.
    flat = tensor.detach().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def is_inside(name: str) -> bool:
    """Whether a file name that an index gives stays inside the index's folder."""
    return all(part not in ("", ".", "..") for part in name.split("/")) and not set(name) & set("\\\0")


@contextmanager
def open_to_read(path: Path) -> Iterator[BinaryIO]:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise DamageError(f"{path}: the file is missing.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: can't be read: {error.strerror}.") from error


def read_header(path: Path) -> list[StoredArray]:
    """The arrays of a safetensors file."""
    with open_to_read(path) as file:
        try:
            with safe_open(path, "np"):  # the library checks the header against itself and the file's size
                length = int.from_bytes(file.read(8), "little")
        except SafetensorError as error:
            raise DamageError(f"{path}: truncated, or not a safetensors file ({error}).") from error
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    arrays = []
    for key, fields in header.items():
        if fields["dtype"] not in DTYPES:
            raise InputError(f"{path}: {key} has dtype {fields['dtype']}. Use one of {', '.join(DTYPES)}.")
        spec = ArraySpec(key, DTYPES[fields["dtype"]], tuple(fields["shape"]))
        arrays.append(StoredArray(path, 8 + length + fields["data_offsets"][0], spec))
    return arrays


def make_header(specs: Iterable[ArraySpec]) -> bytes:
    """The start of a safetensors file whose arrays follow in this order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for spec in specs:
        span = [offset, offset + spec.nbytes]
        header[spec.key] = {"dtype": DTYPE_CODES[spec.dtype], "shape": spec.shape, "data_offsets": span}
        offset += spec.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
