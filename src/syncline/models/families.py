"""The families of the tuned path, as data. docs/models.md says how to add one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from syncline.models.layers.blocks import (
    ATTENTION,
    FUSED_ATTENTION,
    GATED_DELTA_NET,
    HEAD_NORM_ATTENTION,
    LATENT_ATTENTION,
    MLP,
    SHORT_CONVOLUTION,
    WHOLE,
    WIDE_NORM_ATTENTION,
    Block,
    Mixture,
    columns,
    fused_mlp,
    gated_mlp,
    rows,
)


@dataclass(frozen=True)
class Family:
    name: str
    blocks: Mapping[str, Block]  # by path in a layer. A layer has some of them
    # A layer's other modules and buffers, which every rank has whole.
    others: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    mixture: Mixture | None = None
    final_norm: str = "norm"
    norms_from_zero: bool = False  # they scale by 1 + weight
    fuses_rotation: bool = True  # its `apply_rotary_pos_emb` computes what `rotary.py` does
    # The config's keys for these, if it has them:
    embedding_multiplier: str = ""
    logit_divisor: str = ""
    window: str = ""  # needed only by a fused layer whose attention block doesn't keep it
    fuses_layers: bool = False  # they compute what `fused_layer.py` does
    has_layer_inputs: bool = False  # as `layer_inputs.py` makes them
    per_layer_keys: tuple[str, ...] = ()  # of the config, that may differ between layers
    on_vllm: bool = False  # vllm/checksums.py knows how vLLM holds its weights

    def blocks_of(self, layer: nn.Module) -> Iterator[tuple[str, Block, Any]]:
        """Each path, block and module that the layer has. Around experts, `mlp` is no block."""
        modules = dict(layer.named_modules())
        for path, block in self.blocks.items():
            if path in modules and any(f"{path}.{part}" in modules for part in block.parts):
                yield path, block, modules[path]

    def experts_of(self, layer: nn.Module) -> Any:
        return dict(layer.named_modules()).get(self.mixture.experts) if self.mixture else None


def _like(family: Family, name: str, blocks: Mapping[str, Block] = {}, **changes: Any) -> Family:
    changes = {"on_vllm": False, "fuses_layers": False, **changes}
    return replace(family, name=name, blocks={**family.blocks, **blocks}, **changes)


_LLAMA = Family("Llama", {"self_attn": ATTENTION, "mlp": MLP}, fuses_layers=True, on_vllm=True)
_QWEN3 = _like(_LLAMA, "Qwen3", {"self_attn": HEAD_NORM_ATTENTION}, fuses_layers=True, on_vllm=True)
_QWEN3_5 = _like(_QWEN3, "Qwen3.5", {"linear_attn": GATED_DELTA_NET}, norms_from_zero=True)
_FOUR_NORMS = (*_LLAMA.others, "pre_feedforward_layernorm", "post_feedforward_layernorm")
_GEMMA2 = _like(_LLAMA, "Gemma 2", others=_FOUR_NORMS, norms_from_zero=True, on_vllm=True)
_OLMO2 = _like(_LLAMA, "OLMo 2", {"self_attn": WIDE_NORM_ATTENTION}, others=_FOUR_NORMS, on_vllm=True)
_GLM4_MOE = _like(
    _QWEN3,
    "GLM-4 MoE",
    {"mlp.shared_experts": MLP},
    mixture=Mixture(router_parts=("e_score_correction_bias",), has_balance_loss=False, weighting="sigmoid"),
)
_GRANITE = _like(
    _LLAMA,
    "Granite",
    embedding_multiplier="embedding_multiplier",
    logit_divisor="logits_scaling",
    fuses_layers=True,
    on_vllm=True,
)
_LFM2_ATTENTION = ATTENTION.having(q_layernorm=WHOLE, k_layernorm=WHOLE, out_proj=columns("query"))

# By the text model's `model_type`.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, name="Mistral", window="sliding_window"),
    "ministral3": _like(_LLAMA, "Ministral 3"),
    "qwen2": replace(_LLAMA, name="Qwen2"),
    "qwen3": _QWEN3,
    "qwen3_moe": _like(_QWEN3, "Qwen3-MoE", mixture=Mixture(), fuses_layers=True, on_vllm=True),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _like(
        _QWEN3_5,
        "Qwen3.5-MoE",
        {"mlp.shared_expert": MLP},
        others=(*_LLAMA.others, "mlp.shared_expert_gate"),
        mixture=Mixture(),
    ),
    "gemma2": _GEMMA2,
    "gemma3_text": _like(_GEMMA2, "Gemma 3", {"self_attn": HEAD_NORM_ATTENTION}, on_vllm=True),
    "gemma4_text": _like(
        _LLAMA,
        "Gemma 4",
        {"self_attn": HEAD_NORM_ATTENTION.having(v_norm=WHOLE)},
        others=(
            *_FOUR_NORMS,
            *("pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"),
            *("per_layer_input_gate", "act_fn", "per_layer_projection", "post_per_layer_input_norm"),
            "layer_scalar",
        ),
        mixture=Mixture(
            "stacked",
            "experts",
            "router",
            ("norm", "proj", "scale", "per_expert_scale"),
            per_token="top_k_experts",
            has_balance_loss=False,
            weighting="scaled",
        ),
        fuses_rotation=False,
        has_layer_inputs=True,
        per_layer_keys=("head_dim", "num_key_value_heads"),
    ),
    "phi3": Family(
        "Phi-3",
        {"self_attn": FUSED_ATTENTION, "mlp": fused_mlp("gate_up_proj", "down_proj", "activation_fn")},
        (*_LLAMA.others, "resid_attn_dropout", "resid_mlp_dropout"),
        on_vllm=True,
    ),
    "olmo2": _OLMO2,
    "olmo3": replace(_OLMO2, name="OLMo 3"),
    "smollm3": replace(_LLAMA, name="SmolLM3"),
    "granite": _GRANITE,
    "granitemoehybrid": _like(
        _GRANITE,
        "Granite 4 without Mamba or experts",
        {"shared_mlp": fused_mlp("input_linear", "output_linear", "activation")},
    ),
    "lfm2": Family(
        "LFM2",
        {
            "self_attn": _LFM2_ATTENTION,
            "conv": SHORT_CONVOLUTION,
            "feed_forward": gated_mlp("w1", "w3", "w2"),
        },
        ("operator_norm", "ffn_norm"),
        final_norm="embedding_norm",
    ),
    "mixtral": _like(
        _LLAMA,
        "Mixtral",
        mixture=Mixture(matrices=("w1", "w3", "w2"), mlp_in_files="block_sparse_moe"),
        window="sliding_window",
        fuses_layers=True,
        on_vllm=True,
    ),
    "gpt_oss": _like(
        _LLAMA,
        "gpt-oss",
        {"self_attn": ATTENTION.having(sinks=rows("query"))},
        mixture=Mixture("clamped", router="mlp.router"),
        fuses_rotation=False,
    ),
    "glm4_moe": _GLM4_MOE,
    "deepseek_v3": _like(_GLM4_MOE, "DeepSeek-V3", {"self_attn": LATENT_ATTENTION}),
}
