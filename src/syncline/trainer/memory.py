"""How much memory a micro-batch's activations take, and so how many tokens it may have."""

import torch

from syncline.config.trainer import TrainerConfig
from syncline.models.general.sizes import activations_per_token
from syncline.models.paths import outline
from syncline.models.sizes import layer_size
from syncline.models.spec import ModelSpec

_CPU_ACTIVATION_BYTES = 2**30  # a CPU gains no speed from larger micro-batches
_ACTIVATION_SHARE = 0.5  # the rest is for logits, temporaries and the allocator's gaps
_AUTO_TOKENS = (512, 16384)


def activation_bytes_per_token(spec: ModelSpec, tp: int, dtype: torch.dtype, recompute: bool) -> int:
    """What all layers keep for the backward pass, on one tp rank."""
    if spec.general:
        return dtype.itemsize * activations_per_token(outline(spec), recompute)
    config = spec.config
    size = layer_size(config)
    layer = round(size.whole + size.split / tp)
    layers = config.num_hidden_layers
    return dtype.itemsize * (layer + layers * config.hidden_size if recompute else layers * layer)


def token_budget(
    spec: ModelSpec, config: TrainerConfig, dtype: torch.dtype, spare_gpu_bytes: int | None
) -> int:
    """`spare_gpu_bytes` is what the models leave of a GPU, or None on a CPU. A pipeline rank has 1/pp of the
    layers and about pp micro-batches in flight, so pp doesn't come into it."""
    if config.micro_batch_tokens != "auto":
        return config.micro_batch_tokens
    room = _CPU_ACTIVATION_BYTES if spare_gpu_bytes is None else int(spare_gpu_bytes * _ACTIVATION_SHARE)
    tokens = room // activation_bytes_per_token(
        spec, config.tp, dtype, config.activation_checkpointing is True
    )
    return min(max(tokens, _AUTO_TOKENS[0]), _AUTO_TOKENS[1])


def kept_tokens(spec: ModelSpec, config: TrainerConfig, dtype: torch.dtype, spare_bytes: int) -> int:
    """How many tokens' activations fit in what the models leave of a rank's memory, with none recomputed."""
    if config.micro_batch_tokens != "auto":
        return config.micro_batch_tokens
    return int(spare_bytes * _ACTIVATION_SHARE) // activation_bytes_per_token(spec, config.tp, dtype, False)
