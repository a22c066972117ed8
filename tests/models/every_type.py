"""A tiny random model of any causal type that transformers has: its default config, with every size made small."""

import copy
import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests import tiny

TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_MOST_PARAMETERS = 30_000_000

# Each value, and the names that configs have for it. As in real models, windows and the like are longer than the
# sequences of the general path's probe, and shorter than those that are trained on.
_SMALL = [
    (tiny.VOCAB_SIZE, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    (32, "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim"),
    (32, "input_embedding_size output_embedding_size attention_hidden_size lru_width"),
    (
        48,
        "intermediate_size ffn_dim n_inner d_inner dff dim_ff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size",
    ),
    (48, "intermediate_size_mlp feed_forward_size dense_intermediate_size mlp_intermediate_size"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (16, "moe_shared_expert_intermediate_size expert_ffn_hidden_size"),
    (4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads"),
    (4, "encoder_attention_heads decoder_attention_heads"),
    (2, "num_key_value_heads"),
    (8, "head_dim d_head dim_head kv_channels attention_head_size global_head_dim v_head_dim"),
    (4, "rotary_dim qk_rope_head_dim qk_nope_head_dim"),
    (16, "q_lora_rank kv_lora_rank"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts num_experts_per_token"),
    (1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups"),
    (256, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    (28, "sliding_window window_size attention_window_size attention_chunk_size sliding_window_size"),
    (8, "chunk_size mamba_chunk_size state_size mamba_d_state ssm_state_size hidden_size_per_layer_input"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim mamba_headdim"),
    (8, "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim"),
    (2, "linear_num_key_heads"),
    (4, "linear_num_value_heads linear_num_heads"),
    (28, "index_topk indexer_budget keep_window_size block_size local_attention floor_scale rel_extent"),
    (24, "index_n_heads indexer_n_heads"),  # with a few, many keys would tie at a score of 0,
    (8, "o_lora_rank hc_lowrank laurel_rank adapter_rank indexer_head_dim swa_head_dim router_hidden_size"),
    (16, "shared_experts_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size"),
    (4, "swa_num_attention_heads swa_num_key_value_heads zero_expert_num"),
    (1, "n_shared_experts"),
    (32, "adapter_input_size adapter_in_dim adapter_out_dim"),
    (0.15, "initializer_range init_std"),
    (True, "is_decoder"),
    (1, "bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
    (0, "pad_token_id"),
]
SMALL = {name: value for value, names in _SMALL for name in names.split()}
# What a type needs beyond that.
_MIXED = {"attn_layer_period": 2, "attn_layer_offset": 1}
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
}
_LATENT = ["num_attention_heads", "q_lora_rank", "kv_lora_rank", "head_dim", "qk_nope_head_dim", "v_head_dim"]
_BLT_PART = {"hidden_size_global": 32}
CHANGES = {
    "bailing_hybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 5}, "vq_config": {"base_channels": 32, "hidden_size": 32}},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 101, "encoder_config": _BLT_PART, "decoder_config": _BLT_PART},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
        }
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots3_note": {"vision_config": {"pyramid_num_routed": [-1, -1, 4, 4]}},
    "dots3_note_text": {f"swa_{name}": SMALL[name] for name in _LATENT} | {"swa_num_key_value_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": _MIXED,
    "kolibri1_1": {"head_dim": 16, "index_head_dim": 16, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "minicpm3": {"dim_model_base": 16, "scale_emb": 2},  # its own would make one token certain
    "phi3": {"original_max_position_embeddings": 64, "rope_parameters": _LONGROPE},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "reformer": {
        "axial_pos_embds_dim": (8, 24),
        "axial_pos_shape": (16, 16),
        "attn_layers": ["local", "lsh"],
    },
    "roc_bert": {"shape_embed_dim": 8, "pronunciation_embed_dim": 8},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    # Its default. With one, from_pretrained zeroes that row of the embedding.
    "youtu": {"pad_token_id": None},
    "zamba": _MIXED | {"num_hidden_layers": 7, "attention_hidden_size": 64},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def small_settings(kind, changes):
    fields = {field.name: field.default for field in dataclasses.fields(kind)}
    names = {kind.attribute_map.get(name, name): value for name, value in SMALL.items()}
    settings = {name: value for name, value in names.items() if name in fields}
    if "kv_lora_rank" in fields:  # latent attention has no groups, and rotates a part of each head
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 4} if "head_dim" in fields else {})
    defaults = kind() if kind.sub_configs else None
    for name in kind.sub_configs:
        if (part := getattr(defaults, name, None)) is not None:
            own = CHANGES.get(part.model_type, {}) | changes.get(name, {})
            settings[name] = type(part)(**small_settings(type(part), own))
    return settings | {name: value for name, value in changes.items() if name not in kind.sub_configs}


def tiny_config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**small_settings(kind, copy.deepcopy(CHANGES.get(model_type, {}) | changes)))


def build(config):
    """Some multimodal checkpoints are written by the whole model's class, and only read by the causal one."""
    is_whole = config.model_type in ("emu3", "mllama")
    kind = transformers.AutoModelForImageTextToText if is_whole else transformers.AutoModelForCausalLM
    return kind.from_config(config, dtype=torch.float32)


def save_model(folder, model_type, **changes):
    with torch.device("meta"):
        size = build(tiny_config(model_type, **changes)).num_parameters()
    assert size < _MOST_PARAMETERS, f"{size:,} parameters"
    torch.manual_seed(0)
    model = build(tiny_config(model_type, **changes))
    with torch.no_grad():
        for parameter in model.parameters():
            # All ones or all zeros would hide a fault. A padding token's zeros would tie a sparse attention's scores.
            if parameter.ndim == 1 or not parameter.flatten(1).any(1).all():
                parameter += 0.1 * torch.randn_like(parameter)
    model.generation_config = transformers.GenerationConfig(eos_token_id=tiny.END_TOKENS)
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return folder
