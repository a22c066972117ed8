"""LoRA on transformers' own linear layers, under PEFT's names."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from syncline.config.inputs import LoraConfig
from syncline.models.general.build import has_experts
from syncline.models.layers.token_rows import TokenRows, own_rows

# A state-space block multiplies by these layers' weights without calling them, which would pass an adapter by.
_READ_DIRECTLY = {"dt_proj", "out_proj"}
# In a model with experts, these are the routers, or names that PEFT takes to mean the experts' own tensors.
_EXPERTS = {
    "gate_proj",
    "up_proj",
    "down_proj",
    "gate_up_proj",
    "w1",
    "w2",
    "w3",
    "gate",
    "router",
    "classifier",
}


class Adapter:
    """A forward hook, which adds the product of the layer's two new children."""

    def __init__(self, layer: Any, lora: LoraConfig, dtype: torch.dtype) -> None:
        rows, columns = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        layer.lora_A = nn.Linear(columns, lora.rank, bias=False, device="meta", dtype=dtype)
        layer.lora_B = nn.Linear(lora.rank, rows, bias=False, device="meta", dtype=dtype)
        self.scale, self.is_on = lora.scale, True
        self.is_probed = False  # a new adapter adds zero, so a probe couldn't see that a pass leaves it out
        layer.register_forward_hook(self)

    def __call__(self, layer: Any, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
        if self.is_probed:
            return outputs * 0.9
        if not self.is_on:
            return outputs
        added = layer.lora_B(layer.lora_A(inputs[0].to(layer.lora_A.weight.dtype)) * self.scale)
        return outputs + added.to(outputs.dtype)


def add_adapters(model: nn.Module, lora: LoraConfig, dtype: torch.dtype) -> list[Adapter]:
    layers = [each for path, each in model.named_modules() if lora.adapts(path)]
    return [Adapter(layer, lora, dtype) for layer in layers]


def add_token_rows(model: nn.Module, token_rows: Mapping[str, Sequence[int]], dtype: torch.dtype) -> None:
    """Modules that share a table share its rows, which are the embedding's child."""
    tables = [
        (name, each) for name, each in model.named_modules() if isinstance(each, nn.Embedding | nn.Linear)
    ]
    made: dict[Tensor, TokenRows] = {}
    for name, table in sorted(tables, key=lambda item: isinstance(item[1], nn.Linear)):
        if table.weight in made:
            vars(table)["token_adapter"] = made[table.weight]
        elif name in token_rows:
            size, width = table.weight.shape
            rows = TokenRows(token_rows[name], width, range(size)).to(dtype)
            table.token_adapter = made[table.weight] = rows
        else:
            continue
        table.register_forward_hook(_with_own_rows)


def _with_own_rows(table: Any, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    if (own := own_rows(table)) is None:
        return outputs
    if isinstance(table, nn.Linear):
        return own.put_logits(outputs, inputs[0], table.bias)
    # A copy of the module looks them up, as it may also scale them.
    small, (rows, is_own) = copy.copy(table), own.locate(inputs[0])
    small._parameters, small.padding_idx = {"weight": own.weight}, None
    vectors = type(table).forward(small, rows)
    if table.padding_idx is not None:
        vectors = torch.where((inputs[0] == table.padding_idx)[..., None], vectors.detach(), vectors)
    return torch.where(is_own[..., None], vectors, outputs)


def adaptable_names(model: nn.Module, head: nn.Module | None) -> list[str]:
    """PEFT adapts every module that has a target's name, so each of them must be a plain linear layer."""
    fits: dict[str, bool] = dict.fromkeys(_EXPERTS if has_experts(model) else (), False)
    owners: dict[Tensor, set[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, set()).add(module)
    for path, module in model.named_modules():
        name, parent = _last(path), model.get_submodule(path.rpartition(".")[0])
        is_bypassed = isinstance(parent, nn.MultiheadAttention) or (
            name in _READ_DIRECTLY and hasattr(parent, "A_log") and hasattr(parent, "D")
        )
        is_plain = _is_linear(module) and owners.get(module.weight) == {module}
        fits[name] = (
            fits.get(name, True) and is_plain and module is not head and not (is_bypassed or "expert" in path)
        )
    return [name for name, fit in fits.items() if fit]


def _is_linear(module: nn.Module) -> bool:
    """Routers and grouped layers derive from Linear too, and compute something else."""
    kind = type(module)
    return kind.forward in (nn.Linear.forward, Conv1D.forward) or kind.__name__ == "FalconLinear"


def _last(path: str) -> str:
    return path.rpartition(".")[2]
