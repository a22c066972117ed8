"""Watches the routers during a trainer's pass: counts their choices, and adds the balance loss's gradient."""

from typing import Any

import torch
from torch import Tensor, nn


class Routing:
    """What the routers did with one micro-batch."""

    def __init__(self, copies: Tensor, prices: Tensor | None) -> None:
        self.copies = copies  # [tokens] how many samples each packed token stands for
        self.prices = prices  # [experts] what a token adds to the loss per unit of probability on each
        # By layer, [2, experts]: tokens, and probability. Recomputing a layer only writes the same again.
        self.sums: dict[int, Tensor] = {}

    def record(self, layer: int, logits: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Takes a router's results, and gives back `weights`."""
        mass = (logits.float().softmax(-1) * self.copies[:, None]).sum(0)
        copies = self.copies.repeat_interleave(chosen.shape[1])
        counts = copies.new_zeros(len(mass)).index_add_(0, chosen.flatten(), copies)
        self.sums[layer] = torch.stack([counts.double(), mass.detach().double()])
        return weights if self.prices is None else _AddLoss.apply(weights, mass @ self.prices)


class RouterWatch:
    """Takes the `routing` argument of a layer's call to its router, which transformers passes nothing to."""

    def __init__(self, index: int, layer: nn.Module, router: nn.Module) -> None:
        self._index = index
        self._routing: Routing | None = None
        layer.register_forward_pre_hook(self._before_layer, with_kwargs=True)
        if hasattr(router, "weight"):
            router.register_forward_pre_hook(self._before_router)
        router.register_forward_hook(self._after_router)

    def _before_layer(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._routing = kwargs["routing"]

    def _before_router(self, router: Any, args: tuple[Tensor]) -> Tensor:
        return args[0].to(router.weight.dtype)  # a master weight is float32

    def _after_router(self, router: nn.Module, args: Any, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if self._routing is None:
            return outputs
        logits, weights, chosen = outputs
        return logits, self._routing.record(self._index, logits, weights, chosen), chosen


class _AddLoss(torch.autograd.Function):
    """A backward pass through `carrier` also minimises `loss`, so no stage has to send it to the last."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor) -> Tensor:
        return carrier

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)
