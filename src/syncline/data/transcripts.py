"""What a reward model reads of a completion, in its own tokens."""

import json
from itertools import groupby
from typing import Any

import numpy as np

from syncline.data.forms.arguments import template_arguments
from syncline.data.forms.messages import turn
from syncline.data.table import RowError
from syncline.data.tokens.chat import Chat
from syncline.data.tokens.encoder import Arguments, Encoder, Rendered
from syncline.data.tokens.parts import Processor
from syncline.data.tokens.reasoning import in_tags
from syncline.errors import InputError
from syncline.messages import image_parts, parts_of, text_of
from syncline.placeholders import Pictures, locate
from syncline.samples import Completion, EpisodeRecord, Messages, Prompt


class Transcriber:
    """Tokenises samples for the reward model `name`. With `closes_text`, plain text gets the end token."""

    def __init__(
        self,
        name: str,
        tokenizer: Any,
        max_length: int,
        closes_text: bool,
        processor: Processor | None = None,
    ) -> None:
        self.max_length = max_length
        self._name, self.tokenizer, self._encoder = name, tokenizer, Encoder(tokenizer, processor)
        self._closes_text = closes_text

    def tokens(self, prompt: Prompt, completion: Completion) -> tuple[list[int], Pictures, bool]:
        """The tokens, their pictures, and whether they were cut to fit. A cut takes the start, which leaves the answer.

        Raises InputError if it can read no answer to this prompt, and RowError if it is only this one.
        """
        try:
            token_ids, pictures = self._all_tokens(prompt, completion)
        except RowError:
            self.check(prompt, completion.episode is not None)
            raise
        excess = max(0, len(token_ids) - self.max_length)
        first = self._encoder.first_ids or [self.tokenizer.bos_token_id]
        kept = len(first) if token_ids[: len(first)] == first else 0
        start = kept + excess
        for _, places in locate(np.asarray(token_ids), pictures) if excess else ():
            if places[0] < start:  # a picture goes whole
                start, pictures = max(start, int(places[-1]) + 1), pictures[1:]
        return token_ids[:kept] + token_ids[start:], pictures, excess > 0

    def check(self, prompt: Prompt, has_replies: bool) -> None:
        """Its template may refuse a row that the policy's takes, or a conversation of several turns."""
        trial = Completion(text="An answer.")
        if has_replies:
            asked = [turn("user", prompt.content)] if isinstance(prompt.content, str) else prompt.content
            said = [turn("assistant", "An answer."), turn("user", "Go on."), turn("assistant", "Done.")]
            trial.episode = EpisodeRecord(asked[:-1] if prompt.continues else asked, said)
        try:
            self._all_tokens(prompt, trial)
        except RowError as error:
            fault = str(error).replace("the chat template", "its chat template")
            fault = fault.replace("model.chat_template", "the template in its folder")
            raise InputError(f'Reward "{self._name}" on {prompt.place}: {fault}') from None

    def _all_tokens(self, prompt: Prompt, completion: Completion) -> tuple[list[int], Pictures]:
        is_text = isinstance(prompt.content, str) and completion.episode is None
        messages = [] if is_text else _conversation(prompt, completion)
        if image_parts(messages):
            self._require_sight(prompt)
        if isinstance(prompt.content, str) and is_text:
            token_ids = self._of_text(prompt.content, completion.text)
        elif self.tokenizer.chat_template:
            token_ids = self._of_chat(messages, template_arguments(prompt.columns))
        else:
            token_ids = self._with_added_tokens(self._encoder.render(_plain, messages, {}))
        if not token_ids:
            raise RowError("its tokenizer gives this text no tokens. Check the row.")
        return token_ids, Chat(self._encoder, frozenset(), {}).pictures(messages, token_ids)

    def _require_sight(self, prompt: Prompt) -> None:
        """A score of the text alone would pass for one of the answer to the picture."""
        processor = self._encoder.processor
        reason = processor.why_blind if processor else "it is run on text alone."
        if reason or not self.tokenizer.chat_template:
            raise InputError(
                f"Reward \"{self._name}\" on {prompt.place}: it can't read the sample's picture, as "
                f"{reason or 'it has no chat template.'} Train a reward model on rows with pictures, or to score "
                "only the text, call this one from a reward function."
            )

    def _of_chat(self, messages: Messages, arguments: Arguments) -> list[int]:
        chat = Chat(self._encoder, frozenset(), arguments)
        try:
            return chat.finished(messages)
        except RowError:
            return chat.finished(_as_dialogue(messages))

    def _of_text(self, prompt: str, text: str) -> list[int]:
        whole = self._encoder.joined(prompt, self._encoder.render(_plain, [turn("assistant", text)], {}))
        if not self._closes_text:
            return self._with_added_tokens(whole)
        chat = Chat(self._encoder, frozenset(), {})
        if not whole.is_escaped:
            return chat.finished(whole.text)
        first, token_ids = self._encoder.first_ids, chat.closed(Rendered(whole.text + chat.ends.usual, True))
        return token_ids if token_ids[: len(first)] == first else first + token_ids

    def _with_added_tokens(self, rendered: Rendered) -> list[int]:
        """Such as BERT's [CLS] and [SEP]. A text that has the first already doesn't get it twice."""
        first = self._encoder.first_ids
        token_ids = self._encoder.encode(rendered, add_special_tokens=True)
        return token_ids[len(first) :] if token_ids[: 2 * len(first)] == 2 * first else token_ids


def _conversation(prompt: Prompt, completion: Completion) -> Messages:
    """A message that the model went on from is one turn with what it added. An episode has it so already."""
    if completion.episode is not None:
        return completion.episode.prompt + completion.episode.messages
    assert not isinstance(prompt.content, str)
    if not prompt.continues:
        return [*prompt.content, turn("assistant", completion.last_turn or completion.text)]
    *asked, begun = prompt.content
    return [*asked, begun | {"content": (begun["content"] or "") + completion.text}]


def _as_dialogue(messages: Messages) -> Messages:
    """What any template shows: calls are the assistant's text, results are the user's, and no turn is empty."""
    return [
        {"role": role, "content": _joined(list(run))}
        for role, run in groupby(messages, lambda each: "user" if each["role"] == "tool" else each["role"])
    ]


def _joined(messages: Messages) -> Any:
    if not image_parts(messages):
        return _plain(messages, {}) or " "
    line = parts_of("\n")
    return [part for each in messages for part in (*line, *parts_of(each.get("content")))][1:]


def _plain(messages: Messages, _: Arguments) -> str:
    """A line for each message with its reasoning, and one for each call."""
    lines = []
    for each in messages:
        reasoning = in_tags(each["reasoning_content"], "") if each.get("reasoning_content") else ""
        calls = [
            json.dumps(call["function"], ensure_ascii=False, default=str)
            for call in each.get("tool_calls") or ()
        ]
        lines.append(reasoning + "\n".join(filter(None, [text_of(each.get("content")), *calls])))
    return "\n".join(lines)
