"""Puts messages in the form that a chat template reads, and refuses those of which it would leave some out.

What a template reads is found by rendering made-up messages, whose texts are numbers to look for.
"""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Container, Iterator
from functools import cached_property, lru_cache
from typing import Any

import jinja2.meta

from syncline.config.template import THINKING_SWITCHES
from syncline.data.table import RowError, excerpt
from syncline.data.tokens.encoder import Arguments
from syncline.data.tokens.parts import Placed
from syncline.data.tokens.reasoning import KEYS, Reasoning, in_tags
from syncline.messages import Message, image_parts, parts_of, text_of
from syncline.samples import Messages

Arrangement = Callable[[Messages], Messages]

SYSTEM_ROLES = ("system", "developer")
_FIX = "Set model.chat_template to one that shows it, or take it out of the row."
SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")  # Mistral's templates refuse any other call id
_STAND_IN = re.compile(r"7391-(\d+)-1937")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_MOST_SHAPES = 1024
_QUESTION = {"role": "user", "content": "Hi"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
TRIAL_TOOL = {"type": "function", "function": {"name": "f", "description": "F.", "parameters": _PARAMETERS}}


def check_can_be_shown(content: str | Messages, arguments: Arguments, has_template: bool) -> None:
    """Plain text goes through no template, so it shows the row's tools only if it has them already."""
    if not isinstance(content, str):
        if has_template:
            return
        raise RowError(
            "the row is a conversation, but the model's tokenizer has no chat template. Set model.chat_template, "
            "or use an instruct model. If the row is written as text, data.chat=false keeps it so."
        )
    names = (str(tool.get("function", tool).get("name")) for tool in arguments.get("tools") or ())
    if not all(name in content for name in names):
        raise RowError(
            'the row has "tools", but plain text goes through no chat template, so the model would never see '
            "them. Set data.chat=true, or give the column another name: data.columns.row_tools=tools."
        )


def has_text(message: Message) -> bool:
    return bool(str(message["content"] or "").strip())


def content_shape(message: Message) -> Any:
    """Whether it has text, or else the kinds of its parts."""
    content = message["content"]
    return tuple(part["type"] for part in content) if isinstance(content, list) else has_text(message)


def short_id(text: str) -> str:
    """A call id that any template takes, and that follows from the text."""
    return base64.b32encode(hashlib.sha256(text.encode()).digest()).decode()[:9]


def template_of(tokenizer: Any, arguments: Arguments) -> "Template":
    try:
        return _template(tokenizer, tokenizer.get_chat_template(tools=arguments.get("tools")))
    except ValueError as error:
        raise RowError(f"no chat template fits this row ({error!s:.500}). Set model.chat_template.") from None


class Template:
    """One of a tokenizer's chat templates, and what has been found out about it."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self.source = tokenizer, source
        self.reasoning = Reasoning(source)
        # Each `{% generation %}` block, which plain Jinja lacks, as a call of the macro `_generation`.
        self.with_calls = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endcall" if tag[2] else "call _generation()"), source
        )
        self._arrangements: dict[Any, Arrangement] = {}

    def write(self, messages: Messages, arguments: Arguments, **options: Any) -> str:
        """Pictures must be `Placed`. Each is written as its processor's text, and none may be left out."""
        if not (pictures := image_parts(messages)):
            return self._write(messages, arguments, **options)
        if (text := self._with_pictures(messages, arguments, options)) is not None:
            return text
        plain = [each | {"content": text_of(each["content"])} for each in messages]
        if pictures[0].token in self._write(plain, arguments, **options):
            raise RowError(
                f"the chat template writes {pictures[0].token} where no picture is. Mend the template."
            )
        lost = (
            f'a picture in a message of the role "{each["role"]}"'
            for at, each in enumerate(messages)
            if image_parts([each])
            and self._with_pictures([*plain[:at], each, *plain[at + 1 :]], arguments, options) is None
        )
        raise RowError(f"the chat template leaves out {next(lost, 'a picture')}. {_FIX}")

    def _with_pictures(self, messages: Messages, arguments: Arguments, options: Arguments) -> str | None:
        pictures: list[Placed] = image_parts(messages)
        try:
            first, *rest = self._write(messages, arguments, **options).split(pictures[0].token)
        except RowError:
            return None
        if len(rest) != len(pictures):
            return None
        return first + "".join(each.text + after for each, after in zip(pictures, rest, strict=True))

    def _write(self, messages: Messages, arguments: Arguments, **options: Any) -> str:
        if self._needs_parts:
            messages = [each | {"content": parts_of(each.get("content"))} for each in messages]
        return self._apply(messages, arguments, **options)

    @cached_property
    def _needs_parts(self) -> bool:
        """LLaVA's and Idefics3's go through a content's parts, and drop a plain text or fail on it."""

        def shown(form: Callable[[str], Any]) -> int:
            roles = enumerate(("user", "assistant"))
            messages = [{"role": role, "content": form(_stand_in(number))} for number, role in roles]
            try:
                return len(set(_STAND_IN.findall(self._apply(messages, {}))))
            except RowError:
                return 0

        return shown(str) < 2 and shown(parts_of) == 2

    def _apply(self, messages: Messages, arguments: Arguments, **options: Any) -> str:
        options = {"chat_template": self.source, "tokenize": False, **options}
        try:
            return self._tokenizer.apply_chat_template(messages, **options, **arguments)
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(
                f"the chat template failed on this row ({error!s:.500}). Mend the row, or set model.chat_template."
            ) from None

    def check_arguments(self, arguments: Arguments, messages: Messages, of_run: Container[str] = ()) -> None:
        """Raises RowError for `tools`, or a key of `chat_template_kwargs`, that asks for what won't happen."""
        if arguments.get("tools") and not self._shows_tools:
            raise RowError(f'the row has "tools", which the chat template leaves out. {_FIX}')
        for key, value in arguments.items():
            if key == "tools" or value in (None, "", [], {}) or self._reads(key):
                continue
            if not (key in THINKING_SWITCHES and self._thinks_anyway(value, messages)):
                name = "data.chat_template_kwargs" if key in of_run else '"chat_template_kwargs"'
                raise RowError(
                    f"{name} sets {excerpt(key)}, which the chat template never reads. "
                    "Check its spelling, remove it, or set model.chat_template."
                )

    def for_effort(self, effort: str) -> dict[str, Any]:
        """The arguments that ask for so much reasoning: that level if it has levels, or else its switch."""
        if self._reads("reasoning_effort"):
            return {"reasoning_effort": effort}
        return {next(filter(self._reads, THINKING_SWITCHES), THINKING_SWITCHES[0]): effort != "none"}

    def with_its_fields(self, messages: Messages) -> Messages:
        """Reasoning under the template's key, and calls with the ids and the arguments that it takes."""
        messages = [self._with_reasoning(each) if each.get(KEYS[0]) else each for each in messages]
        most_calls = max(len(each.get("tool_calls") or ()) for each in messages)
        if not most_calls:
            return messages
        if most_calls > 1 or self._needs_short_ids:  # without ids, Gemma 4's gives results the wrong names
            messages = _with_ids(messages, self._needs_short_ids)
        return [self._call_form(each) if each.get("tool_calls") else each for each in messages]

    def arrangement(self, messages: Messages, arguments: Arguments) -> Arrangement:
        """The least change to the system messages with which all is shown. Raises RowError if none does."""
        parts = ((each["role"], content_shape(each), len(each.get("tool_calls") or ())) for each in messages)
        shape = (bool(arguments.get("tools")), *arguments, *parts)
        if (found := self._arrangements.get(shape)) is None:
            if len(self._arrangements) == _MOST_SHAPES:
                self._arrangements.clear()
            found = self._arrangements[shape] = self._find_arrangement(messages, arguments)
        return found

    def _find_arrangement(self, messages: Messages, arguments: Arguments) -> Arrangement:
        has_system, lost = any(each["role"] in SYSTEM_ROLES for each in messages), None
        for arrange in _ARRANGEMENTS if has_system else _ARRANGEMENTS[:1]:
            try:
                lost = self._first_lost(arrange(messages), arguments)
            except RowError:
                continue
            if lost is None:
                return arrange
        if lost is not None:
            raise RowError(f"the chat template leaves out {lost}. {_FIX}")
        return list  # the template will say what it has against the row itself

    def _first_lost(self, messages: Messages, arguments: Arguments) -> str | None:
        parts: list[tuple[int, str, str]] = []
        made_up = [_made_up(index, message, parts) for index, message in enumerate(messages)]
        # An answer is shown after its prompt, which Mistral's template writes with more in it.
        asked = made_up[:-1] if messages[-1]["role"] == "assistant" else made_up
        text = self.write(asked, arguments, add_generation_prompt=True) if asked else ""
        shown = set(_STAND_IN.findall(text + (self.write(made_up, arguments) if asked != made_up else "")))
        is_reasoning = False
        for number, (index, kind, value) in enumerate(parts):
            is_beside_call = kind == "the text beside a tool call"
            if str(number) in shown or (is_beside_call and is_reasoning):
                continue
            # gpt-oss's takes the text beside a call for reasoning, and so drops it once there is an answer.
            is_reasoning = is_beside_call and _stand_in(number) in self.write(made_up[: index + 1], arguments)
            if not is_reasoning:
                return f"{kind}, {excerpt(value)}"
        return None

    def _with_reasoning(self, message: Message) -> Message:
        if self._reasoning_key is not None:
            return message | {self._reasoning_key: message[KEYS[0]]}
        rest = {key: value for key, value in message.items() if key != KEYS[0]}
        return rest | {"content": in_tags(message[KEYS[0]], self.source) + (message["content"] or "")}

    def _try(self, messages: Messages, **arguments: Any) -> str:
        try:
            return self.write([_QUESTION, *messages], arguments, add_generation_prompt=not messages)
        except RowError:
            return ""

    @cached_property
    def _shows_tools(self) -> bool:
        return not (text := self._try([], tools=[TRIAL_TOOL])) or text != self._try([], tools=None)

    def _reads(self, name: str) -> bool:
        return self._variables is None or name in self._variables

    def _thinks_anyway(self, wanted: Any, messages: Messages) -> bool:
        """Whether the model thinks, or doesn't, as a switch asks that the template lacks."""
        if wanted is False:
            can_be_asked = self._reads("enable_thinking") or self._reads("reasoning_effort")
            return not (self._opens_reasoning or can_be_asked)
        if wanted is not True:
            return False
        if messages[-1]["role"] == "assistant" and self.reasoning.split(messages[-1])[0]:
            return True
        has_switch = any(map(self._reads, THINKING_SWITCHES))
        return self._opens_reasoning or (not has_switch and self.reasoning.is_named)

    @cached_property
    def _variables(self) -> set[str] | None:
        """None if it can't be parsed, which writing it will report."""
        try:
            environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
            return jinja2.meta.find_undeclared_variables(environment.parse(self.with_calls))
        except jinja2.TemplateError:
            return None

    @cached_property
    def _opens_reasoning(self) -> bool:
        return self.reasoning.is_opened(self._try([]))

    @cached_property
    def _reasoning_key(self) -> str | None:
        if KEYS[0] in self.source:
            return KEYS[0]
        answers = {key: {"role": "assistant", "content": "Hi", key: _stand_in(0)} for key in KEYS[1:]}
        return next((key for key, answer in answers.items() if _stand_in(0) in self._try([answer])), None)

    @cached_property
    def _call_form(self) -> Callable[[Message], Message]:
        for form in (dict, _with_arguments_as_text):
            text = self._try([form(_call("a" * 9))], tools=[TRIAL_TOOL])
            if _stand_in(0) in text and str({"a": _stand_in(0)}) not in text:
                return form
        return dict

    @cached_property
    def _needs_short_ids(self) -> bool:
        short, long, none = (
            self._try([self._call_form(_call(name))], tools=[TRIAL_TOOL])
            for name in ("a" * 9, "call_a", None)
        )
        return bool(short) and not (long and none)


_template = lru_cache(maxsize=16)(Template)


def _stand_in(number: int) -> str:
    return f"7391-{number}-1937"


def _call(name: str | None) -> Message:
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": _stand_in(0)}}}
    return {"role": "assistant", "content": "", "tool_calls": [call | {"id": name} if name else call]}


def _made_up(index: int, message: Message, parts: list[tuple[int, str, str]]) -> Message:
    """The message with a number for each part, which is that part's place in `parts`."""

    calls = message.get("tool_calls") or []

    def number(kind: str, value: str) -> str:
        parts.append((index, kind, value))
        return _stand_in(len(parts) - 1)

    def call_like(call: Message) -> Message:
        function, kind = call["function"], "a tool call" if call is calls[0] else "a parallel tool call"
        arguments = {"a": number(kind, function["name"])}
        is_text = isinstance(function["arguments"], str)
        return call | {"function": function | {"arguments": json.dumps(arguments) if is_text else arguments}}

    made_up = {key: value for key, value in message.items() if key not in KEYS}
    if calls:
        made_up["tool_calls"] = list(map(call_like, calls))
    kind = "the text beside a tool call" if calls else f'a message of the role "{message["role"]}"'
    if isinstance(message["content"], list):
        made_up["content"] = [
            part | {"text": number(kind, part["text"])} if part.get("text", "").strip() else part
            for part in message["content"]
        ]
    elif has_text(message):
        made_up["content"] = number(kind, message["content"])
    return made_up


def _with_arguments_as_text(message: Message) -> Message:
    def with_text(call: Message) -> Message:
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": text}}

    return message | {"tool_calls": list(map(with_text, message["tool_calls"]))}


def _with_ids(messages: Messages, must_be_short: bool) -> Messages:
    """A result that names no call answers the first that is still open."""
    fitted: Messages = []
    unanswered: list[tuple[Any, str]] = []  # each call's id in the row, and its id from now on

    def new_id(given: Any, *place: Any) -> str:
        if given and (not must_be_short or SHORT_ID.fullmatch(str(given))):
            return str(given)
        return short_id(ascii(place))

    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            unanswered = [
                (call.get("id"), new_id(call.get("id"), index, at, call["function"]))
                for at, call in enumerate(calls)
            ]
            ids = (fitting for _, fitting in unanswered)
            message = message | {"tool_calls": [call | {"id": next(ids)} for call in calls]}
        elif message["role"] == "tool":
            given = message.get("tool_call_id")
            at = next((at for at, (own, _) in enumerate(unanswered) if own == given), 0)
            fitting = unanswered.pop(at)[1] if unanswered else new_id(given, index)
            message = message | {"tool_call_id": fitting}
        fitted.append(message)
    return fitted


def _as_system(messages: Messages) -> Messages:
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]


def _joined(messages: Messages, keeps_first: bool) -> Iterator[Message]:
    """Each system message starts the system's or the user's next message, as in Gemma 3's own template."""
    waiting: Message | None = None
    for message in _as_system(messages):
        if waiting and (message["role"] == "system" or (message["role"] == "user" and not keeps_first)):
            message = message | {"content": _after(waiting["content"], message["content"])}
        elif waiting:
            yield waiting
        waiting = message if message["role"] == "system" and not image_parts([message]) else None
        if waiting is None:
            keeps_first = False
            yield message
    if waiting:
        yield waiting


def _after(system: Any, content: Any) -> Any:
    text = text_of(system)
    if isinstance(content, list):
        return [*parts_of(text + "\n\n"), *content] if text else content
    return "\n\n".join(filter(None, (text, content)))


_ARRANGEMENTS: tuple[Arrangement, ...] = (
    list,
    _as_system,
    lambda messages: list(_joined(messages, keeps_first=True)),
    lambda messages: list(_joined(messages, keeps_first=False)),
)
