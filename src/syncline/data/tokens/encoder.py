"""Tokenises conversations so that a marker which a message only spells is ordinary tokens.

Such a marker gets an invisible escape after its first character, and goes through the template like that. A copy
of the tokenizer then finds the template's own markers, drops the escapes, and tokenises the rest as text.
A text that holds the escape itself gets one in the middle of it, and so keeps its own.
transformers' `sanitize_control_tokens` can't serve: it gives no assistant mask, and spares no reasoning tag.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import cached_property, partial
from itertools import chain, islice, pairwise
from typing import Any

from pydantic_core import to_jsonable_python

from syncline.data.table import MAX_TEXT_BYTES, TOO_MUCH_TEXT, RowError
from syncline.data.tokens.markers import any_of, find_markers, is_tool_call_tag
from syncline.data.tokens.parts import Placed, Processor, placed
from syncline.samples import Messages

ESCAPE = "\ufdd0\ufdd1"  # Unicode keeps these for a program's inner use
_ESCAPE_AS_PRINTED = re.compile(ESCAPE + r"|\\ufdd0\\ufdd1")  # the second by `repr`, or as JSON in ASCII
_OWN_ESCAPE = re.compile(r"(?:\ufdd0|\\ufdd0)(?=\ufdd1|\\ufdd1)")  # its first half
_WORD_END = re.compile(r"(?<=\S)\s")
_CHUNK = 2**16  # characters that are tokenised at once
_CONTEXT = 256  # characters beside a cut that may change the tokens there
_STEPS = {"__call__", "_encode_plus", "_switch_to_input_mode", "decode", "_decode"}

Arguments = Mapping[str, Any]
Render = Callable[[Messages, Arguments], str]


@dataclass(frozen=True)
class Rendered:
    text: str
    is_escaped: bool = False
    inputs: tuple[Messages, Arguments] = ([], {})  # the messages and arguments that gave it


class Encoder:
    """Wraps a transformers tokenizer. Text that spells no marker gets exactly that tokenizer's ids."""

    def __init__(self, tokenizer: Any, processor: Processor | None = None) -> None:
        self.tokenizer, self.processor = tokenizer, processor
        self.picture_id = processor.token_id if processor else None  # the placeholder's, if the model sees
        self._markers = find_markers(tokenizer, self.picture_id)
        self._backend, self._plain = getattr(tokenizer, "backend_tokenizer", None), plain_backend(tokenizer)
        spellings = [token.content for token in self._markers.values()]
        self._marker = re.compile(any_of(spellings))
        self._opener = re.compile(any_of({text[0] for text in spellings}))
        self._letters = {frozenset(text[:-1]) for text in spellings}  # a template may close the bracket
        self._tag_name = re.compile(any_of({text[1:] for text in spellings}))
        in_answers = [text for text in spellings if text == tokenizer.eos_token or not is_tool_call_tag(text)]
        kept = {text for text in tokenizer.get_added_vocab() if self._opener.match(text)} - set(spellings)
        opener = self._opener.pattern
        # Each pair is for any text, and for the assistant's own.
        self._whole = [re.compile(f"(?={any_of(texts)}){opener}") for texts in (spellings, in_answers)]
        self._openers = [
            re.compile(f"(?!{any_of(texts)}){opener}")
            for texts in (kept, kept | {*spellings} - {*in_answers})
        ]
        self._normaliser: Any = getattr(self._backend, "normalizer", None)
        loose = {self._normalised(token.content) for token in self._markers.values() if self._is_loose(token)}
        self._loose = re.compile(any_of(loose)) if loose else None

    def render(self, render: Render, messages: Messages, arguments: Arguments) -> Rendered:
        """Raises RowError if there is too much text, or a picture that the model can't read."""
        messages = placed(messages, self.processor)
        found: list[str] = []
        keys: list[Any] = []
        _gather([*messages, *arguments.values()], found, keys)
        names = [key for key in set(keys) if isinstance(key, str)]
        texts = "\n".join(found + names)
        check_size(texts)
        inputs = messages, arguments
        is_escaped = self._loose is not None and bool(self._loose.search(self._normalised(texts)))
        if self._marker.search(texts) or _OWN_ESCAPE.search(texts):
            inputs = _escaped(messages, arguments, self._whole, lambda key: key)
            is_escaped = is_escaped or inputs != (messages, arguments)
        rendered = Rendered(render(*inputs), is_escaped, inputs)
        if self._has_letters_of_marker(texts) or any(map(self._is_tag_name, names)):
            return self._without_assembled_markers(render, rendered, messages, arguments)
        return rendered

    def joined(self, templated: str, rest: Rendered) -> Rendered:
        """Text whose markers are meant, and then `rest`."""
        count = sum(len(self._marker.findall(text)) for text in (templated, rest.text))
        gap = ESCAPE if len(self._marker.findall(templated + rest.text)) > count else ""
        if gap or rest.is_escaped:
            return Rendered(_with_escapes(_OWN_ESCAPE, templated) + gap + rest.text, True)
        return Rendered(templated + rest.text)

    def encode(self, rendered: Rendered, *, add_special_tokens: bool = False) -> list[int]:
        """The ids of the whole text, in one call of the tokenizer."""
        text = rendered.text
        check_size(text)
        if rendered.is_escaped and self._backend is not None:
            return self._encode_escaped(text, add_special_tokens)
        if rendered.is_escaped:  # a tokenizer that is written in Python has no step that could drop it
            text = _ESCAPE_AS_PRINTED.sub(" ", text)
        if (plain := self._plain) and not (
            plain.truncation or plain.padding or self.tokenizer.split_special_tokens
        ):
            return plain.encode(text, add_special_tokens=add_special_tokens).ids  # a batch would wake threads
        return self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def tokens(self, rendered: Rendered, limit: float = math.inf, after: str = "") -> list[int]:
        """The ids that the text has when it follows `after`, with none added. It may stop once it has over `limit`."""
        token_ids: list[int] = []
        text, start = rendered.text, 0
        check_size(text)
        encode = partial(self._ids, is_escaped=rendered.is_escaped)
        while start < len(text) and len(token_ids) <= limit:
            stop = _cut(text, start + _CHUNK, encode)
            chunk, before = text[start:stop], encode(after)
            both = encode(after + chunk)
            token_ids += both[len(before) :] if both[: len(before)] == before else encode(chunk)
            start, after = stop, chunk[-_CONTEXT:]
        return token_ids

    @cached_property
    def boundary(self) -> re.Pattern[str]:
        """Matches the markers that are one token wherever they stand, so that a text can be cut after them."""
        added = sorted(self.tokenizer.get_added_vocab())
        starts = {text for text, longer in pairwise(added) if longer.startswith(text)}
        sure = (each for each in self._markers.values() if not each.single_word and not self._is_loose(each))
        return re.compile(any_of({each.content for each in sure} - starts))

    @cached_property
    def first_ids(self) -> list[int]:
        """What the tokenizer puts before a text, such as BOS."""
        bare, whole = self._ids("a", False), self.encode(Rendered("a"), add_special_tokens=True)
        return whole[: next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)]

    def _ids(self, text: str, is_escaped: bool) -> list[int]:
        return self.encode(Rendered(text, is_escaped)) if text else []

    def _without_assembled_markers(
        self, render: Render, rendered: Rendered, messages: Messages, arguments: Arguments
    ) -> Rendered:
        """A template can put a marker together: it joins texts, cuts words out, or prints a key as a tag."""
        inputs = _escaped(
            messages, arguments, self._openers, lambda key: ESCAPE + key if self._is_tag_name(key) else key
        )
        with suppress(RowError):
            texts = render(*inputs), rendered.text
            count, count_before = (len(self._marker.findall(text)) for text in texts)
            # If the texts differ, the template looks for something that only resembles a marker.
            if count < count_before and len({_ESCAPE_AS_PRINTED.sub("", text) for text in texts}) == 1:
                return Rendered(texts[0], True, inputs)
        return rendered

    def _has_letters_of_marker(self, text: str) -> bool:
        return bool(self._opener.search(text)) and any(map(set(text).issuperset, self._letters))

    def _is_tag_name(self, key: str) -> bool:
        return bool(self._tag_name.match(key + ">"))

    def _is_loose(self, marker: Any) -> bool:
        """Whether it is found after normalising, and so in another case or width too."""
        if self._backend is None or self._normaliser is None:
            return False
        return marker.normalized or type(self._backend.model).__name__ == "Unigram"

    def _normalised(self, text: str) -> str:
        return self._normaliser.normalize_str(text)

    def _encode_escaped(self, text: str, add_special_tokens: bool) -> list[int]:
        encoding, token_ids = self._unescaping.encode(text, add_special_tokens=add_special_tokens), []
        unknown = self.tokenizer.unk_token_id
        for token, span, is_added in zip(
            encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True
        ):
            marker = None if is_added or token == unknown else self._markers.get(token)
            if marker is None or marker.content in text[slice(*span)]:
                token_ids.append(token)
            else:  # SentencePiece's own vocabulary has it too
                tokenize = self._unescaping.model.tokenize
                token_ids += (piece.id for letter in marker.content for piece in tokenize(letter))
        return token_ids

    @cached_property
    def _unescaping(self) -> Any:
        """The copy of the tokenizer. It looks for markers before it normalises, and so before they are whole."""
        assert self._backend is not None
        state = json.loads(self._backend.to_str()) | {"truncation": None, "padding": None}
        drop = {"type": "Replace", "pattern": {"Regex": _ESCAPE_AS_PRINTED.pattern}, "content": ""}
        steps = list(filter(None, [drop, state["normalizer"]]))
        state["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in state["added_tokens"]:
            token["normalized"] &= token["id"] not in self._markers
        return self._backend.from_str(json.dumps(state))


def plain_backend(tokenizer: Any) -> Any:
    """Its Rust tokenizer, which is several times faster alone. None if its class adds any step of its own."""
    owners = {each.__name__ for each in type(tokenizer).__mro__ if _STEPS & vars(each).keys()}
    return tokenizer.backend_tokenizer if owners == {"TokenizersBackend", "PreTrainedTokenizerBase"} else None


def check_size(text: str) -> None:
    """A tokenizer takes hundreds of bytes for each one that it reads."""
    if len(text) > MAX_TEXT_BYTES // 4 and len(text[: MAX_TEXT_BYTES + 1].encode()) > MAX_TEXT_BYTES:
        raise RowError(TOO_MUCH_TEXT)


def _cut(text: str, earliest: int, encode: Callable[[str], list[int]]) -> int:
    """A place between two tokens, if possible at the end of a word."""
    if len(text) - earliest < _CONTEXT:
        return len(text)
    word_ends = (found.start() for found in _WORD_END.finditer(text, earliest, earliest + _CHUNK))
    for at in chain(islice(word_ends, 16), range(earliest, earliest + _CONTEXT)):
        left = encode(text[at - _CONTEXT : at])
        if encode(text[at - _CONTEXT : at + _CONTEXT])[: len(left)] == left:
            return at
    return len(text)


def _gather(values: Iterable[Any], texts: list[str], keys: list[Any]) -> None:
    for value in values:
        if isinstance(value, str):
            texts.append(value)
        elif isinstance(value, (list, tuple)):
            _gather(value, texts, keys)
        elif type(value) is dict or (value is not None and isinstance(value := _as_data(value), Mapping)):
            keys += value
            _gather(value.values(), texts, keys)


def _as_data(value: Any) -> Any:
    """transformers shows a template the fields of such objects."""
    is_record = not isinstance(value, (dict, type)) and (is_dataclass(value) or hasattr(value, "model_dump"))
    return to_jsonable_python(value, serialize_unknown=True) if is_record else value


def _with_escapes(after: re.Pattern[str], text: str) -> str:
    return after.sub(rf"\g<0>{ESCAPE}", text)


def _escaped(
    messages: Messages,
    arguments: Arguments,
    patterns: list[re.Pattern[str]],
    escape_key: Callable[[str], str],
) -> tuple[Messages, Arguments]:
    def escape_text(pattern: re.Pattern[str], text: str) -> str:
        return _with_escapes(pattern, _with_escapes(_OWN_ESCAPE, text))

    anywhere, in_answers = (partial(escape_text, pattern) for pattern in patterns)

    def escape(value: Any) -> Any:
        if isinstance(value, str):
            return anywhere(value)
        if isinstance(value, (list, tuple)):
            return tuple(map(escape, value)) if isinstance(value, tuple) else list(map(escape, value))
        if isinstance(value, Placed) or not isinstance(value := _as_data(value), Mapping):
            return value
        return {escape_key(anywhere(k)) if isinstance(k, str) else k: escape(v) for k, v in value.items()}

    def escape_message(message: dict[str, Any]) -> dict[str, Any]:
        own = message if message["role"] == "assistant" else {}
        said = {key: own[key] for key in ("content", "reasoning_content") if isinstance(own.get(key), str)}
        return escape(message) | {key: in_answers(text) for key, text in said.items()}

    return list(map(escape_message, messages)), {name: escape(value) for name, value in arguments.items()}
