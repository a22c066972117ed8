"""The two passes that training makes over a chunk of logits: one to sum them up, and one for their gradient.

Both work on z = (logit - the row's peak) / temperature.
"""

import torch
from torch import Tensor

from syncline import kernels

_CACHED_LOGITS = 2**20  # a CPU's passes over this many stay in its cache


def row_blocks(logits: Tensor) -> list[slice]:
    size = max(1, _CACHED_LOGITS // logits.shape[1] if logits.is_cpu else len(logits))
    return [slice(start, start + size) for start in range(0, len(logits), size)]


@kernels.fused("softmax", row_dims=[0])
def row_statistics(logits: Tensor, temperature: float, with_moments: bool) -> Tensor:
    """[3, rows]: each row's peak, its sum of exp(z), and if asked for its sum of z exp(z)."""
    return torch.cat([_statistics(logits[each], temperature, with_moments) for each in row_blocks(logits)], 1)


def _statistics(logits: Tensor, temperature: float, with_moments: bool) -> Tensor:
    peaks = logits.amax(1)
    shifted = _scaled(logits - peaks[:, None], temperature)
    if not with_moments:
        return torch.stack([peaks, shifted.exp_().sum(1), torch.zeros_like(peaks)])
    odds = shifted.exp()
    return torch.stack([peaks, odds.sum(1), shifted.mul_(odds).sum(1)])


@kernels.fused("softmax", row_dims=[0, 1])
def logits_gradient(
    logits: Tensor,
    by_row: Tensor,
    rows: Tensor,
    columns: Tensor,
    amounts: Tensor,
    temperature: float,
    cap: float | None,
    dtype: torch.dtype,
) -> Tensor:
    """exp(z) (base + slope z) plus `amounts` at single logits, times the soft cap's derivative. It may overwrite
    `logits`. `by_row` is [3, rows]: peaks, bases and slopes. `rows` rise, and an amount whose row is outside the chunk,
    or whose column is -1, is skipped.

    At a likely token the two terms nearly cancel, so they are added before the rounding to `dtype`.
    """
    peaks, bases, slopes = by_row[..., None]
    through_cap = None if cap is None else 1 - (logits / cap).square_()
    shifted = _scaled(logits.sub_(peaks), temperature)
    grad = torch.addcmul(bases, shifted, slopes).mul_(shifted.exp_())
    inside = (rows >= 0) & (rows < len(logits)) & (columns >= 0)
    grad.index_put_((rows * inside, columns * inside), amounts * inside, accumulate=True)
    return (grad if through_cap is None else grad.mul_(through_cap)).to(dtype)


def _scaled(shifted: Tensor, temperature: float) -> Tensor:
    return shifted if temperature == 1 else shifted.div_(temperature)
