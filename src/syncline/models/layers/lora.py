"""LoRA: a frozen linear layer, plus the product of two thin ones that train."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from syncline.config.inputs import LoraConfig
from syncline.models.layers.linear import Linear
from syncline.models.layers.placement import Placement, replicated, sliced
from syncline.models.layers.token_rows import TokenRows
from syncline.parallel.mesh import Axis


class Adapted(Linear):
    """Over tp, the factor on the side that is cut is cut alike, and every rank has the whole of the other."""

    def __init__(self, lora: LoraConfig, *arguments: Any) -> None:
        super().__init__(*arguments)
        rows, columns = self.weight.shape
        # PEFT's names for them
        self.lora_A = Linear((lora.rank, columns), False, self.dtype, self.gradients)
        self.lora_B = Linear((rows, lora.rank), False, self.dtype, self.gradients, shared=self.shared)
        self.scale, self.is_on = lora.scale, True

    def multiply(self, rows: Tensor) -> Tensor:
        outputs = super().multiply(rows)
        return outputs + self._update(rows) if self.is_on else outputs

    def adapt(self, outputs: Tensor, start: int, rows: Tensor) -> None:
        if self.is_on:
            outputs.narrow(1, start, len(self.weight)).add_(self._update(rows))

    def _update(self, rows: Tensor) -> Tensor:
        return self.lora_B.multiply(self.lora_A.multiply(rows) * self.scale)

    def matrix(self) -> Tensor:
        base = super().matrix()
        return (
            base.addmm(self.lora_B.matrix(), self.lora_A.matrix(), alpha=self.scale) if self.is_on else base
        )


def adapter_placements(
    name: str, shape: tuple[int, ...], rank: int, dim: int, spans: Sequence[tuple[range, range]], tp: Axis
) -> dict[str, list[Placement]]:
    """For the layer `name`, whose whole weight has `shape` and is cut along `dim` into `spans`."""
    factors = [(f"{name}.lora_B.weight", (shape[0], rank)), (f"{name}.lora_A.weight", (rank, shape[1]))]
    (cut, cut_shape), (whole, whole_shape) = factors[dim], factors[1 - dim]
    # A rank uses the whole factor for its own slice only, so it has a part of that factor's gradient.
    return {
        cut: [sliced(cut, cut_shape, dim, *span) for span in spans],
        whole: [replicated(whole, torch.empty(whole_shape, device="meta"), tp, partial_gradient=True)],
    }


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model is its base."""
    layers = [module for module in model.modules() if isinstance(module, Adapted | TokenRows)]
    layers += getattr(model, "adapters", [])  # on the general path
    layers += filter(None, [getattr(model, "sight", None)])
    for layer in layers:
        layer.is_on = False
    try:
        yield
    finally:
        for layer in layers:
            layer.is_on = True
