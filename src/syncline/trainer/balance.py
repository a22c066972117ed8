"""The experts' load over a whole step, and the loss that evens it out.

The loss is transformers': experts * sum over experts of (share of tokens) * (mean probability), pooled over
layers. A product of two means isn't a sum over micro-batches. But only the second has a gradient, so once a
first pass has counted the whole step's tokens, the loss is linear and any split gives the same update.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from syncline.models.decoder import Decoder
from syncline.models.layers.routing import Routing
from syncline.models.sizes import expert_count, experts_per_token


@dataclass(frozen=True)
class Load:
    """Sums over a step's tokens, both [layers with experts, experts]."""

    counts: Tensor
    mass: Tensor  # of the routers' probabilities
    experts_per_token: int

    def prices(self) -> Tensor:
        """[experts]: the balance loss's gradient with respect to one token's probabilities."""
        rows = self.counts.sum() / self.experts_per_token
        return self.counts.shape[1] * self.counts.sum(0) / rows.clamp(min=1).square()

    def balance_loss(self) -> float:
        return (self.mass.sum(0) @ self.prices()).item()

    def metrics(self) -> dict[str, float]:
        busiest = self.counts.amax(1) / self.counts.mean(1)
        return {
            "experts/busiest_load/mean": busiest.mean().item(),
            "experts/busiest_load/max": busiest.max().item(),
            "experts/idle_ratio": (self.counts == 0).double().mean().item(),
        }


def step_load(decoder: Decoder, routings: Iterable[Routing], device: torch.device) -> Load:
    """Every rank of the mesh must call this, and all get the same."""
    config, mesh = decoder.spec.config, decoder.mesh
    sums = torch.zeros(
        (config.num_hidden_layers, 2, expert_count(config)), device=device, dtype=torch.float64
    )
    if mesh.tp.index == 0:  # the others saw the same tokens
        for routing in routings:
            for layer, part in routing.sums.items():
                sums[layer] += part
    counts, mass = mesh.everyone.all_reduce(sums)[decoder.expert_layers].unbind(1)
    return Load(counts, mass, experts_per_token(config))
