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
        rows, gated = inputs.flatten(0, -2), _Gated.apply if torch.is_grad_enabled() else swiglu
        return down_proj(gated(gate_proj(rows), up_proj(rows))).view(inputs.shape)


def is_swiglu(mlp: Any) -> bool:
    """LFM2's has no `act_fn`, and calls SiLU."""
    return type(getattr(mlp, "act_fn", nn.SiLU())).__name__ in ("SiLU", "SiLUActivation")


@kernels.fused("layers")
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """On [rows, width]."""
    return F.silu(gate).mul_(up)


@kernels.fused("layers")
def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return swiglu(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return _swiglu_backward(grad, *ctx.saved_tensors)
