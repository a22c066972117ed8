"""One rank's experts of a mixture-of-experts layer. The router stays transformers' own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from syncline.models.layers.blocks import Mixture
from syncline.models.layers.grouped import Groups, grouped_product, in_one_call
from syncline.models.layers.linear import WeightGradients
from syncline.models.layers.placement import Placement, parameter_shape, sliced
from syncline.parallel.expert import Dispatch
from syncline.parallel.mesh import Mesh
from syncline.parallel.tensor import enter_split, leave_split
from syncline.shards.box import Box, ShardSpec


class Experts(nn.Module):
    """This ep rank's experts, each cut over tp as an MLP is. Every ep and tp rank must call it.

    The experts' matrices lie end to end along the rows, so that FSDP cuts evenly however few they are.
    `name` is the block's in the files.
    """

    PARTS: tuple[str, ...] = ("gate_up_proj", "down_proj", "act_fn")  # of transformers' module
    gate_up_proj: Tensor
    down_proj: Tensor

    def __init__(
        self,
        original: Any,
        name: str,
        mixture: Mixture,
        mesh: Mesh,
        dtype: torch.dtype,
        gradients: WeightGradients,
    ) -> None:
        super().__init__()
        self.name, self.mesh, self.dtype, self.gradients = name, mesh, dtype, gradients
        self.total, self.held = len(original.down_proj), mesh.ep.share(len(original.down_proj))
        self.activation = self._activation(original)
        self.placements = self._place(original, mixture)  # by parameter
        for path, places in self.placements.items():
            setattr(self, path, nn.Parameter(torch.empty(parameter_shape(places), device="meta")))

    def _activation(self, original: Any) -> Callable[[Tensor], Tensor]:
        return original.act_fn

    def _place(self, original: Any, mixture: Mixture) -> dict[str, list[Placement]]:
        """The files hold each matrix of each expert as a tensor of its own."""
        (gate, up, down), (_, width, inner) = mixture.matrices, original.down_proj.shape
        features = self.mesh.tp.share(inner)

        def place(expert: int, matrix: str, shape: tuple[int, int], dim: int) -> Placement:
            name = f"{self.name}.{expert}.{matrix}.weight"
            return replace(sliced(name, shape, dim, features, features), is_expert=True)

        return {
            "gate_up_proj": [place(e, matrix, (inner, width), 0) for e in self.held for matrix in (gate, up)],
            "down_proj": [place(e, down, (width, inner), 1) for e in self.held],
        }

    def _in_stack(self, original: Any, path: str, dim: int, span: range) -> Placement:
        """The held experts' `span` along `dim` of a tensor that has all experts."""
        shape = tuple(getattr(original, path).shape)
        box = Box.whole(shape).along(0, self.held).along(dim, span)
        return Placement(ShardSpec(f"{self.name}.{path}", shape, box), box, False, True, len(shape) == 3)

    def _compute(self, rows: Tensor, groups: Groups) -> Tensor:
        gate, up = grouped_product(rows, self.gate_up_proj, groups, self.gradients).chunk(2, dim=1)
        return grouped_product(self.activation(gate) * up, self.down_proj, groups, self.gradients)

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
        rows = dispatch.send(hidden.index_select(0, order // chosen.shape[1]))
        rows = self._compute(rows, Groups(dispatch.counts))
        places = order.argsort().view_as(chosen)
        return leave_split(_weighted_sum(dispatch.bring_back(rows), places, weights), tp)


class StackedExperts(Experts):
    """The files hold [experts, rows, columns], with the gate's rows before up's."""

    gate_proj: Tensor
    up_proj: Tensor

    def _place(self, original: Any, mixture: Mixture) -> dict[str, list[Placement]]:
        inner = original.down_proj.shape[2]
        features = self.mesh.tp.share(inner)
        ups = range(inner + features.start, inner + features.stop)
        return {
            "gate_proj": [self._in_stack(original, "gate_up_proj", 1, features)],
            "up_proj": [self._in_stack(original, "gate_up_proj", 1, ups)],
            "down_proj": [self._in_stack(original, "down_proj", 2, features)],
        }

    def _compute(self, rows: Tensor, groups: Groups) -> Tensor:
        gate, up = (
            grouped_product(rows, each, groups, self.gradients) for each in (self.gate_proj, self.up_proj)
        )
        return grouped_product(self.activation(gate) * up, self.down_proj, groups, self.gradients)


class ClampedExperts(Experts):
    """gpt-oss's: [experts, in, out] with biases, the gate in even columns and up in odd ones."""

    PARTS = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")
    gate_up_proj_bias: Tensor
    down_proj_bias: Tensor

    def _activation(self, original: Any) -> Callable[[Tensor], Tensor]:
        return original._apply_gate

    def _place(self, original: Any, mixture: Mixture) -> dict[str, list[Placement]]:
        _, inner, width = original.down_proj.shape
        features = self.mesh.tp.share(inner)
        pairs = range(2 * features.start, 2 * features.stop)
        bias = self._in_stack(original, "down_proj_bias", 1, range(width))
        owned = bias.owned if self.mesh.tp.index == 0 else bias.owned.along(1, range(0))
        return {
            "gate_up_proj": [self._in_stack(original, "gate_up_proj", 2, pairs)],
            "gate_up_proj_bias": [self._in_stack(original, "gate_up_proj_bias", 1, pairs)],
            "down_proj": [self._in_stack(original, "down_proj", 1, features)],
            "down_proj_bias": [replace(bias, owned=owned, partial_gradient=True)],
        }

    def _compute(self, rows: Tensor, groups: Groups) -> Tensor:
        experts = torch.repeat_interleave(groups.counts, output_size=len(rows))

        def linear(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            # Through float32, so that an expert's gradient is summed over its rows in float32.
            biases = bias.float().index_select(0, experts).to(self.dtype)
            return grouped_product(rows, weight, groups, self.gradients, transposed=True) + biases

        rows = self.activation(linear(rows, self.gate_up_proj, self.gate_up_proj_bias))
        # The tp ranks' results are summed, so only the first adds the bias.
        return linear(rows, self.down_proj, self.down_proj_bias * (self.mesh.tp.index == 0))


EXPERTS: dict[str, type[Experts]] = {"apart": Experts, "stacked": StackedExperts, "clamped": ClampedExperts}


def _weighted_sum(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """For each token, the sum of rows[places] * weights. Both are [tokens, k]."""
    if rows.dtype == weights.dtype == torch.float32:  # one pass, with no copy of the rows
        return F.embedding_bag(places, rows, mode="sum", per_sample_weights=weights)
    chosen = rows.index_select(0, places.flatten()).unflatten(0, places.shape)
    return (chosen * weights[..., None]).sum(1).to(rows.dtype)
