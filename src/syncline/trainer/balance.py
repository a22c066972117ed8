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
    overruled: Tensor  # [2] replayed choices that the routers would have made otherwise, and all replayed

    def prices(self) -> Tensor:
        """[experts]: the balance loss's gradient with respect to one token's probabilities."""
        rows = self.counts.sum() / self.experts_per_token
        return self.counts.shape[1] * self.counts.sum(0) / rows.clamp(min=1).square()

    def balance_loss(self) -> float:
        return (self.mass.sum(0) @ self.prices()).item()

    def metrics(self) -> dict[str, float]:
        busiest = self.counts.amax(1) / self.counts.mean(1)
        differing, replayed = self.overruled.tolist()
        return ({"experts/replay_mismatch_ratio": differing / replayed} if replayed else {}) | {
            "experts/busiest_load/mean": busiest.mean().item(),
            "experts/busiest_load/max": busiest.max().item(),
            "experts/idle_ratio": (self.counts == 0).double().mean().item(),
        }


def step_load(decoder: Decoder, routings: Iterable[Routing], device: torch.device) -> Load:
    """Every rank of the mesh must call this, and all get the same."""
    config, mesh = decoder.spec.config, decoder.mesh
    whole = torch.zeros(
        (config.num_hidden_layers, 2, expert_count(config) + 1), device=device, dtype=torch.float64
    )
    sums, overruled = whole[..., :-1], whole[..., -1]
    if mesh.tp.index == 0:  # the others saw the same tokens
        for routing in routings:
            for layer, part in routing.sums.items():
                sums[layer] += part
            for layer, part in routing.overruled.items():
                overruled[layer] += part
    whole = mesh.everyone.all_reduce(whole)[decoder.expert_layers]
    return Load(whole[:, 0, :-1], whole[:, 1, :-1], experts_per_token(config), whole[..., -1].sum(0))
