"""A vision model's own processor: the text that stands for a picture, and the tensors that its tower takes."""

import inspect
import json
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from syncline.errors import InputError
from syncline.models.hub import blame
from syncline.models.spec import ModelSpec
from syncline.pictures import Picture, PictureError
from syncline.placeholders import Shown
from syncline.shards.files import PROCESSOR_FILES

if TYPE_CHECKING:
    from PIL.Image import Image

_KEPT_SIZES = 4096
_SHAPES_ONLY = {"resample": 0, "do_rescale": False, "do_normalize": False}  # 0 takes the nearest pixel


class Processor:
    """It loads at its first use, so a run without pictures never needs it."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self.why_blind = spec, spec.why_blind
        self._layout = lru_cache(_KEPT_SIZES)(self._find_layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return Processor, (self._spec,)

    @property
    def token(self) -> str:
        """What a chat template writes for a picture."""
        return self._loaded.image_token

    @property
    def token_id(self) -> int | None:
        """The placeholder's, if the model reads pictures."""
        return None if self.why_blind else self._spec.multimodal.image_token_id

    def show(self, picture: Picture) -> tuple[str, Shown]:
        """The text that takes the place of `token`, and the picture as the model reads it. Raises PictureError."""
        if self.why_blind:
            raise PictureError(f"can't be shown to {self._spec.source.path}, as {self.why_blind}")
        text, tokens, grid = self._layout(picture.size)
        return text, Shown(picture, self._spec.multimodal.image_token_id, tokens, grid)

    def inputs(self, *pictures: Picture) -> dict[str, Any]:
        return self._process(*(each.image() for each in pictures))

    def _find_layout(self, size: tuple[int, int]) -> tuple[str, int, tuple[int, int] | None]:
        from PIL import Image

        found = self._process(Image.new("RGB", size), **_SHAPES_ONLY)
        whole, vision = self._spec.multimodal, self._spec.vision
        assert vision is not None
        tokens, grid = int((found["input_ids"] == whole.image_token_id).sum()), None
        if not tokens:
            raise InputError(
                f"model: the processor of {self._spec.source.path} doesn't write the image_token_id of its "
                f"config.json, {whole.image_token_id}. Use the model's own tokenizer and processor files."
            )
        if vision.mrope:
            _, rows, columns = (found["image_grid_thw"][0] // whole.vision_config.spatial_merge_size).tolist()
            grid = rows, columns
        return found["text_replacement_offsets"][0][0]["replacement"], tokens, grid

    def _process(self, *images: "Image", **changes: Any) -> dict[str, Any]:
        processor, options = self._loaded, {"return_text_replacement_offsets": True, "return_tensors": "pt"}
        # A picture that is 1 or 3 pixels high would be taken for one whose channels come first.
        settings = {"input_data_format": "channels_first", **self._spec.source.processor, **changes}
        text = self.token * len(images)
        try:
            return dict(processor(images=[[*images]], text=[text], images_kwargs=settings, **options))
        except (ValueError, TypeError, ArithmeticError) as error:
            fix = "Crop or scale it" + (", or check model.processor" if self._spec.source.processor else "")
            raise PictureError(f"is refused by the model's processor ({error!s:.200}). {fix}.") from None

    @cached_property
    def _loaded(self) -> Any:
        """With no part for video or audio: some of those need torchvision."""
        spec, vision = self._spec, self._spec.vision
        assert vision is not None
        folder = spec.folder_with(*PROCESSOR_FILES)
        with blame(spec.place, "its processor can't be loaded"):
            own = vision.processor
            kind: Any = getattr(transformers, own) if own else PROCESSOR_MAPPING[type(spec.multimodal)]
            images = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            path = folder / PROCESSOR_FILES[0]
            settings = json.loads(path.read_bytes()) if path.exists() else {}
            # A processor may add to its tokenizer, so it gets a copy of its own.
            parts = {"image_processor": images, "tokenizer": spec.stored_tokenizer()}
            unchecked: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": _any_class})
            settings = {key: settings[key] for key in settings.keys() & inspect.signature(kind).parameters}
            processor = unchecked(**settings | dict.fromkeys(kind.get_attributes()) | parts)
        known = images.valid_kwargs.__annotations__.keys() - {"return_tensors", "device", "input_data_format"}
        if unknown := sorted(spec.source.processor.keys() - known):
            raise InputError(
                f"model.processor has {unknown[0]!r}, which {type(images).__name__} doesn't take. "
                f"Use some of {', '.join(sorted(known))}."
            )
        return processor


def _any_class(*arguments: Any) -> None:
    return None
