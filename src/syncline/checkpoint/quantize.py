"""Adam's moments in 8 or 4 bits. Each block of values becomes one row of bytes: its scales, then its codes.

The update is m / sqrt(v), so what matters is that v is never much too small and m never much too large.
m is rounded on an even grid that holds 0, which at most doubles it. v is rounded on a logarithmic grid,
since an even one would send the small values of a block to 0.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from syncline.checkpoint.tensorfile import StoredArray

SLICE_NUMEL = 1 << 18  # encoded at a time, so that the temporaries stay in the cache


class Encoding(NamedTuple):
    bits: int
    block: int  # values that share their scales
    octaves: int  # of a logarithmic grid, at most; smaller values round up. 0 for an even grid

    @property
    def scale_bytes(self) -> int:
        return 8 if self.octaves else 4

    @property
    def row_bytes(self) -> int:
        return self.scale_bytes + self.block * self.bits // 8

    def stored_shape(self, numel: int) -> tuple[int, int]:
        return -(-numel // self.block), self.row_bytes


ENCODINGS = {
    "int8-linear": Encoding(8, 64, 0),
    "int8-log": Encoding(8, 64, 64),
    "int4-linear": Encoding(4, 32, 0),
    "int4-log": Encoding(4, 32, 28),
}


def encoding_for(name: str, quantize: str) -> str:
    """How to store the tensor of this name: "raw", or a key of ENCODINGS."""
    grid = {"exp_avg": "linear", "exp_avg_sq": "log"}.get(name.partition("@")[2])
    return f"{quantize}-{grid}" if grid and quantize != "none" else "raw"


def encode(values: Tensor, encoding: Encoding) -> Tensor:
    """Any shape -> uint8 [blocks, row_bytes]."""
    encode_blocks = _encode_log if encoding.octaves else _encode_linear
    rows = []
    for flat in values.reshape(-1).split(SLICE_NUMEL):
        blocks = F.pad(flat.float(), (0, -len(flat) % encoding.block)).view(-1, encoding.block)
        scales, codes = encode_blocks(blocks, encoding)
        codes = codes.to(torch.uint8)
        if encoding.bits == 4:
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        rows.append(torch.cat([scales.view(torch.uint8), codes], dim=1))
    return torch.cat(rows)


def _encode_linear(blocks: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor]:
    half = 2 ** (encoding.bits - 1) - 1
    peak = blocks.abs().amax(1, keepdim=True)
    return peak, (blocks / peak).nan_to_num_(0.0).mul_(half).round_().add_(half)


def _encode_log(blocks: Tensor, encoding: Encoding) -> tuple[Tensor, Tensor]:
    """Code 0 is 0, and code c is peak * exp(-(c - 1) * step)."""
    peak = blocks.amax(1, keepdim=True)
    nonzero = blocks != 0
    depth = (peak / blocks).where(nonzero, 1.0).log_().clamp_(max=encoding.octaves * math.log(2))
    step = depth.amax(1, keepdim=True) / (2**encoding.bits - 2)
    return torch.cat([peak, step], dim=1), (depth / step).nan_to_num_(0.0).round_().add_(1).mul_(nonzero)


def decode(rows: Tensor, encoding: Encoding) -> Tensor:
    """uint8 [blocks, row_bytes] -> float32 [blocks * block]."""
    scales = rows[:, : encoding.scale_bytes].flatten().view(torch.float32).view(len(rows), -1)
    codes = rows[:, encoding.scale_bytes :]
    if encoding.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    if encoding.octaves:
        # In float64, so that the float32 result doesn't depend on which exp kernel a machine has.
        ratio = (1 - codes.double()).mul_(scales[:, 1:]).exp_().float().mul_(codes != 0)
    else:
        half = 2 ** (encoding.bits - 1) - 1
        ratio = codes.float().sub_(half).div_(half)
    return ratio.mul_(scales[:, :1]).flatten()


def read_decoded(array: StoredArray, encoding: Encoding, first: int, length: int) -> Tensor:
    """A run of an encoded array's values, from only the blocks that hold it."""
    low, high = first // encoding.block, -(-(first + length) // encoding.block)
    rows = array.read_flat(low * encoding.row_bytes, (high - low) * encoding.row_bytes).view(high - low, -1)
    values = torch.cat([decode(some, encoding) for some in rows.split(SLICE_NUMEL // encoding.block)])
    return values[first % encoding.block :][:length]
