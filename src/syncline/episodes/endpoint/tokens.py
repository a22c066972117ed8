"""From a request's prompt to the ids that the model is given, and from the ids that it samples to a reply."""

import hashlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from syncline.data.forms.defaults import NO_DEFAULTS, Defaults
from syncline.data.table import RowError, excerpt
from syncline.data.tokens.chat import Chat
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.data.tokens.encoder import Arguments, Encoder, Rendered
from syncline.data.tokens.fitting import TRIAL_TOOL, short_id, template_of
from syncline.data.tokens.parts import Processor
from syncline.episodes.call_format import ToolCallFormat
from syncline.episodes.endpoint.history import History, chat_keys, key_after
from syncline.episodes.endpoint.pictures import PictureReader
from syncline.episodes.endpoint.question import ApiError, Choice, Question
from syncline.episodes.parsing import Turn
from syncline.episodes.record import Exchange
from syncline.errors import InputError
from syncline.placeholders import Pictures, locate
from syncline.samples import Completion, Messages

_CONTEXT_TOKENS = 16  # before a piece of text, which may change how it is cut or decoded
_QUESTION = {"role": "user", "content": "Hi"}


@dataclass(frozen=True)
class Opening:
    """All that the model is given for a reply."""

    parent: Exchange | None
    token_ids: list[int]
    known: int  # how many of them are the parent's
    asked: Messages  # what the rest say
    key: bytes  # in the history, from which the reply's is made
    forced: int = 0  # how many of them begin the reply
    reader: ToolCallFormat | None = field(default=None, repr=False)  # None for a plain prompt
    template_arguments: Arguments | None = None
    given_pictures: Pictures = ()  # in what was `asked`

    @property
    def pictures(self) -> Pictures:
        return (self.parent.pictures() if self.parent else ()) + self.given_pictures

    @cached_property
    def path(self) -> list[int]:
        """Its ids, to compare and not to read: each picture begins with a number of its own, below 0."""
        path, pictures = [*self.token_ids], self.pictures
        for shown, places in locate(np.array(path), pictures) if pictures else ():
            path[places[0]] = -1 - int(shown.picture.digest[:7], 16)
        return path


class ServedModel:
    """A model's tokenizer and limits. `max_length` bounds a prompt and its reply together."""

    def __init__(
        self,
        name: str,
        tokenizer: Any,
        end_token_ids: frozenset[int],
        max_length: int,
        vocab_size: float,
        processor: Processor | None = None,
        defaults: Defaults = NO_DEFAULTS,
    ) -> None:
        self.name, self.max_length, self._vocab_size = name, max_length, vocab_size
        self._tokenizer, self._ends = tokenizer, end_token_ids
        self._processor, self.pictures = processor, PictureReader(processor)
        self.sees = processor is not None and not processor.why_blind
        self.detokenizer, self._verbatim = Detokenizer(tokenizer, end_token_ids), Detokenizer(tokenizer)
        self._defaults = defaults
        if defaults:
            self.require_chat()

    def require_chat(self) -> None:
        """Refuses a model with no chat template, or with one that can't show the run's defaults."""
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{self.name} has no chat template. Set model.chat_template, or use an instruct model."
            )
        arguments, messages = self._defaults.arguments, self._defaults.with_system([_QUESTION])
        try:
            template_of(self._tokenizer, arguments).check_arguments(arguments, messages, arguments)
            replace(self._plain, arguments=arguments).prompt(messages)
        except RowError as error:
            raise InputError(str(error).replace("this row", "a question")) from None

    def opening(self, prompt: Any, question: Question, history: History, owner: str) -> Opening:
        """It goes on from the ids of the reply of the `owner`'s that the prompt extends, if there is one."""
        with _blaming(question.param):
            if prompt and isinstance(prompt[0], dict):
                opening = self._of_chat(self._defaults.with_system(prompt), question, history, owner)
            else:
                opening = self._of_plain(prompt, history, owner)
        if (length := len(opening.token_ids)) >= self.max_length:
            # Clients look for these words. They get no count, as some take any "429" for a limit on rate.
            raise ApiError(
                f"This model's maximum context length is {self.max_length} tokens, and {question.param} leaves no "
                "room to answer. Shorten it, or raise data.max_length.",
                question.param,
                "context_length_exceeded",
            )
        if not length or max(opening.token_ids[opening.known :], default=0) >= self._vocab_size:
            fault = "a token that the model has no embedding for" if length else "no tokens"
            raise ApiError(f"{question.param} has {fault}.", question.param)
        return opening

    def turn(
        self, opening: Opening, question: Question, token_ids: list[int], noise: int
    ) -> tuple[Turn, int]:
        """What the tokens say, up to the first of the request's stop strings, and the characters from there on."""
        text = self.detokenizer.text(opening.token_ids, token_ids)
        end = min((at for stop in question.stop if (at := text.find(stop)) >= 0), default=len(text))
        if opening.reader is None:
            return Turn(text[:end], []), len(text) - end
        start, cut = len(opening.token_ids) - opening.forced, len(text) - end
        before, forced = opening.token_ids[:start], opening.token_ids[start:]
        return opening.reader.read(before, forced + token_ids, cut=cut, new_id=partial(_call_id, noise)), cut

    def choice(self, opening: Opening, question: Question, sampled: Completion, noise: int) -> Choice:
        token_ids = sampled.token_ids.tolist()
        turn, cut = self.turn(opening, question, token_ids, noise)
        calls = [call for call in turn.calls if not call.fault]
        faults, turn = len(turn.calls) - len(calls), replace(turn, calls=calls[: question.most_calls])
        given_ids = np.array(opening.token_ids[opening.known :], np.int32)
        sampled.last_turn = turn.content if cut else None
        exchange = Exchange(
            opening.parent,
            given_ids,
            opening.asked,
            sampled,
            turn.message,
            opening.template_arguments,
            opening.given_pictures,
        )
        if opening.reader is None:
            is_text = opening.key.startswith(b"text")
            said = self._verbatim.text(opening.token_ids, token_ids) if is_text else token_ids
            key = opening.key + _as_bytes(said)
        else:
            key = key_after(opening.key, exchange.message)
        tokens = self._token_texts(opening.token_ids, token_ids) if question.wants_logprobs else []
        # Where a call was held back, the tokens say more than the client will send again.
        return Choice(exchange, opening.token_ids, turn, tokens, key if turn.calls == calls else None, faults)

    @cached_property
    def _plain(self) -> Chat:
        return Chat(Encoder(self._tokenizer, self._processor), self._ends, {}, self.max_length)

    @cached_property
    def _without_tools(self) -> ToolCallFormat:
        if not self._tokenizer.chat_template:
            raise RowError("the model has no chat template. Set model.chat_template, or use /v1/completions.")
        return ToolCallFormat(self._tokenizer, self._ends, [], processor=self._processor)

    @cached_property
    def _with_tools(self) -> ToolCallFormat:
        return ToolCallFormat(self._tokenizer, self._ends, [TRIAL_TOOL], processor=self._processor)

    def _of_chat(self, messages: Messages, question: Question, history: History, owner: str) -> Opening:
        writer = reader = self._without_tools
        if question.tools:
            with _blaming("tools"):
                writer = self._with_tools.with_tools(question.tools)
            reader = reader if question.most_calls == 0 else writer
        chat = self._chat(writer, question, messages)
        messages = writer.fitted(chat, messages)
        keys = chat_keys((ascii(owner), chat.arguments), messages)
        parent, asked = history.extended_by_chat(keys, messages)
        known = parent.token_ids() if parent else []
        if not known or (given := _going_on(writer, chat, known, asked)) is None:
            parent, asked, known, given = None, messages, [], chat.prompt(messages)
        forced = writer.call_opening(chat, question.must_call) if question.must_call else []
        token_ids, pictures = known + given + forced, chat.pictures(asked, given)
        return Opening(
            parent, token_ids, len(known), asked, keys[-1], len(forced), reader, chat.arguments, pictures
        )

    def _chat(self, writer: ToolCallFormat, question: Question, messages: Messages) -> Chat:
        with _blaming("chat_template_kwargs"):
            chat = writer.chat({"chat_template_kwargs": question.template_arguments})
            template = template_of(self._tokenizer, chat.arguments)
            template.check_arguments(chat.arguments, messages)
        asked = template.for_effort(question.effort) if question.effort else {}
        try:
            template.check_arguments(asked, messages)
        except RowError:
            param = "reasoning" if question.param == "input" else "reasoning_effort"
            raise ApiError(
                f"{param}: the chat template can't ask for the effort {excerpt(question.effort)}. Leave it out. "
                "openai-agents does, once its model has a name that is not OpenAI's.",
                param,
                "unsupported_value",
            ) from None
        arguments = {**self._defaults.arguments, **asked, **chat.arguments}
        return replace(chat, arguments=arguments, max_length=self.max_length)

    def _of_plain(self, prompt: str | list[int], history: History, owner: str) -> Opening:
        """The caller has templated it, so its markers are meant."""
        size = min(self._vocab_size, 2**31)
        if not isinstance(prompt, str) and prompt and not 0 <= min(prompt) <= max(prompt) < size:
            raise RowError("it has a token that the model has no embedding for.")
        kind = b"text" if isinstance(prompt, str) else b"ids "
        key = kind + hashlib.blake2b(ascii(owner).encode()).digest() + _as_bytes(prompt)
        parent, rest = history.extended_by_plain(key)
        known = parent.token_ids() if parent else []
        if not isinstance(prompt, str):
            given = prompt[len(known) :]
            text = self._verbatim.text(known, given[: self.max_length])
        elif parent:
            text, after = rest.decode(), self._verbatim.text([], known[-_CONTEXT_TOKENS:])
            given = self._plain.encoder.tokens(Rendered(text), self.max_length, after)
        else:
            text, given = prompt, self._plain.prompt(prompt)
        if self._plain.encoder.picture_id in given:
            raise RowError("it has the placeholder of a picture. Send pictures to /v1/chat/completions.")
        return Opening(parent, known + given, len(known), [{"role": "user", "content": text}], key)

    def _token_texts(self, prompt_ids: list[int], token_ids: list[int]) -> list[str]:
        before = prompt_ids[-_CONTEXT_TOKENS:]
        whole = before + token_ids
        return [
            self._verbatim.text(whole[max(0, at - _CONTEXT_TOKENS) : at], whole[at : at + 1])
            for at in range(len(before), len(whole))
        ]


def _going_on(writer: ToolCallFormat, chat: Chat, known: list[int], asked: Messages) -> list[int] | None:
    """The tokens of the messages that follow a reply. None if they can't be put after its ids."""
    if not writer.shows_in_order(chat, asked):
        return None
    given = writer.between_turns(chat, asked, is_closed=False)
    if not writer.is_closed(known) or len(given) > chat.max_length:
        return given
    # An end token may say who is to speak next, as GLM's do, and the model may have expected a tool.
    is_misplaced = given[0] != known[-1] and known[-1] == writer.end_of_call
    return None if is_misplaced else given[1:]


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except (RowError, InputError) as error:
        raise ApiError.of(error, param) from None
    except (UnicodeError, RecursionError):  # a call's arguments are JSON within the JSON that was checked
        raise ApiError(f"{param} has text that is not Unicode, or is nested too deeply.", param) from None


def _as_bytes(prompt: str | list[int]) -> bytes:
    return prompt.encode() if isinstance(prompt, str) else array("i", prompt).tobytes()


def _call_id(noise: int, position: int) -> str:
    """A repeated run gives the same."""
    return short_id(f"{noise} {position}")
