"""The families that read pictures, as data: what each does beyond putting features in the place of embeddings."""

from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Vision:
    tower: tuple[str, ...]  # the base model's children that make a picture's features
    mrope: bool = False  # a picture's tokens have rows and columns for positions
    # The layers in which a picture's tokens see each other both ways.
    both_ways: Literal["none", "sliding", "all"] = "none"
    deepstack: int = 0  # so many first layers get more features added to their outputs
    processor: str | None = None  # the class that stands in for its own

    @property
    def is_plain(self) -> bool:
        return not self.mrope and self.both_ways == "none" and not self.deepstack

    def sees_ahead(self, window: int | None) -> bool:
        """In a layer with this window."""
        return self.both_ways == "all" or (self.both_ways == "sliding" and window is not None)


_IDEFICS3 = ("vision_model", "connector")
_LLAVA = ("vision_tower", "multi_modal_projector")

# By the whole model's `model_type`.
VISION = {
    "idefics3": Vision(_IDEFICS3),
    # Its own processor writes a picture alike, and needs the num2words package for videos.
    "smolvlm": Vision(_IDEFICS3, processor="Idefics3Processor"),
    "qwen2_vl": Vision(("visual",), mrope=True),
    "qwen2_5_vl": Vision(("visual",), mrope=True),
    "qwen3_vl": Vision(("visual",), mrope=True),
    "qwen3_vl_moe": Vision(("visual",), mrope=True),
    "qwen3_5": Vision(("visual",), mrope=True),
    "qwen3_5_moe": Vision(("visual",), mrope=True),
    "gemma3": Vision(_LLAVA, both_ways="all"),
    "gemma4": Vision(("vision_tower", "embed_vision")),
    "aya_vision": Vision(_LLAVA),
    "cohere2_vision": Vision(_LLAVA),
    "deepseek_vl": Vision(("vision_model", "aligner")),
    "exaone4_5": Vision(("visual",)),
    "internvl": Vision(_LLAVA),
    "lfm2_vl": Vision(_LLAVA),
    "lighton_ocr": Vision(("vision_encoder", "vision_projection")),
    "llama4": Vision(("vision_model", "multi_modal_projector")),
    "llava": Vision(_LLAVA),
    "llava_next": Vision((*_LLAVA, "image_newline")),
    "llava_onevision": Vision((*_LLAVA, "image_newline")),
    "llava_onevision1_5": Vision(("visual",)),
    "mistral3": Vision(_LLAVA),
}


def vision_of(whole: Any) -> Vision | None:
    """For a multimodal model's config."""
    if (vision := VISION.get(whole.model_type)) is None or getattr(whole, "vision_config", None) is None:
        return None
    text = whole.get_text_config()
    if getattr(text, "use_bidirectional_attention", None) == "vision":
        vision = replace(vision, both_ways="sliding")
    if whole.model_type.startswith("qwen3_vl"):  # Qwen3.5's config may list them too
        taps = {*whole.vision_config.deepstack_visual_indexes} & {*range(whole.vision_config.depth)}
        vision = replace(vision, deepstack=min(len(taps), text.num_hidden_layers))
    return vision


def placeholder_ids(whole: Any) -> list[int]:
    """Those of pictures, videos and audio."""
    found = (getattr(whole, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return sorted({each for each in found if each is not None})
