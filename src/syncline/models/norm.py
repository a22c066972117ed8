"""An RMS norm over all the heads at once (OLMo 2's, of queries and of keys), when a rank has only some."""

import torch
from torch import Tensor, nn

from syncline.models.linear import SharedRows
from syncline.parallel.mesh import Axis
from syncline.parallel.tensor import enter_split, leave_split


class SplitNorm(nn.Module):
    """Normalises features `held` of `width`. Every tp rank must call it."""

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
