"""`/v1/chat/completions` and `/v1/completions`, as they go over the wire."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, Field

from syncline.data.table import MAX_TEXT_BYTES
from syncline.episodes.endpoint.question import (
    MOST_CHOICES,
    MOST_MESSAGES,
    VERBOSITIES,
    ApiError,
    Body,
    Choice,
    Choices,
    Count,
    Json,
    Question,
    Stop,
    ToolsBody,
    read_messages,
    usage,
)
from syncline.episodes.parsing import Turn

T = TypeVar("T")
_List = Annotated[list[T], Field(fail_fast=True)]  # or each of millions of items gets an error

_IDLE: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
}


class _StreamOptions(BaseModel, extra="forbid"):
    include_usage: bool | None = None
    include_obfuscation: Annotated[int, Field(le=0)] | None = None


class _ChoicesBody(Body):
    """What the two share."""

    objects: ClassVar[tuple[str, str, str]]  # the start of an id, and what a response and an event are called

    n: Choices = 1
    max_tokens: Count | None = None
    stop: Stop = []
    seed: int | None = None
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None

    def response(self, head: Json, choices: list[Choice]) -> Json:
        listed = [self._said(each.turn) | self._ending(index, each) for index, each in enumerate(choices)]
        return self._object(head, listed, is_event=False) | self._prompt(choices) | self._usage(choices)

    def early_event(self, head: Json, index: int, more: Turn, is_first: bool) -> Json:
        choice = self._delta(more, is_first) | {"index": index, "logprobs": None, "finish_reason": None}
        return self._object(head, [choice])

    def events(self, head: Json, choices: list[Choice], sent: Mapping[int, Turn]) -> Iterator[Json | str]:
        for index, each in enumerate(choices):
            event = self.early_event(head, index, each.turn.beyond(sent.get(index)), index not in sent)
            yield event | (self._prompt(choices) if index == 0 else {})
            yield self._object(head, [self._delta(Turn("", []), False) | self._ending(index, each)])
        if self.stream_options.include_usage:
            yield self._object(head, []) | self._usage(choices)
        yield "[DONE]"

    def _shared(self) -> Json:
        return {"n": self.n, "stop": tuple(self.stop), "settings": self.settings, "seed": self.seed}

    def _object(self, head: Json, choices: list[Json], is_event: bool = True) -> Json:
        prefix, whole, event = self.objects
        return head | {"id": prefix + head["id"], "object": event if is_event else whole, "choices": choices}

    def _ending(self, index: int, choice: Choice) -> Json:
        token_ids = choice.exchange.sampled.token_ids.tolist()
        as_ids = self.return_tokens_as_token_ids
        as_ids = self.return_token_ids if as_ids is None else as_ids
        names = [f"token_id:{token}" for token in token_ids] if as_ids else choice.tokens
        logprobs = self._logprobs(choice, names) if choice.tokens else None
        ending = {"index": index, "logprobs": logprobs, "finish_reason": choice.finish_reason}
        return ending | ({"token_ids": token_ids} if self.return_token_ids else {})

    def _prompt(self, choices: list[Choice]) -> Json:
        return {"prompt_token_ids": choices[0].prompt_ids} if self.return_token_ids else {}

    def _usage(self, choices: list[Choice]) -> Json:
        given, sampled = usage(choices, self.n)
        return {
            "usage": {"prompt_tokens": given, "completion_tokens": sampled, "total_tokens": given + sampled}
        }

    @abstractmethod
    def _said(self, turn: Turn) -> Json: ...

    @abstractmethod
    def _delta(self, turn: Turn, is_first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: Choice, names: list[str]) -> Json: ...


class ChatBody(_ChoicesBody, ToolsBody):
    objects = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    idle = _IDLE | {
        "top_logprobs": (0,),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "verbosity": VERBOSITIES,
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }

    messages: Annotated[list[Json], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    reasoning_effort: str | None = None

    def question(self) -> Question:
        return Question(
            [read_messages(self.messages, "messages")],
            "messages",
            max_tokens=min(filter(None, [self.max_tokens, self.max_completion_tokens]), default=None),
            wants_logprobs=self.logprobs,
            **self._shared(),
            effort=self.reasoning_effort,
            **self.about_tools(),
        )

    def _said(self, turn: Turn) -> Json:
        content = None if turn.calls and not turn.content else turn.content
        return {"message": {"role": "assistant", "content": content} | _beside_content(turn)}

    def _delta(self, turn: Turn, is_first: bool) -> Json:
        delta = {"role": "assistant"} if is_first else {}
        delta |= {"content": turn.content} if turn.content or is_first else {}
        beside = _beside_content(turn)
        for index, call in enumerate(beside.get("tool_calls", ())):
            call["index"] = index
        return {"delta": delta | beside}

    def _logprobs(self, choice: Choice, names: list[str]) -> Json:
        figures = zip(names, choice.tokens, choice.exchange.sampled.logprobs.tolist(), strict=True)
        # A character's bytes all go to the token that completes it.
        content = [
            {
                "token": name,
                "logprob": logprob,
                "bytes": [*text.rstrip("\ufffd").encode()],
                "top_logprobs": [],
            }
            for name, text, logprob in figures
        ]
        return {"content": content}


def _beside_content(turn: Turn) -> Json:
    """Clients read reasoning under one name or the other."""
    fields: Json = dict.fromkeys(("reasoning_content", "reasoning"), turn.reasoning) if turn.reasoning else {}
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
        }
        for call in turn.calls
    ]
    return fields | ({"tool_calls": calls} if calls else {})


class TextBody(_ChoicesBody):
    objects = "cmpl-", "text_completion", "text_completion"
    idle = _IDLE | {"best_of": (1,), "echo": (False,), "suffix": ("",)}

    prompt: str | _List[str] | _List[int] | _List[_List[int]]
    logprobs: int | None = None

    def question(self) -> Question:
        if self.logprobs not in (None, 0):
            message = (
                "logprobs above 0 asks for other tokens than the sampled one, which is not supported. Use 0."
            )
            raise ApiError(message, "logprobs", "unsupported_value")
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts: Any = [self.prompt] if is_one else self.prompt
        if len(prompts) > MOST_CHOICES * 8 // self.n:
            raise ApiError(f"prompt and n ask for over {MOST_CHOICES * 8:,} choices, the limit.", "prompt")
        if not is_one and sum(len(each) for each in prompts) > MAX_TEXT_BYTES:
            raise ApiError(f"prompt has over {MAX_TEXT_BYTES >> 20} MiB in all, the limit.", "prompt")
        wants_logprobs = self.logprobs is not None
        return Question(
            prompts, "prompt", max_tokens=self.max_tokens, wants_logprobs=wants_logprobs, **self._shared()
        )

    def _ending(self, index: int, choice: Choice) -> Json:
        return super()._ending(index, choice) | self._prompt([choice])  # each may have another

    def _said(self, turn: Turn) -> Json:
        return {"text": turn.content}

    def _delta(self, turn: Turn, is_first: bool) -> Json:
        return self._said(turn)

    def _logprobs(self, choice: Choice, names: list[str]) -> Json:
        return {
            "tokens": names,
            "token_logprobs": choice.exchange.sampled.logprobs.tolist(),
            "text_offset": [*accumulate(map(len, choice.tokens[:-1]), initial=0)],
            "top_logprobs": None,
        }
