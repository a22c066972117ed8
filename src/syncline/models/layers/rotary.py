"""Rotary position embeddings in one step, where transformers takes five and its backward pass ten."""

import inspect
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from syncline import kernels

_ROTATION_NAME = "apply_rotary_pos_emb"


class RotaryTables:
    """Runs transformers' own module. It stays out of the module tree, where allocation would wipe its buffers."""

    def __init__(self, model: Any) -> None:
        self._config, self._module = model.config, type(model.rotary_emb)(model.config)

    def __call__(self, like: Tensor, positions: Tensor, layers: Sequence[int]) -> list[Any]:
        """Cosines and sines for each of `layers`. Some families have a table for each type of layer."""
        module, positions = self._module.to(like.device), positions.unsqueeze(-2)
        if not hasattr(module, "layer_types"):
            return [module(like, positions)] * len(layers)
        kinds = [self._config.layer_types[index] for index in layers]
        tables = {kind: module(like, positions, kind) for kind in set(kinds)}
        return [tables[kind] for kind in kinds]

    @property
    def waits_for_host(self) -> bool:
        return "dynamic" in str(self._module.rope_type)  # which may be a dict, by type of layer


def fuse_rotation(attention: nn.Module) -> None:
    """transformers' attention blocks find their rotation by a global name. This block alone gets a copy of `forward`
    that finds ours, so other models in the process are left as they are."""
    # Its decorator only renames arguments that we don't pass.
    original: Any = inspect.unwrap(type(attention).forward)
    if _ROTATION_NAME in original.__code__.co_names:
        names = original.__globals__ | {_ROTATION_NAME: rotate_both}
        forward = FunctionType(
            original.__code__, names, original.__name__, original.__defaults__, original.__closure__
        )
        attention.forward = MethodType(forward, attention)


def rotate_both(query: Tensor, key: Tensor, cosines: Tensor, sines: Tensor) -> tuple[Tensor, Tensor]:
    turn = _Rotation.apply if torch.is_grad_enabled() else rotate
    return turn(query, cosines, sines, 1), turn(key, cosines, sines, 1)


@kernels.fused("layers")
def rotate(inputs: Tensor, cosines: Tensor, sines: Tensor, direction: int) -> Tensor:
    """Feature i of a head turns with feature i + half. Features past the tables' width stay."""
    width = sines.shape[2]
    turned, outputs = inputs[..., :width], inputs[..., :width] * cosines
    (first, second), (first_out, second_out) = turned.chunk(2, 3), outputs.chunk(2, 3)
    first_out.addcmul_(second, sines[..., : width // 2], value=-direction)
    second_out.addcmul_(first, sines[..., width // 2 :], value=direction)
    outputs = outputs.to(inputs.dtype)
    return torch.cat([outputs, inputs[..., width:]], 3) if width < inputs.shape[3] else outputs


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, cosines: Tensor, sines: Tensor, direction: int) -> Tensor:
        ctx.back = cosines, sines, -direction
        return rotate(inputs, cosines, sines, direction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return rotate(grad, *ctx.back), None, None, None
