"""Tiny random vision models with their processors, pictures for them, and stock transformers as the reference."""

import copy
import io
import json
import random
from functools import cache

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from syncline.pictures import Picture
from tests import templates
from tests.models.families import TINY

_TEXT = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.15,
}
_VIT = {"hidden_size": 24, "intermediate_size": 30, "num_attention_heads": 2, "num_hidden_layers": 1}
_VIT |= {"image_size": 16, "patch_size": 4}
_QWEN_VIT = {"hidden_size": 24, "intermediate_size": 30, "num_heads": 2, "depth": 2, "patch_size": 4}
_QWEN_VIT |= {"out_hidden_size": 48, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
_QWEN3_5 = {**TINY["qwen3_5_text"], "layer_types": ["linear_attention", "full_attention"]}
_QWEN3_5["rope_parameters"] = _MROPE["rope_parameters"] | {"partial_rotary_factor": 0.5}
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
_GEMMA4 = {**TINY["gemma4_text"], **_SLIDING, "num_kv_shared_layers": 0, "enable_moe_block": False}

_SMOL = {
    "template": "smolvlm",
    "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
    "more": ["<global-img>", "<end_of_utterance>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))],
    "config": {"text_config": {"model_type": "llama"}, "vision_config": _VIT, "scale_factor": 2},
    "images": ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
    "processor": ("Idefics3", {"image_seq_len": 4}),
}
_QWEN = {
    "template": "qwen3_vl",
    "tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
    "images": ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}}),
    "processor": ("Qwen3VL", {}),
}
# `tokens` are the tokenizer's named ones, and `more` its others. `images` and `processor` are classes and settings.
FAMILIES = {
    "idefics3": _SMOL,
    "smolvlm": _SMOL | {"images": ("SmolVLM", _SMOL["images"][1])},
    "qwen3_vl": _QWEN | {"config": {"text_config": {**_MROPE, "head_dim": 8}, "vision_config": _QWEN_VIT}},
    "qwen3_vl_moe": _QWEN
    | {"config": {"text_config": {**_MROPE, **_EXPERTS, "head_dim": 8}, "vision_config": _QWEN_VIT}},
    "qwen3_5": _QWEN
    | {"template": "qwen3_5_nothink", "config": {"text_config": _QWEN3_5, "vision_config": _QWEN_VIT}},
    "gemma3": {
        "template": "gemma3",
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "config": {
            "text_config": {"head_dim": 12, "query_pre_attn_scalar": 7, **_SLIDING},
            "vision_config": _VIT | {"vision_use_head": False},
            "mm_tokens_per_image": 16,
        },
        "images": ("Gemma3", {"size": {"height": 16, "width": 16}}),
        "processor": ("Gemma3", {"image_seq_length": 16}),
    },
    "gemma4": {
        "template": "gemma4",
        "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
        | {"video_token": "<|video|>"},
        "config": {
            "text_config": {**_GEMMA4, "use_bidirectional_attention": "vision"},
            "vision_config": {**_VIT, "num_key_value_heads": 2, "head_dim": 12, "pooling_kernel_size": 2}
            | {"position_embedding_size": 144, "use_clipped_linears": True, "standardize": True},
        },
        "images": ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 2}),
        "processor": ("Gemma4", {}),
    },
    # Its text model takes the general path.
    "llava": {
        "template": "llava_next",
        "tokens": {"image_token": "<image>"},
        "config": {
            "text_config": {"model_type": "starcoder2"},
            "vision_config": _VIT | {"model_type": "clip_vision_model", "num_hidden_layers": 2},
        },
        "images": ("CLIP", {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}),
        "processor": (
            "Llava",
            {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        ),
    },
}


def save_model(folder, family, **text):
    """`text` changes its text model's config."""
    entry = FAMILIES[family]
    tokenizer = templates.new_tokenizer(entry["template"])
    tokenizer.add_tokens([*entry["tokens"].values(), *entry.get("more", ())], special_tokens=True)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    named = json.loads((folder / "tokenizer_config.json").read_text()) | entry["tokens"]
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    images, settings = entry["images"]
    getattr(transformers, f"{images}ImageProcessorPil")(**settings).save_pretrained(folder)
    name, settings = entry["processor"]
    (folder / "processor_config.json").write_text(
        json.dumps(settings | {"processor_class": f"{name}Processor"})
    )

    settings = copy.deepcopy(entry["config"])
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": 0}
    settings["text_config"] = _TEXT | ids | {"vocab_size": len(tokenizer)} | settings["text_config"] | text
    if "vocab_size_per_layer_input" in settings["text_config"]:
        settings["text_config"]["vocab_size_per_layer_input"] = len(tokenizer)
    config = transformers.AutoConfig.for_model(family, **settings)
    for key, token in entry["tokens"].items():
        if hasattr(config, f"{key}_id"):
            setattr(config, f"{key}_id", tokenizer.convert_tokens_to_ids(token))
    if getattr(config, "pad_token_id", None):
        config.pad_token_id = 0
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(("put_min", "put_max")):
                tensor.fill_(2.0 if name.endswith("max") else -2.0)
            else:
                tensor += (0.2 if tensor.ndim == 1 else 0.05) * torch.randn_like(tensor)
            tensor -= 4 * name.endswith("A_log")  # or a state would be forgotten within a token
            tensor *= 0.3 if family == "gemma4" and "q_norm" in name else 1
    ends = [*templates.end_token_ids(entry["template"]), *range(230, 245)]
    model.generation_config.eos_token_id = ends  # many, so that a random model's completions are ragged
    model.save_pretrained(folder)
    return folder


def noise(seed, size=None):
    """A PIL image. Without `size`, its shape follows from the seed too."""
    width, height = size or random.Random(seed).choice([(16, 16), (32, 16), (16, 24), (24, 32)])
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def picture(seed, size=None):
    return Picture.of(file_of(noise(seed, size)))


def load(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model


@cache
def processor(folder):
    """transformers' own, without the parts for video and audio, which need torchvision."""
    settings = json.loads((folder / "processor_config.json").read_text())
    kind = getattr(transformers, settings.pop("processor_class"))
    parts = dict.fromkeys(kind.get_attributes()) | {
        "image_processor": AutoImageProcessor.from_pretrained(folder),
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
    }
    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient(**settings | parts)


def token_ids(folder, text, images):
    """`text` has `{}` for each of the PIL images."""
    own = processor(folder)
    if "Qwen" in type(own).__name__:
        text = text.replace("{}", "<|vision_start|>{}<|vision_end|>")
    text = text.replace("{}", own.image_token)
    return own(text=[text], images=[images] if images else None, add_special_tokens=False)["input_ids"][0]


def model_inputs(folder, ids, images):
    """The whole model's arguments for one sequence with these PIL images. `folder` has the processor."""
    own, ids = processor(folder), torch.tensor([[*map(int, ids)]])
    if not images:
        return {"input_ids": ids}
    inputs = dict(own(text=[own.image_token * len(images)], images=[images], return_tensors="pt"))
    is_picture = (ids == transformers.AutoConfig.from_pretrained(folder).image_token_id).long()
    inputs["pixel_values"] = inputs["pixel_values"].float()  # Llama 4's are bfloat16
    kinds = {name: is_picture for name in inputs if name.endswith("token_type_ids")}
    return inputs | kinds | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def logprobs(model, folder, prompt_ids, completion_ids, images, temperature=1.0):
    inputs = model_inputs(folder, [*prompt_ids, *completion_ids], images)
    logits = model(**inputs, use_cache=False).logits[0, len(prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion_ids)), [*map(int, completion_ids)]]


def assert_gradients(by_rank, expected):
    """Each to 1e-4 of its norm. One that is zero but for rounding, as a key's bias's, has no scale of its own."""
    floor, shards = 1e-3 * max(each.norm() for each in expected.values()), [s for own in by_rank for s in own]
    assert expected.keys() <= {shard.spec.name for shard in shards}
    for shard in shards:
        whole = expected.get(shard.spec.name, torch.zeros(shard.spec.shape))
        error = (shard.tensor - whole[tuple(map(slice, *shard.spec.box))]).norm()
        assert error <= 1e-4 * max(whole.norm(), floor), shard.spec.name
