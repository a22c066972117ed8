"""RMS norms: in one kernel, or over features of which a rank has only some."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from syncline import kernels
from syncline.models.layers.linear import SharedRows
from syncline.parallel.mesh import Axis
from syncline.parallel.tensor import enter_split, leave_split


class Norm(nn.Module):
    """transformers' RMS norm in one step. It may have no weight."""

    def __init__(self, original: Any, from_zero: bool) -> None:
        super().__init__()
        self.weight, self.from_zero = getattr(original, "weight", None), from_zero
        self.eps = original.eps if hasattr(original, "eps") else original.variance_epsilon

    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight is None:
            return F.rms_norm(inputs, inputs.shape[-1:], None, self.eps)
        scale = self.weight.float() + 1 if self.from_zero else self.weight.to(inputs.dtype)
        return (_Normed.apply if torch.is_grad_enabled() else norm)(inputs, scale, self.eps)


@kernels.fused("layers")
def norm(inputs: Tensor, scale: Tensor, eps: float) -> Tensor:
    """`scale` is of the inputs' dtype, or float32."""
    return F.rms_norm(inputs.to(scale.dtype), scale.shape, scale, eps).to(inputs.dtype)


@kernels.fused("layers")
def _norm_backward(grad: Tensor, inputs: Tensor, scale: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    shrink = inputs.float().square().mean(-1, keepdim=True).add_(eps).rsqrt_()
    normed, scaled = inputs * shrink, grad * scale.float()
    scaled.addcmul_(normed, (scaled * normed).mean(-1, keepdim=True), value=-1).mul_(shrink)
    return scaled.to(inputs.dtype), normed.mul_(grad).flatten(0, -2).sum(0).to(scale.dtype)


class _Normed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, scale: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(inputs, scale)
        ctx.eps = eps
        return norm(inputs, scale, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        inputs, scale = ctx.saved_tensors
        return *_norm_backward(grad, inputs, scale, ctx.eps), None


def is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Norm")


def fuse_norms(model: nn.Module, from_zero: bool) -> None:
    """`from_zero`: their weights are the scale less 1."""
    for path, module in list(model.named_modules()):
        if type(module).__name__.endswith("RMSNorm"):
            model.set_submodule(path, Norm(module, from_zero))


class SplitNorm(nn.Module):
    """Normalises features `held` of `width`, as OLMo 2 does all heads at once. Every tp rank must call it."""

    def __init__(
        self, width: int, held: range, owned: range, eps: float, tp: Axis, shared: SharedRows | None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(len(held), device="meta"))
        self.width, self.eps, self.tp, self.shared = width, eps, tp, shared
        # A KV head that several ranks hold goes into the mean once.
        self.counted = slice(owned.start - held.start, owned.stop - held.start)

    def forward(self, inputs: Tensor) -> Tensor:
        features = inputs.float()
        squares = features[..., self.counted].square().sum(-1, keepdim=True)
        mean = enter_split(leave_split(squares, self.tp), self.tp) / self.width
        weight = self.weight if self.shared is None else self.shared.track(self.weight)
        return (weight * (features * torch.rsqrt(mean + self.eps))).to(inputs.dtype)
