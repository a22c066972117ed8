"""The gated MLP of most families, with its activation and product as one step that keeps one tensor fewer."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from syncline import kernels


class SwiGlu(nn.Module):
    """`names` are those of the gate, up and down projections."""

    def __init__(self, original: Any, names: Sequence[str]) -> None:
        super().__init__()
        self._names = names
        for name in names:
            self.add_module(name, getattr(original, name))

    def forward(self, inputs: Tensor) -> Tensor:
        gate_proj, up_proj, down_proj = (getattr(self, name) for name in self._names)
        rows, joined = inputs.flatten(0, -2), gate_proj.joined
        halves = (
            [joined(rows.to(gate_proj.dtype))] if joined and joined.runs else [gate_proj(rows), up_proj(rows)]
        )
        return down_proj(_Gated.apply(*halves)).view(inputs.shape)


def is_swiglu(mlp: Any) -> bool:
    """LFM2's has no `act_fn`, and calls SiLU."""
    return type(getattr(mlp, "act_fn", nn.SiLU())).__name__ in ("SiLU", "SiLUActivation")


@kernels.fused("layers", row_dims=[0, 0])
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """On [rows, width]."""
    return F.silu(gate).mul_(up)


@kernels.fused("layers", row_dims=[0, 0, 0])
def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """The two gradients, side by side."""
    grads = gate.new_empty((len(gate), 2 * gate.shape[1]))
    gate_grad, up_grad = grads.chunk(2, 1)
    torch.ops.aten.silu_backward.grad_input(grad * up, gate, grad_input=gate_grad)
    torch.mul(F.silu(gate), grad, out=up_grad)
    return grads


class _Gated(torch.autograd.Function):
    """Takes the gate's and the up projection's outputs as two tensors, or side by side in one."""

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(*parts)
        return swiglu(*_halves(parts))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        parts = ctx.saved_tensors
        return _swiglu_backward(grad, *_halves(parts)).chunk(len(parts), 1)


def _halves(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    return parts[0].chunk(2, 1) if len(parts) == 1 else parts
