"""Passes over logits, for training and for sampling, each with one read of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from syncline.kernels.noise import gumbel_at

_BLOCK = 4096
_DRAW_BLOCK = 256  # as in rollout/sampling.py


def row_statistics(logits: Tensor, temperature: float, with_moments: bool) -> Tensor:
    rows, width = logits.shape
    statistics = logits.new_empty((3, rows))
    _statistics[(rows,)](
        logits, statistics, rows, width, float(temperature), with_moments, _BLOCK, num_warps=8
    )
    return statistics


def logits_gradient(
    logits: Tensor,
    by_row: Tensor,
    pick_rows: Tensor,
    columns: Tensor,
    amounts: Tensor,
    temperature: float,
    cap: float | None,
    dtype: torch.dtype,
) -> Tensor:
    rows, width = logits.shape
    starts = torch.searchsorted(pick_rows, torch.arange(rows + 1, device=logits.device))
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


def draw(logits: Tensor, rows: Tensor, streams: Tensor, temperature: float) -> tuple[Tensor, ...]:
    (count, width), heat, together = logits.shape, float(temperature or 1), _BLOCK // _DRAW_BLOCK
    blocks = triton.cdiv(width, _DRAW_BLOCK)
    sums, picks = logits.new_empty((count, 3, blocks)), logits.new_empty((len(rows), 4), dtype=torch.float64)
    _block_sums[(count, triton.cdiv(blocks, together))](
        logits, sums, width, blocks, heat, together, _DRAW_BLOCK
    )
    sizes = triton.next_power_of_2(blocks), _DRAW_BLOCK
    _draw[(len(rows),)](logits, sums, rows, streams, picks, width, blocks, heat, not temperature, *sizes)
    return picks.unbind(1)


@triton.jit
def _block_sums(logits, sums, width, blocks, temperature, TOGETHER: tl.constexpr, BLOCK: tl.constexpr):
    """Each block's peak, and from that its sums of exp(z) and of z exp(z)."""
    row, own = tl.program_id(0).to(tl.int64), tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)
    columns = own[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(logits + row * width + columns, columns < width, other=-1e30)
    peaks = tl.maximum(tl.max(values, 1), -1e30)
    shifted = (values - peaks[:, None]) / temperature
    odds, places = tl.exp(shifted), sums + row * 3 * blocks + own
    tl.store(places, peaks, own < blocks)
    tl.store(places + blocks, tl.sum(odds, 1), own < blocks)
    tl.store(places + 2 * blocks, tl.sum(tl.where(odds > 0, odds * shifted, 0.0), 1), own < blocks)


@triton.jit
def _draw(
    logits,
    sums,
    rows,
    streams,
    picks,
    width,
    blocks,
    temperature,
    GREEDY: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    sample, each, inner = tl.program_id(0), tl.arange(0, PADDED), tl.arange(0, BLOCK)
    row, stream, inside = tl.load(rows + sample), tl.load(streams + sample), each < blocks
    peaks = tl.load(sums + row * 3 * blocks + each, inside, other=-1e30)
    totals = tl.load(sums + (row * 3 + 1) * blocks + each, inside, other=0.0)
    moments = tl.load(sums + (row * 3 + 2) * blocks + each, inside, other=0.0)
    peak = tl.max(peaks)
    shifts = tl.maximum((peaks - peak) / temperature, -1e30)
    total = tl.sum(tl.exp(shifts) * totals)
    mean = tl.sum(tl.exp(shifts) * (moments + shifts * totals)) / total
    if not GREEDY:
        shifts += tl.log(tl.where(inside, totals, 1.0)) + gumbel_at(stream, each)
    first = tl.argmax(shifts, 0) * BLOCK
    values = tl.load(logits + row * width + first + inner, first + inner < width, other=float("-inf"))
    shifted = (values - peak) / temperature
    scores = shifted if GREEDY else shifted + gumbel_at(stream, blocks + inner)
    pick = tl.argmax(scores, 0)
    tl.store(picks + 4 * sample, first + pick)
    tl.store(picks + 4 * sample + 1, tl.sum(tl.where(inner == pick, shifted, 0.0)) - tl.log(total))
    tl.store(picks + 4 * sample + 2, tl.log(total) - mean)
    tl.store(picks + 4 * sample + 3, peak + temperature * tl.log(total))


@triton.jit(do_not_specialize=["rows"])
def _statistics(logits, statistics, rows, width, temperature, MOMENTS: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    logits += row.to(tl.int64) * width
    peak, total, moment = -1e30, 0.0, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.load(logits + columns, columns < width, other=-1e30)
        higher = tl.maximum(peak, tl.max(values))
        shift, shifted = (peak - higher) / temperature, (values - higher) / temperature
        odds = tl.exp(shifted)
        if MOMENTS:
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
