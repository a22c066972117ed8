"""How much memory a micro-batch's activations take, and so how many tokens it may have and when it is recomputed."""

from dataclasses import dataclass

import torch

from syncline.config.trainer import TrainerConfig
from syncline.models.general.sizes import activations_per_token
from syncline.models.paths import outline
from syncline.models.sizes import all_blocks, head_split, layer_size
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Axis

_CPU_ACTIVATION_BYTES = 2**30  # a CPU gains no speed from larger micro-batches
_ACTIVATION_SHARE = 0.5  # the rest is for a held prefix, temporaries and the allocator's gaps
_AUTO_TOKENS = (512, 16384)  # on each cp rank


@dataclass(frozen=True)
class TokenSize:
    """The numbers that a token leaves on one tp rank for the backward pass."""

    layers: int  # in all layers
    inputs: int  # in all layers, if they are to be recomputed
    layer: int  # in one
    keys: int = 0  # all layers' keys and values, which are among `layers`
    layer_keys: int = 0
    key_copies: int = 1  # the query heads that share a KV head

    def kept(self, recompute: bool) -> int:
        return self.inputs + self.layer if recompute else self.layers


def token_size(spec: ModelSpec, tp: int) -> TokenSize:
    if spec.general:
        return TokenSize(*activations_per_token(outline(spec)))
    config, axis, keys, copies = spec.config, Axis(tuple(range(tp)), 0), [0], 1
    for _, block, module in all_blocks(config):
        if block.kind in ("attention", "latent"):
            width = module.head_dim if block.kind == "attention" else module.qk_head_dim
            heads = head_split(block, module, config, axis)
            keys.append(2 * len(heads.kv) * width)
            copies = max(copies, heads.kernel_group)
    size, layers = layer_size(config), config.num_hidden_layers
    layer = round(size.whole + size.split / tp)
    return TokenSize(layers * layer, layers * config.hidden_size, layer, sum(keys), max(keys), copies)


def token_budget(
    size: TokenSize, config: TrainerConfig, dtype: torch.dtype, spare_gpu_bytes: int | None
) -> int:
    """Of a micro-batch, over all its cp ranks. `spare_gpu_bytes` is what the models leave of a GPU, or None on a
    CPU. A pipeline rank has 1/pp of the layers and about pp micro-batches in flight, so pp doesn't come into it."""
    if config.micro_batch_tokens != "auto":
        return config.micro_batch_tokens
    room = _CPU_ACTIVATION_BYTES if spare_gpu_bytes is None else int(spare_gpu_bytes * _ACTIVATION_SHARE)
    tokens = room // (dtype.itemsize * size.kept(config.activation_checkpointing is True))
    return config.cp * min(max(tokens, _AUTO_TOKENS[0]), _AUTO_TOKENS[1])


def kept_tokens(size: TokenSize, config: TrainerConfig, dtype: torch.dtype, spare_bytes: int) -> int:
    """How many tokens' activations fit in what the models leave of the cp ranks' memory, with none recomputed."""
    return config.cp * max(0, int(spare_bytes * _ACTIVATION_SHARE) // (dtype.itemsize * size.layers))


def recomputes(config: TrainerConfig, tokens: int, kept: int) -> bool:
    """Whether a pass over that many tokens keeps only its layers' inputs, where `kept` tokens' activations fit."""
    return tokens > kept if config.activation_checkpointing == "auto" else config.activation_checkpointing


def prefix_key_bytes(size: TokenSize, dtype: torch.dtype) -> int:
    """For a token of a held prefix: keys and values, their float32 gradients, and a copy of them for a micro-batch's
    backward pass."""
    return size.keys * (2 * dtype.itemsize + 4)


def longest_prefix(size: TokenSize, config: TrainerConfig, dtype: torch.dtype, spare_bytes: int) -> int:
    """The most tokens of a prefix that fit there while its micro-batches run."""
    # Where nothing is recomputed, a micro-batch that repeated the prefix would keep all of its activations too.
    token_bytes = dtype.itemsize * size.kept(recompute=True) + prefix_key_bytes(size, dtype)
    return config.cp * (int(spare_bytes * _ACTIVATION_SHARE) // token_bytes)
