"""One of the assistant's turns as text: what the model is given, and what it then writes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any
from uuid import uuid4

from syncline.data.table import RowError
from syncline.data.tokens.encoder import Arguments
from syncline.data.tokens.fitting import Template
from syncline.data.tokens.markers import any_of, is_tag
from syncline.messages import Message
from syncline.samples import Messages, common_prefix

_FENCE = uuid4().hex  # which no row holds
_HALF_A_TAG = re.compile(r"<[^<>]{0,30}\Z")
_SHORTEST_HEADER, _LONGEST_HEADER = 4, 64  # characters

Span = tuple[int, int]


class EndTokens:
    """The tokens at which sampling stops, as text. Added tokens and tags only, unless there are none."""

    def __init__(self, tokenizer: Any, token_ids: frozenset[int]) -> None:
        added = tokenizer.added_tokens_decoder
        texts = {i: added[i].content if i in added else tokenizer.decode([i]) for i in sorted(token_ids)}
        tags = {text: i for i, text in texts.items() if i in added or is_tag(text)}
        self.ids: Mapping[str, int] = tags or {text: i for i, text in texts.items() if text}
        self.pattern = re.compile("|".join(map(re.escape, sorted(self.ids, reverse=True))) or any_of([]))
        self.usual: str = tokenizer.eos_token or next(iter(self.ids), "")
        if tokenizer.eos_token:
            self.ids = {**self.ids, self.usual: tokenizer.eos_token_id}

    def last_of(self, text: str) -> str:
        return next((end for end in self.ids if text.endswith(end)), "")


@dataclass(frozen=True)
class Turn:
    prompt: str
    answer: str
    unmarked: tuple[Span, ...] = ()  # parts of the answer that aren't learnt, counted back from its end

    @property
    def text(self) -> str:
        return self.prompt + self.answer


@dataclass(frozen=True)
class Turns:
    """Renders an assistant's turn after its history. The messages must be fitted to the template, and escaped."""

    template: Template
    arguments: Arguments
    ends: EndTokens

    def asked(self, history: Messages) -> str:
        return self.template.write(history, self.arguments, add_generation_prompt=True)

    def written(self, history: Messages, message: Message) -> Turn:
        """With all of its reasoning, and with whatever the template puts after it."""
        asked, reasoning = self.asked(history), self.template.reasoning
        turn = self._after(asked, history, message)
        thoughts, rest = reasoning.split(message)
        if not thoughts:
            return turn
        is_empty = not rest["content"] and not rest.get("tool_calls")  # which some templates refuse
        plain = self._after(asked, history, rest | {"content": _FENCE} if is_empty else rest)
        answer = plain.answer.replace(_FENCE, "") if is_empty else plain.answer
        if reasoning.is_kept(thoughts, asked, turn.prompt, turn.answer, answer):
            return turn
        return Turn(*reasoning.put_back(thoughts, asked, plain.prompt, answer))

    def learnt(self, history: Messages, message: Message) -> Turn:
        """Through the token at which sampling stops. What a template puts after that is never predicted."""
        turn = self.written(history, message)
        unmarked = self._unmarked([*history, message], turn)
        found = list(self.ends.pattern.finditer(turn.answer))
        while len(found) > 1 and not turn.answer[found[-2].end() : found[-1].start()].strip():
            found.pop()
        answer = turn.answer[: found[-1].end()] if found else turn.answer + self._closing(history, message)
        shift = len(answer) - len(turn.answer)
        return Turn(turn.prompt, answer, tuple((start + shift, stop + shift) for start, stop in unmarked))

    def continued(self, history: Messages, message: Message) -> str:
        """Through the text of a message that the model is to go on from."""
        content, reasoning = message["content"], self.template.reasoning
        if history and reasoning.is_unfinished(content):
            asked = self.asked(history)
            return "".join(reasoning.put_back(content, asked, asked, ""))
        fenced = message | {"content": content + _FENCE + " "}
        whole = (
            self.written(history, fenced).text if history else self.template.write([fenced], self.arguments)
        )
        text, fence, rest = whole.partition(_FENCE)
        if not fence:
            raise RowError("the chat template leaves out the text to go on from. Set model.chat_template.")
        return text if rest.startswith(" ") else text.rstrip()  # if it trims answers, as transformers does

    def generation_blocks(self, messages: Messages) -> list[str] | None:
        """The text, cut where a `{% generation %}` block starts or ends. None if the template has none."""
        if (source := self.template.with_calls) == self.template.source:
            return None
        macro = "{% macro _generation() %}" + _FENCE + "{{ caller() }}" + _FENCE + "{% endmacro %}\n"
        return self.template.write(messages, self.arguments, chat_template=macro + source).split(_FENCE)

    def _after(self, asked: str, history: Messages, message: Message) -> Turn:
        whole = self.template.write([*history, message], self.arguments)
        if whole.startswith(asked):
            return Turn(asked, whole[len(asked) :])
        start = common_prefix(asked, whole)
        if half := _HALF_A_TAG.search(asked, max(0, start - _LONGEST_HEADER), start):
            start = half.start()
        # Only the generation prompt may have more, such as a <think> that this answer does without.
        is_only_tags = self.template.reasoning.is_only_tags(asked[start:])
        if is_only_tags or start >= common_prefix(asked, self.template.write(history, self.arguments)):
            return Turn(whole[:start], whole[start:])
        # The history is written differently once it has an answer: Mistral's then loses its system message.
        other = self.template.write([*history, {"role": "assistant", "content": "\ufffd"}], self.arguments)
        start, header = max(start, common_prefix(other, whole)), asked[: -_LONGEST_HEADER - 1 : -1]
        length, join = max(
            (common_prefix(header, whole[max(0, at - _LONGEST_HEADER) : at][::-1]), at)
            for at in range(max(0, start - _LONGEST_HEADER), start + 1)
        )
        if length < _SHORTEST_HEADER or history[-1]["role"] == "assistant":  # Gemma 4's makes one turn of two
            return Turn(whole[:start], whole[start:])
        return Turn(asked, whole[join:])

    def _closing(self, history: Messages, message: Message) -> str:
        """For a template that doesn't close a turn. GLM's ends one by opening the next."""
        calls = message.get("tool_calls")
        reply = {"role": "tool", "tool_call_id": calls[0].get("id")} if calls else {"role": "user"}
        marked = message | {"content": _FENCE} if not calls else message
        before = self.template.write([*history, marked], self.arguments)
        try:
            after = self.template.write([*history, marked, reply | {"content": "Hi"}], self.arguments)
        except RowError:
            return self.ends.usual
        rest = after.rpartition(before[-len(_FENCE) :])[2]
        found = self.ends.pattern.search(rest)
        return rest[: found.end()] if found and not rest[: found.start()].strip() else self.ends.usual

    def _unmarked(self, messages: Messages, turn: Turn) -> list[Span]:
        parts = self.generation_blocks(messages)
        if parts is None or not (whole := "".join(parts)).endswith(turn.answer):
            return []
        has_reasoning = self.template.reasoning.split(messages[-1])[0]
        if has_reasoning and turn.prompt != self.asked(messages[:-1]):
            return []  # a template that is told not to think takes all reasoning for a part of the prompt
        backs = [min(len(turn.answer), len(whole) - stop) for stop in accumulate(map(len, parts), initial=0)]
        return [(start, stop) for start, stop in zip(backs[::2], backs[1::2], strict=True) if stop < start]
