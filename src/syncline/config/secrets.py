"""Keeps credentials out of all that a run stores and shows, and reads those that a config names.

A stored config is `redacted`. Any other text is `scrub`bed of the credentials that this process has met.
"""

import html
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import product
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from syncline.config.credentials import (
    HIDDEN,
    REFERENCE,
    Span,
    evident_spans,
    holds_credentials,
    is_credential,
    is_key_like,
    is_random,
    literal_spans,
    setting_spans,
)
from syncline.errors import InputError

# Within longer text only capitals count, which leaves a template's ${answer} and a regex's \${A} alone.
_VARIABLE = re.compile(r"(?<!\\)(\$?)\$\{([A-Z_][A-Z0-9_]*)\}")
_SHORTEST = 6  # a stand-in such as EMPTY or "test" would be found in ordinary text
_TELLING = 16  # this much of a credential is hidden even where a message has cut off the rest
_DEEPEST = 32
_SMALL = 1000  # a number below this is a count or a score, under any name
_USERS_NAMES = (("data", "columns"), ("roles", "extra"))  # their keys say nothing about their values

# Each form of each credential, and how much of its start gives it away. Only ever added to.
_noted: dict[str, int] = {}
_keys: dict[str, int] = {}  # those of them that can't be ordinary text


def expand(value: Any, place: str) -> Any:
    """A reward's arguments with each `${NAME}` read from the environment. `$${NAME}` is the text `${NAME}`."""
    expanded = _expanded(value, place, _DEEPEST)
    remember(expanded)
    return expanded


def remember(args: Any) -> None:
    """Notes the credentials that are written out in these values, for `scrub`."""
    for credential in _Redaction(args).found:
        _note(credential, _TELLING, is_key_like)


def scrub(text: str) -> str:
    """Hides the noted credentials, those in the environment, and any that are plain to see."""
    return _hidden(text, [*_noted_spans(text, _noted), *evident_spans(text)])


def scrub_keys(text: str) -> str:
    """For a task's own text, which may well have a made-up token, or the word that is also a password."""
    return _hidden(text, _noted_spans(text, _keys))


def _noted_spans(text: str, noted: dict[str, int]) -> Iterator[Span]:
    # The variables as they are stored: os.environ.items() decodes each, which takes longer than a tool's call.
    _remember_environment(tuple(vars(os.environ)["_data"].items()))
    return _occurrences(text, noted.copy())


def redacted(values: Any) -> Any:
    """A copy of a dumped config with HIDDEN for each credential. It depends on nothing but `values`."""
    first = _Redaction(values)
    repeats = {credential: len(credential) for credential in first.found if len(credential) >= _TELLING}
    return _Redaction(values, repeats).values if repeats else first.values


def _expanded(value: Any, place: str, depth: int) -> Any:
    if isinstance(value, str):
        return _expanded_text(value, place)
    if depth and type(value) is dict:
        items = {name: _expanded(item, f"{place}.{name}", depth - 1) for name, item in value.items()}
        return value if all(items[name] is item for name, item in value.items()) else items
    if depth and type(value) in (list, tuple):
        parts = [_expanded(item, f"{place}.{index}", depth - 1) for index, item in enumerate(value)]
        return value if all(new is old for new, old in zip(parts, value, strict=True)) else type(value)(parts)
    return value


def _expanded_text(text: str, place: str) -> str:
    if HIDDEN in text:
        raise InputError(
            f"{place} has {HIDDEN}, which a run stores in place of a credential. "
            'Give the key, or name an environment variable that holds it, as in "${JUDGE_KEY}".'
        )
    if REFERENCE.fullmatch(text):
        return _variable(text[2:-1], place)
    if not _VARIABLE.search(text):
        return text
    return _VARIABLE.sub(lambda found: found[0][1:] if found[1] else _variable(found[2], place), text)


def _variable(name: str, place: str) -> str:
    if name not in os.environ:
        literal = f" To mean that very text, write $${{{name}}}." if name.isupper() else ""
        raise InputError(
            f"{place} has ${{{name}}}, but the environment variable {name} is not set. Export it.{literal}"
        )
    value = os.environ[name]
    if len(value) >= 8 and not re.fullmatch(r"[\d.e+-]{,12}", value) and not os.path.exists(value):
        _note(value, len(value), is_random)  # it may as well be a model's name
    return value


@lru_cache(maxsize=1)
def _remember_environment(_state: object) -> None:
    variables = os.environ.copy().items()
    remember({name: value for name, value in variables if len(value) >= 8 and not value.startswith("/")})


def _note(credential: str, telling: int, is_key: Callable[[str], bool]) -> None:
    bare = re.sub(r"^(Bearer|Basic|Token) +", "", credential.strip())
    # A message may quote a login's password, or one cookie, without the rest.
    parts = [] if "://" in bare else re.findall(r"[:=]([^\s:=;]{6,})(?:;|$)", bare)
    for text in {bare, unquote(bare), *parts}:
        if len(text) >= _SHORTEST and HIDDEN not in text:
            raw = text.encode(errors="replace")
            quoted = (quote(raw), quote(raw, safe=""), quote_plus(raw), html.escape(text))
            forms = (text, *quoted, repr(text)[1:-1], repr(raw)[2:-1], json.dumps(text)[1:-1])
            for noted, form in product((_noted, _keys) if is_key(text) else (_noted,), forms):
                noted[form] = len(form) if "://" in text else min(telling, noted.get(form, telling))


def _occurrences(text: str, credentials: Mapping[str, int]) -> Iterator[Span]:
    for form, telling in credentials.items():
        start = text.find(form[:telling])
        while start >= 0:
            end = start + len(os.path.commonprefix([form, text[start : start + len(form)]]))  # noqa: RUF071
            yield start, end
            start = text.find(form[:telling], end)


def _hidden(text: str, spans: Iterable[Span]) -> str:
    """Spans that overlap become one placeholder, and a placeholder that is already there stays whole."""
    earlier = (found.span() for found in re.finditer(re.escape(HIDDEN), text))
    parts, done = [], 0
    for start, end in sorted([*spans, *earlier]):
        if start >= done:
            parts += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join([*parts, text[done:]])


class _Redaction:
    """One pass over nested values: a copy with the credentials hidden, and those that were found."""

    def __init__(self, values: Any, known: Mapping[str, int] | None = None) -> None:
        self.found: set[str] = set()
        self._known = known or {}
        self._open: set[int] = set()  # a script's values may hold themselves
        self.values = self._visit(values, ())

    def _visit(self, value: Any, names: tuple[str, ...]) -> Any:
        if not isinstance(value, dict | list | tuple | set):
            return self._leaf(value, names)
        if id(value) in self._open or len(self._open) > _DEEPEST:
            return HIDDEN
        self._open.add(id(value))
        copy = self._mapping(value, names) if isinstance(value, dict) else self._list(list(value), names)
        self._open.remove(id(value))
        return copy

    def _mapping(self, values: dict[Any, Any], names: tuple[str, ...]) -> dict[Any, Any]:
        labels = {key: "" if names in _USERS_NAMES else str(key) for key in values}
        if "value" in values and isinstance(title := values.get("name", values.get("key")), str):
            labels |= {"name": "", "key": "", "value": title}  # {name: x-api-key, value: ...}
        # A key may hold one too: YAML reads {api_key:abc} as a single key.
        return {self._leaf(key, ()): self._visit(item, (*names, labels[key])) for key, item in values.items()}

    def _list(self, items: list[Any], names: tuple[str, ...]) -> list[Any]:
        """An item may be named by the one before it: [--hf-token, ...], or [x-api-key, ...] as a header."""
        is_pair = len(items) == 2 and not any(map(holds_credentials, names))
        copy = []
        for before, item in zip(["", *items], items, strict=False):
            is_name = isinstance(before, str) and re.fullmatch(r"[\w-]{1,64}", before)
            is_named = is_name and (before.startswith("--") or (is_pair and _is_header((*names, ""))))
            is_option = isinstance(item, str) and item.startswith("--")
            copy.append(self._visit(item, (*names, before) if is_named and not is_option else names))
        return copy

    def _leaf(self, value: Any, names: tuple[str, ...]) -> Any:
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float) and (abs(value) < _SMALL or not any(map(holds_credentials, names))):
            return value
        text = value if isinstance(value, str) else repr(value)
        spans = list(self._spans(text, names))
        self.found.update(text[start:end] for start, end in spans)
        return _hidden(text, spans) if spans else value

    def _spans(self, text: str, names: tuple[str, ...]) -> Iterator[Span]:
        is_header = _is_header(names) and names[-1] and is_credential(names[-1], text, is_header=True)
        if is_header or any(is_credential(name, text) for name in names):
            yield from literal_spans(text)
        yield from evident_spans(text)
        yield from setting_spans(text, is_header=_is_header((*names, "")))
        yield from _occurrences(text, self._known)


def _is_header(names: tuple[str, ...]) -> bool:
    return len(names) > 1 and names[-2].lower().endswith(("header", "headers"))
