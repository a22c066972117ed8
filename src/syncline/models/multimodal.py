"""The text model inside a multimodal one."""

import copy
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from syncline.errors import InputError
from syncline.models.hub import blame
from syncline.models.skeleton import module_name, skeleton

# Given only text, each of these computes what its text model does. Others don't: PaliGemma's prompt attends
# both ways, and BLIP-2 puts queries before it.
MULTIMODAL = """
    apertus1p5 aria aya_vision cohere2_vision cosmos3_omni deepseek_vl deepseek_vl_hybrid exaone4_5 fast_vlm fuyu
    gemma3 gemma3n gemma4 gemma4_unified got_ocr2 idefics2 idefics3 internvl janus kimi_k25 lfm2_vl lfm3_vl
    lighton_ocr llama4 llava llava_next llava_next_video llava_onevision llava_onevision1_5 minicpm_ocr minicpmv4_6
    minicpmv4_7 minimax_m3_vl mistral3 moss_transcribe_diarize ovis2 ovis2_5 pp_chart2table qianfan_ocr qwen2_vl
    qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen4 qwen4_exp qwen4_moe smolvlm video_llama_3
    video_llava vipllava
""".split()  # noqa: SIM905
# These have no causal class. A text token's three positions are equal, so their rotation is the plain one.
_SAME_ON_TEXT: dict[str, dict[str, Any]] = {
    "qwen2_vl_text": {"model_type": "qwen2"},
    "qwen2_5_vl_text": {"model_type": "qwen2"},
    "qwen3_vl_text": {"model_type": "qwen3", "use_sliding_window": False},
    "qwen3_vl_moe_text": {"model_type": "qwen3_moe", "use_sliding_window": False, "norm_topk_prob": True},
}
# A text model's own head applies these settings. The head of a multimodal one ignores them, unless it is listed.
_PLAIN_LOGITS = {"final_logit_softcapping": None, "logit_scale": 1.0, "logits_scaling": 1.0}
_CHANGES_LOGITS = ("aya_vision", "gemma3n", "gemma4", "gemma4_unified", "llama4")


def whole_model(config: Any) -> Any:
    """The skeleton of a multimodal model."""
    sees = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return skeleton(config, kind="AutoModelForImageTextToText" if sees else "AutoModelForCausalLM")


def text_config(place: str, whole: Any) -> Any:
    """Of a causal model that gives the logits that the multimodal one gives for text."""
    config = copy.deepcopy(whole.get_text_config(decoder=True))
    vars(config).pop("auto_map", None)  # the whole model is transformers' own, and so is its part
    if twin := _SAME_ON_TEXT.get(config.model_type):
        rope = {
            key: value for key, value in config.rope_parameters.items() if "mrope" not in f"{key} {value}"
        }
        config = transformers.AutoConfig.for_model(**config.to_dict() | twin | {"rope_parameters": rope})
    if whole.model_type not in MULTIMODAL or config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise InputError(
            f"{place} is a {whole.model_type}, whose text model ({config.model_type}) isn't known to give the "
            "same logits by itself. Use another model."
        )
    for key, plain in _PLAIN_LOGITS.items():
        if hasattr(config, key) and whole.model_type not in _CHANGES_LOGITS:
            setattr(config, key, plain)
    with blame(place, "transformers can't build it"):
        model = whole_model(whole)
    config.tie_word_embeddings = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    return config


def text_prefixes(whole: Any, text: Any) -> dict[str, str]:
    """What names start with in the `whole` model, by what they start with in the `text` one."""
    embedding, in_whole = (module_name(each, each.get_input_embeddings()) or "" for each in (text, whole))
    body, _, rest = embedding.partition(".")
    head, head_in_whole = (module_name(each, each.get_output_embeddings()) for each in (text, whole))
    return {f"{body}.": in_whole.removesuffix(rest), f"{head}.": f"{head_in_whole}."}
