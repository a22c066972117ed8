"""The checksum for CPUs, where XXH3 reads a tensor once and the weighted sum takes four passes."""

import torch
import xxhash
from torch import Tensor

from syncline.checkpoint.tensorfile import as_bytes
from syncline.shards.box import Box, Shard
from syncline.shards.planner import cut

_TILE_BYTES = 2**20  # stays in cache between the copy and the hash


class Digest:
    """Hashes of boxes and their values, as those would be after a cast to `dtype`."""

    additive = False  # so both sides must cut a tensor into the same boxes

    def __init__(self, dtype: torch.dtype, scratch_bytes: int) -> None:
        self._scratch = torch.empty(max(1, min(scratch_bytes, _TILE_BYTES) // dtype.itemsize), dtype=dtype)

    def __call__(self, shard: Shard, box: Box) -> Tensor:
        """[4] of int32 for `box` in the shard."""
        state = xxhash.xxh3_128(repr(box).encode())
        values = shard.view(box).detach()
        if values.is_contiguous() and values.dtype == self._scratch.dtype and values.is_cpu:
            state.update(as_bytes(values))
        else:
            for tile in cut(box, len(self._scratch)):  # in row-major order
                packed = self._scratch[: tile.numel]
                packed.view(tile.shape).copy_(values[tile.within(box)])
                state.update(as_bytes(packed))
        return torch.frombuffer(bytearray(state.digest()), dtype=torch.int32)
