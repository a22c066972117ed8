"""What a vision tower holds, and what one picture takes in it, from the model's config and its processor's files."""

import math
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from syncline.models.general.build import find_layers
from syncline.models.multimodal import whole_model
from syncline.models.processor_files import image_settings
from syncline.models.spec import ModelSpec
from syncline.models.tower import parts_owner, tower_tensors, trained_shapes
from syncline.shards.files import PROCESSOR_FILES

_PATCHES_PER_TOKEN = 4


class TowerKey(NamedTuple):
    """Models with equal ones share a rank's tower."""

    weights: tuple[Path, tuple[Path, ...], bool]  # the files, their adapters, and whether it trains whole
    processor: tuple[Path, str]


def tower_key(spec: ModelSpec) -> TowerKey:
    adapters = tuple(each.folder for each in spec.adapters)
    return TowerKey(
        (spec.config_folder, adapters, spec.source.tower == "full"),
        (spec.folder_with(*PROCESSOR_FILES), repr(spec.source.processor)),
    )


class TowerSize(NamedTuple):
    """In numbers."""

    key: TowerKey
    parameters: int
    frozen: int  # its stored buffers too
    trained: int
    layer: int  # that a patch leaves for the backward pass, in the largest layer
    layers: int  # and in all
    patches: int | None  # of a picture at its largest. None: that goes by the picture's size
    most_patches: float

    def picture_patches(self, prompt_tokens: int) -> int:
        """A picture whose size decides is taken to fill the prompt."""
        return self.patches or int(min(self.most_patches, prompt_tokens * _PATCHES_PER_TOKEN))


def tower_size(spec: ModelSpec) -> TowerSize:
    tensors, trained, model = tower_tensors(spec), trained_shapes(spec), whole_model(spec.multimodal)
    parts = [module for name, module in parts_owner(model).named_children() if spec.in_tower(name)]
    layers = [_kept_by(layer) for part in parts for layer in find_layers(part)] or [0]
    config, settings = spec.multimodal.vision_config, image_settings(spec)
    pixels = settings.get("max_pixels") or _longest_edge(settings, "size")
    is_area = pixels and "merge_size" in settings  # as in Qwen's
    return TowerSize(
        tower_key(spec),
        sum(each.numel() for each in tensors.values() if isinstance(each, nn.Parameter)),
        sum(each.numel() for name, each in tensors.items() if name not in trained),
        sum(map(math.prod, trained.values())),
        max(layers),
        sum(layers),
        _patches(config, settings),
        pixels / _area(config.patch_size) if is_area else math.inf,
    )


def _kept_by(layer: nn.Module) -> int:
    """Each product's input and output, twice if they are clamped. What products share makes up for LayerNorms."""
    modules = [*layer.modules()]
    products = [each for each in modules if isinstance(each, nn.Linear)]
    copies = 1 + any(getattr(each, "use_clipped_linears", False) for each in modules)
    norms = sum("RMSNorm" in type(each).__name__ for each in modules)
    width = min((each.in_features for each in products), default=0)
    return copies * sum(each.in_features + each.out_features for each in products) + 2 * norms * width


def _patches(config: Any, settings: dict[str, Any]) -> int | None:
    if pooled := getattr(config, "pooling_kernel_size", None):
        return settings.get("max_soft_tokens", 280) * pooled**2
    if not getattr(config, "image_size", None) or config.model_type == "pixtral" or "merge_size" in settings:
        return None
    tile = _area(config.image_size)
    edges = [_longest_edge(settings, key) for key in ("size", "max_image_size")]
    crops = [math.prod(each) // tile for each in settings.get("image_grid_pinpoints") or ()]
    if settings.get("do_pan_and_scan"):
        crops.append(settings.get("pan_and_scan_max_num_crops") or 4)
    if settings.get("do_image_splitting") and edges[0] > edges[1] > 0:
        crops.append(math.ceil(edges[0] / edges[1]) ** 2)
    if settings.get("crop_to_patches", True):
        crops.append(settings.get("max_patches") or 0)
    return (1 + max(crops, default=0)) * tile // _area(config.patch_size)


def _longest_edge(settings: dict[str, Any], key: str) -> int:
    return (size.get("longest_edge") or 0) if isinstance(size := settings.get(key), dict) else 0


def _area(sides: Any) -> int:
    return sides**2 if isinstance(sides, int) else math.prod(sides)
