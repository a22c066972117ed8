"""`/v1/responses`, as it goes over the wire. Nothing is stored, so each request has its whole conversation."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import BaseModel, Field

from syncline.episodes.endpoint.question import (
    MOST_MESSAGES,
    VERBOSITIES,
    Choice,
    Count,
    Json,
    Question,
    ToolsBody,
    read_messages,
    usage,
)
from syncline.episodes.parsing import Turn


class _Reasoning(BaseModel, extra="forbid"):
    effort: str | None = None


class ResponsesBody(ToolsBody):
    idle = {
        "include": ([],),
        "store": (False,),
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "text": tuple(
            form | verbosity
            for form in ({}, {"format": {"type": "text"}})
            for verbosity in ({}, *({"verbosity": each} for each in VERBOSITIES))
        ),
    }

    input: str | Annotated[list[Json], Field(min_length=1, max_length=MOST_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    reasoning: _Reasoning = _Reasoning()

    def question(self) -> Question:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        return Question(
            [system + read_messages(items, "input")],
            "input",
            max_tokens=self.max_output_tokens,
            settings=self.settings,
            effort=self.reasoning.effort,
            **self.about_tools(),
        )

    def response(self, head: Json, choices: list[Choice]) -> Json:
        (given, sampled), is_cut = usage(choices, 1), choices[0].finish_reason == "length"
        return {
            "id": f"resp_{head['id']}",
            "object": "response",
            "created_at": head["created"],
            "model": head["model"],
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": list(_items(head["id"], choices[0].turn)),
            **self.model_dump(include={"instructions", "tools", "tool_choice", "parallel_tool_calls"}),
            "usage": {
                "input_tokens": given,
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": sampled,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": given + sampled,
            },
        }

    def events(self, head: Json, choices: list[Choice], sent: Mapping[int, Turn]) -> Iterator[Json]:
        response = self.response(head, choices)
        begun: Json = response | {
            "status": "in_progress",
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        events: list[tuple[str, Json]] = [
            ("created", {"response": begun}),
            ("in_progress", {"response": begun}),
        ]
        for index, item in enumerate(response["output"]):
            events += ((kind, fields | {"output_index": index}) for kind, fields in _item_events(item))
        for number, (kind, fields) in enumerate([*events, (response["status"], {"response": response})]):
            yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _items(name: str, turn: Turn) -> Iterator[Json]:
    if turn.reasoning:
        part = {"type": "reasoning_text", "text": turn.reasoning}
        yield {"type": "reasoning", "id": f"rs_{name}", "summary": [], "content": [part]}
    if turn.content or not turn.calls:
        text = {"type": "output_text", "text": turn.content, "annotations": []}
        yield {
            "type": "message",
            "id": f"msg_{name}",
            "role": "assistant",
            "status": "completed",
            "content": [text],
        }
    for call in turn.calls:
        fields = {
            "call_id": call.id,
            "name": call.name,
            "arguments": json.dumps(call.arguments, ensure_ascii=False),
        }
        yield {"type": "function_call", "id": f"fc_{call.id}", "status": "completed", **fields}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    place: Json = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    else:
        (part,), place = item["content"], place | {"content_index": 0}
        more: Json = {"logprobs": []} if item["type"] == "message" else {}
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | more | {"delta": part["text"]}
        yield f"{part['type']}.done", place | more | {"text": part["text"]}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
