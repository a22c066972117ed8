"""What Gemma 4's layers take beside the hidden states: an input each, and earlier layers' keys and values."""

import copy
from collections import UserDict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from syncline.models.layers.linear import Embedding, Linear, WeightGradients
from syncline.models.layers.placement import Placement, replicated, sliced
from syncline.models.sizes import all_blocks, head_split
from syncline.parallel.mesh import Axis


@dataclass
class Carried:
    """Those of one forward pass."""

    inputs: Tensor | None  # [1, tokens, layers * width]
    layers: int
    keys: UserDict  # by type of layer, which write to it. FSDP would give them a copy of a plain dict

    @cached_property
    def _by_layer(self) -> Any:
        return [None] * self.layers if self.inputs is None else self.inputs.chunk(self.layers, 2)

    def arguments(self, layer: int) -> dict[str, Any]:
        return {"per_layer_input": self._by_layer[layer], "shared_kv_states": self.keys}


class LayerInputs:
    """Makes them on the first stage. They cross to later stages beside the hidden states, `width` values a token."""

    MODULES = ("embed_tokens_per_layer", "per_layer_model_projection", "per_layer_projection_norm")

    def __init__(self, original: Any, config: Any, tp: Axis, dtype: torch.dtype) -> None:
        self._original, self._tp, self._dtype, self._layers = original, tp, dtype, config.num_hidden_layers
        self._inputs_width = self._layers * (config.hidden_size_per_layer_input or 0)
        self._reused = {  # by type of layer: this rank's KV heads and their width
            module.layer_type: (len(head_split(block, module, config, tp).kv), module.head_dim)
            for _, block, module in all_blocks(config)
            if getattr(module, "is_kv_shared_layer", False)
        }
        key_widths = [heads * width for heads, width in self._reused.values() for _ in range(2)]
        self._widths = [config.hidden_size, self._inputs_width, *key_widths]
        self.width = sum(self._widths)
        if self._inputs_width:  # rounded to the compute dtype, as transformers rounds it
            self._scale = torch.tensor(original.embed_tokens_per_layer.scalar_embed_scale, dtype=dtype).item()

    def add_modules(self, model: nn.Module, gradients: WeightGradients) -> list[Placement]:
        if not self._inputs_width:
            return []
        table, projection, norm = (getattr(self._original, name) for name in self.MODULES)
        shape, rows = tuple(table.weight.shape), self._tp.share(len(table.weight))
        model.embed_tokens_per_layer = Embedding(shape[0], shape[1], table.padding_idx, self._tp)
        model.per_layer_model_projection = Linear(projection.weight.shape, False, self._dtype, gradients)
        model.per_layer_projection_norm = copy.deepcopy(norm)
        names = [f"model.{name}.weight" for name in self.MODULES]
        return [
            sliced(names[0], shape, 0, rows, rows),
            replicated(names[1], projection.weight, self._tp),
            replicated(names[2], norm.weight, self._tp),
        ]

    def start(self, model: Any, token_ids: Tensor, embedded: Tensor) -> Carried:
        if not self._inputs_width:
            return Carried(None, self._layers, UserDict())
        looked_up = model.embed_tokens_per_layer(token_ids).to(self._dtype) * self._scale
        projected = (
            model.per_layer_model_projection(embedded) * self._original.per_layer_model_projection_scale
        )
        projected = model.per_layer_projection_norm(projected.unflatten(1, (self._layers, -1))).flatten(1)
        inputs = (projected + looked_up) * self._original.per_layer_input_scale
        return Carried(inputs[None], self._layers, UserDict())

    def join(self, hidden: Tensor, carried: Carried) -> Tensor:
        """[tokens, `width`], with zeros for the keys and values that no layer has made yet."""
        parts = [hidden] if carried.inputs is None else [hidden, carried.inputs.squeeze(0)]
        for kind, shape in self._reused.items():
            made = carried.keys.get(kind) or [hidden.new_zeros((1, shape[0], len(hidden), shape[1]))] * 2
            parts += [each.squeeze(0).transpose(0, 1).flatten(1) for each in made]
        return torch.cat(parts, 1)

    def part(self, joined: Tensor) -> tuple[Tensor, Carried]:
        """Undoes `join`."""
        hidden, inputs, *rest = joined.split(self._widths, 1)
        keys: UserDict = UserDict()
        for index, (kind, shape) in enumerate(self._reused.items()):
            keys[kind] = [each.unflatten(1, shape).transpose(0, 1)[None] for each in rest[2 * index :][:2]]
        return hidden, Carried(inputs[None] if self._inputs_width else None, self._layers, keys)
