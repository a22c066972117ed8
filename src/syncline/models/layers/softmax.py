"""The two passes that training makes over a chunk of logits: one to sum them up, and one for their gradient.

Both work on z = (logit - the row's peak) / temperature.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from syncline import kernels

_CACHED_LOGITS = 2**20  # a CPU's passes over this many stay in its cache


def row_statistics(logits: Tensor, temperature: float, with_moments: bool) -> Tensor:
    """[3, rows]: each row's peak, its sum of exp(z), and if asked for its sum of z exp(z)."""
    if kernels.run_on(logits.device):
        return kernels.load("softmax").row_statistics(logits, temperature)
    blocks = logits.split(max(1, _CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits))
    return torch.cat([_statistics(block, temperature, with_moments) for block in blocks], 1)


def _statistics(logits: Tensor, temperature: float, with_moments: bool) -> Tensor:
    peaks = logits.amax(1)
    shifted = _scaled(logits - peaks[:, None], temperature)
    if not with_moments:
        return torch.stack([peaks, shifted.exp_().sum(1), torch.zeros_like(peaks)])
    odds = shifted.exp()
    return torch.stack([peaks, odds.sum(1), shifted.mul_(odds).sum(1)])


@dataclass(frozen=True)
class Picks:
    """Amounts to add at single logits, in order of row. A row outside the chunk or a column of -1 is skipped."""

    rows: Tensor  # counted from the chunk's first
    columns: Tensor
    amounts: Tensor


def logits_gradient(
    logits: Tensor,
    peaks: Tensor,
    bases: Tensor,
    slopes: Tensor | None,
    picks: Picks,
    temperature: float,
    cap: float | None,
    dtype: torch.dtype,
) -> Tensor:
    """exp(z) (base + slope z) plus the picks, times the soft cap's derivative. It may overwrite `logits`.

    At a likely token the two terms nearly cancel, so they are added before the rounding to `dtype`.
    """
    if kernels.run_on(logits.device):
        starts = torch.searchsorted(picks.rows, torch.arange(len(logits) + 1, device=logits.device))
        rows = torch.stack([peaks, bases, torch.zeros_like(bases) if slopes is None else slopes])
        return kernels.load("softmax").logits_gradient(
            logits, rows, starts, picks.columns, picks.amounts, temperature, cap, dtype
        )
    through_cap = None if cap is None else 1 - (logits / cap).square_()
    shifted = _scaled(logits.sub_(peaks[:, None]), temperature)
    factors = bases[:, None] if slopes is None else torch.addcmul(bases[:, None], shifted, slopes[:, None])
    grad = shifted.exp_().mul_(factors)
    inside = (picks.rows >= 0) & (picks.rows < len(logits)) & (picks.columns >= 0)
    grad.index_put_((picks.rows * inside, picks.columns * inside), picks.amounts * inside, accumulate=True)
    return (grad if through_cap is None else grad.mul_(through_cap)).to(dtype)


def _scaled(shifted: Tensor, temperature: float) -> Tensor:
    return shifted if temperature == 1 else shifted.div_(temperature)
