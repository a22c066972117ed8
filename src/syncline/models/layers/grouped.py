"""Grouped matrix products: consecutive runs of rows, each times its own matrix of a stack."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from syncline.models.layers.linear import WeightGradients


class Groups:
    """How many rows each matrix gets. Some may get none."""

    def __init__(self, counts: Tensor) -> None:
        self.counts = counts

    @cached_property
    def ends(self) -> Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)

    @cached_property
    def sizes(self) -> list[int]:
        return self.counts.tolist()

    def each(self, matrices: Tensor, *rows: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Each matrix that gets rows, with its run of each of `rows`."""
        runs = zip(matrices.unbind(), *(tensor.split(self.sizes) for tensor in rows), strict=True)
        return (run for run, size in zip(runs, self.sizes, strict=True) if size)

    def stack(self, weight: Tensor, transposed: bool = False) -> Tensor:
        matrices = weight.unflatten(0, (len(self.counts), -1))
        return matrices.mT if transposed else matrices


def grouped_product(
    rows: Tensor, weight: Tensor, groups: Groups, gradients: WeightGradients, transposed: bool = False
) -> Tensor:
    """rows [n, in] and weight [groups * out, in], or if `transposed` [groups * in, out] -> [n, out]."""
    if torch.is_grad_enabled():
        return _GroupedProduct.apply(rows, weight, groups, gradients, transposed)
    return _multiply(rows, groups.stack(weight, transposed), groups)


def has_kernel(rows: Tensor) -> bool:
    """torch has a single kernel only here. Elsewhere it loops too, and can't add to a gradient in place."""
    return (
        rows.is_cuda
        and rows.dtype == torch.bfloat16
        and torch.cuda.get_device_capability(rows.device) >= (9, 0)
    )


def in_one_call(rows: Tensor, matrices: Tensor) -> bool:
    aligned = all(size * rows.itemsize % 16 == 0 for size in matrices.shape[1:])
    return has_kernel(rows) and aligned and len(rows) > 0


def _multiply(rows: Tensor, matrices: Tensor, groups: Groups) -> Tensor:
    if in_one_call(rows, matrices):
        return F.grouped_mm(rows, matrices.to(rows.dtype).mT, offs=groups.ends)
    outputs = rows.new_empty((len(rows), matrices.shape[1]))
    for matrix, run, output in groups.each(matrices.mT, rows, outputs):
        torch.mm(run, matrix.to(run.dtype), out=output)
    return outputs


def _add_gradient(weight: Tensor, grad: Tensor, rows: Tensor, groups: Groups) -> None:
    in_place = weight.dtype == grad.dtype and not in_one_call(rows, groups.stack(weight))
    overwrites = in_place and weight.grad is None
    # Made even if no row came: FSDP mixes gradients up unless all its ranks have the same ones.
    if weight.grad is None:
        weight.grad = torch.empty_like(weight) if overwrites else torch.zeros_like(weight)
    totals = groups.stack(weight.grad)
    if overwrites:
        totals.index_fill_(0, (groups.counts == 0).nonzero()[:, 0], 0)
    if in_place:
        for total, run_grad, run in groups.each(totals, grad, rows):
            total.addmm_(run_grad.T, run, beta=0 if overwrites else 1)
    elif in_one_call(rows, totals):
        updates = F.grouped_mm(grad.T, rows, offs=groups.ends)
        totals.add_(updates.masked_fill_(groups.counts[:, None, None] == 0, 0))
    else:
        for total, run_grad, run in groups.each(totals, grad, rows):
            total.add_(run_grad.T @ run)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, groups: Groups, gradients: WeightGradients, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.weight, ctx.groups, ctx.gradients, ctx.transposed = weight, groups, gradients, transposed
        return _multiply(rows, groups.stack(weight, transposed), groups)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        (rows,), groups, grad = ctx.saved_tensors, ctx.groups, grad.contiguous()
        if ctx.needs_input_grad[1]:
            left, right = (rows, grad) if ctx.transposed else (grad, rows)
            ctx.gradients.submit(partial(_add_gradient, ctx.weight, left, right, groups))
        return _multiply(grad, groups.stack(ctx.weight, not ctx.transposed), groups), None, None, None, None
