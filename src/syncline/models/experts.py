"""One rank's experts of a mixture-of-experts layer. The router stays transformers' own."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from syncline.models.families import ExpertNames
from syncline.models.grouped import Groups, grouped_product, in_one_call
from syncline.models.linear import WeightGradients
from syncline.models.placement import Placement, sliced
from syncline.parallel.expert import Dispatch
from syncline.parallel.mesh import Mesh
from syncline.parallel.tensor import enter_split, leave_split


class Experts(nn.Module):
    """This ep rank's experts, each cut over tp as an MLP is. Every ep and tp rank must call it.

    The experts' matrices lie end to end along the rows, so that FSDP cuts evenly however few they are.
    """

    def __init__(self, original: Any, mesh: Mesh, dtype: torch.dtype, gradients: WeightGradients) -> None:
        super().__init__()
        self.total, self.width, self.inner = original.down_proj.shape
        self.held, self.features = mesh.ep.share(self.total), mesh.tp.share(self.inner)
        count, features = len(self.held), len(self.features)
        self.gate_up_proj = nn.Parameter(torch.empty((count * 2 * features, self.width), device="meta"))
        self.down_proj = nn.Parameter(torch.empty((count * self.width, features), device="meta"))
        self.act_fn, self.mesh, self.dtype, self.gradients = original.act_fn, mesh, dtype, gradients

    def placements(self, layer: str, names: ExpertNames) -> dict[str, list[Placement]]:
        """By parameter. The files hold each matrix of each expert as a tensor of its own."""

        def place(expert: int, matrix: str, shape: tuple[int, int], dim: int) -> Placement:
            name = f"{layer}.{names.block}.experts.{expert}.{matrix}.weight"
            return replace(sliced(name, shape, dim, self.features, self.features), is_expert=True)

        shape = (self.inner, self.width)
        return {
            "gate_up_proj": [
                place(e, matrix, shape, 0) for e in self.held for matrix in (names.gate, names.up)
            ],
            "down_proj": [place(e, names.down, (self.width, self.inner), 1) for e in self.held],
        }

    def runs_in_one_call(self) -> bool:
        rows = self.down_proj.new_empty((1, 0), dtype=self.dtype)
        return in_one_call(rows, self.down_proj.unflatten(0, (len(self.held), -1)))

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """hidden [tokens, width]; the router's chosen experts and their weights, both [tokens, k]."""
        tp, choices = self.mesh.tp, chosen.flatten()
        # The weights scale a partial sum. With their gradient summed here, the router's is whole on each rank.
        hidden, weights = enter_split(hidden.to(self.dtype), tp), enter_split(weights, tp)
        order = choices.argsort(stable=True)
        counts = choices.new_zeros(self.total).index_add_(0, choices, torch.ones_like(choices))
        dispatch = Dispatch(counts, self.mesh.ep)
        groups = Groups(dispatch.counts)
        rows = dispatch.send(hidden.index_select(0, order // chosen.shape[1]))
        gate, up = grouped_product(rows, self.gate_up_proj, groups, self.gradients).chunk(2, dim=1)
        rows = grouped_product(self.act_fn(gate) * up, self.down_proj, groups, self.gradients)
        places = order.argsort().view_as(chosen)
        return leave_split(_weighted_sum(dispatch.bring_back(rows), places, weights), tp)


def _weighted_sum(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """For each token, the sum of rows[places] * weights. Both are [tokens, k]."""
    if rows.dtype == weights.dtype == torch.float32:  # one pass, with no copy of the rows
        return F.embedding_bag(places, rows, mode="sum", per_sample_weights=weights)
    chosen = rows.index_select(0, places.flatten()).unflatten(0, places.shape)
    return (chosen * weights[..., None]).sum(1).to(rows.dtype)
