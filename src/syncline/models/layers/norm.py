"""RMS norms: in one kernel, or over features of which a rank has only some."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from syncline.models.layers.linear import SharedRows
from syncline.parallel.mesh import Axis
from syncline.parallel.tensor import enter_split, leave_split


class Norm(nn.Module):
    """transformers' RMS norm as torch's own, which is one kernel on a GPU. It may have no weight."""

    def __init__(self, original: Any, from_zero: bool) -> None:
        super().__init__()
        self.weight, self.from_zero = getattr(original, "weight", None), from_zero
        self.eps = original.eps if hasattr(original, "eps") else original.variance_epsilon

    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight is None:
            return F.rms_norm(inputs, inputs.shape[-1:], None, self.eps)
        if self.from_zero:
            scale = self.weight.float() + 1
            return F.rms_norm(inputs.float(), scale.shape, scale, self.eps).to(inputs.dtype)
        return F.rms_norm(inputs, self.weight.shape, self.weight.to(inputs.dtype), self.eps)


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
