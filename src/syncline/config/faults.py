"""Pydantic's errors, reworded: the place, the key, the value and the fix."""

import json
import re
from collections.abc import Iterator
from types import NoneType
from typing import Any, get_args

from pydantic import Tag, ValidationError
from pydantic_core import ErrorDetails
from pydantic_core.core_schema import ErrorType

from syncline.config.algorithm import ALGORITHMS
from syncline.config.document import Document
from syncline.config.keys import Key, child, choices, describe, dotted, fields, kinds, options
from syncline.config.schema import Config
from syncline.config.secrets import redacted, scrub
from syncline.config.suggest import closest, suggest

_UNKNOWN = ("extra_forbidden", "invalid_key")


def explain(error: ValidationError, document: Document) -> Iterator[str]:
    """One message a key, though pydantic reports each alternative of a union apart."""
    by_key: dict[Key, list[ErrorDetails]] = {}
    for detail in error.errors():
        by_key.setdefault(_locate(detail)[0], []).append(detail)
    sections = {key[:-1] for key in by_key}
    for key in sorted(by_key, key=lambda key: document.origin(key).line or float("inf")):
        # Pydantic drops a faulty item from its list, and then finds the list too short.
        if by_key[key][0]["type"] != "too_short" or key not in sections:
            yield _message(by_key[key], document)


def _locate(detail: ErrorDetails) -> tuple[Key, Any, Any]:
    """The error's key, its type and its section's type. Pydantic also labels each union's branch."""
    key: Key = ()
    annotation: Any = Config
    section = None
    parts = iter(detail["loc"])
    for part in parts:
        key, section, annotation = (*key, part), annotation, child(annotation, part)
        branches = [(option, notes) for option, notes in options(annotation) if option is not NoneType]
        if len(branches) > 1 and (label := next(parts, None)):
            annotation = next((option for option, notes in branches if Tag(str(label)) in notes), annotation)
    return key, annotation, section


def _message(details: list[ErrorDetails], document: Document) -> str:
    first = details[0]
    key, annotation, section = _locate(first)
    place = document.origin(key).place
    if first["type"] in _UNKNOWN:
        return f"{place}: {_unknown(key, first['input'], list(fields(section)), document)}"
    if first["type"] == "missing":
        return f"{place}: {dotted(key)} is missing. Set it to {_wanted(annotation)}."
    value = first["input"]
    setting = f"{dotted(key)}={_shown(key, value)}"
    if first["type"] == "value_error" and len(details) == 1:
        reason = str(first["ctx"]["error"])
        if fields(annotation) or reason.endswith("."):  # a whole sentence, which names its own keys
            item = f"{dotted(key)}: " if key and isinstance(key[-1], int) else ""
            return f"{_blame(reason, key, document)}: {item}{reason.removesuffix('.')}."
        return f"{place}: {setting} {reason}."
    if first["type"] not in get_args(ErrorType):  # the schema's own wording
        return f"{place}: {setting}: {first['msg']}."
    words = [choice for choice in choices(annotation) if isinstance(choice, str)]
    guess = closest(value, words) if isinstance(value, str) else None
    hint = f' Did you mean "{guess}"?' if guess else ""
    if isinstance(value, bool) and str in kinds(annotation):
        hint = " YAML reads true and false as switches: put text in quotes."
    if value is None:
        hint = " Give it a value, or remove the key."
    return f"{place}: {setting} must be {_wanted(annotation)}.{hint}"


def _wanted(annotation: Any) -> str:
    required = [name for name, field in fields(annotation).items() if field.is_required()]
    if required == ["path"]:
        return f"a hub id, a folder or {describe(annotation)}"
    return describe(annotation)


def _unknown(key: Key, value: Any, siblings: list[str], document: Document) -> str:
    fault = f'unknown key "{redacted(dotted(key))}".'
    if "\xa0" in str(key[-1]):
        return f"{fault} Replace its no-break space (U+00A0) with a plain space."
    if advice := suggest(key, value, siblings):
        return f"{fault} {advice}"
    owner = dotted(key[:-1]) or "a config"
    if owner == "algorithm" and (name := str(document.values[owner].get("name", "grpo"))) in ALGORITHMS:
        owner, siblings = name, list(ALGORITHMS[name].read)
    return f"{fault} Remove it. The keys of {owner} are {', '.join(siblings)}."


def _blame(reason: str, section: Key, document: Document) -> str:
    """The places of the keys that a rule across keys names."""
    written = {dotted(key): origin.place for key, origin in document.origins.items()}
    words = re.findall(r"\w+(?:\.\w+)*", reason)
    named = [word if "." in word else dotted((*section, word)) for word in words]
    places = [written[name] for name in named if name in written]
    return " and ".join(dict.fromkeys(places)) or document.origin(section).place


def _shown(key: Key, value: Any) -> str:
    if "args" in key and isinstance(value, str):  # a slip in its YAML may have made a key part of the text
        return "..."
    text = scrub(json.dumps(redacted(value), ensure_ascii=False, default=repr, skipkeys=True))
    return text if len(text) <= 60 else f"{text[:60]}..."
