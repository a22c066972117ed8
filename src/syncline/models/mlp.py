"""The gated MLP of most families, with its activation and product as one step that keeps one tensor fewer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from syncline import kernels


class SwiGlu(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = original.gate_proj, original.up_proj
        self.down_proj = original.down_proj

    def forward(self, inputs: Tensor) -> Tensor:
        gate, up = self.gate_proj(inputs), self.up_proj(inputs)
        return self.down_proj(_Gated.apply(gate, up) if torch.is_grad_enabled() else _gated(gate, up))


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    if kernels.run_on(gate.device):
        return kernels.load("swiglu").forward(gate[0], up[0])[None]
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
            gate_grad, up_grad = kernels.load("swiglu").backward(grad[0], gate[0], up[0])
            return gate_grad[None], up_grad[None]
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)
