"""The two passes over a student's and a teacher's logits, each with one read of them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def partial_kls(
    logits: Tensor, teacher_logits: Tensor, totals: Tensor, temperature: float, share: float
) -> Tensor:
    rows, width = logits.shape
    kls, settings = logits.new_empty((2, rows)), (float(temperature), float(share), *_ends(share), _BLOCK)
    _kls[(rows,)](logits, teacher_logits, totals.contiguous(), kls, rows, width, *settings, num_warps=8)
    return kls


def divergence_gradient(
    logits: Tensor,
    teacher_logits: Tensor,
    by_row: Tensor,
    temperature: float,
    share: float,
    cap: float | None,
) -> Tensor:
    rows, width = logits.shape
    grad, settings = torch.empty_like(logits), (float(temperature), float(share), *_ends(share), cap, _BLOCK)
    grid = rows, triton.cdiv(width, _BLOCK)
    _gradient[grid](logits, teacher_logits, by_row, grad, rows, width, *settings, num_warps=8)
    return grad


def _ends(share: float) -> tuple[bool, bool]:
    return share == 0, share == 1


@triton.jit
def _mixed(ours, theirs, share, FORWARD: tl.constexpr, REVERSE: tl.constexpr):
    if FORWARD:
        mixed = ours
    elif REVERSE:
        mixed = theirs
    else:
        peak = tl.maximum(ours, theirs)
        mixed = peak + tl.log((1 - share) * tl.exp(ours - peak) + share * tl.exp(theirs - peak))
    return mixed


@triton.jit(do_not_specialize=["rows"])
def _kls(
    logits,
    teacher_logits,
    totals,
    kls,
    rows,
    width,
    temperature,
    share,
    FORWARD: tl.constexpr,
    REVERSE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    our_total, their_total = tl.load(totals + row), tl.load(totals + rows + row)
    our_kl, their_kl = 0.0, 0.0
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        places, inside = row.to(tl.int64) * width + columns, columns < width
        ours = tl.load(logits + places, inside, other=-1e20) / temperature - our_total
        theirs = tl.load(teacher_logits + places, inside, other=-1e20) / temperature - their_total
        mixed = _mixed(ours, theirs, share, FORWARD, REVERSE)
        our_kl += tl.sum(tl.exp(ours) * (ours - mixed))
        their_kl += tl.sum(tl.exp(theirs) * (theirs - mixed))
    tl.store(kls + row, our_kl)
    tl.store(kls + rows + row, their_kl)


@triton.jit(do_not_specialize=["rows"])
def _gradient(
    logits,
    teacher_logits,
    by_row,
    grad,
    rows,
    width,
    temperature,
    share,
    FORWARD: tl.constexpr,
    REVERSE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, inside = row.to(tl.int64) * width + columns, columns < width
    values = tl.load(logits + places, inside, other=0.0)
    ours = values / temperature - tl.load(by_row + row)
    theirs = tl.load(teacher_logits + places, inside, other=0.0) / temperature - tl.load(by_row + rows + row)
    if FORWARD:
        result = tl.exp(ours) - tl.exp(theirs)
    else:
        gaps = ours - _mixed(ours, theirs, share, FORWARD, REVERSE) - tl.load(by_row + 2 * rows + row)
        result = tl.exp(ours) * gaps
        if not REVERSE:
            result *= 1 - share
    result *= tl.load(by_row + 3 * rows + row)
    if CAP is not None:
        result *= 1 - (values / CAP) * (values / CAP)
    tl.store(grad + places, result, inside)
