"""The families of models/vision.py that tests/vision.py lacks, each against stock transformers' whole model.

Those whose processors need torchvision are skipped without it."""

import json

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

from syncline.algorithms.offline_losses import LikelihoodLoss
from syncline.models.vision import VISION
from syncline.packed import PackedBatch
from syncline.pretrained.names import names_of
from tests import ranks, tiny, vision
from tests.matrix import case
from tests.models import every_type

_SQUARE = {"height": 32, "width": 32}
_VIT = {"image_size": 32, "patch_size": 8}
_CLIP = {"size": {"shortest_edge": 32}, "crop_size": _SQUARE}
_GRID = {"image_grid_pinpoints": [[32, 64], [64, 32]]}
_QWEN_VIT = {
    "depth": 2,
    "out_hidden_size": 32,
    "patch_size": 4,
    "fullatt_block_indexes": [1],
    "window_size": 16,
}
_QWEN = {
    "image": "<|image_pad|>",
    "images": {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}},
}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_PIXTRAL = {
    "config": {"vision_config": {"image_size": 32, "patch_size": 4}},
    "images": {"size": {"longest_edge": 32}, "patch_size": 4},
    "processor": {"patch_size": 4, "spatial_merge_size": 2},
}
# `image` is the placeholder, and `named` the tokenizer's other tokens that the processor asks for.
OTHERS = {
    "aya_vision": {
        "config": {"vision_config": _VIT, "alignment_intermediate_size": 16},
        "images": {"size": _SQUARE},
        "processor": {"patch_size": 16, "img_size": 32},
        "image": "<|IMG_PATCH|>",
        "more": ["<image>"],
    },
    "cohere2_vision": {
        "config": {"vision_config": _VIT, "alignment_intermediate_size": 16},
        "images": {"size": _SQUARE, "patch_size": 2, "max_patches": 2},
        "named": ["boi_token", "eoi_token", "img_line_break_token"],
    },
    "deepseek_vl": {
        "config": {"vision_config": _VIT},
        "images": {"size": _SQUARE},
        "processor": {"num_image_tokens": 16},
    },
    "exaone4_5": _QWEN | {"config": {"vision_config": _QWEN_VIT}},
    "internvl": {
        "config": {"vision_config": _VIT},
        "images": {"size": _SQUARE, "max_patches": 2},
        "processor": {"image_seq_length": 4},
        "named": ["start_image_token", "end_image_token", "video_token"],
    },
    "lfm2_vl": {
        "config": {"vision_config": {"patch_size": 4}, "projector_hidden_size": 16},
        "images": {"encoder_patch_size": 4, "min_image_tokens": 4, "max_image_tokens": 16, "tile_size": 32},
    },
    "lighton_ocr": _PIXTRAL | {"named": ["image_break_token", "image_end_token"]},
    "llama4": {
        "config": {
            "vision_config": _VIT
            | {
                "intermediate_size": 128,
                "vision_output_dim": 24,
                "projector_input_dim": 24,
                "projector_output_dim": 24,
            }
        },
        "images": {"size": _SQUARE, "max_patches": 2},
        "processor": {"patch_size": 8},
        "image": "<|patch|>",
        "more": ["<|image|>"],
    },
    "llava_next": {
        "config": {"vision_config": _VIT, **_GRID},
        "images": _CLIP | _GRID,
        "processor": {
            "patch_size": 8,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        },
    },
    "llava_onevision": {
        "config": {"vision_config": _VIT, **_GRID},
        "images": {"size": _SQUARE, **_GRID},
        "processor": {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
    },
    "llava_onevision1_5": _QWEN
    | {"config": {"vision_config": {"depth": 2, "out_hidden_size": 32, "patch_size": 4}}}
    | {"images": _QWEN["images"] | {"temporal_patch_size": 1}},
    "mistral3": _PIXTRAL | {"image": "[IMG]", "more": ["[IMG_BREAK]", "[IMG_END]"]},
    "qwen2_vl": _QWEN
    | {"config": {"text_config": _MROPE, "vision_config": {"depth": 2, "embed_dim": 32, "patch_size": 4}}},
    "qwen2_5_vl": _QWEN | {"config": {"text_config": _MROPE, "vision_config": _QWEN_VIT}},
    "qwen3_5_moe": _QWEN
    | {
        "config": {
            "text_config": {"head_dim": 32, **_MROPE},
            "vision_config": {
                "depth": 1,
                "out_hidden_size": 32,
                "patch_size": 4,
                "num_position_embeddings": 16,
            },
        }
    },
}
NEED_TORCHVISION = ["cohere2_vision", "lfm2_vl", "llama4", "mistral3"]


def save_model(folder, family):
    entry = OTHERS[family]
    named = {name: f"<{name}>" for name in entry.get("named", ())}
    named |= dict.fromkeys(["image_token", "context_image_token"], entry.get("image", "<image>"))
    tiny.save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([*named.values(), *entry.get("more", ())], special_tokens=True)
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    classes = IMAGE_PROCESSOR_MAPPING_NAMES[family]
    getattr(transformers, classes.get("pil") or classes["torchvision"])(**entry["images"]).save_pretrained(
        folder
    )
    settings = entry.get("processor", {}) | {"processor_class": PROCESSOR_MAPPING_NAMES[family]}
    (folder / "processor_config.json").write_text(json.dumps(settings))

    config = every_type.tiny_config(family, **entry["config"])
    config.text_config.vocab_size = len(tokenizer)
    config.image_token_id = tokenizer.convert_tokens_to_ids(named["image_token"])
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def test_every_family_is_tested():
    assert VISION.keys() == OTHERS.keys() | vision.FAMILIES.keys()


@pytest.mark.parametrize("family", [case(each, always=each == "qwen2_5_vl") for each in OTHERS])
def test_logprobs_and_gradients_equal_stock(tmp_path, family):
    if family in NEED_TORCHVISION:
        pytest.importorskip("torchvision")
    folder, completion = save_model(tmp_path, family), [40, 50, 60]
    model, rows = vision.load(folder), []
    with ranks.start(folder, "algorithm.name=sft model.tower=full", publish=False) as runtime:
        for seed, size in [(1, (48, 32)), (2, (24, 40))]:
            text, shown = runtime.inputs.processor.show(vision.picture(seed, size))
            ids = runtime.tokenizer(f"Look: {text} What?", add_special_tokens=False)["input_ids"]
            own = vision.processor(folder)
            asked = {"text": [f"Look: {own.image_token} What?"], "images": [[vision.noise(seed, size)]]}
            assert ids == [*own(**asked, add_special_tokens=False)["input_ids"][0]]
            rows.append((ids, shown, vision.logprobs(model, folder, ids, completion, asked["images"][0])))
        batch = PackedBatch.of((ids, completion, None, (shown,)) for ids, shown, _ in rows)
        found = runtime.forward_backward(batch, LikelihoodLoss())
        (gradients,), names = runtime.models["policy"].gradients(), names_of(runtime.inputs.spec)
    (-(expected := torch.cat([each for *_, each in rows])).mean()).backward()
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)
    stock = names.of_loaded(
        {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    )
    vision.assert_gradients([gradients], stock)
