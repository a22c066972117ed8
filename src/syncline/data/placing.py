"""Where in a conversation the pictures of a row's columns go."""

import re
from typing import Any

from syncline.data.forms.pictures import PICTURE_COLUMNS, stored_in
from syncline.data.stored_pictures import Stored
from syncline.data.table import Row, RowError
from syncline.messages import Message, image_parts, parts_of, with_image_parts
from syncline.pictures import Picture
from syncline.samples import Messages

_TAG = "<image>"  # where verl, LLaMA-Factory and LLaVA's data put a picture


def with_pictures(row: Row, content: Any) -> Any:
    """The text, or the conversation with each of the row's pictures in an image part."""
    pictures = _of_columns(row)
    if isinstance(content, str) and pictures:
        raise RowError(
            'the row has a picture, which only a conversation can show. Give it "messages" or a "prompt", '
            "and leave out data.chat=false."
        )
    parts = image_parts(content)
    if not (parts or pictures):
        return content
    own = [part["image"] for part in parts if "image" in part]
    if not all(isinstance(each, Stored | Picture) for each in own):
        raise RowError('"history" has a picture. Put the whole conversation in "messages".')
    if len(own) == len(parts):
        if {*pictures} <= {*own}:
            return content
        content = [each if each["role"] == "assistant" else _tags_as_parts(each) for each in content]
        content = content if image_parts(content) else _before_question(content, len(pictures))
    places = [part for part in image_parts(content) if "image" not in part]
    order = [part.get("index", at) for at, part in enumerate(places)]
    if sorted(order) != list(range(len(pictures))):
        has = f"the indices {order}" if len(places) == len(pictures) else f"{len(places)} place(s)"
        raise RowError(
            f'the row has {len(pictures)} picture(s) in "image" or "images", and its messages have {has} for them. '
            f"Give each picture one image part, or one {_TAG} in the text."
        )
    waiting = (pictures[index] for index in order)
    return with_image_parts(
        content, lambda part: part if "image" in part else {"type": "image", "image": next(waiting)}
    )


def _of_columns(row: Row) -> list[Any]:
    for column in PICTURE_COLUMNS:
        if column in row and (found := stored_in(row[column])):
            return found
    return []


def _tags_as_parts(message: Message) -> Message:
    parts: list[Message] = []
    for part in parts_of(message["content"]):
        if part["type"] != "text":
            parts.append(part)
            continue
        pieces = filter(None, re.split(f"({_TAG})", part["text"]))
        parts += ({"type": "image"} if each == _TAG else {"type": "text", "text": each} for each in pieces)
    return message | {"content": parts} if any(part["type"] == "image" for part in parts) else message


def _before_question(messages: Messages, count: int) -> Messages:
    at = next((at for at, each in enumerate(messages) if each["role"] == "user"), None)
    if at is None:
        raise RowError("the row has a picture, and no message of the user's to show it in. Add one.")
    parts = [{"type": "image"}] * count + parts_of(messages[at]["content"])
    return [*messages[:at], messages[at] | {"content": parts}, *messages[at + 1 :]]
