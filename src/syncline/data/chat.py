"""A row's text and conversations as tokens, and which of those the assistant wrote."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from typing import Any
from uuid import uuid4

from syncline.data.encoder import Arguments, Encoder, Rendered, check_size
from syncline.data.table import RowError
from syncline.samples import Example, Messages, common_prefix

_MARKS_ANSWERS = re.compile(r"\{%-?\s*generation\s*-?%\}")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation\b")
_FENCE = uuid4().hex  # which no row holds
_FIRST_CHARACTERS = 2**16  # a shorter text is tokenised whole
_SPARE_TOKENS = 1024  # between those that are used and the last few, which a cut in the text may change

Span = tuple[int, int]  # in characters


def example_of(token_ids: list[int], scored: list[int]) -> Example | None:
    """`scored` are positions in `token_ids`, in order. Nothing predicts the first token, or one cut off."""
    scored = [position for position in scored if 0 < position < len(token_ids)]
    if not scored:
        return None
    start, stop = scored[0], scored[-1] + 1
    offsets = None if len(scored) == stop - start else [position - start for position in scored]
    return Example(token_ids[:start], token_ids[start:stop], scored=offsets)


@dataclass(frozen=True)
class Chat:
    """Tokenises for one row. `arguments` are the row's tools and chat_template_kwargs."""

    encoder: Encoder
    end_token_ids: frozenset[int]
    arguments: Arguments
    max_length: float = math.inf  # a longer sequence may lack its end, but is still longer

    @property
    def tokenizer(self) -> Any:
        return self.encoder.tokenizer

    def prompt(self, content: str | Messages) -> list[int]:
        """What the model is given when it is to answer. In plain text, markers are meant."""
        if isinstance(content, str):
            return self._encode(Rendered(content), add_special_tokens=True)
        return self._encode(self.render(content, add_generation_prompt=True))

    def render(self, messages: Messages, *, add_generation_prompt: bool = False) -> Rendered:
        apply = partial(self._apply, tokenize=False, add_generation_prompt=add_generation_prompt)
        return self.encoder.render(apply, messages, self.arguments)

    def finished(self, content: str | Messages) -> list[int]:
        """A text with its end token, or a conversation as the template closes it."""
        if isinstance(content, str):
            end = self.tokenizer.eos_token or ""
            return self.prompt(content.removesuffix(end) + end)
        if token_ids := self._encode(self.render(content)):
            return token_ids
        raise RowError("the chat template gives this row no tokens. Check the row and model.chat_template.")

    def answered(self, prompt: str | Messages, whole: str | Messages) -> tuple[list[int], int]:
        """The tokens of `whole`, which is `prompt` and then its answer, and where that answer starts."""
        asked, token_ids = self.prompt(prompt), self.finished(whole)
        parted = common_prefix(asked, token_ids)
        if isinstance(prompt, str) or isinstance(whole, str) or parted >= len(asked) - 1:
            return token_ids, parted
        if whole[len(prompt)]["role"] != "assistant":
            return token_ids, parted
        # The history is written differently once it has an answer: Mistral's then loses its system message.
        other = self.finished([*prompt, {"role": "assistant", "content": "\ufffd"}])
        start = max(parted, common_prefix(other, token_ids))
        for join in (start, start - 1):  # any two answers may begin with the same space
            if join > parted and token_ids[join - 1] == asked[-1]:
                return asked + token_ids[join:], len(asked)
        return token_ids, start

    def answers(self, messages: Messages) -> list[tuple[list[int], list[int]]]:
        """Sequences with their scored positions, which between them hold each answer once.

        That is one sequence, unless the template rewrites a turn once another follows it.
        """
        if _MARKS_ANSWERS.search(self._template):
            return [self._marked(messages)]
        sequences: list[tuple[list[int], list[int]]] = []
        for token_ids, start in self._turns(messages):
            scored: list[int] = []
            if sequences and token_ids[: len(sequences[-1][0])] == sequences[-1][0]:
                before, scored = sequences.pop()
                start = max(start, len(before))
            sequences.append((token_ids, [*scored, *range(start, len(token_ids))]))
        return sequences

    def _turns(self, messages: Messages) -> Iterator[tuple[list[int], int]]:
        """The conversation up to the end of each answer, and where that answer starts."""
        whole: list[int] = []
        for index, message in enumerate(messages):
            if index == 0 or message["role"] != "assistant":
                continue
            through, start = self.answered(messages[:index], messages[: index + 1])
            yield through[: self._answer_end(through, start)], start
            if start >= self.max_length and index + 1 < len(messages):
                # Later answers start later still, unless the template will drop some of this history.
                whole = whole or self.finished(messages)
                if common_prefix(whole, through) >= self.max_length:
                    return

    def _answer_end(self, token_ids: list[int], start: int) -> int:
        """Sampling stops at the first closing token, so what a template puts after it is never predicted."""
        stop = None
        for position in reversed(range(start, len(token_ids))):
            if token_ids[position] in self.end_token_ids:
                stop = position + 1
            elif stop and self.tokenizer.decode(token_ids[position : position + 1]).strip():
                break
        return stop or len(token_ids)

    def _marked(self, messages: Messages) -> tuple[list[int], list[int]]:
        rendered = self.render(messages)
        if ours := self._start(rendered, return_offsets_mapping=True):
            token_ids = ours["input_ids"]  # transformers would tokenise all of it
            marks = _overlapping(self._marked_spans(rendered), ours["offset_mapping"])
        else:
            encoded = self._apply(*rendered.inputs, return_dict=True, return_assistant_tokens_mask=True)
            token_ids, marks = list(encoded["input_ids"]), encoded["assistant_masks"]
            if rendered.is_escaped:  # transformers took the escapes for text
                ours = self.encoder.encode(rendered)
                token_ids = ours["input_ids"]
                marks = _overlapping(_spans(marks, encoded.encodings[0].offsets), ours["offset_mapping"])
        ends = [token in self.end_token_ids for token in token_ids]
        # Some templates leave the closing token unmarked, and the model would never learn to stop.
        scored = [
            i for i in range(1, len(ends)) if marks[i] or (marks[i - 1] and ends[i] and not ends[i - 1])
        ]
        return token_ids, scored

    def _marked_spans(self, rendered: Rendered) -> list[Span]:
        """Where the generation blocks wrote. Each becomes a call of a macro that puts a fence on both sides."""
        macro = "{% macro _fenced() %}" + _FENCE + "{{ caller() }}" + _FENCE + "{% endmacro %}\n"
        template = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endcall" if tag[2] else "call _fenced()"), self._template
        )
        parts = self._apply(*rendered.inputs, tokenize=False, chat_template=macro + template).split(_FENCE)
        if "".join(parts) != rendered.text:
            raise RowError(
                "the chat template rewrites its generation blocks, so a row this long can't be cut. Shorten it."
            )
        stops = list(accumulate(map(len, parts)))
        return list(zip(stops[::2], stops[1::2], strict=False))

    @property
    def _template(self) -> str:
        return self.tokenizer.get_chat_template(tools=self.arguments.get("tools"))

    def _encode(self, rendered: Rendered, add_special_tokens: bool = False) -> list[int]:
        options = {"add_special_tokens": add_special_tokens}
        return (self._start(rendered, **options) or self.encoder.encode(rendered, **options))["input_ids"]

    def _start(self, rendered: Rendered, **options: bool) -> dict[str, list[Any]] | None:
        """The encoding of as much of a very long text as `max_length` needs. None if it needs all."""
        check_size(rendered.text)
        size, enough = max(_FIRST_CHARACTERS, 8 * self.max_length), self.max_length + _SPARE_TOKENS
        while size < len(rendered.text):
            encoded = self.encoder.encode(replace(rendered, text=rendered.text[: int(size)]), **options)
            if len(encoded["input_ids"]) > enough:
                return {name: values[: int(enough)] for name, values in encoded.items()}
            size *= 4
        return None

    def _apply(self, messages: Messages, arguments: Arguments, **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(messages, **options, **arguments)
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(
                f"the chat template failed on this row ({error!s:.500}). Mend the row, or set model.chat_template."
            ) from None


def _spans(marks: list[int], offsets: list[Span]) -> list[Span]:
    runs = (
        list(run) for mark, run in groupby(zip(marks, offsets, strict=True), lambda pair: pair[0]) if mark
    )
    return [(run[0][1][0], run[-1][1][1]) for run in runs]


def _overlapping(marked: list[Span], offsets: list[Span]) -> list[bool]:
    """For each token, whether it overlaps one of the marked spans, which are in order."""
    stops = [stop for _, stop in marked]
    nearest = (bisect_right(stops, start) for start, _ in offsets)
    return [at < len(marked) and stop > marked[at][0] for at, (_, stop) in zip(nearest, offsets, strict=True)]
