"""How a chat template writes tools, calls and results. It is found out by rendering made-up conversations."""

import copy
import math
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from itertools import groupby, product, takewhile
from typing import Any, Self

from syncline.data.forms.arguments import template_arguments
from syncline.data.table import MAX_TEXT_BYTES, RowError
from syncline.data.tokens.chat import Chat
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.data.tokens.encoder import Encoder, Rendered
from syncline.data.tokens.fitting import SHORT_ID, template_of
from syncline.data.tokens.parts import Processor, placed
from syncline.episodes.formats import FORMATS, NO_CALLS, Format
from syncline.episodes.parsing import Call, Parameters, Turn, read_parsed, read_turn, reasoning_tags
from syncline.errors import InputError
from syncline.messages import image_parts, parts_of, text_of
from syncline.pictures import Picture
from syncline.samples import Messages, common_prefix

_MARK, _RESULT = "Zq7probe", "Zq7result"
_MOST_SHAPES = 256
_PICTURE_BELOW = "[The picture is in the next message.]"
_QUESTION = [{"role": "user", "content": "Hello"}]
_FIX = "Use a model that was trained to call tools, or set model.chat_template to a template like Qwen's."
_TRIAL_ARGUMENTS = {"text": f" {_MARK} \"'\\n\n", "digits": "12", "number": 3, "items": ["a", True]}
_TRIAL_PARAMETERS = {
    name: {"type": kind}
    for name, kind in zip(_TRIAL_ARGUMENTS, ["string", "string", "integer", "array"], strict=True)
}


class ToolCallFormat:
    """Refuses a template with which the model would never see a tool, a result or a reply.

    `has_replies` says that an environment may answer as the user.
    """

    def __init__(
        self,
        tokenizer: Any,
        end_token_ids: frozenset[int],
        schemas: list[dict[str, Any]],
        has_replies: bool = False,
        processor: Processor | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "episodes need a chat template, and the model has none. Set model.chat_template."
            )
        self._tokenizer, self._ends, self._schemas = tokenizer, end_token_ids, schemas
        self._encoder = Encoder(tokenizer, processor)
        self._detokenizer = Detokenizer(tokenizer, end_token_ids)
        self._parameters = _parameters(schemas)
        self._format: Format | None = NO_CALLS  # None: the tokenizer's response_template reads it
        self._has_ids, self._is_parallel = False, False
        # The end token before a tool's result, if it isn't that before the user's.
        self.end_of_call: int | None = None
        self._shapes: dict[Any, bool] = {}  # what `shows_in_order` has found
        self._shows_tools_pictures: bool | None = None
        chat = Chat(self._encoder, end_token_ids, {"tools": schemas or None})
        try:
            self._template = template_of(tokenizer, chat.arguments)
            self._tags = reasoning_tags(self._template.source)
            self._names_reasoning = any(tag in self._template.source for tag in self._tags.values())
            if schemas:
                self._learn_calls(chat)
            else:
                framings = (each.framing for each in FORMATS.values())
                if framing := next((each for each in framings if re.search(each, self._template.source)), ""):
                    self._format = replace(NO_CALLS, framing=framing)
            if has_replies:
                self._try_reply(chat, {"role": "user", "content": _RESULT})
        except RowError as error:
            raise InputError(f"episodes: {str(error).replace('this row', 'a trial episode')}") from None

    def with_tools(self, schemas: list[dict[str, Any]]) -> Self:
        """For other tools, which the template writes in the same way."""
        other = copy.copy(self)
        other._schemas, other._parameters = schemas, _parameters(schemas)
        return other

    def chat(self, columns: dict[str, Any]) -> Chat:
        """For a row with these columns."""
        return Chat(self._encoder, self._ends, template_arguments(columns) | {"tools": self._schemas or None})

    def is_closed(self, turn_ids: list[int]) -> bool:
        """False for a turn that its length or `rollout.stop` ended."""
        return turn_ids[-1] in self._ends

    def read(
        self,
        before: list[int],
        turn_ids: list[int],
        begun: str = "",
        cut: int = 0,
        new_id: Callable[[int], str] | None = None,
    ) -> Turn:
        """`begun` is the turn's text that the prompt ends with. The last `cut` characters of its text are left out.

        With `new_id`, or where the template writes ids, a call that has none gets one.
        """
        turn = self._read(self._format, self._parameters, before, turn_ids, begun, cut)
        if self._detokenizer.has_parser and not (self._schemas or self._names_reasoning or begun):
            parsed = self._read(None, {}, before, turn_ids, "", cut)  # it may know other marks of reasoning
            turn = parsed if parsed.reasoning and not parsed.calls else turn
        calls = []
        for position, call in enumerate(turn.calls, len(before)):
            own = call.id if isinstance(call.id, str) and SHORT_ID.fullmatch(call.id) else None
            made = new_id(position) if new_id else f"c{position:08d}"
            calls.append(replace(call, id=(own or made) if self._has_ids or new_id else None))
        return replace(turn, calls=calls)

    def fault(self, call: Call) -> str | None:
        """Why the call can't be made. A docstring's choices are in the schema, and not in the tool's hints."""
        for name, value in call.arguments.items():
            choices = self._parameters.get(call.name, {}).get(name, {}).get("enum")
            is_chosen = not choices or value in choices or str(value) in map(str, choices)
            if not is_chosen and isinstance(value, str | int | float):
                return f"Argument {name} of {call.name}: Input should be one of {choices}."
        return call.fault

    def between_turns(self, chat: Chat, replies: Messages, *, is_closed: bool) -> list[int]:
        """The tokens from the end of a turn of the model's to the start of its next.

        The real conversation is never rendered again: a template may rewrite its earlier turns.
        If they are over the chat's `max_length`, so is the result, and it is good for nothing else.
        """
        said = Turn(_MARK, [])
        replies = [
            each | {"name": each.get("name") or "tool"} if each["role"] == "tool" else each
            for each in replies
        ]
        if results := list(takewhile(lambda reply: reply["role"] == "tool", replies)):
            calls = [Call(each["name"], {"text": _MARK}, id=each.get("tool_call_id")) for each in results]
            said = Turn("", calls if self._is_parallel else calls[:1])
        replies = _shortened(replies) if chat.max_length == math.inf else replies
        rendered = _asked(chat, [*_QUESTION, said.message, *replies])
        _, mark, rest = rendered.text.partition(_MARK)
        token_ids = self._encoder.tokens(replace(rendered, text=mark + rest), chat.max_length)
        if len(token_ids) > chat.max_length:
            return token_ids
        end = next((index for index, token in enumerate(token_ids) if token in self._ends), None)
        if end is None:
            raise RowError(f"the chat template doesn't close the model's turn with an end token. {_FIX}")
        return token_ids[end + is_closed :]

    def fitted(self, chat: Chat, messages: Messages) -> Messages:
        """If the template shows no picture in a tool's result, they follow the results in a message of the user's."""
        if not (found := image_parts([each for each in messages if each["role"] == "tool"])):
            return messages
        if self._shows_tools_pictures is None:
            # A picture that the processor refuses is not the template's fault.
            placed([{"role": "tool", "content": found[:1]}], self._encoder.processor)
            result = Call("probe", {}, id="probe0000").result([*parts_of(_RESULT), found[0]])
            try:
                text = self._detokenizer.text([], self.between_turns(chat, [result], is_closed=True))
            except RowError:
                text = ""
            self._shows_tools_pictures = _RESULT in text
        if self._shows_tools_pictures:
            return messages
        fitted: Messages = []
        for are_results, run in groupby(messages, lambda each: each["role"] == "tool"):
            if (pictures := image_parts(some := list(run))) and are_results:
                some = [each | {"content": text_of(each["content"], _PICTURE_BELOW)} for each in some]
                some.append({"role": "user", "content": pictures})
            fitted += some
        return fitted

    def try_result(self, chat: Chat, result: dict[str, Any]) -> None:
        """Raises RowError if the model can't be shown its pictures."""
        self.between_turns(chat, self.fitted(chat, [result]), is_closed=True)

    def require_pictures(self, tool: str) -> None:
        from PIL import Image

        part = {"type": "image", "image": Picture.of(Image.new("RGB", (64, 64)))}
        try:
            self.try_result(self.chat({}), Call(tool, {}, id="probe0000").result([part]))
        except RowError as error:
            raise InputError(
                f'episodes: the tool "{tool}" returns a picture, but {about_a_result(error)}'
            ) from None

    def shows_in_order(self, chat: Chat, replies: Messages) -> bool:
        """Whether `between_turns` has the text of each. A template may move a system message up, or drop a role."""
        shape = *chat.arguments, *((each["role"], len(each.get("tool_calls", ()))) for each in replies)
        if shape not in self._shapes:
            if len(self._shapes) == _MOST_SHAPES:
                self._shapes.clear()
            self._shapes[shape] = self._shows_in_order(replace(chat, max_length=math.inf), replies)
        return self._shapes[shape]

    def _shows_in_order(self, chat: Chat, replies: Messages) -> bool:
        numbered = [
            each if each.get("tool_calls") else each | {"content": f"{_RESULT}{index}x"}
            for index, each in enumerate(replies)
        ]
        try:
            text = self._detokenizer.text([], self.between_turns(chat, numbered, is_closed=True))
        except RowError:
            return False
        return all(f"{_RESULT}{i}x" in text for i, each in enumerate(numbered) if not each.get("tool_calls"))

    def call_opening(self, chat: Chat, names: Collection[str]) -> list[int]:
        """The tokens with which a call of any of these tools begins a turn."""
        openings = []
        for name, (arguments, letter) in product({min(names), max(names)}, [({}, "a"), ({"z": 1}, "z")]):
            talk = chat.conversation([*_QUESTION, Turn("", [Call(name, arguments, id=9 * letter)]).message])
            *history, last = talk.arrange(talk.messages)
            asked, turn = talk.turns.asked(history), talk.turns.written(history, last)
            opened = next(filter(asked.rstrip().endswith, self._tags), None) if turn.prompt != asked else None
            text = Rendered(self._tags.get(opened or "", "") + turn.answer, talk.rendered.is_escaped)
            openings.append(self._encoder.tokens(text, after=asked[-64:]))
        return reduce(lambda one, other: one[: common_prefix(one, other)], openings)

    def _read(
        self,
        form: Format | None,
        parameters: Parameters,
        before: list[int],
        ids: list[int],
        begun: str = "",
        cut: int = 0,
    ) -> Turn:
        text = self._detokenizer.text(before, ids)
        text = text[: len(text) - cut]
        if form is None:
            tools = [{"name": name, "parameters": {"properties": each}} for name, each in parameters.items()]
            parse = partial(self._tokenizer.parse_response, text if cut else ids, prefix=before, tools=tools)
            return read_parsed(parse, self._written, begun + text)
        ending = self._detokenizer.text([], before[-32:])
        if ending == ending.rstrip():  # some templates trim it
            begun = begun.rstrip()
        opened = next(filter(ending.rstrip().endswith, self._tags), "")  # by the template
        return read_turn((begun or opened) + text, form, parameters, self._tags)

    def _written(self, turn: Turn) -> str:
        """As the template writes it, with a call to a turn if it takes no more."""
        turns = [turn] if self._is_parallel else [replace(turn, calls=[call]) for call in turn.calls]
        arguments = {"tools": self._schemas}
        asked = self._template.write(_QUESTION, arguments)
        chats = (self._template.with_its_fields([*_QUESTION, each.message]) for each in turns)
        texts = [self._template.write(messages, arguments) for messages in chats]
        return "".join(text[common_prefix(asked, text) :] for text in texts)

    def _learn_calls(self, chat: Chat) -> None:
        asked = _asked(chat, _QUESTION)
        plain = _asked(replace(chat, arguments={}), _QUESTION)
        if asked.text == plain.text or not all(name in asked.text for name in self._parameters):
            raise RowError(
                f"the chat template ignores `tools`, so the model would never hear of them. {_FIX}"
            )
        calls = [Call(name, _TRIAL_ARGUMENTS, id=f"{name}0000") for name in ("probe", "other")]
        with suppress(RowError):
            self._is_parallel = _exchange(chat, calls).text.count(_MARK) > 1
        calls = calls[: 1 + self._is_parallel]
        whole = _exchange(chat, calls).text
        if _MARK not in whole or _RESULT not in whole:
            raise RowError(f"the chat template leaves out tool calls or their results. {_FIX}")
        self._has_ids = _exchange(chat, [replace(call, id=None) for call in calls]).text != whole
        self._format = self._find_format(chat, self._encoder.encode(asked), calls[0])
        with suppress(RowError):
            replies = calls[0].result(_RESULT), *_QUESTION
            result, user = (self.between_turns(chat, [each], is_closed=False)[0] for each in replies)
            self.end_of_call = result if result != user else None

    def _find_format(self, chat: Chat, asked: list[int], call: Call) -> Format | None:
        """One that reads the call back as it was given."""
        after = self._try_reply(chat, call.result(_RESULT))
        token_ids = self._encoder.encode(_exchange(chat, [call]))
        start = common_prefix(asked, token_ids)
        before, turn_ids = token_ids[:start], token_ids[start : len(token_ids) - len(after)]
        left_over = {}
        for form in [*FORMATS.values(), *[None] * self._detokenizer.has_parser]:
            turn = self._read(form, {call.name: _TRIAL_PARAMETERS}, before, turn_ids)
            if [replace(each, id=call.id) for each in turn.calls] == [call]:
                left_over[form] = len(turn.content)  # such as reasoning, in tags that it doesn't know
        if left_over:
            return min(left_over, key=left_over.__getitem__)
        raise RowError(
            f"the chat template writes a tool call as {self._detokenizer.text(before, turn_ids)!r}, which can't "
            f"be read back as {call.arguments}. Set model.chat_template to one that writes calls as one of these "
            f"do, with their escapes: {', '.join(FORMATS)}. Or give the tokenizer a response_template that reads it."
        )

    def _try_reply(self, chat: Chat, reply: dict[str, Any]) -> list[int]:
        token_ids = self.between_turns(chat, [reply], is_closed=True)
        if token_ids == self.between_turns(chat, [reply | {"content": "Other"}], is_closed=True):
            raise RowError(
                f"the chat template writes no end token and then a {reply['role']} message after the model's "
                f"turn. {_FIX}"
            )
        return token_ids


def about_a_result(error: RowError) -> str:
    """For an error that speaks of a row."""
    return re.sub(r"(this|the) row", "the result", str(error))


def _parameters(schemas: list[dict[str, Any]]) -> Parameters:
    functions = (each["function"] for each in schemas)
    return {each["name"]: (each.get("parameters") or {}).get("properties") or {} for each in functions}


def _asked(chat: Chat, messages: Messages) -> Rendered:
    """What the template writes when the model is to answer. Unlike `Chat.prompt`, it lets parts be left out."""
    template = template_of(chat.tokenizer, chat.arguments)
    write = partial(template.write, add_generation_prompt=True)
    return chat.encoder.render(write, template.with_its_fields(messages), chat.arguments)


def _exchange(chat: Chat, calls: list[Call]) -> Rendered:
    results = [call.result(_RESULT) for call in calls]
    return _asked(chat, [*_QUESTION, Turn("", calls, "I see.").message, *results])


def _shortened(replies: Messages) -> Messages:
    """Results too long to tokenise must end their episode, for want of room, and not the run."""
    room = MAX_TEXT_BYTES // 2

    def shortened(content: Any) -> Any:
        nonlocal room
        if isinstance(content, list):
            return [part | {"text": shortened(part["text"])} if "text" in part else part for part in content]
        kept = content.encode()[:room]
        room -= len(kept)
        return kept.decode(errors="ignore")

    return [reply | {"content": shortened(reply["content"])} for reply in replies]
