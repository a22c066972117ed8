"""Conversations: the many ways they are stored, and what makes one valid."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from syncline.data.table import RowError, excerpt, quoted

_ROLES = ("user", "assistant", "system", "tool")
_RARER_ROLES = ("developer", "function", "ipython", "environment")
_OTHER_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"} | {role: role for role in _ROLES}
_MARKS_UP = re.compile(r"[<>\[\]|]")
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.I)
_HAS_SPEAKER = re.compile(
    r"""["']role["']\s*:|["']from["']\s*:\s*["'](human|gpt|system|user|assistant)""", re.I
)


def standard_content(value: Any, column: str, odd_roles: list[str]) -> Any:
    """Text, or messages with `role` and `content`, wherever the value can be read as one of the two.

    Roles that few templates know are added to `odd_roles`.
    """
    if type(value) is str and "{" not in value:
        return value
    if type(value) is list:
        for message in value:  # most need no change, and this runs for every row
            if (
                type(message) is not dict
                or message.get("role") not in _ROLES
                or type(message.get("content")) is not str
            ):
                break
        else:
            return value
    if isinstance(value, bytes):  # Parquet from writers that don't mark text as text
        with suppress(UnicodeDecodeError):
            value = value.decode()
    if isinstance(value, str):
        if not (_STARTS_AS_MESSAGES.match(value) and _HAS_SPEAKER.search(value)):
            return value
        value = _parse_messages(value, column)
    elif not isinstance(value, list) and hasattr(value, "tolist"):  # pandas holds lists as arrays
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        return [_standard_message(message, odd_roles) for message in value]
    return _number_as_text(value)


def make_chat(row: dict[str, Any]) -> None:
    """Applies data.chat. Text that answers a prompt of messages is read as the assistant's turn anyway."""
    prompt = row.get("prompt")
    if isinstance(prompt, str):
        # An empty prompt is left to be refused, and one beside whole conversations only repeats them.
        if prompt.strip() and not isinstance(row.get("chosen"), list):
            row["prompt"] = [{"role": "user", "content": prompt}]
    elif prompt is None and row.get("messages") is None:
        for column in ("text", "chosen"):
            if isinstance(row.get(column), str):
                raise RowError(
                    f'data.chat=true needs a "prompt" for the user\'s turn; found {quoted(row)}. '
                    "Set data.columns.prompt=NAME, or remove data.chat."
                )


def check_content(value: Any, column: str) -> None:
    """Raise RowError unless the value is text or a conversation."""
    if isinstance(value, list) and value:
        for number, message in enumerate(value, 1):
            if fault := _message_fault(message):
                raise RowError(f'message {number} of "{column}" {fault}')
    elif value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise RowError(f'"{column}" is empty. Fill it in, or remove the row.')
    elif not isinstance(value, str):
        raise RowError(f'"{column}" is {excerpt(value)}. Make it text, or a list of messages.')


def _parse_messages(text: str, column: str) -> Any:
    try:
        messages, end = json.JSONDecoder().raw_decode(text.strip())
    except ValueError as error:
        try:
            return ast.literal_eval(text.strip())  # how pandas writes a list into a cell
        except (ValueError, TypeError, SyntaxError, MemoryError):
            raise RowError(
                f'"{column}" starts like a list of messages, but is not valid JSON ({error}). Mend the JSON.'
            ) from None
    return messages if end == len(text.strip()) else text  # more follows: a prompt that quotes messages


def _standard_message(message: Any, odd_roles: list[str]) -> Any:
    if not isinstance(message, dict):
        return message
    if message.get("role") in _ROLES and isinstance(message.get("content"), str):
        return message
    message = {_standard_key(key): value for key, value in message.items()}
    for ours, sharegpt in (("role", "from"), ("content", "value")):
        if ours not in message and sharegpt in message:
            message[ours] = message.pop(sharegpt)
    if isinstance(role := message.get("role"), str):
        message["role"] = _OTHER_ROLES.get(role.strip().lower(), role)
        if role and message["role"] not in (*_ROLES, *_RARER_ROLES):
            odd_roles.append(role)
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        message["content"] = "".join(part["text"] for part in content)  # text templates can't take parts
    elif content is not None:
        message["content"] = _number_as_text(content)
    return message


def _standard_key(key: Any) -> Any:
    folded = key.strip().lower() if isinstance(key, str) else key
    return folded if folded in ("role", "content", "from", "value") else key


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _number_as_text(value: Any) -> Any:
    if type(value) not in (int, float):
        return value
    return str(value) if value == value else None  # NaN is how pandas says "missing"


def _message_fault(message: Any) -> str | None:
    if not isinstance(message, dict):
        return f'is {excerpt(message)}. Write it as {{"role": "user", "content": "..."}}.'
    role, content = message.get("role"), message.get("content")
    if not role or not isinstance(role, str):
        return f'has no "role"; found {quoted(message)}. Give it one, such as "user".'
    if role not in _ROLES and (not role.isprintable() or _MARKS_UP.search(role)):
        return (
            f'has the role {excerpt(role)}, which could open another turn. Use a plain name, such as "user".'
        )
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return None
    if content is None:
        return f'has no "content"; found {quoted(message)}. Give it its text.'
    return f"has the content {excerpt(content)}. Make it text: images and audio are not supported."
