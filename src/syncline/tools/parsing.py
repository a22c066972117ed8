"""Reads the tool calls out of what the model wrote."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_THINKING = re.compile(r"\s*<think>(.*?)(?:</think>\s*|\Z)", re.DOTALL)
_TAGGED = re.compile(r"\n?<tool_call>(.*?)(?:</tool_call>\s*|\Z)", re.DOTALL)
_BARE = re.compile(r'\s*(?:<\|python_tag\|>\s*)?(\{\s*"(?:name|type)"\s*:.*)', re.DOTALL)
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    fault: str | None = None  # why it can't be made, for the model to read


@dataclass(frozen=True)
class Turn:
    content: str  # a call that can't be read stays in here
    calls: list[Call]
    reasoning: str | None = None

    @property
    def message(self) -> dict[str, Any]:
        """In transformers' form."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        calls = [{"name": call.name, "arguments": call.arguments} for call in self.calls if not call.fault]
        if calls:
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        return message


def read_plain(text: str) -> Turn:
    thought = _THINKING.match(text)
    return Turn(text[thought.end() :], [], thought[1].strip()) if thought else Turn(text, [])


def read_tagged(text: str) -> Turn:
    """JSON between <tool_call> tags, as Qwen and Hermes write it."""
    turn, calls = read_plain(text), []

    def take(match: re.Match[str]) -> str:
        calls.append(_from_json(match[1], "arguments"))
        return match[0] if calls[-1].fault else ""

    return Turn(_TAGGED.sub(take, turn.content), calls, turn.reasoning)


def read_bare(text: str) -> Turn:
    """A turn that is one JSON object, as Llama 3 writes it."""
    turn = read_plain(text)
    if not (match := _BARE.match(turn.content)):
        return turn
    call = _from_json(match[1], "parameters")
    return Turn(turn.content if call.fault else "", [call], turn.reasoning)


def read_parsed(parse: Callable[[], dict[str, Any]], text: str) -> Turn:
    """`parse` is the tokenizer's own parser, from its response_template."""
    try:
        message = parse()
        calls = [_from_object(call["function"], "arguments") for call in message.get("tool_calls") or ()]
    except Exception as error:  # what a parser raises on a model's text is not defined
        return Turn(text, [Call("", {}, f"The call can't be read: {str(error)[:200]}")])
    reasoning = message.get("reasoning_content") or message.get("thinking")
    return Turn(message.get("content") or "", calls, reasoning)


def _from_json(text: str, key: str) -> Call:
    try:
        return _from_object(json.loads(text), key)
    except (ValueError, RecursionError) as error:
        return Call("", {}, f"The call is not valid JSON: {getattr(error, 'msg', 'a bad value')}.")


def _from_object(found: Any, key: str) -> Call:
    json.dumps(found, ensure_ascii=False, allow_nan=False).encode()  # Python reads NaN and lone surrogates
    if isinstance(found, dict) and isinstance(name := found.get("name"), str):
        arguments = found.get(key, {})
        if isinstance(arguments, dict) and not _too_deep(arguments, _MAX_DEPTH):
            return Call(name, arguments)
        return Call(name, {}, f'"{key}" must be an object, at most {_MAX_DEPTH} levels deep.')
    return Call("", {}, f'A call must be an object with "name" and "{key}".')


def _too_deep(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not levels or any(_too_deep(item, levels - 1) for item in items)
