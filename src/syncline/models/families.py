"""The supported model families. docs/models.md says how to add one."""

from typing import Any

from syncline.errors import InputError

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
}


def require_causal(config: Any, path: str) -> None:
    if getattr(config, "use_bidirectional_attention", False):
        raise InputError(
            f"model: {path} sets use_bidirectional_attention, so it is an encoder and can't predict the next "
            "token. Use a causal model."
        )


def modeling_module(config: Any) -> str:
    """The module of transformers that holds the family's layers."""
    return type(config).__module__.replace(".configuration_", ".modeling_")
