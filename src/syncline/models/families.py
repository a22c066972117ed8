"""The supported model families. docs/models.md says how to add one."""

from typing import Any, NamedTuple

# model_type -> name
FAMILIES = {
    "llama": "Llama",
    "mistral": "Mistral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "gemma2": "Gemma 2",
    "gemma3_text": "Gemma 3 text",
    "phi3": "Phi-3",
    "olmo2": "OLMo 2",
    "smollm3": "SmolLM3",
    "qwen3_moe": "Qwen3-MoE",
    "mixtral": "Mixtral",
}


class ExpertNames(NamedTuple):
    """What a family's files call a layer's `mlp`, and each expert's three matrices."""

    block: str
    gate: str
    up: str
    down: str


EXPERT_NAMES = {
    "qwen3_moe": ExpertNames("mlp", "gate_proj", "up_proj", "down_proj"),
    "mixtral": ExpertNames("block_sparse_moe", "w1", "w3", "w2"),
}


def expert_layers(config: Any) -> list[int]:
    """The layers that have experts. Qwen3-MoE can keep a plain MLP in some."""
    if config.model_type not in EXPERT_NAMES or not config.num_experts:
        return []
    step, plain = getattr(config, "decoder_sparse_step", 1), getattr(config, "mlp_only_layers", ())
    return [i for i in range(config.num_hidden_layers) if (i + 1) % step == 0 and i not in plain]


def experts_per_token(config: Any) -> int:
    return config.num_experts_per_tok if expert_layers(config) else 0


def active_mlp_features(config: Any) -> int:
    """The MLP features that a token passes through in a layer."""
    if not (experts := experts_per_token(config)):
        return config.intermediate_size
    return experts * getattr(config, "moe_intermediate_size", config.intermediate_size)
