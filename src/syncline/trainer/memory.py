"""How much memory a micro-batch's activations take, and so how many tokens it may have."""

import torch

from syncline.config.trainer import TrainerConfig
from syncline.models.general.sizes import activations_per_token
from syncline.models.paths import outline
from syncline.models.sizes import all_blocks, head_split, layer_size
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Axis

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
    """How many tokens' activations fit in what the models leave of a rank's memory, with none recomputed.
    0 leaves it to the token budget."""
    # GPipe holds every micro-batch at once, and a general model's attention may grow with the square.
    if config.micro_batch_tokens != "auto" or config.pipeline.schedule == "gpipe" or spec.general:
        return 0
    return int(spare_bytes * _ACTIVATION_SHARE) // activation_bytes_per_token(spec, config.tp, dtype, False)


def longest_prefix(spec: ModelSpec, config: TrainerConfig, dtype: torch.dtype, spare_bytes: int) -> int:
    """The most tokens of a prefix that fit there while its micro-batches run. Beside its activations, it holds
    keys and values, their float32 gradients, and a copy of them for a micro-batch's backward pass."""
    if spec.general:
        return 0
    values, tp = 0, Axis(tuple(range(config.tp)), 0)
    for _, block, module in all_blocks(spec.config):
        if block.kind in ("attention", "latent"):
            heads = head_split(block, module, spec.config, tp)
            width = module.head_dim if block.kind == "attention" else module.qk_head_dim
            values += 2 * len(heads.kv) * width
    # Where nothing is recomputed, a micro-batch that repeated the prefix would keep all of its activations too.
    activations = activation_bytes_per_token(spec, config.tp, dtype, recompute=True)
    return int(spare_bytes * _ACTIVATION_SHARE) // (activations + values * (2 * dtype.itemsize + 4))
