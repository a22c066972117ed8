"""The passes of `models/layers/softmax.py`, each with one read of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


def row_statistics(logits: Tensor, temperature: float) -> Tensor:
    rows, width = logits.shape
    statistics = logits.new_empty((3, rows))
    _statistics[(rows,)](logits, statistics, rows, width, float(temperature), _BLOCK, num_warps=8)
    return statistics


def logits_gradient(
    logits: Tensor,
    by_row: Tensor,
    starts: Tensor,
    columns: Tensor,
    amounts: Tensor,
    temperature: float,
    cap: float | None,
    dtype: torch.dtype,
) -> Tensor:
    """`by_row` is [3, rows]: peaks, bases and slopes. Row r's picks are those from starts[r] to starts[r + 1]."""
    rows, width = logits.shape
    grad = torch.empty_like(logits, dtype=dtype)
    _gradient[(rows, triton.cdiv(width, _BLOCK))](
        logits,
        grad,
        by_row,
        starts,
        columns,
        amounts,
        rows,
        width,
        float(temperature),
        cap,
        _BLOCK,
        num_warps=8,
    )
    return grad


@triton.jit(do_not_specialize=["rows"])
def _statistics(logits, statistics, rows, width, temperature, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * width
    peak, total, moment = -1e30, 0.0, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < width, other=-1e30)
        higher = tl.maximum(peak, tl.max(values))
        shift, shifted = (peak - higher) / temperature, (values - higher) / temperature
        odds = tl.exp(shifted)
        moment = tl.exp(shift) * (moment + shift * total) + tl.sum(odds * shifted)
        total = tl.exp(shift) * total + tl.sum(odds)
        peak = higher
    tl.store(statistics + row, peak)
    tl.store(statistics + rows + row, total)
    tl.store(statistics + 2 * rows + row, moment)


@triton.jit(do_not_specialize=["rows"])
def _gradient(
    logits,
    grad,
    by_row,
    starts,
    picks,
    amounts,
    rows,
    width,
    temperature,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = row.to(tl.int64) * width + columns
    values = tl.load(logits + places, columns < width, other=0.0)
    shifted = (values - tl.load(by_row + row)) / temperature
    result = tl.exp(shifted) * (tl.load(by_row + rows + row) + tl.load(by_row + 2 * rows + row) * shifted)
    for pick in range(tl.load(starts + row), tl.load(starts + row + 1)):
        result += tl.where(columns == tl.load(picks + pick), tl.load(amounts + pick), 0.0)
    if CAP is not None:
        result *= 1 - (values / CAP) * (values / CAP)
    tl.store(grad + places, result, columns < width)
