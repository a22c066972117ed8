"""Calls the kernels of softmax.c."""

import torch
from torch import Tensor

from syncline.kernels.cpu.build import call


def row_statistics(logits: Tensor, temperature: float, with_moments: bool) -> Tensor:
    statistics = logits.new_empty((3, len(logits)))
    call("row_statistics", logits.contiguous(), statistics, *logits.shape, with_moments, temperature)
    return statistics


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
    grad, starts = logits.new_empty(logits.shape), torch.searchsorted(rows, torch.arange(len(logits) + 1))
    logits, *by_place = (each.contiguous() for each in (logits, by_row, starts, columns, amounts))
    call("logits_gradient", logits, grad, *by_place, *logits.shape, temperature, cap or 0)
    return grad.to(dtype)


def draw(logits: Tensor, rows: Tensor, streams: Tensor, temperature: float) -> tuple[Tensor, ...]:
    picks = logits.new_empty((len(rows), 4), dtype=torch.float64)
    tensors = (each.contiguous() for each in (logits, rows, streams))
    call("draw", *tensors, picks, len(rows), logits.shape[1], temperature)
    return picks.unbind(1)
