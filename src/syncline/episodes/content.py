"""What a tool or an environment returns, as a message's content: text, or a list of text and image parts."""

import contextlib
import sys
from typing import Any, get_args

from syncline.errors import InputError
from syncline.messages import parts_of, text_of
from syncline.pictures import MAX_BYTES, Picture, PictureError
from syncline.processes.values import TooDeep, encodable, measure

Content = str | list[dict[str, Any]]

MAX_CHARACTERS = 2**20  # more fits in no context, and would take long to tokenise
_MOST_PICTURES = 64


def as_content(value: Any, giver: str) -> Content:
    """Anything but parts is its `str`. An InputError begins with the `giver`."""
    if (parts := _parts(value)) is None:
        return _text(value, giver)
    text = _text(text_of(parts), giver)
    if not (count := sum(part["type"] == "image" for part in parts)):
        return text
    if count > _MOST_PICTURES:
        raise InputError(f"{giver} returned more than {_MOST_PICTURES} pictures, which is the limit.")
    content, room = list[dict[str, Any]](), MAX_BYTES
    for part in parts:
        if part["type"] == "text":
            content += parts_of(encodable(part["text"]))
            continue
        content.append({"type": "image", "image": (picture := _picture(part["image"], giver))})
        if (room := room - len(picture.data)) < 0:
            raise InputError(f"{giver} returned over {MAX_BYTES >> 20} MiB of pictures, which is the limit.")
    return content


def has_parts(value: Any) -> bool:
    return _parts(value) is not None


def appended(content: Content | None, more: Content) -> Content:
    if isinstance(content := content or "", str) and isinstance(more, str):
        return content + more
    return [*(parts_of(content) if content else ()), *parts_of(more)]


def names_a_picture(hint: Any) -> bool:
    """Whether a type hint has PIL's image in it."""
    return hint is _image_class() or any(map(names_a_picture, get_args(hint)))


def _image_class() -> Any:
    """Code that hasn't imported Pillow has no image, and its process is spared the import."""
    return getattr(sys.modules.get("PIL.Image"), "Image", Picture)


def _parts(value: Any) -> list[dict[str, Any]] | None:
    """None for other data, such as a list of texts or of search results."""
    items, parts = value if isinstance(value, list | tuple) else [value], []
    for item in items:
        if isinstance(item, str):
            parts += parts_of(item)
        elif isinstance(item, _image_class()):
            parts.append({"type": "image", "image": item})
        elif _is_part(item, "image") or (_is_part(item, "text") and isinstance(item["text"], str)):
            parts.append(item)
        else:
            return None
    is_text = items is value and all(isinstance(item, dict) and len(item) == 2 for item in items)
    return parts if parts and (is_text or any(part["type"] == "image" for part in parts)) else None


def _is_part(item: Any, kind: str) -> bool:
    return isinstance(item, dict) and kind in item and item.get("type") == kind


def _picture(given: Any, giver: str) -> Picture:
    """A path or a URL is never opened: the model may have chosen it."""
    if not isinstance(given, bytes | _image_class()):
        raise InputError(
            f"{giver} returned a picture of the type {type(given).__name__}. Give a PIL image, or a file's bytes."
        )
    try:
        return Picture.of(given)
    except PictureError as error:
        raise InputError(f"{giver} returned a picture that {error}") from None


def _text(value: Any, giver: str) -> str:
    limit, size = MAX_CHARACTERS, 0
    if isinstance(value, bytes | bytearray | list | tuple | set | dict):  # its text may not fit in memory
        with contextlib.suppress(TooDeep):
            size = measure(value, limit)
    if size > limit or len(text := str(value)) > limit:
        raise InputError(f"{giver} returned more than {limit:,} characters, which is the limit.")
    return encodable(text)
