"""Messages whose content is text, or a list of text and image parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # it imports NumPy, and a tool's process starts without it
    from syncline.samples import Messages

Message = dict[str, Any]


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
