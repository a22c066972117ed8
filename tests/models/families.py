"""A tiny config of each family, with its special features turned up, and stock tensors under their file names."""

import copy
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file

_GEMMA = {"head_dim": 12, "query_pre_attn_scalar": 7, "sliding_window": 9, "final_logit_softcapping": 2.0}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 1024.0, "original_max_position_embeddings": 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 20}
_GROUPED_EXPERTS = {
    **_EXPERTS,
    "n_routed_experts": 6,
    "n_group": 3,
    "topk_group": 2,
    "first_k_dense_replace": 1,
}
_QWEN3_5 = {
    "head_dim": 16,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 10,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "logits_scaling": 1.7,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
}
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
    "ministral3": {"head_dim": 12, "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.5}},
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": {**_QWEN3_5, **_EXPERTS, "num_experts": 5, "shared_expert_intermediate_size": 22},
    # The last layers reuse the keys and values of the first two, and so of another stage.
    "gemma4_text": {
        "head_dim": 12,
        "global_head_dim": 16,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 9,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": 259,
        "hidden_size_per_layer_input": 6,
        "final_logit_softcapping": 2.0,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 20,
    },
    "olmo3": {"sliding_window": 9},
    "granite": _GRANITE,
    "granitemoehybrid": {
        **_GRANITE,
        "layer_types": ["attention"] * 4,
        "num_local_experts": 0,
        "shared_intermediate_size": 50,
        "position_embedding_type": "rope",
        "mamba_n_heads": 6,
    },
    "lfm2": {"full_attn_idxs": [2], "block_multiple_of": 5, "conv_bias": True},
    "gpt_oss": {
        "head_dim": 12,
        "sliding_window": 9,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 22,
        "swiglu_limit": 1.5,
        "rope_parameters": _YARN,
    },
    "glm4_moe": {**_GROUPED_EXPERTS, "head_dim": 12, "use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": {
        **_GROUPED_EXPERTS,
        "num_key_value_heads": 6,
        "q_lora_rank": 20,
        "kv_lora_rank": 14,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 10,
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}


def read_files(folder):
    return {name: t for path in Path(folder).glob("*.safetensors") for name, t in load_file(path).items()}


def as_saved(model, tensor_of=lambda parameter: parameter):
    """`tensor_of` each parameter, named and cut up by transformers' own `save_pretrained`."""
    twin, buffers = copy.deepcopy(model), dict(model.named_buffers())
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for source, target in zip(model.parameters(), twin.parameters(), strict=True):
            target.copy_(tensor_of(source))
        twin.save_pretrained(folder)
        files = {name.replace(".language_model", ""): each for name, each in read_files(folder).items()}
        return {name: tensor.clone() for name, tensor in files.items() if name not in buffers}
