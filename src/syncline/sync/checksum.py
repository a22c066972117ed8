"""The checksum for GPUs: a position-sensitive sum of a tensor's raw bits that adds up over any sharding.

    checksum[lane] = sum of row_weight[row, lane] * column_weight[column] * word[row, column], modulo 2**32

Rows and columns count in the whole tensor. All weights are odd, so one changed word always shows.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from syncline.shards.box import Box, Shard
from syncline.shards.planner import cut

LANES = 4
# A flipped bit moves a word by an odd multiple of at most 2**15, so the weights' low 17 bits decide whether
# two such flips cancel. This many odd weights differ there even up to sign; a longer row counts as several.
_SPAN = 2**15
_TILE_NUMEL = 2**22  # a pass over this many outlasts the launch of its kernel


class _Weights(NamedTuple):
    rows: Tensor  # [spans, LANES, *shape[:-1]]
    columns: Tensor  # [shape[-1]]


class _Tile(NamedTuple):
    """A part of a shard that fits the scratch, with every view that its passes need."""

    within: tuple[slice, ...]
    values: Tensor  # scratch for the cast
    words: Tensor  # scratch
    column_weights: Tensor  # [columns]
    row_weights: Tensor  # [LANES, *rows]


class Checksum:
    """Checksums of shards as they would be after a cast to `dtype`, a float of 16 or 32 bits."""

    additive = True  # over disjoint boxes

    def __init__(self, dtype: torch.dtype, device: torch.device, scratch_bytes: int) -> None:
        if dtype.itemsize not in (2, 4):
            raise ValueError(f"Can't checksum {dtype}. Use float32, bfloat16 or float16.")
        numel = max(1, min(_TILE_NUMEL, scratch_bytes // (4 + dtype.itemsize)))
        # Scratch and views are kept, since slicing costs more than the arithmetic does.
        self._values = torch.empty(numel, dtype=dtype, device=device)
        self._words = torch.empty(numel, dtype=torch.int32, device=device)
        self._half = torch.tensor(16, dtype=torch.int32)
        self._weights: dict[tuple[int, ...], _Weights] = {}
        self._tiles: dict[tuple[tuple[int, ...], Box, Box], list[_Tile]] = {}  # layers repeat their geometry

    def __call__(self, shard: Shard, box: Box) -> Tensor:
        """[LANES] of int32 for `box` in the shard."""
        spec, tensor = shard.spec, shard.tensor
        key = (spec.shape, spec.box, box)
        if not spec.shape:
            key, tensor = ((1,), Box.whole((1,)), Box.whole((1,))), tensor[None]
        if key not in self._tiles:
            self._tiles[key] = list(self._cut(*key))
        sums = [self._sum(tensor[tile.within].detach(), tile) for tile in self._tiles[key]]
        return reduce(torch.add, sums) if sums else self._words.new_zeros(LANES)

    def _sum(self, values: Tensor, tile: _Tile) -> Tensor:
        if values.dtype != tile.values.dtype or values.device != tile.values.device:
            values = tile.values.copy_(values)
        if values.itemsize == 2:
            words = tile.words.copy_(values.view(torch.int16))
        else:
            # As they are, the high bits would fall off the top of the sum: any two sign flips would cancel.
            bits = values.view(torch.int32)
            words = torch.bitwise_right_shift(bits, self._half, out=tile.words).add_(bits)
        row_sums = words.mul_(tile.column_weights).sum(-1, dtype=torch.int32)
        return (tile.row_weights * row_sums).reshape(LANES, -1).sum(1, dtype=torch.int32)

    def _cut(self, shape: tuple[int, ...], held: Box, box: Box) -> Iterator[_Tile]:
        if shape not in self._weights:
            self._weights[shape] = _draw_weights(shape, self._words.device)
        weights = self._weights[shape]
        for span, columns in _spans(box):
            for tile in cut(columns, len(self._words)):
                place = tile.within(Box.whole(shape))
                yield _Tile(
                    tile.within(held),
                    self._values[: tile.numel].view(tile.shape),
                    self._words[: tile.numel].view(tile.shape),
                    weights.columns[place[-1]],
                    weights.rows[span][(slice(None), *place[:-1])],
                )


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
    rows = stream.random_raw((-(-width // _SPAN), LANES, *shape[:-1])).astype(np.uint32) | 1
    return _Weights(*(torch.from_numpy(table.view(np.int32)).to(device) for table in (rows, columns)))
