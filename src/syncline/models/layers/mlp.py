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
        gate, up = gate_proj(inputs), up_proj(inputs)
        return down_proj(_Gated.apply(gate, up) if torch.is_grad_enabled() else _gated(gate, up))


def is_swiglu(mlp: Any) -> bool:
    """LFM2's has no `act_fn`, and calls SiLU."""
    return type(getattr(mlp, "act_fn", nn.SiLU())).__name__ in ("SiLU", "SiLUActivation")


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    if kernels.run_on(gate.device):
        return kernels.load("swiglu").forward(gate.flatten(0, -2), up.flatten(0, -2)).view(gate.shape)
    return F.silu(gate).mul_(up)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        if kernels.run_on(gate.device):
            gate_grad, up_grad = kernels.load("swiglu").backward(
                *(each.flatten(0, -2) for each in (grad, gate, up))
            )
            return gate_grad.view(gate.shape), up_grad.view(up.shape)
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)
