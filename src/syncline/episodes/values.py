"""Reads the values in a tool call: JSON, Python's literals, and bare text that a schema gives a type."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from syncline.data.table import depth

Schema = dict[str, Any]

_MAX_DEPTH = 32
_TOKEN = re.compile(
    r"""\s*+(?:
        <\|"\|>(?P<verbatim>.*?)<\|"\|>  # Gemma's strings
        | (?P<quote>"{3}|'{3}|["'])(?P<quoted>(?:\\.|[^\\])*?)(?P=quote)
        | (?P<key>[^"'<,:=()\[\]{}]{1,256}+)[:=]
        | (?P<plain>[\w.+-]+|[,:()\[\]{}])
    )""",
    re.DOTALL | re.VERBOSE,
)
_ESCAPE = re.compile(r"""\\(?:[\n\\'"abfnrtv]|[0-3]?[0-7]{1,2}|x\w\w|u\w{4}|U\w{8}|N\{[\w -]+\})""", re.ASCII)
_AS_JSON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class Unreadable(Exception):
    """Its message is for the model to read."""


def unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise Unreadable(f"The call gives {key!r} twice.")
        found[key] = value
    return found


def read_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    try:
        value, end = json.JSONDecoder(object_pairs_hook=unique).raw_decode(text, start)
        # Python reads NaN and lone surrogates.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        if depth(value) > _MAX_DEPTH + 1:
            raise Unreadable(f"The call is more than {_MAX_DEPTH} levels deep.")
    except (ValueError, RecursionError) as error:
        raise Unreadable(f"The call is not valid JSON: {getattr(error, 'msg', 'a bad value')}.") from None
    return value, end


def read_literal(text: str, start: int = 0) -> tuple[Any, int]:
    """Like `read_json`, with Python's spellings and Gemma's too. `(a=1)` is an object. Nothing is evaluated."""
    pieces: list[str] = []
    level = 0
    with suppress(ValueError, Unreadable):
        while token := _TOKEN.match(text, start):
            pieces.append(_as_json(token))
            start, level = token.end(), level + (pieces[-1] in "[{") - (pieces[-1] in "]}")
            if level > 0:
                continue
            if pieces[0] == "[" and token["plain"] == ")" and (len(pieces) == 2 or pieces[1].endswith(":")):
                pieces[0], pieces[-1] = "{}"
            return read_json(" ".join(pieces))[0], start
    raise Unreadable("The call can't be read. Name each argument once, and give it a literal value.")


def read_typed(text: str, schema: Schema) -> Any:
    """Text stays as it is, unless it spells a value of another type that the schema allows."""
    choices = list(_alternatives(schema))
    types = {name for choice in choices for name in _types(choice)}
    is_listed = any(text in choice.get("enum", ()) for choice in choices)
    if types == {"string"} or is_listed or ("string" in types and text != text.strip()):
        return text
    with suppress(Unreadable):
        value, end = read_literal(text)
        kind = _TYPES.get(type(value))
        is_allowed = kind in types or (kind == "integer" and "number" in types)
        if not text[end:].strip() and (is_allowed or "string" not in types):
            return value
    return text


def _alternatives(schema: Schema) -> Iterator[Schema]:
    if schema.get("nullable"):
        yield {"type": "null"}
    if "anyOf" not in schema:
        yield schema
    for each in schema.get("anyOf", ()):
        yield from _alternatives(each)


def _types(schema: Schema) -> list[str]:
    named = schema.get("type", ["string", *_TYPES.values()])
    return [named] if isinstance(named, str) else named


def _as_json(token: re.Match[str]) -> str:
    if token["plain"]:
        return _AS_JSON.get(token["plain"], token["plain"])
    if token["key"]:
        return json.dumps(token["key"].strip()) + ":"
    if token["quoted"] is None:
        return json.dumps(token["verbatim"])
    with suppress(ValueError):  # JSON has escapes that Python lacks
        if token["quote"] == '"':
            return json.dumps(json.loads(f'"{token["quoted"]}"'))
    text = _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), token["quoted"])
    return json.dumps(text)
