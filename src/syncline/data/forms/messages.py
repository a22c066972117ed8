"""Conversations: the many ways they are stored, and the one form that templates get."""

import ast
import json
import re
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from syncline.data.forms.calls import split_calls, standard_calls
from syncline.data.forms.cells import as_flag, is_missing, number_as_text
from syncline.data.table import RowError, excerpt, quoted
from syncline.messages import Message
from syncline.samples import Messages

_ROLES = ("user", "assistant", "system", "tool", "developer")
_ALIASES = {
    **{role: role for role in (*_ROLES, "function_call")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
    "tool_call": "function_call",
}
_LEARN_FLAGS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training")
_PARTIAL_FLAGS = ("train_detail", "training_detail")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text")
_MEDIA_KEYS = ("image", "images", "image_url", "audio", "input_audio", "video", "videos", "file")
_MEDIA_PART = re.compile(r"(input_|output_)?(image|audio|video|file)(_url)?")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_IMAGE_KEYS = ("image", "path", "url", "image_url", "bytes", "value")
_ONLY_TEXT = ("assistant", "function_call", *_REASONING_KEYS)
_NO_MEDIA = "Give its content as text, or as text and image parts: video, audio and files are not supported."
_MARKS_UP = re.compile(r"[<>\[\]|]")
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.I)
_HAS_SPEAKER = re.compile(
    r"""["']role["']\s*:|["']from["']\s*:\s*["'](human|gpt|system|user|assistant|function_call)""", re.I
)


def standard_content(value: Any, column: str) -> Any:
    """Text, or messages in the standard form, wherever the value can be read as one of the two.

    Anything else stays as it is: it may be meant for reward functions. `check_content` says what is wrong.
    """
    if (type(value) is str and "{" not in value) or (type(value) is list and _are_plain(value)):
        return value
    if type(value) is list and (renamed := _from_plain_sharegpt(value)):
        return renamed
    if isinstance(value, bytes):  # Parquet from writers that don't mark text as text
        with suppress(UnicodeDecodeError):
            value = value.decode()
    if isinstance(value, str):
        if not (_STARTS_AS_MESSAGES.match(value) and _HAS_SPEAKER.search(value)):
            return value
        value = _parse_messages(value, column)
    elif not isinstance(value, list) and hasattr(value, "tolist"):  # pandas holds lists as arrays
        value = value.tolist()
    if isinstance(value, dict) and column in ("completion", "chosen", "rejected"):
        with suppress(RowError):
            return _standard_messages([value], column)
    if isinstance(value, (list, tuple)):
        with suppress(RowError):
            return _standard_messages(value, column)
        return list(value)
    return number_as_text(value)


def check_content(value: Any, column: str) -> None:
    """Raises RowError unless what `standard_content` gave is text or a conversation."""
    if isinstance(value, list) and value:
        if not _are_plain(value):
            _standard_messages(value, column)
    elif value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise RowError(f'"{column}" is empty. Fill it in, or remove the row.')
    elif not isinstance(value, str):
        if isinstance(value, dict) and not {"role", "from"}.isdisjoint(value):
            _standard_messages([value], column)
        raise RowError(f'"{column}" is {excerpt(value)}. Make it text, or a list of messages.')


def turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _are_plain(messages: list[Any]) -> bool:
    """Most need no change, and this runs for every row."""
    for message in messages:
        if (
            type(message) is not dict
            or len(message) != 2
            or message.get("role") not in _ROLES
            or type(message.get("content")) is not str
        ):
            return False
    return True


def _from_plain_sharegpt(turns: list[Any]) -> Messages | None:
    """A short cut for the next most usual form."""
    try:
        messages = [
            {"role": _ALIASES[each["from"]], "content": each["value"]} for each in turns if len(each) == 2
        ]
    except (KeyError, TypeError, IndexError):
        return None
    return messages if len(messages) == len(turns) and _are_plain(messages) else None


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


def _standard_messages(items: Any, column: str) -> Messages:
    """ShareGPT and the Responses API store an answer's reasoning, text and calls apart. Here they are one turn."""
    messages: Messages = []
    last_kind = None
    for number, item in enumerate(items, 1):
        try:
            kind, message = _standard_message(item)
        except RowError as error:
            raise RowError(f'message {number} of "{column}" {error}') from None
        last = messages[-1] if messages else {}
        goes_on = last_kind == "reasoning" or (
            kind == "function_call" and last.get("weight") == message.get("weight")
        )
        if goes_on and last.get("role") == message["role"]:
            messages[-1] = last | message | _sum(last, message)
        else:
            messages.append(message)
        last_kind = kind
    return messages


def _sum(first: Message, second: Message) -> Message:
    keys = (key for key in ("content", "reasoning_content", "tool_calls") if key in first and key in second)
    return {key: first[key] + second[key] for key in keys}


def _standard_message(item: Any) -> tuple[str, Message]:
    """Its kind, which is a role, "function_call" or "reasoning", and the message."""
    if not isinstance(item, dict):
        raise RowError(f'is {excerpt(item)}. Write it as {{"role": "user", "content": "..."}}.')
    given = {_standard_key(key): value for key, value in item.items() if value is not None}
    if "role" in given or "from" in given:
        kind = _kind(given.pop("role") if "role" in given else given.pop("from"))
    else:
        given = _from_responses_item(given, item)
        kind = given.pop("role")
    role = "assistant" if kind in ("function_call", "reasoning") else kind
    if media := [key for key in _MEDIA_KEYS if given.get(key)]:
        raise RowError(f"has {quoted(media)}. {_NO_MEDIA}")
    if given.get("type") == "message":  # a Responses item, whose other keys are bookkeeping
        given = {key: value for key, value in given.items() if key not in ("type", "id", "status")}
    refusal = given.pop("refusal", None)
    content = given.pop("content") if "content" in given else given.pop("value", None)
    content = refusal if refusal and not content else content
    text, reasoning, calls = _read_content(content, kind)
    if kind == "reasoning":
        text, reasoning = "", text or ""
    for key in ("tool_calls", "function_call"):
        calls += standard_calls(given.pop(key, None))
    reasoning = _pop_reasoning(given) + reasoning
    if kind == "function_call" and not calls:
        raise RowError('is a "function_call", but has no call. Give it one, or remove it.')
    if text is None and not (calls or reasoning):
        raise RowError(f'has no "content"; found {quoted(item)}. Give it its text.')
    if role != "assistant" and (calls or reasoning):
        what = "tool calls" if calls else "reasoning"
        raise RowError(f"has {what}, but its role is {excerpt(role)}. Move that to a turn of the assistant.")
    extras = {"reasoning_content": reasoning, "tool_calls": calls}
    message = turn(role, text or "") | {key: value for key, value in extras.items() if value}
    if _pop_is_context(given, role):
        message["weight"] = 0
    return kind, message | given  # a template may read keys of its own


def _standard_key(key: Any) -> Any:
    folded = key.strip().lower() if isinstance(key, str) else key
    return folded if folded in ("role", "content", "from", "value") else key


def _kind(role: Any) -> str:
    if not role or not isinstance(role, str):
        raise RowError(f'has the role {excerpt(role)}. Give it one such as "user".')
    if not role.isprintable() or _MARKS_UP.search(role):
        raise RowError(
            f'has the role {excerpt(role)}, which could open another turn. Use a plain name, such as "user".'
        )
    folded = role.strip().lower()
    if folded not in _ALIASES and get_close_matches(folded, ["assistant"], cutoff=0.8):
        raise RowError(f'has the role {excerpt(role)}, which would not be learnt. Did you mean "assistant"?')
    return _ALIASES.get(folded, role)


def _from_responses_item(given: Message, item: Message) -> Message:
    kind = given.get("type")
    flags = {key: given.pop(key) for key in _LEARN_FLAGS if key in given}
    if kind == "function_call":
        return {"role": kind, "tool_calls": [given], **flags}
    if kind == "function_call_output":
        named = {"tool_call_id": given["call_id"]} if "call_id" in given else {}
        return {"role": "tool", "content": given.get("output"), **named, **flags}
    if kind == "reasoning":
        parts = given.get("content") or given.get("summary") or []
        texts = [_read_content([part], kind)[0] for part in (parts if isinstance(parts, list) else [parts])]
        return {"role": kind, "content": "\n\n".join(filter(None, texts)), **flags}
    if isinstance(kind, str) and kind != "message":
        raise RowError(f"is an item of type {excerpt(kind)}. Write it as a message or a function call.")
    raise RowError(f'has no "role"; found {quoted(item)}. Give it one, such as "user".')


def _read_content(content: Any, kind: str) -> tuple[Any, str, list[Message]]:
    """Its text, or its parts if it has a picture, and its reasoning and its tool calls."""
    if kind == "function_call" and not is_missing(content):
        if not isinstance(content, str):
            return "", "", standard_calls(content)
        said, calls = split_calls(content)
        return said, "", calls
    content = content.tolist() if hasattr(content, "tolist") else content
    if isinstance(content := number_as_text(content), str | None):
        return content, "", []
    if isinstance(content, list | tuple) and (kind != "tool" or any(map(_is_part, content))):
        return _read_parts(content, kind in _ONLY_TEXT)
    if kind == "tool":
        with suppress(TypeError, ValueError):
            return json.dumps(content, ensure_ascii=False), "", []
    raise RowError(f"has the content {excerpt(content)}. {_NO_MEDIA}")


def _is_part(value: Any) -> bool:
    """As against an entry of a list that a tool returned."""
    if not isinstance(value, dict) or not isinstance(kind := value.get("type"), str):
        return False
    return kind in _TEXT_PARTS or bool(_MEDIA_PART.fullmatch(kind) and kind != "file")


def _read_parts(parts: Any, is_only_text: bool) -> tuple[Any, str, list[Message]]:
    shown: list[Message] = []
    thoughts, calls = [], []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        kind = part.get("type")
        if flags := [key for key in _LEARN_FLAGS if part.get(key) is not None]:
            raise RowError(f"has {quoted(flags)} on a part of its content. Set that on the whole message.")
        values = (part.get(key) for key in ("text", "value", "content", "refusal", "thinking", "reasoning"))
        value = next((value for value in values if value is not None), None)
        if kind in ("thinking", "reasoning"):
            thoughts.append(_read_content(value, kind)[0] or "")
        elif kind == "tool_call":
            calls += standard_calls(part if value is None else value)
        elif kind in _IMAGE_PARTS or (kind is None and part.get("image") is not None):
            if is_only_text:
                raise RowError("has a picture, which no model writes. Move it to a message of the user's.")
            shown.append(_image_part(part))
        elif kind in _TEXT_PARTS and isinstance(value, str):
            shown.append({"type": "text", "text": value})
        else:
            what = f"the part {excerpt(part)}" if kind in _TEXT_PARTS else f"a part of type {excerpt(kind)}"
            raise RowError(f"has {what}. {_NO_MEDIA}")
    texts = [part["text"] for part in shown if part["type"] == "text"]
    return "".join(texts) if len(texts) == len(shown) else shown, "".join(thoughts), calls


def _image_part(part: Message) -> Message:
    """With the picture as it is given, which is not read here. One without is a place for the row's next."""
    given = {key: value for key, value in part.items() if not is_missing(value)}
    given |= given.pop("source") if isinstance(given.get("source"), dict) else {}  # Anthropic's
    sources = [given.pop(key) for key in _IMAGE_KEYS if key in given]
    sources += (f"data:;base64,{given.pop(key)}" for key in ("base64", "data") if key in given)
    index = given.pop("index", None)
    if others := [key for key in given if key not in ("type", "detail", "media_type", "mimeType")]:
        raise RowError(
            f'has an image part with {quoted(others)}. Give it only its "image", and set sizes in model.processor.'
        )
    if sources:
        return {"type": "image", "image": sources[0]}
    return {"type": "image", "index": int(index)} if isinstance(index, int | float) else {"type": "image"}


def _pop_reasoning(given: Message) -> str:
    found = {key: given.pop(key) for key in _REASONING_KEYS if key in given}
    texts = {_read_content(value, key)[0] for key, value in found.items()} - {"", None}
    if len(texts) > 1:  # vLLM's responses have the same under two names
        raise RowError(f"has {quoted(found)}, which differ. Keep one.")
    return (texts.pop() or "") if texts else ""


def _pop_is_context(given: Message, role: str) -> bool:
    """Whether it is an answer that the row says not to learn."""
    for key in _PARTIAL_FLAGS:
        if given.pop(key, None):
            raise RowError(f'has "{key}", but a turn is learnt whole or not at all. Use "weight": 0 or 1.')
    is_context = False
    for key in _LEARN_FLAGS:
        if is_missing(value := given.pop(key, None)):
            continue
        if (is_learnt := as_flag(value)) is None:
            raise RowError(f'has "{key}": {excerpt(value)}, but a turn is learnt or not. Make it 1 or 0.')
        if is_learnt and role != "assistant":
            raise RowError(
                f'has "{key}": {excerpt(value)}, but its role is {excerpt(role)}, and only the assistant\'s '
                "turns are learnt. Remove the key."
            )
        is_context |= not is_learnt
    return is_context and role == "assistant"
