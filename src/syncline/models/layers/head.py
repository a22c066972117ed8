"""Log-probs of chosen tokens, a chunk of rows at a time, from one rank's slice of the vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from syncline.models.layers.divergence import divergence_gradient, divergence_of, log_totals, partial_kls
from syncline.models.layers.kept import without_cut
from syncline.models.layers.linear import Embedding, float32_gradient, locate
from syncline.models.layers.products import add_product, input_gradient, product
from syncline.models.layers.rounding import rounded
from syncline.models.layers.softmax import logits_gradient, row_statistics
from syncline.models.layers.token_rows import OwnRows, own_rows
from syncline.parallel.tensor import enter_split

CHUNK_LOGITS = 2**24
# The backward pass needs the logits again. This many are kept, and the rest are recomputed.
KEPT_LOGITS = 2**26
_GPU_BYTES_PER_SCALE = 2**32  # on a GPU, both grow by their own size for this much of its memory


class TeacherHead(NamedTuple):
    """Its rows for the student's slice of the vocabulary."""

    weight: Tensor
    bias: Tensor | None
    cap: float | None


class Teacher(NamedTuple):
    """Its distributions at some rows, as the inputs of its head."""

    hidden: Tensor  # [rows, the teacher's width]
    head: TeacherHead
    share: float  # which divergence is wanted: see divergence.py

    def logits(self, rows: slice) -> Tensor:
        weight, bias, cap = self.head
        logits = head_logits(self.hidden[rows], weight, None)
        return _capped(logits if bias is None else logits.add_(bias), cap)


@dataclass(frozen=True)
class Targets:
    """What to score. Samples that share a prefix share a row, so a row can have several targets."""

    positions: Tensor  # [rows] the packed tokens whose successor is scored
    rows: Tensor  # [targets] index into `positions`
    token_ids: Tensor  # [targets]
    temperature: float
    entropies: bool = False  # whether the entropy at each target is wanted too
    keeps_logits: bool = True  # some, for the backward pass
    places: np.ndarray | None = None  # [targets] among those of the micro-batch
    teacher: Teacher | None = None  # to have the divergence from it too, after the entropies
    gives_hidden: bool = False  # the head's inputs [width, targets], in place of all that
    # [rows] any sets of tokens that log-probs are normalised over. Entropies and divergences stay over all tokens.
    kept: Sequence[bytes] = ()


def target_logprobs(hidden: Tensor, head: Embedding, targets: Targets) -> Tensor:
    """hidden [rows, width] -> float32 log-probs [targets], with entropies [2, targets], and with a teacher too
    [3, targets].

    Every tp rank must call this.
    """
    own, hidden = own_rows(head), enter_split(hidden, head.tp)
    return _Logprobs.apply(
        hidden,
        head.weight,
        own and own.weight,
        own,
        head,
        targets,
        torch.is_grad_enabled() and targets.keeps_logits,
    )


def head_logits(hidden: Tensor, weight: Tensor, cap: float | None, own: OwnRows | None = None) -> Tensor:
    """Float32 [rows, local vocabulary]. Rounded to bfloat16, a logit near 20 would be off by up to 0.06."""
    weight = weight.to(hidden.dtype)
    if hidden.is_cuda and hidden.dtype != torch.float32:
        logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
    else:
        logits = product(hidden, weight).contiguous().float()
    if own is not None:
        own.put_logits(logits, hidden)
    return _capped(logits, cap)


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


def chunk_rows(vocabulary: int, gpu_bytes: int | None) -> int:
    size = max(1, max(1, (gpu_bytes or 0) // _GPU_BYTES_PER_SCALE) * CHUNK_LOGITS // vocabulary)
    return size - size % 128 if size > 512 else size  # whole tiles of the product


def _chunks(hidden: Tensor, head: Embedding, teacher: Teacher | None) -> list[slice]:
    gpu_bytes = torch.cuda.get_device_properties(hidden.device).total_memory if hidden.is_cuda else None
    size = chunk_rows(len(head.vocabulary), gpu_bytes)
    if teacher:  # a chunk has twice the logits, and a collective, so every tp rank must have the same chunks
        size = max(1, size // 2)
        if head.tp.size > 1:
            size = int(head.tp.all_reduce(torch.tensor([size], device=hidden.device), dist.ReduceOp.MIN))
    return [slice(start, min(start + size, len(hidden))) for start in range(0, len(hidden), size)]


def _chunk_logits(
    hidden: Tensor, chunk: slice, weight: Tensor, head: Embedding, own: OwnRows | None, targets: Targets
) -> Tensor:
    """Only the kept tokens', if nothing needs the others."""
    logits = head_logits(hidden[chunk], weight, head.cap, own)
    if targets.kept and not targets.entropies:
        without_cut(logits, targets.kept[chunk], head.vocabulary, in_place=True)
    return logits


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        own_weight: Tensor | None,
        own: OwnRows | None,
        head: Embedding,
        targets: Targets,
        keep: bool,
    ) -> Tensor:
        columns, held = locate(targets.token_ids, head.vocabulary)
        cast, temperature = rounded(weight, hidden.dtype), targets.temperature
        picked = hidden.new_zeros(len(columns), dtype=torch.float32)
        # If both are needed, the statistics over the kept tokens follow those over all, as further rows.
        ctx.offset = offset = len(hidden) if targets.kept and targets.entropies else 0
        statistics = hidden.new_empty((3, len(hidden) + offset), dtype=torch.float32)
        teacher = targets.teacher
        # The two log totals, and the two KLs.
        of_teacher = hidden.new_zeros((4 if teacher else 0, len(hidden)), dtype=torch.float32)
        ctx.kept, ctx.chunks = {}, _chunks(hidden, head, teacher)
        for index, chunk in enumerate(ctx.chunks):
            logits = _chunk_logits(hidden, chunk, cast, head, own, targets)
            if offset:
                cut = without_cut(logits, targets.kept[chunk], head.vocabulary)
                statistics[:, offset:][:, chunk] = row_statistics(cut, temperature, False)
                del cut
            rows, inside = locate(targets.rows, range(chunk.start, chunk.stop))
            picked = torch.where(inside, logits[rows, columns], picked)
            statistics[:, chunk] = row_statistics(logits, temperature, targets.entropies)
            theirs = None
            if teacher:
                theirs = teacher.logits(chunk)
                of_teacher[:2, chunk] = both = log_totals(statistics[:, chunk], theirs, temperature, head.tp)
                of_teacher[2:, chunk] = partial_kls(logits, theirs, both, temperature, teacher.share)
            if keep and index < KEPT_LOGITS // CHUNK_LOGITS:
                ctx.kept[index] = logits, theirs
        # Each rank has summed from its own peak.
        peaks = head.tp.all_reduce(statistics[0].clone(), dist.ReduceOp.MAX)
        shifts = (statistics[0] - peaks) / temperature
        sums = [
            torch.where(held, (picked - peaks[offset:][targets.rows]) / temperature, 0),
            shifts.exp() * statistics[1],
            shifts.exp() * (statistics[2] + shifts * statistics[1]),
        ]
        picked, totals, moments = head.tp.all_reduce(torch.cat(sums)).split([len(each) for each in sums])
        means = moments / totals
        if teacher:
            of_teacher[2:] = head.tp.all_reduce(of_teacher[2:].clone())
        ctx.save_for_backward(hidden, peaks, totals, means, of_teacher)
        ctx.weight, ctx.own, ctx.head, ctx.targets = weight, own, head, targets
        logprobs = picked - totals[offset:].log()[targets.rows]
        if not targets.entropies:
            return logprobs
        figures = [totals.log() - means, *([divergence_of(of_teacher[2:], teacher.share)] if teacher else [])]
        return torch.stack([logprobs, *(each[targets.rows] for each in figures)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, peaks, totals, means, of_teacher), head, targets = ctx.saved_tensors, ctx.head, ctx.targets
        grad = torch.atleast_2d(grad) / targets.temperature
        by_row = grad.new_zeros((len(grad), len(hidden))).index_add_(1, targets.rows, grad)
        teacher, of_teacher = targets.teacher, torch.cat([of_teacher[:3], by_row[2:]])
        if offset := ctx.offset:
            by_row = F.pad(by_row, (0, offset))
            by_row[0] = by_row[0].roll(offset)
        by_row = -by_row / totals
        # The entropy's derivative by z is -p (z - the mean of z).
        slopes = by_row[1] if targets.entropies else torch.zeros_like(means)
        by_row = torch.stack([peaks, by_row[0] - slopes * means, slopes])
        rows, order = targets.rows.sort(stable=True)
        columns, held = locate(targets.token_ids[order], head.vocabulary)
        columns, amounts = torch.where(held, columns, -1), grad[0, order]
        cast, hidden_grad = rounded(ctx.weight, hidden.dtype), torch.empty_like(hidden)
        own, settings = ctx.own, (targets.temperature, head.cap, hidden.dtype)
        own_grad = own and torch.zeros_like(own.weight, dtype=torch.float32)
        with float32_gradient(ctx.weight) as weight:
            for index, chunk in enumerate(ctx.chunks):
                logits, theirs = ctx.kept.pop(index, (None, None))
                if logits is None:
                    logits = _chunk_logits(hidden, chunk, cast, head, own, targets)
                if teacher:
                    theirs = divergence_gradient(
                        logits,
                        teacher.logits(chunk) if theirs is None else theirs,
                        of_teacher[:, chunk].contiguous(),
                        targets.temperature,
                        teacher.share,
                        head.cap,
                    )
                logits_grad = logits_gradient(
                    without_cut(logits, targets.kept[chunk], head.vocabulary) if offset else logits,
                    by_row[:, offset:][:, chunk].contiguous(),
                    rows - chunk.start,
                    columns,
                    amounts,
                    *settings,
                )
                if offset:  # the entropies' part, with no amounts
                    logits_grad += logits_gradient(
                        logits,
                        by_row[:, chunk].contiguous(),
                        rows - chunk.start,
                        columns,
                        0 * amounts,
                        *settings,
                    )
                if teacher:
                    logits_grad += theirs
                del logits, theirs
                if own is not None:
                    taken = logits_grad[:, own.columns].float()
                    logits_grad.index_fill_(1, own.columns, 0)
                hidden_grad[chunk] = input_gradient(logits_grad, cast)
                if own is not None:
                    hidden_grad[chunk] += taken @ own.weight[own.held].to(hidden.dtype).float()
                    own_grad[own.held] += taken.T @ hidden[chunk].float()
                if ctx.needs_input_grad[1]:
                    add_product(weight, logits_grad, hidden[chunk])
        return hidden_grad, None, own_grad, None, None, None, None
