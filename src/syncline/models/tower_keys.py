"""Refuses a `tower` or a `processor` that a model can't take, before any weights are read."""

import copy
from dataclasses import replace

import torch

from syncline.errors import InputError
from syncline.models.processor import Processor
from syncline.models.spec import ModelSpec
from syncline.models.tower import Tower
from syncline.pictures import Picture
from syncline.shards.box import Shard


def require_sight(spec: ModelSpec) -> None:
    if spec.why_blind and (keys := spec.source.changed("tower", "processor")):
        raise InputError(
            f"model.{keys[0]} has no effect on {spec.source.path}, as {spec.why_blind} Or remove the key."
        )


def plain_picture() -> Picture:
    from PIL import Image

    return Picture.of(Image.new("RGB", (320, 240), "teal"))  # Idefics3 takes tiles of zeros for padding


def try_processor(spec: ModelSpec) -> None:
    """On one picture, and through a tower of one layer, which gives as many features as the whole would."""
    picture, place = plain_picture(), f"model.processor={spec.source.processor}"
    try:
        _, shown = Processor(spec).show(picture)
        tower = Tower(_with_one_layer(spec), torch.device("cpu"), torch.float32, _zero)
        features = len(tower.frozen_features(picture))
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error.__context__ or error).split())
        raise InputError(
            f"{place} fails on a plain picture for {spec.source.path} ({cause:.200}). Correct or remove it."
        ) from None
    if features != shown.tokens:
        raise InputError(
            f"{place} gives a picture {shown.tokens} tokens, and the tower of {spec.source.path} then makes "
            f"{features} features of it. Leave the size of its tiles and patches as it is."
        )


def _zero(shards: list[Shard]) -> None:
    for shard in shards:
        shard.tensor.zero_()


def _with_one_layer(spec: ModelSpec) -> ModelSpec:
    whole = copy.deepcopy(spec.multimodal)
    for key in vars(whole.vision_config).keys() & {"depth", "num_hidden_layers"}:
        setattr(whole.vision_config, key, 1)
    if (taken := getattr(whole, "vision_feature_layer", None)) is not None:
        whole.vision_feature_layer = -1 if isinstance(taken, int) else [-1] * len(taken)
    return replace(spec.with_frozen_tower(), multimodal=whole)
