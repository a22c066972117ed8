"""Reads a model's config.json, and refuses a model that can't be trained."""

from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from syncline.errors import InputError
from syncline.models.hub import FETCH_AGAIN, blame, read_json
from syncline.models.multimodal import text_config
from syncline.models.remote import needs_trust
from syncline.shards.files import CONFIG

QUANTIZATIONS = ("fp8", "mxfp4")
_CAUSAL = "Use a causal language model."


def read_settings(place: str, folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).exists():
        raise InputError(
            f"{place} has no config.json. Give a folder written by save_pretrained. {FETCH_AGAIN}"
        )
    return read_json(place, folder / CONFIG)


def find_quantization(place: str, settings: dict[str, Any]) -> dict[str, Any] | None:
    """How the files are quantised, if they are."""
    holders = (settings, settings.get("text_config"))
    found = (each.get("quantization_config") for each in holders if isinstance(each, dict))
    if (quantization := next(filter(None, found), None)) is None:
        return None
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method not in QUANTIZATIONS:
        raise InputError(
            f"{place} is quantised with {method or 'an unnamed method'}, and only {' and '.join(QUANTIZATIONS)} "
            "are dequantised on load. Use the original model."
        )
    return quantization


def read_configs(
    place: str, folder: Path, settings: dict[str, Any], trust_remote_code: bool
) -> tuple[Any, Any]:
    """The text model's config, and that of the multimodal model around it, if there is one."""
    family, auto_map = settings.get("model_type"), settings.get("auto_map") or {}
    has_own_class = "AutoModelForCausalLM" in auto_map
    runs_own_class = trust_remote_code and has_own_class
    is_known = isinstance(family, str) and family in transformers.CONFIG_MAPPING
    if not is_known and not (trust_remote_code and "AutoConfig" in auto_map):
        if "AutoConfig" in auto_map:
            raise needs_trust(place, "model")
        raise InputError(
            f"{place} is of the family {family!r}, which transformers {transformers.__version__} doesn't know. "
            "Check model_type in its config.json."
        )
    with blame(place, "its config.json isn't valid"):
        whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if getattr(whole, "is_encoder_decoder", False):
            raise InputError(f"{place} is an encoder-decoder ({family}). {_CAUSAL}")
        for each in (whole, text := whole.get_text_config(decoder=True)):
            vars(each).pop("quantization_config", None)
        if text is not whole and runs_own_class:
            raise InputError(
                f"{place} is multimodal and has code of its own, so its text model can't be found."
            )
        config = whole if text is whole else text_config(place, whole)
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not runs_own_class:
        if has_own_class:
            raise needs_trust(place, "model")
        raise InputError(f"{place} is of the family {family!r}, which has no causal model. {_CAUSAL}")
    if key := _why_bidirectional(config):
        raise InputError(f"{place} {key}, so it is an encoder and can't predict the next token. {_CAUSAL}")
    return config, None if config is whole else whole


def _why_bidirectional(config: Any) -> str | None:
    if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
        return "sets use_bidirectional_attention"
    if getattr(config, "is_causal", None) is False:
        return "sets is_causal to false"
    is_decoder = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder:
        return f"is a {config.model_type} without {'causal' if hasattr(config, 'causal') else 'is_decoder'}"
    return None
