"""Splits what the model wrote into reasoning, text and tool calls.

transformers' `parse_response` reads only the formats that `formats.py` lacks. With the response templates that are
published, it cuts a value at a closing tag, strips the indentation of code, and takes the last of two arguments
with one name, all in silence. tests/episodes/test_formats.py shows each.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

from syncline.episodes.formats import Format, Tags
from syncline.episodes.values import Schema, Unreadable, read_json, read_literal, read_typed, unique
from syncline.reasoning_tags import TAGS
from syncline.samples import common_prefix

Parameters = Mapping[str, Mapping[str, Schema]]  # by tool, and then by name

_REASONING = TAGS | {"<|channel|>analysis<|message|>": "<|end|>"}  # in gpt-oss, a call may follow
_TAG_OR_KEY = re.compile(r'<[^<>\s]+>|\[/?[A-Z_]+\]|```|"\w+"(?=\s*:)')
_ARGUMENT_KEYS = {"arguments", "parameters"}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]
    fault: str | None = None  # why it can't be read, for the model
    id: str | None = None

    def result(self, content: str | list[dict[str, Any]]) -> dict[str, Any]:
        message = {"role": "tool", "name": self.name, "content": content}
        return message | ({"tool_call_id": self.id} if self.id else {})


@dataclass(frozen=True)
class Turn:
    content: str  # a call that can't be read stays in here
    calls: list[Call]
    reasoning: str | None = None

    def beyond(self, sent: "Turn | None") -> "Turn":
        """Without the text and the reasoning that it begins with."""
        if sent is None:
            return self
        content, reasoning = (
            whole[common_prefix(whole, start) :]  # a stray byte may spoil the characters before it
            for whole, start in [(self.content, sent.content), (self.reasoning or "", sent.reasoning or "")]
        )
        return Turn(content, self.calls, reasoning)

    @property
    def message(self) -> dict[str, Any]:
        """In transformers' form."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        calls = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            | ({"id": call.id} if call.id else {})
            for call in self.calls
            if not call.fault
        ]
        return message | ({"tool_calls": calls} if calls else {})


def reasoning_tags(template: str) -> dict[str, str]:
    """The usual pair, and the template's own. Any other is text, which a reward may look for."""
    return {tag: closing for tag, closing in _REASONING.items() if tag == "<think>" or tag in template}


def read_turn(text: str, form: Format, parameters: Parameters, tags: Mapping[str, str]) -> Turn:
    """Reads from left to right, so that a call inside reasoning is none, nor is a tag inside a call."""
    opening = form.opening.replace("TOOLS", _any_of(parameters))
    part = re.compile(
        f"(?P<thought>{_any_of(tags)})|(?P<call>{opening})|(?P<framing>{form.framing})|</think>", re.DOTALL
    )
    rest, pieces, calls, reasoning = text, [""], list[Call](), None
    while found := part.search(rest):
        pieces[-1] += rest[: found.start()]
        end = found.end()
        if found["call"] is not None:
            more, end = _read_calls(rest, end, form, parameters)
            calls += more
            pieces += [rest[found.start() : end] if more[0].fault else "", ""]
        elif found["thought"]:
            thought, _, after = rest[end:].partition(tags[found[0]])
            if reasoning is None and not calls and not pieces[0].strip():
                pieces, reasoning, end = [""], thought.strip(), len(rest) - len(after.lstrip())
            else:
                end = len(rest) - len(after)
                pieces[-1] += rest[found.start() : end]
        elif not found["framing"]:
            pieces[-1] += found[0]
            if calls and reasoning is None:  # the model left out the opening tag
                return read_turn("<think>" + text, form, parameters, tags)
        rest = rest[end:]
    pieces[-1] += rest
    content = "\n".join(filter(None, map(str.strip, pieces))) if calls else pieces[0]
    return Turn(content, calls, reasoning)


def read_parsed(parse: Callable[[], dict[str, Any]], write: Callable[[Turn], str], text: str) -> Turn:
    """`parse` is the tokenizer's own parser, from its response_template. `write` is the chat template."""
    try:
        message = parse()
        found = read_json(json.dumps([call["function"] for call in message.get("tool_calls") or ()]))[0]
        reasoning = message.get("reasoning_content") or message.get("thinking")
        turn = Turn(message.get("content") or "", [_from_object(each) for each in found], reasoning)
        if turn.calls:
            _require_whole(turn, write, text)
    except Exception as error:  # what a parser raises on a model's text is not defined
        return Turn(text, [Call("", {}, f"The call can't be read: {str(error)[:200]}")])
    return turn


def _require_whole(turn: Turn, write: Callable[[Turn], str], text: str) -> None:
    """A value that was cut at a tag, or overwritten, leaves the text with more tags than its calls account for."""
    written = write(Turn(turn.content and "Hi", turn.calls, turn.reasoning and "Hm"))
    ours = Counter(_TAG_OR_KEY.findall(written))
    said = text.replace(turn.reasoning or "", "", 1)
    theirs = Counter(_TAG_OR_KEY.findall(said, max(0, said.find(turn.calls[0].name))))
    if extra := [tag for tag in ours if theirs[tag] > ours[tag]]:
        raise Unreadable(
            f"it has a {extra[0]} too many. Give each argument once, and keep tags out of values."
        )


def _read_calls(text: str, start: int, form: Format, parameters: Parameters) -> tuple[list[Call], int]:
    """The calls that follow an opening, and where they end. If one is malformed, none of them is made."""
    calls, at, name = [], start, ""
    try:
        while head := _match(rf"(?:{form.head})\s*", text, at):
            if name := head.groupdict().get("name", ""):
                arguments, at = _read_body(text, head.end(), form.body, name, parameters)
                found = head.groupdict() | {"arguments": arguments}
            else:
                found, at = read_json(text, head.end())
            calls.append(_from_object(found))
            if closing := _match(form.closing, text, at):
                return calls, closing.end()
        raise Unreadable(f"The call can't be read at {text[at:].strip()[:40]!r}.")
    except Unreadable as error:
        resumed = re.compile(form.resumes).search(text, start)
        return [Call(name, {}, str(error))], resumed.end() if resumed else len(text)


def _read_body(text: str, at: int, body: str | Tags, name: str, parameters: Parameters) -> tuple[Any, int]:
    if not isinstance(body, Tags):
        return (read_json if body == "json" else read_literal)(text, at)
    pairs, schemas = [], parameters.get(name, {})
    while tag := _match(body.opening, text, at):
        closing = _closing_tag(text, tag.end(), body, parameters)
        value, schema = text[tag.end() : closing.start()], schemas.get(tag["key"], {})
        if is_string := tag.groupdict().get("string"):
            schema = {"type": "string"} if is_string == "true" else {"type": []}
        pairs.append((tag["key"], read_typed(value, schema)))
        at = closing.end()
    if not (end := _match(body.end, text, at)):
        raise Unreadable(f"The call can't be read at {text[at:].strip()[:40]!r}.")
    return unique(pairs), end.end()


def _closing_tag(text: str, start: int, tags: Tags, parameters: Parameters) -> re.Match[str]:
    """These formats have no escapes, so a value may hold the tags: in pairs, or a closing one alone."""
    found = re.compile(f"{tags.opening}|(?P<closing>{tags.closing})").finditer(text, start)
    misspelt_tag = re.compile(rf'{tags.word}|\b{_any_of(chain(*parameters.values()))}["<>\n]')
    depth = 0
    for tag, following in pairwise(chain(found, [None])):
        assert tag is not None
        if depth or not tag["closing"]:
            depth += -1 if tag["closing"] else 1
        elif following and following["closing"]:
            if misspelt_tag.search(text, tag.end(), following.start()):
                break
        elif _match(f"{tags.opening}|{tags.end}", text, tag.end()):
            return tag
    raise Unreadable("The call can't be read: a tag is missing or misspelt.")


def _any_of(words: Iterable[str]) -> str:
    return f"(?:{'|'.join(map(re.escape, words))})"


def _match(pattern: str, text: str, at: int) -> re.Match[str] | None:
    return re.compile(rf"\s*+(?:{pattern})").match(text, at)


def _from_object(found: Any) -> Call:
    keys = found.keys() - {"name", "id", "type"} if isinstance(found, dict) else {"none"}
    if len(keys) > 1 or keys - _ARGUMENT_KEYS or not (isinstance(found.get("name"), str) and found["name"]):
        raise Unreadable("A call must be an object with the tool's name and its arguments, and no more.")
    arguments = found[keys.pop()] if keys else None
    if isinstance(arguments, str) and (text := arguments.strip()):  # as OpenAI's API has them
        value, end = read_json(text)
        arguments = value if end == len(text) else text
    if not isinstance(arguments, dict) and arguments not in (None, ""):
        raise Unreadable("The arguments must be an object, with a name for each.")
    return Call(found["name"], arguments or {}, id=found.get("id"))
