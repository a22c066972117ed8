"""The noise of `rollout/sampling.py`, made on the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 256


def gumbel(streams: Tensor, count: int) -> Tensor:
    """`streams` holds each sample's 64 bits, as int64."""
    noise = streams.new_empty((len(streams), count), dtype=torch.float32)
    _gumbel[(len(streams), triton.cdiv(count, _BLOCK))](streams, noise, count, _BLOCK)
    return noise


@triton.jit
def gumbel_at(stream, columns):
    bits = stream.to(tl.uint64, bitcast=True) + (columns + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    uniform = (((bits ^ (bits >> 31)) >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return (-tl.log(-tl.log(uniform))).to(tl.float32)


@triton.jit
def _gumbel(streams, noise, count, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tl.store(noise + row * count + columns, gumbel_at(tl.load(streams + row), columns), columns < count)
