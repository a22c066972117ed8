"""Log-probs of chosen tokens, a chunk of rows at a time, from one rank's slice of the vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from syncline.models.linear import Embedding, add_product, locate, product
from syncline.parallel.mesh import Axis
from syncline.parallel.tensor import enter_split

CHUNK_LOGITS = 2**24
# The backward pass needs the softmax again. This much of it is kept, and the rest is recomputed.
KEPT_LOGITS = 2**26


@dataclass(frozen=True)
class Targets:
    """What to score. Samples that share a prefix share a row, so a row can have several targets."""

    positions: Tensor  # [rows] the packed tokens whose successor is scored
    rows: Tensor  # [targets] index into `positions`
    token_ids: Tensor  # [targets]
    temperature: float


def target_logprobs(hidden: Tensor, head: Embedding, targets: Targets) -> Tensor:
    """hidden [rows, width] -> float32 log-probs [targets]. Every tp rank must call this."""
    return _Logprobs.apply(enter_split(hidden, head.tp), head.weight, head, targets, torch.is_grad_enabled())


def shifted_logits(hidden: Tensor, head: Embedding, temperature: float) -> Tensor:
    """Float32 logits [rows, local vocabulary] after temperature, less each row's maximum over all ranks."""
    return _shift(_logits(hidden, head.weight, head.cap), temperature, head.tp)


def _logits(hidden: Tensor, weight: Tensor, cap: float | None) -> Tensor:
    logits = product(hidden, weight.to(hidden.dtype)).contiguous().float()
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def _logits_and_slopes(
    hidden: Tensor, weight: Tensor, head: Embedding, temperature: float
) -> tuple[Tensor, Tensor | None]:
    """`shifted_logits`, and the derivative of the soft cap if there is one."""
    logits = _logits(hidden, weight, head.cap)
    slopes = None if head.cap is None else 1 - (logits / head.cap).square_()
    return _shift(logits, temperature, head.tp), slopes


def _shift(logits: Tensor, temperature: float, tp: Axis) -> Tensor:
    if temperature != 1:
        logits /= temperature
    return logits.sub_(tp.all_reduce(logits.amax(1, keepdim=True), dist.ReduceOp.MAX))


def _chunks(rows: int, head: Embedding) -> list[slice]:
    size = max(1, CHUNK_LOGITS * head.tp.size // head.vocab_size)  # the same on every tp rank
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def _in_chunk(rows: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
    return locate(rows, range(chunk.start, chunk.stop))


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, head: Embedding, targets: Targets, keep: bool
    ) -> Tensor:
        columns, held = locate(targets.token_ids, head.vocabulary)
        picked = hidden.new_zeros(len(columns), dtype=torch.float32)
        totals = hidden.new_zeros(len(hidden), dtype=torch.float32)
        ctx.kept = {}
        for index, chunk in enumerate(_chunks(len(hidden), head)):
            logits, slopes = _logits_and_slopes(hidden[chunk], weight, head, targets.temperature)
            rows, inside = _in_chunk(targets.rows, chunk)
            picked = torch.where(held & inside, logits[rows, columns], picked)
            totals[chunk] = logits.exp_().sum(1)
            if keep and index < KEPT_LOGITS // CHUNK_LOGITS:
                ctx.kept[index] = logits, slopes
        picked, totals = head.tp.all_reduce(torch.cat([picked, totals])).split([len(picked), len(totals)])
        ctx.save_for_backward(hidden, totals)
        ctx.weight, ctx.head, ctx.targets = weight, head, targets
        return picked - totals.log()[targets.rows]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        (hidden, totals), weight, head, targets = ctx.saved_tensors, ctx.weight, ctx.head, ctx.targets
        columns, held = locate(targets.token_ids, head.vocabulary)
        grad = grad / targets.temperature
        scales = -torch.zeros_like(totals).index_add_(0, targets.rows, grad) / totals
        hidden_grad = torch.empty_like(hidden)
        for index, chunk in enumerate(_chunks(len(hidden), head)):
            odds, slopes = ctx.kept.pop(index, (None, None))
            if odds is None:
                logits, slopes = _logits_and_slopes(hidden[chunk], weight, head, targets.temperature)
                odds = logits.exp_()
            rows, inside = _in_chunk(targets.rows, chunk)
            odds.mul_(scales[chunk, None]).index_put_(
                (rows, columns), grad * (held & inside), accumulate=True
            )
            logits_grad = (odds if slopes is None else odds.mul_(slopes)).to(hidden.dtype)
            hidden_grad[chunk] = logits_grad @ weight.to(hidden.dtype)
            if ctx.needs_input_grad[1]:
                add_product(weight, logits_grad, hidden[chunk])
        return hidden_grad, None, None, None, None
