"""A request and its answer, whichever of the APIs they came by, and the fields that those APIs share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from syncline.config.fields import listed
from syncline.data.forms.calls import standard_tools
from syncline.data.forms.messages import check_content, standard_content
from syncline.data.table import RowError, excerpt
from syncline.episodes.parsing import Turn
from syncline.episodes.record import Exchange
from syncline.samples import Messages

MOST_CHOICES, MOST_MESSAGES, MOST_TOOLS = 128, 10_000, 1_024
_ROLES = ("system", "developer", "user", "assistant", "tool")
# They label a request, and ask nothing of its reply.
_LABELS = (
    "user",
    "metadata",
    "safety_identifier",
    "service_tier",
    "prompt_cache_key",
    "prompt_cache_retention",
)

# openai-agents sends the first unasked. It is a hint, which no open model was taught to take.
VERBOSITIES = ("low", "medium")

Json = dict[str, Any]
Count = Annotated[int, Field(ge=1)]
Choices = Annotated[int, Field(ge=1, le=MOST_CHOICES)]
Stop = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=64), BeforeValidator(listed)
]


class ApiError(Exception):
    """Becomes an error body in OpenAI's form."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @classmethod
    def of(cls, error: Exception, param: str) -> Self:
        """For what reads rows too, and speaks of those."""
        text = str(error).replace("this row", "this request").replace("the row", "the request")
        return cls(f"{param}: {text.replace('a row', 'a request')}", param)

    @property
    def body(self) -> Json:
        kind = {429: "rate_limit_error", 500: "server_error"}.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class Question:
    prompts: list[Messages] | list[str] | list[list[int]]
    param: str  # the field that they came in
    n: int = 1  # choices for each prompt
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    settings: Json = field(default_factory=dict)  # those of `Sampling` that it gives
    seed: int | None = None
    wants_logprobs: bool = False
    tools: list[Json] = field(default_factory=list)
    most_calls: int | None = None
    must_call: tuple[str, ...] = ()  # one of these
    template_arguments: Json = field(default_factory=dict)
    effort: str | None = None  # of reasoning


@dataclass(frozen=True)
class Choice:
    exchange: Exchange
    prompt_ids: list[int]
    turn: Turn  # with only the calls that can be made
    tokens: list[str]  # the text of each that was sampled, if log-probs were asked for
    key: bytes | None  # by which a request that extends it finds it. None: none can
    malformed_calls: int  # which are in its text

    @property
    def finish_reason(self) -> str:
        reason = self.exchange.sampled.finish_reason
        return "tool_calls" if reason == "stop" and self.turn.calls else reason


class Body(BaseModel, ABC):
    """A request in one of the APIs, which knows how to write its response. Any field that it lacks is refused."""

    model_config = ConfigDict(extra="forbid", strict=True)
    # Fields that are taken only with a value that asks for nothing.
    idle: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    model: str = ""
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=10**9)] | None = None

    @classmethod
    def read(cls, given: Any) -> Self:
        if not isinstance(given, dict):
            raise ApiError(f"The body is {excerpt(given)}. Send a JSON object.")
        fields = {key: value for key, value in given.items() if value is not None and key not in _LABELS}
        for key, allowed in cls.idle.items():
            if (value := fields.pop(key, allowed[0])) not in allowed:
                message = f"{key}={excerpt(value)} is not supported. Leave it out."
                raise ApiError(message, key, "unsupported_value")
        if unknown := next((key[:100] for key in fields if key not in cls.model_fields), None):
            raise ApiError(f"{unknown} is not supported. Leave it out.", unknown, "unsupported_parameter")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            faults = error.errors(include_url=False, include_input=False)
        # A field that has several forms fails as each. The one that was meant got furthest.
        fault = max(faults, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
        key = str(fault["loc"][0])[:100]
        if fault["type"] == "extra_forbidden":
            name = ".".join(map(str, fault["loc"]))[:100]
            raise ApiError(f"{name} is not supported. Leave it out.", key, "unsupported_parameter")
        raise ApiError(f"{key}: {fault['msg']}.", key, "invalid_value")

    @property
    def settings(self) -> Json:
        given = self.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
        return given | ({"top_k": 0} if self.top_k == -1 else {})

    @abstractmethod
    def question(self) -> Question: ...

    @abstractmethod
    def response(self, head: Json, choices: list[Choice]) -> Json:
        """`head` has its `id`, `created` and `model`."""

    @abstractmethod
    def events(self, head: Json, choices: list[Choice], sent: Mapping[int, Turn]) -> Iterator[Json | str]:
        """The rest of a stream, given what has been `sent` of each choice."""

    def early_event(self, head: Json, index: int, more: Turn, is_first: bool) -> Json | None:
        """For more of the text of a choice that isn't finished. None if it has to wait."""
        return None


def read_messages(items: list[Any], param: str) -> Messages:
    """In the form that templates take, with no key that only a client knows. Pictures are still as they were given."""
    items = [
        each | {"content": ""} if each.get("role") == "assistant" and each.get("content") is None else each
        for each in items
    ]
    contents = (each.get("content") or each.get("output") for each in items)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    if any(isinstance(part, dict) and part.get("file_id") for part in parts):
        raise ApiError(
            f"{param} has a file_id, and the endpoint stores no files. Send a picture as a data: URL.", param
        )
    try:
        check_content(found := standard_content(items, param), param)
    except RowError as error:
        raise ApiError.of(error, param) from None
    messages, names = Messages(), Json()
    for each in found:
        if each["role"] not in _ROLES:
            raise ApiError(f"{param} has the role {excerpt(each['role'])}. Use {', '.join(_ROLES)}.", param)
        kept = (
            key for key in ("reasoning_content", "name", "tool_call_id") if isinstance(each.get(key), str)
        )
        message = {key: each[key] for key in ("role", "content", *kept)}
        if calls := list(map(_plain_call, each.get("tool_calls", ()))):
            message["tool_calls"] = calls
            names |= {call["id"]: call["function"]["name"] for call in calls if "id" in call}
        if each["role"] == "tool" and message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
        messages.append(message)
    return messages


def _plain_call(call: Json) -> Json:
    plain = {"type": "function", "function": {key: call["function"][key] for key in ("name", "arguments")}}
    return plain | ({"id": call["id"]} if isinstance(call.get("id"), str) else {})


def _is_schema(schema: Any, depth: int = 0) -> bool:
    """As far as calls are read by it."""
    if not isinstance(schema, dict) or depth > 32:
        return False
    kinds, options = listed(schema.get("type", [])), schema.get("anyOf", [])
    return (
        all(isinstance(each, list) for each in (kinds, options, schema.get("enum", [])))
        and all(isinstance(each, str) for each in kinds)
        and all(_is_schema(each, depth + 1) for each in options)
    )


class ToolsBody(Body):
    tools: Annotated[list[Json], Field(max_length=MOST_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}

    def about_tools(self) -> Json:
        """A question's fields."""
        try:
            tools = standard_tools(self.tools)
        except RowError as error:
            raise ApiError.of(error, "tools") from None
        for function in (each["function"] for each in tools):
            parameters = function.get("parameters") or {}
            properties = (parameters.get("properties") or {}) if isinstance(parameters, dict) else None
            if not isinstance(properties, dict) or not all(map(_is_schema, properties.values())):
                raise ApiError(
                    f"tools: give {excerpt(function['name'])} a JSON schema as parameters.", "tools"
                )
        if "tools" in self.chat_template_kwargs:
            raise ApiError("chat_template_kwargs may not set tools. Use that field.", "chat_template_kwargs")
        return {
            "tools": tools,
            "most_calls": 0 if self.tool_choice == "none" else None if self.parallel_tool_calls else 1,
            "must_call": self._must_call([each["function"]["name"] for each in tools]),
            "template_arguments": self.chat_template_kwargs,
        }

    def _must_call(self, names: list[str]) -> tuple[str, ...]:
        if self.tool_choice in ("auto", "none"):
            return ()
        if isinstance(choice := self.tool_choice, dict):
            function = choice.get("function", choice)
            is_function = choice.get("type") == "function" and isinstance(function, dict)
            names = [name for name in names if is_function and name == function.get("name")]
        if not names:
            raise ApiError(
                f"tool_choice={excerpt(choice)} names none of the functions in tools.", "tool_choice"
            )
        return tuple(names)


def usage(choices: list[Choice], n: int) -> tuple[int, int]:
    """The tokens of the prompts, and those that were sampled."""
    prompts = sum(len(each.prompt_ids) for each in choices[::n])
    return prompts, sum(len(each.exchange.sampled.token_ids) for each in choices)
