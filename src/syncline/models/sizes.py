"""What a tuned model's layers cost, keep and cache, read off transformers' model without its weights."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from syncline.models.families import FAMILIES
from syncline.models.layers.blocks import Block
from syncline.models.layers.mlp import is_swiglu
from syncline.models.layers.norm import is_norm
from syncline.models.skeleton import skeleton
from syncline.parallel.mesh import Axis
from syncline.parallel.tensor import HeadSplit

# How many times over a block keeps its convolution's channels for the backward pass, beyond its linear layers'.
_KEPT_CHANNELS = {"delta": 4, "convolution": 1}


def head_split(block: Block, module: Any, config: Any, tp: Axis) -> HeadSplit:
    if block.kind == "delta":
        return HeadSplit(module.num_v_heads, module.num_k_heads, tp.size, tp.index)
    heads = config.num_attention_heads
    return HeadSplit(heads, heads // getattr(module, "num_key_value_groups", 1), tp.size, tp.index)


def all_blocks(config: Any) -> Iterator[tuple[int, Block, Any]]:
    """Each block's layer, description and module."""
    for index, layer in enumerate(skeleton(config).model.layers):
        for _, block, module in FAMILIES[config.model_type].blocks_of(layer):
            yield index, block, module


def _experts(config: Any) -> dict[int, Any]:
    if (family := FAMILIES.get(config.model_type)) is None or family.mixture is None:
        return {}
    found = enumerate(map(family.experts_of, skeleton(config).model.layers))
    return {index: experts for index, experts in found if experts is not None}


def expert_layers(config: Any) -> list[int]:
    return list(_experts(config))


def expert_count(config: Any) -> int:
    return max((len(experts.down_proj) for experts in _experts(config).values()), default=0)


def experts_per_token(config: Any) -> int:
    mixture = FAMILIES[config.model_type].mixture if _experts(config) else None
    return getattr(config, mixture.per_token) if mixture else 0


def layer_kinds(config: Any) -> list[int]:
    """For each layer, the first that has the same tensors."""
    layers = skeleton(config).model.layers
    kinds = [[(name, each.shape) for name, each in layer.named_parameters()] for layer in layers]
    return [kinds.index(kind) for kind in kinds]


@dataclass
class LayerSize:
    """The mean over a model's layers, for one token."""

    weights: float = 0  # that it is multiplied by
    whole: float = 0  # values that every tp rank keeps for the backward pass
    split: float = 0  # and those that the ranks share out


def layer_size(config: Any) -> LayerSize:
    width, share, chosen = config.hidden_size, 1 / config.num_hidden_layers, experts_per_token(config)
    norms = sum(is_norm(each) for layer in skeleton(config).model.layers for each in layer.children())
    size = LayerSize(whole=(share * norms + 2) * width)  # the inputs of each norm, and of the two blocks
    for _, block, module in all_blocks(config):
        # A step between two products keeps its input too, unless it is fused with the next.
        outputs = 2 if block.kind == "attention" and any(map(is_norm, module.children())) else 1
        is_fused = block.kind == "mlp" and block.fused and is_swiglu(module)
        inputs = 1 if is_fused or block.kind == "attention" else 2
        # `Joined` copies the last part.
        inputs += block.kind == "mlp" and len(block.fused) > 1 and not is_fused
        for name, cut in block.parts.items():
            if isinstance(part := getattr(module, name, None), nn.Linear):
                size.weights += share * part.weight.numel()
                size.split += share * (inputs * part.in_features if cut.dim else outputs * part.out_features)
            elif isinstance(part, nn.Conv1d):
                size.split += share * _KEPT_CHANNELS[block.kind] * part.out_channels
    for experts in _experts(config).values():
        features = chosen * experts.down_proj[0].numel() // width
        size.weights += share * 3 * features * width
        size.split += share * (7 if hasattr(experts, "limit") else 4) * features  # gpt-oss clamps them
        size.whole += share * 2 * chosen * width  # each chosen expert's input and output
    return size


def key_sources(config: Any) -> dict[int, int]:
    """For each layer with attention, the layer that makes its keys and values. Gemma 4's last ones reuse others'."""
    sources, latest = {}, {}
    for index, block, module in all_blocks(config):
        if block.kind in ("attention", "latent"):
            if not getattr(module, "is_kv_shared_layer", False):
                latest[getattr(module, "layer_type", None)] = index
            sources[index] = latest[getattr(module, "layer_type", None)]
    return sources


@dataclass
class CacheShapes:
    """What a sampler's rank holds, by layer."""

    # For each token: heads and width of keys and of values, or with latent attention of the latents alone.
    keys: dict[int, tuple[int, int]] = field(default_factory=dict)
    # For each sequence, in float32: a convolution's last inputs, and a DeltaNet's state.
    tails: dict[int, tuple[int, ...]] = field(default_factory=dict)
    states: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def token_bytes(self, dtype: torch.dtype) -> int:
        return dtype.itemsize * sum(map(math.prod, self.keys.values()))

    @property
    def sequence_bytes(self) -> int:
        return 4 * sum(map(math.prod, [*self.tails.values(), *self.states.values()]))


def cache_shapes(config: Any, tp: Axis, layers: Iterable[int]) -> CacheShapes:
    shapes, sources, held = CacheShapes(), key_sources(config), set(layers)
    for index, block, module in (each for each in all_blocks(config) if each[0] in held):
        heads = head_split(block, module, config, tp)
        if block.kind == "attention":
            shapes.keys[sources[index]] = 2 * len(heads.kv), module.head_dim
        elif block.kind == "latent":
            shapes.keys[index] = 1, module.kv_lora_rank + module.qk_rope_head_dim
        elif block.kind == "convolution":
            shapes.tails[index] = module.conv.kernel_size[0] - 1, len(tp.share(module.conv.out_channels))
        elif block.kind == "delta":
            channels = 2 * len(heads.kv) * module.head_k_dim + len(heads.queries) * module.head_v_dim
            shapes.tails[index] = module.conv1d.kernel_size[0] - 1, channels
            shapes.states[index] = len(heads.queries), module.head_k_dim, module.head_v_dim
    return shapes
