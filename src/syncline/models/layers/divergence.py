"""How far a student's next-token distribution is from a teacher's, over the whole vocabulary, for a chunk of rows.

With p the student's, q the teacher's and m = share q + (1 - share) p, it is (1 - share) KL(p || m) + share KL(q || m).
That would vanish at the ends, where a share of 1 stands for KL(p || q), and one of 0 for KL(q || p).
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from syncline import kernels
from syncline.models.layers.softmax import row_blocks, row_statistics
from syncline.parallel.mesh import Axis


def divergence_of(kls: Tensor, share: float) -> Tensor:
    """From [2, rows]: KL(p || m) and KL(q || m)."""
    return kls[0] if share == 1 else kls[1] if share == 0 else (1 - share) * kls[0] + share * kls[1]


def kls_of(ours: Tensor, theirs: Tensor, share: float) -> Tensor:
    """Log-probs [rows, vocabulary] -> what `divergence_of` takes."""
    mixed = _mixed(ours, theirs, share)
    return torch.stack(
        [
            each.new_zeros(len(each)) if each is mixed else torch.linalg.vecdot(each.exp(), each - mixed)
            for each in (ours, theirs)
        ]
    )


def log_totals(statistics: Tensor, teacher_logits: Tensor, temperature: float, tp: Axis) -> Tensor:
    """[2, rows]: what makes log-probs of the student's and the teacher's logits over the temperature. `statistics` are
    the student's `row_statistics`. Every tp rank must call this."""
    own = torch.stack([statistics, row_statistics(teacher_logits, temperature, False)])
    by_rank = own.new_zeros((tp.size, 2, own.shape[2]))
    by_rank[tp.index] = own[:, 0] / temperature + own[:, 1].log()
    return tp.all_reduce(by_rank).logsumexp(0)


@kernels.fused("divergence", row_dims=[0, 0, 1])
def partial_kls(
    logits: Tensor, teacher_logits: Tensor, totals: Tensor, temperature: float, share: float
) -> Tensor:
    """`kls_of` this rank's slice of the vocabulary. `totals` are the `log_totals`."""
    blocks = _logprobs(logits, teacher_logits, totals, temperature)
    return torch.cat([kls_of(ours, theirs, share) for _, ours, theirs in blocks], 1)


@kernels.fused("divergence", row_dims=[0, 0, 1])
def divergence_gradient(
    logits: Tensor,
    teacher_logits: Tensor,
    by_row: Tensor,
    temperature: float,
    share: float,
    cap: float | None,
) -> Tensor:
    """By the student's logits before their soft cap. It may overwrite `teacher_logits`. `by_row` is [4, rows]: the
    `log_totals`, KL(p || m), and the gradient by the divergence over the temperature."""
    for block, ours, theirs in _logprobs(logits, teacher_logits, by_row, temperature):
        kl, weight = by_row[2:, block, None]
        if share == 0:
            grad = ours.exp_().sub_(theirs.exp_()).mul_(weight)
        else:
            gaps = (ours - _mixed(ours, theirs, share)).sub_(kl)
            grad = gaps.mul_(ours.exp_()).mul_(weight if share == 1 else weight * (1 - share))
        teacher_logits[block] = grad if cap is None else grad.mul_(1 - (logits[block] / cap).square_())
    return teacher_logits


def _logprobs(
    logits: Tensor, teacher_logits: Tensor, totals: Tensor, temperature: float
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    for block in row_blocks(logits):
        ours, theirs = (
            torch.add(-total[block, None], each[block], alpha=1 / temperature)
            for total, each in zip(totals, (logits, teacher_logits), strict=False)
        )
        yield block, ours, theirs


def _mixed(ours: Tensor, theirs: Tensor, share: float) -> Tensor:
    if share in (0, 1):
        return theirs if share else ours
    return torch.logaddexp(ours + math.log1p(-share), theirs + math.log(share))
