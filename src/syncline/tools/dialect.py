"""How a chat template writes tools, calls and results. It is found out by rendering made-up conversations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from syncline.data.chat import Chat
from syncline.data.encoder import Encoder, Rendered
from syncline.data.table import MAX_TEXT_BYTES, RowError
from syncline.data.templates import template_arguments
from syncline.errors import InputError
from syncline.samples import Messages, Prompt, common_prefix
from syncline.tools.parsing import Call, Turn, read_bare, read_parsed, read_plain, read_tagged

_MARK, _RESULT = "Zq7probe", "Zq7result"
_QUESTION = [{"role": "user", "content": "Hello"}]
_FIX = "Use a model that was trained to call tools, or set model.chat_template to a template like Qwen's."


class Dialect:
    """Refuses a template with which the model would never see a tool, a result or a reply."""

    def __init__(self, tokenizer: Any, end_token_ids: frozenset[int], schemas: list[dict[str, Any]]) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "episodes need a chat template, and the model has none. Set model.chat_template."
            )
        self._tokenizer, self._ends, self._schemas = tokenizer, end_token_ids, schemas
        self._read: Callable[[str], Turn] | None = read_plain  # None: the tokenizer's own parser
        self._encoder = Encoder(tokenizer)
        chat = Chat(self._encoder, end_token_ids, {"tools": schemas or None})
        try:
            if schemas:
                self._learn_calls(chat)
            else:
                self.between_turns(chat, [{"role": "user", "content": _RESULT}], is_closed=True)
        except RowError as error:
            raise InputError(f"episodes: {str(error).replace('this row', 'a trial episode')}") from None

    def chat(self, prompt: Prompt) -> Chat:
        arguments = template_arguments(prompt.columns) | {"tools": self._schemas or None}
        return Chat(self._encoder, self._ends, arguments)

    def is_closed(self, turn_ids: list[int]) -> bool:
        """False for a turn that its length or `rollout.stop` ended."""
        return turn_ids[-1] in self._ends

    def read(self, before: list[int], turn_ids: list[int]) -> Turn:
        text = self._tokenizer.decode(turn_ids[:-1] if self.is_closed(turn_ids) else turn_ids)
        if self._read is None:
            parse = partial(self._tokenizer.parse_response, turn_ids, prefix=before, tools=self._schemas)
            return read_parsed(parse, text)
        opened = self._tokenizer.decode(before[-10:]).rstrip().endswith("<think>")  # by the template
        return self._read("<think>" + text if opened else text)

    def between_turns(self, chat: Chat, replies: Messages, *, is_closed: bool) -> list[int]:
        """The tokens from the end of a turn of the model's to the start of its next.

        The real conversation is never rendered again: a template may rewrite its earlier turns.
        """
        said = Turn(_MARK, [])
        if replies[0]["role"] == "tool":
            said = Turn("", [Call(replies[0]["name"] or "tool", {"text": _MARK})])
        rendered = chat.render([*_QUESTION, said.message, *_shortened(replies)], add_generation_prompt=True)
        _, mark, rest = rendered.text.partition(_MARK)
        token_ids = self._encode(replace(rendered, text=mark + rest))
        end = next((index for index, token in enumerate(token_ids) if token in self._ends), None)
        if end is None:
            raise RowError(f"the chat template doesn't close the model's turn with an end token. {_FIX}")
        return token_ids[end + is_closed :]

    def _learn_calls(self, chat: Chat) -> None:
        asked = chat.render(_QUESTION, add_generation_prompt=True)
        plain = replace(chat, arguments={}).render(_QUESTION, add_generation_prompt=True)
        names = (schema["function"]["name"] for schema in self._schemas)
        if asked.text == plain.text or not all(name in asked.text for name in names):
            raise RowError(
                f"the chat template ignores `tools`, so the model would never hear of them. {_FIX}"
            )
        call = Call("probe", {"text": _MARK})
        result = {"role": "tool", "name": call.name, "content": _RESULT}
        whole = chat.render(
            [*_QUESTION, Turn("", [call], "I see.").message, result], add_generation_prompt=True
        )
        if _MARK not in whole.text or _RESULT not in whole.text:
            raise RowError(f"the chat template leaves out tool calls or their results. {_FIX}")
        after = self.between_turns(chat, [result], is_closed=True)
        before, token_ids = self._encode(asked), self._encode(whole)
        start = common_prefix(before, token_ids)
        readers: list[Callable[[str], Turn] | None] = [read_tagged, read_bare]
        for read in [None] if getattr(self._tokenizer, "response_template", None) else readers:
            self._read = read
            if self.read(before[:start], token_ids[start : len(token_ids) - len(after)]).calls == [call]:
                return
        written = self._tokenizer.decode(token_ids[start : len(token_ids) - len(after)])
        raise RowError(
            f"the chat template writes a tool call as {written!r}, which can't be read back. Give the tokenizer "
            "a response_template that reads it, or set model.chat_template to a template like Qwen's."
        )

    def _encode(self, rendered: Rendered) -> list[int]:
        return self._encoder.encode(rendered)["input_ids"]


def _shortened(replies: Messages) -> Messages:
    """Results too long to tokenise must end their episode, for want of room, and not the run."""
    shortened, room = [], MAX_TEXT_BYTES // 2
    for reply in replies:
        kept = reply["content"].encode()[:room]
        shortened.append(reply | {"content": kept.decode(errors="ignore")})
        room -= len(kept)
    return shortened
