"""Estimates a model's activations from the shapes of its weights, as its layers could be of any kind."""

from torch import nn

from syncline.models.general.build import chunked_scans
from syncline.models.general.decoder import GeneralDecoder

_KEPT_PER_FEATURE = 2  # norms and activation functions keep about as much again as the products do
_KEPT_PER_STATE = 4  # by a state-space scan in plain torch


def activations_per_token(decoder: GeneralDecoder) -> tuple[int, int, int]:
    """The numbers kept for the backward pass: by all layers, as their inputs, and by the largest layer."""
    config = decoder.spec.config
    chosen = getattr(config, "num_experts_per_tok", None)
    layers = [_of_layer(each, chosen if isinstance(chosen, int) else 2) for each in decoder.layers]
    layers = layers or [_of_layer(decoder.model, 2)]
    return sum(layers), len(layers) * getattr(config, "hidden_size", 0), max(layers)


def _of_layer(layer: nn.Module, experts_per_token: int) -> int:
    total = 1
    for scan in chunked_scans(layer):
        total += _KEPT_PER_STATE * scan.num_heads * (scan.chunk_size + scan.ssm_state_size + scan.head_dim)
    for name, weight in layer.named_parameters():
        if name.endswith("A_log"):
            total += _KEPT_PER_STATE * weight.numel()
        elif weight.ndim > 1 and ".lora_" not in name:
            copies = experts_per_token if weight.ndim == 3 and "expert" in name else 1
            total += _KEPT_PER_FEATURE * copies * sum(weight.shape[-2:])
    return total
