"""A message's pictures as a template gets them, and the text that stands for each."""

from __future__ import annotations

from itertools import count
from typing import TYPE_CHECKING, Any, Protocol

from syncline.data.table import RowError
from syncline.messages import Message, image_parts, with_image_parts
from syncline.pictures import Picture, PictureError

if TYPE_CHECKING:  # these import NumPy, and a tool's process starts without it
    from syncline.placeholders import Shown
    from syncline.samples import Messages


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
