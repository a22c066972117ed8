"""Watches the routers during a pass. In the trainer's it replays the sampler's choices, counts those that are used, and
adds the balance loss's gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from syncline.parallel.device import upload


class Watcher(Protocol):
    def route(
        self, layer: int, router: Any, logits: Tensor, weights: Tensor, chosen: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Takes a router's results, and gives the weights and the experts to go on with, both [tokens, k]."""


def _softmax(router: Any, logits: Tensor, chosen: Tensor) -> Tensor:
    if getattr(router, "norm_topk_prob", True):
        return logits.float().gather(1, chosen).softmax(1)
    return logits.float().softmax(1).gather(1, chosen)


def _sigmoid(router: Any, logits: Tensor, chosen: Tensor) -> Tensor:
    scores = logits.gather(1, chosen).sigmoid()
    return router.routed_scaling_factor * (_normalised(scores) if router.norm_topk_prob else scores)


def _scaled(router: Any, probabilities: Tensor, chosen: Tensor) -> Tensor:
    return _normalised(probabilities.gather(1, chosen)) * router.per_expert_scale[chosen]


def _normalised(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + 1e-20)


# By `Mixture.weighting`: the weights that a router would give to these experts, from its first result.
Weighting = Callable[[Any, Tensor, Tensor], Tensor]
WEIGHTINGS: dict[str, Weighting] = {"softmax": _softmax, "sigmoid": _sigmoid, "scaled": _scaled}


class Replayed(NamedTuple):
    """The sampler's choices for a pass's tokens."""

    # [tokens, layers, k]. A step's would be large for a device, so a layer's go up at a time.
    experts: np.ndarray
    is_known: Tensor  # [tokens]. The others go where the router sends them
    layers: Sequence[int]
    weighting: Weighting


class Routing:
    """What the routers did with one micro-batch."""

    def __init__(self, copies: Tensor, prices: Tensor | None, replayed: Replayed | None = None) -> None:
        self.copies = copies  # [tokens] how many samples each packed token stands for
        self.prices = prices  # [experts] what a token adds to the loss per unit of probability on each
        self.replayed = replayed
        # By layer. Recomputing a layer only writes the same again.
        self.sums: dict[int, Tensor] = {}  # [2, experts]: tokens, and probability
        self.overruled: dict[int, Tensor] = {}  # [2]: replayed tokens that it would send elsewhere, and all

    def route(
        self, layer: int, router: Any, logits: Tensor, weights: Tensor, chosen: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.replayed:
            experts, is_known, layers, weighting = self.replayed
            given = upload(experts[:, layers.index(layer)].astype(np.int64), chosen.device)
            own, chosen = chosen, torch.where(is_known[:, None], given, chosen)
            weights = weighting(router, logits, chosen).to(weights.dtype)
            differs = (own.sort().values != chosen.sort().values).any(1)
            self.overruled[layer] = (torch.stack([differs, is_known]) * self.copies).sum(1)
        mass = (logits.float().softmax(-1) * self.copies[:, None]).sum(0)
        copies = self.copies.repeat_interleave(chosen.shape[1])
        counts = copies.new_zeros(len(mass)).index_add_(0, chosen.flatten(), copies)
        self.sums[layer] = torch.stack([counts.double(), mass.detach().double()])
        return weights if self.prices is None else _AddLoss.apply(weights, mass @ self.prices), chosen


class RouterWatch:
    """Takes the `routing` argument of a layer's call to its router, which transformers passes nothing to."""

    def __init__(self, index: int, layer: nn.Module, router: nn.Module) -> None:
        self._index = index
        self._routing: Watcher | None = None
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
        return outputs[0], *self._routing.route(self._index, router, *outputs)


class _AddLoss(torch.autograd.Function):
    """A backward pass through `carrier` also minimises `loss`, so no stage has to send it to the last."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, loss: Tensor) -> Tensor:
        return carrier

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)
