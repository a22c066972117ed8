"""Sampled ids as the text that the model wrote."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from syncline.data.tokens.encoder import plain_backend
from syncline.samples import common_prefix

_BROKEN = "\ufffd"  # what a decoder gives for bytes that are no character
_CHARACTER_BYTES = 4
_CONTEXT_TOKENS = 2 * _CHARACTER_BYTES


class Detokenizer:
    """Decodes sampled ids with a transformers tokenizer, in the context of what came before them."""

    def __init__(self, tokenizer: Any, end_token_ids: frozenset[int] = frozenset()) -> None:
        self.tokenizer, self.end_token_ids = tokenizer, end_token_ids
        self.has_parser = bool(getattr(tokenizer, "response_template", None))
        self._backend = plain_backend(tokenizer)

    def text(self, before: Sequence[int], token_ids: Sequence[int]) -> str:
        """What `token_ids` add to the text of `before`, with special tokens but for a closing end token.

        A character that `before` only begins belongs to them. One that they only begin is U+FFFD.
        """
        return self.texts(before, [token_ids])[0]

    def texts(self, before: Sequence[int], sequences: Iterable[Sequence[int]]) -> list[str]:
        """The `text` of each."""
        # Without what comes before it, SentencePiece takes a word's space for the one that it adds to any text.
        for size in range(_CHARACTER_BYTES, _CONTEXT_TOKENS):
            context = before[-size:]
            if not (start := self._decode(context)).startswith(_BROKEN):
                break
        shown = (ids[:-1] if ids and ids[-1] in self.end_token_ids else ids for ids in sequences)
        wholes = [self._decode([*context, *token_ids]) for token_ids in shown]
        return [
            each[len(start) if each.startswith(start) else common_prefix(start, each) :] for each in wholes
        ]

    def message(self, prompt_ids: list[int], token_ids: list[int]) -> dict[str, Any] | None:
        """The turn with its reasoning and tool calls apart, if the tokenizer's parser can read it."""
        try:
            message = self.tokenizer.parse_response(token_ids, prefix=prompt_ids)
            json.dumps(message, ensure_ascii=False).encode()  # a checkpoint may have to hold it
            calls = [call["function"] for call in message.get("tool_calls", ())]
            if not all(
                isinstance(call["name"], str) and isinstance(call["arguments"], dict) for call in calls
            ):
                return None
            end = self._plain_decode([token for token in token_ids[-1:] if token in self.end_token_ids])
            return {
                "role": "assistant",
                **message,
                "content": (message.get("content") or "").removesuffix(end),
            }
        except Exception:  # what a parser raises on a model's text is not defined
            return None

    def reaches(self, stop: Sequence[str], prompt_ids: list[int], token_ids: list[int]) -> bool:
        """Whether the last tokens hold one of these strings. It takes no longer as the completion grows."""
        # A token has at least a byte, but for a space that the tokenizer adds after a special one.
        start = max(0, len(token_ids) - 2 * max(len(text.encode()) for text in stop))
        before = prompt_ids[-_CONTEXT_TOKENS:] + token_ids[max(0, start - _CONTEXT_TOKENS) : start]
        tail = self.text(before, token_ids[start:])
        return any(text in tail for text in stop)

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        added = self.tokenizer.added_tokens_decoder
        return frozenset(index for index, token in added.items() if token.special)

    def _decode(self, token_ids: Sequence[int]) -> str:
        text = self._decode_whole(token_ids)
        if text.endswith(2 * _BROKEN):
            # SentencePiece gives up a whole run of bytes if its last character is cut off.
            for cut in range(1, _CHARACTER_BYTES):
                shorter = self._decode_whole(token_ids[:-cut])
                if not shorter.endswith(_BROKEN) and not text.startswith(shorter):
                    return shorter + _BROKEN
        return text

    def _decode_whole(self, token_ids: Sequence[int]) -> str:
        if not self._spaced_tokens or self._spaced_tokens.isdisjoint(token_ids):
            return self._plain_decode(token_ids)
        starts = [0, *(index + 1 for index, token in enumerate(token_ids) if token in self._spaced_tokens)]
        stops = [*starts[1:], len(token_ids)]
        return "".join(self._plain_decode(token_ids[a:b]) for a, b in zip(starts, stops, strict=True))

    def _plain_decode(self, token_ids: Sequence[int]) -> str:
        if self._backend is not None:
            return self._backend.decode(token_ids, skip_special_tokens=False)
        return self.tokenizer.decode(
            list(token_ids), clean_up_tokenization_spaces=False, spaces_between_special_tokens=False
        )

    @cached_property
    def _spaced_tokens(self) -> frozenset[int]:
        """Added tokens after which the tokenizer starts a new text, with a space that no one wrote."""
        added = self.tokenizer.added_tokens_decoder
        for token in added.values():
            if token.special and not token.normalized:
                probe = self.tokenizer.encode(token.content + "a", add_special_tokens=False)
                if self._plain_decode(probe) == token.content + " a":
                    return frozenset(index for index, each in added.items() if not each.normalized)
                break
        return frozenset()
