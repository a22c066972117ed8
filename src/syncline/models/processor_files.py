"""A processor's files as plain JSON objects, with `model.processor` written in."""

from collections.abc import Mapping
from typing import Any

from syncline.models.hub import read_json
from syncline.models.spec import ModelSpec
from syncline.shards.files import PROCESSOR_FILES

_WHOLE, _IMAGES = PROCESSOR_FILES[:2]
_OVER_SIZE = ("min_pixels", "max_pixels")  # in a file, Qwen's take the place of `size`


def processor_settings(spec: ModelSpec) -> dict[str, dict[str, Any]]:
    """By file. transformers makes of them the processor that training has."""
    folder, own = spec.folder_with(*PROCESSOR_FILES), spec.source.processor
    files = {
        name: read_json(spec.place, folder / name) for name in (_WHOLE, _IMAGES) if (folder / name).exists()
    }
    for key in files.get(_WHOLE, {}).keys() & {"image_processor", "images_kwargs"}:
        files[_WHOLE][key] = _with(files[_WHOLE][key], own)
    return files | {name: _with(files[name], own) for name in files.keys() & {_IMAGES}}


def image_settings(spec: ModelSpec) -> dict[str, Any]:
    """The image processor's."""
    files = processor_settings(spec)
    return files.get(_WHOLE, {}).get("image_processor") or files.get(_IMAGES, {})


def _with(stored: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in stored.items() if key not in _OVER_SIZE or "size" not in own}
    return kept | dict(own)
