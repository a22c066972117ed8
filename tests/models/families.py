"""A tiny config of each family, with its special features turned up, and stock tensors under their file names."""

import copy
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

_GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 7, "sliding_window": 9, "final_logit_softcapping": 2.0}
# On top of tests/tiny.py: 4 layers, 6 query heads and 2 KV heads.
TINY = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.5},
    "gemma3_text": {**_GEMMA, "sliding_window_pattern": 3},
    "phi3": {"sliding_window": 11, "partial_rotary_factor": 0.5},
    "olmo2": {},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
    # Only layers 1 and 3 have experts.
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 20,
        "decoder_sparse_step": 2,
    },
    "mixtral": {"num_local_experts": 4, "intermediate_size": 28, "sliding_window": 11},
}


def read_files(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def as_saved(model, tensor_of=lambda parameter: parameter):
    """`tensor_of` each parameter, named and cut up by transformers' own `save_pretrained`."""
    twin = copy.deepcopy(model)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for source, target in zip(model.parameters(), twin.parameters(), strict=True):
            target.copy_(tensor_of(source))
        twin.save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in read_files(folder).items()}
