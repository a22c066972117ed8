"""A position-sensitive checksum of a tensor's raw bits that adds up over any sharding.

    checksum[lane] = sum of row_weight[row, lane] * column_weight[column] * word[row, column], modulo 2**32

Rows and columns count in the whole tensor. All weights are odd, so one changed word always shows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from syncline.shards.box import Box, Shard, ShardSpec
from syncline.shards.planner import cut

LANES = 4
# A flipped bit moves a word by an odd multiple of at most 2**15, so the weights' low 17 bits decide whether
# two such flips cancel. This many odd weights differ there even up to sign; a longer row counts as several.
_SPAN = 2**15
_CPU_TILE_NUMEL = 2**20  # stays in cache through all its passes
_GPU_TILE_NUMEL = 2**22  # outlasts the launch of a kernel


class _Weights(NamedTuple):
    rows: Tensor  # [spans, *shape[:-1], LANES]
    columns: Tensor  # [shape[-1]]


class Checksum:
    """Checksums of shards as they would be after a cast to `dtype`, a float of 16 or 32 bits."""

    def __init__(self, dtype: torch.dtype, device: torch.device, scratch_bytes: int) -> None:
        if dtype.itemsize not in (2, 4):
            raise ValueError(f"Can't checksum {dtype}. Use float32, bfloat16 or float16.")
        self._device = device
        largest = _CPU_TILE_NUMEL if device.type == "cpu" else _GPU_TILE_NUMEL
        self._tile_numel = max(1, min(largest, scratch_bytes // (4 + dtype.itemsize)))
        # Kept, because fresh pages cost more than the arithmetic does.
        self._value_scratch = torch.empty(self._tile_numel, dtype=dtype, device=device)
        self._word_scratch = torch.empty(self._tile_numel, dtype=torch.int32, device=device)
        self._weights: dict[tuple[int, ...], _Weights] = {}

    @torch.no_grad()
    def __call__(self, shard: Shard) -> Tensor:
        """[LANES] of int32. Those of disjoint boxes sum to that of their union."""
        if not shard.spec.shape:
            shard = Shard(ShardSpec(shard.spec.name, (1,), Box.whole((1,))), shard.tensor[None])
        shape = shard.spec.shape
        if shape not in self._weights:
            self._weights[shape] = _draw_weights(shape, self._device)
        weights = self._weights[shape]
        total = torch.zeros(LANES, dtype=torch.int32, device=self._device)
        for span, box in _spans(shard.spec.box):
            row_sums = torch.zeros(box.shape[:-1], dtype=torch.int32, device=self._device)
            for tile in cut(box, self._tile_numel):
                words = self._words(shard.view(tile))
                words *= weights.columns[tile.start[-1] : tile.stop[-1]]
                row_sums[tile.within(box)[:-1]].add_(words.sum(-1, dtype=torch.int32))
            rows = weights.rows[span][box.within(Box.whole(shape))[:-1]]
            total += (rows * row_sums[..., None]).reshape(-1, LANES).sum(0, dtype=torch.int32)
        return total

    def _words(self, values: Tensor) -> Tensor:
        """int32 scratch in which each bit of the cast `values` counts somewhere in the low half."""
        if (values.dtype, values.device) != (self._value_scratch.dtype, self._value_scratch.device):
            values = self._value_scratch[: values.numel()].view(values.shape).copy_(values)
        words = self._word_scratch[: values.numel()].view(values.shape)
        if values.itemsize == 2:
            return words.copy_(values.view(torch.int16))
        # As they are, the high bits would fall off the top of the sum: any two sign flips would cancel.
        bits = values.view(torch.int32)
        return torch.bitwise_right_shift(bits, 16, out=words).add_(bits)


def _spans(box: Box) -> Iterator[tuple[int, Box]]:
    start, stop = box.start[-1], box.stop[-1]
    if box.numel:
        for span in range(start // _SPAN, (stop - 1) // _SPAN + 1):
            columns = range(max(start, span * _SPAN), min(stop, (span + 1) * _SPAN))
            yield span, box.along(len(box.start) - 1, columns)


def _draw_weights(shape: tuple[int, ...], device: torch.device) -> _Weights:
    """A function of the shape alone: NumPy promises that this generator's raw stream never changes."""
    stream = np.random.PCG64(0)
    width = shape[-1]
    distinct = np.argsort(stream.random_raw(_SPAN), kind="stable").astype(np.uint32)
    high = stream.random_raw(width).astype(np.uint32) << 17
    columns = high | distinct[np.arange(width) % _SPAN] << 1 | 1
    rows = stream.random_raw((-(-width // _SPAN), *shape[:-1], LANES)).astype(np.uint32) | 1
    return _Weights(*(torch.from_numpy(table.view(np.int32)).to(device) for table in (rows, columns)))
