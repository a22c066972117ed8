"""A picture as its file's bytes, and as a person sees it."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import xxhash

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000  # decoded, that is 240 MB
MAX_BYTES = 64 * 2**20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow reads some others by running a program
TOO_LARGE = "is over 64 MiB, the limit. Scale it down."
_TOO_MANY_PIXELS = f"has over {MAX_PIXELS:,} pixels, the limit. Scale it down."
_ORIENTATION = 0x0112
_TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # from that tag's values to Pillow's `Transpose`


class PictureError(ValueError):
    """Its text is a clause, such as "is cut short. Replace it." Whoever knows the picture's place puts that first."""


@dataclass(frozen=True)
class Picture:
    """Two are equal if their files are."""

    data: bytes = field(compare=False, repr=False)
    digest: str
    size: tuple[int, int]  # width and height, upright

    @classmethod
    def of(cls, given: "bytes | Image") -> Self:
        """Decodes it once, so that a broken one is found here and not on a rank."""
        data = given if isinstance(given, bytes) else as_file(given)
        if len(data) > MAX_BYTES:
            raise PictureError(TOO_LARGE)
        with opened(io.BytesIO(data)) as image:
            return cls(data, xxhash.xxh3_128_hexdigest(data), _upright(image).size)

    def image(self) -> "Image":
        """As a person sees it: upright, in RGB, and on white where it is transparent."""
        with opened(io.BytesIO(self.data)) as image:
            return _seen(image)

    def thumbnail(self, side: int) -> "Image":
        with opened(io.BytesIO(self.data)) as image:
            image.draft(None, (2 * side, 2 * side))  # a JPEG is decoded at down to an eighth of its size
            (small := _seen(image)).thumbnail((side, side))
            return small


def file_kind(data: bytes) -> str:
    """As in a suffix or a media type. Pillow calls a phone's JPEG with a depth map or a preview MPO."""
    with opened(io.BytesIO(data)) as image:
        return str(image.format).lower().replace("mpo", "jpeg")


def as_images(value: Any) -> Any:
    """For users' code: its lists and dicts again, with a `lazy_image` for each `Picture`."""
    return map_leaves(value, Picture, lambda each: lazy_image(each.data, each.digest, each.size))


def map_leaves(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: map_leaves(each, kind, change) for key, each in value.items()}
    if type(value) is list:
        return [map_leaves(each, kind, change) for each in value]
    return change(value) if isinstance(value, kind) else value


def lazy_image(data: bytes, digest: str, size: tuple[int, int]) -> "Image":
    """`Picture.image`, decoded when its pixels are first read. Until then it is copied and sent as its file."""
    return _lazy_class()(Picture(data, digest, size))


@cache
def _lazy_class() -> type:
    from PIL import Image

    class LazyImage(Image.Image):
        def __init__(self, picture: Picture) -> None:
            super().__init__()
            self._mode, self._size = "RGB", picture.size
            self.undecoded: Picture | None = picture

        def load(self) -> Any:
            if picture := self.undecoded:
                self.im, self.undecoded = picture.image().im, None
            return super().load()

        def __reduce__(self) -> tuple[Any, ...]:
            if picture := self.undecoded:
                return lazy_image, (picture.data, picture.digest, picture.size)
            return Image.Image, (), self.__getstate__()

    return LazyImage


@contextmanager
def opened(file: Any) -> Iterator["Image"]:
    """With only its header read. Whatever goes wrong in decoding it meanwhile is a PictureError too."""
    from PIL import Image

    with _explained(), Image.open(file, formats=FORMATS) as image:
        _check_pixels(image)
        yield image


def as_file(image: "Image") -> bytes:
    if picture := getattr(image, "undecoded", None):
        return picture.data
    with _explained():
        _check_pixels(image)
        _seen(image).save(file := io.BytesIO(), "PNG", compress_level=1)
        return file.getvalue()


@contextmanager
def _explained() -> Iterator[None]:
    from PIL import Image

    try:
        yield
    except (PictureError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PictureError(_TOO_MANY_PIXELS) from None
    except Image.UnidentifiedImageError:
        raise PictureError("is not a JPEG, PNG, WebP, GIF, BMP or TIFF file. Save it as one.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise PictureError(f"can't be read ({error!s:.200}). Replace it.") from None


def _check_pixels(image: "Image") -> None:
    if image.width * image.height > MAX_PIXELS:
        raise PictureError(_TOO_MANY_PIXELS)
    if image.mode in ("I", "F"):
        raise PictureError(
            "has signed, 32-bit or float pixels, of no known range. Save it with 8 or 16 bits."
        )


def _seen(image: "Image") -> "Image":
    """A copy with no tags: transformers would turn it again, and a comment may be of any size."""
    (seen := _in_rgb(_upright(image))).info = {}
    return seen


def _upright(image: "Image") -> "Image":
    """Pillow's `exif_transpose` writes the other tags again, and fails on one of an odd type."""
    from PIL import Image

    image.load()  # which turns a TIFF, and drops its tag
    turn = None
    with suppress(Exception):  # a viewer shows a picture whose tags are broken
        turn = Image.Transpose(_TURNS[image.getexif()[_ORIENTATION]])
    return image if turn is None else image.transpose(turn)


def _in_rgb(image: "Image") -> "Image":
    from PIL import Image

    if image.mode.startswith("I;16"):  # `convert` would clip it to white
        import numpy as np  # a reward's worker starts without it

        levels = np.asarray(image)
        if image.has_transparency_data:
            levels = np.where(levels == image.info["transparency"], 0xFFFF, levels)
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
