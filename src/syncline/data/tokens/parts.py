"""Messages whose content is a list of texts and pictures, and the text that stands for a picture."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING, Any, Protocol

from syncline.data.table import RowError
from syncline.pictures import Picture, PictureError

if TYPE_CHECKING:  # these import NumPy, and a tool's process starts without it
    from syncline.placeholders import Shown
    from syncline.samples import Messages

Message = dict[str, Any]


class Processor(Protocol):
    """What tokenising needs of a vision model's processor."""

    why_blind: str | None

    @property
    def token(self) -> str: ...

    @property
    def token_id(self) -> int | None: ...

    def show(self, picture: Picture) -> tuple[str, Shown]: ...


class Placed(dict[str, Any]):
    """An image part as a template gets it. Where that writes `token`, the model reads `text`."""

    def __init__(self, processor: Processor, picture: Picture) -> None:
        super().__init__(type="image")
        self.text, self.shown = processor.show(picture)
        self.token = processor.token


def parts_of(content: Any) -> list[Message]:
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def text_of(content: Any, picture: str = "") -> str:
    """With `picture` for each of its pictures."""
    return "".join(part["text"] if part["type"] == "text" else picture for part in parts_of(content))


def image_parts(content: str | Messages) -> list[Any]:
    found = () if isinstance(content, str) else (message.get("content") for message in content)
    return [part for parts in found if isinstance(parts, list) for part in parts if part["type"] == "image"]


def with_image_parts(messages: Messages, change: Callable[[Message], Message]) -> Messages:
    return [
        each | {"content": [change(part) if part["type"] == "image" else part for part in each["content"]]}
        if isinstance(each.get("content"), list)
        else each
        for each in messages
    ]


def placed(messages: Messages, processor: Processor | None) -> Messages:
    """With each image part `Placed`, if it isn't yet. Raises RowError."""
    if not image_parts(messages):
        return messages
    if image_parts([each for each in messages if each["role"] == "assistant"]):
        raise RowError(
            "a turn of the assistant's has a picture, which no model writes. Move it to a message of the user's."
        )
    numbers = count(1)

    def place(part: Message) -> Placed:
        number = next(numbers)
        if isinstance(part, Placed):
            return part
        if processor is None:
            raise RowError(f"picture {number} can't be shown, as this model reads only text. Take it out.")
        try:
            return Placed(processor, part["image"])
        except PictureError as error:
            raise RowError(f"picture {number} {error}") from None

    return with_image_parts(messages, place)
