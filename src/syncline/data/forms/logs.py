"""OpenAI's requests, responses and preference files, as `prompt`, `completion`, `chosen` and `rejected`."""

from typing import Any

from syncline.data.forms.cells import maybe_json
from syncline.data.forms.messages import turn
from syncline.data.table import Row, RowError

LOG_COLUMNS = ("request", "body", "input", "response", "choices", "preferred_output")
_FROM_REQUEST = ("system", "tools", "functions", "chat_template_kwargs", "continue_final_message")
_UNFINISHED = ("length", "content_filter", "abort", "error", "incomplete", "failed", "cancelled")


def read_log(row: Row) -> None:
    """Adds the standard columns that the row lacks. A row with a `prompt` of its own is no log."""
    if type(row.get("input")) is str and type(row.get("output")) is str:
        return  # Alpaca's columns
    request = _request(row)
    forms = map(request.get, ("messages", "input", "prompt"))
    asked: Any = next((each for each in forms if each is not None), None)
    if row.get("prompt") is not None and row["prompt"] is not asked:
        return
    is_whole = _are_items(asked) and isinstance(asked[-1], dict) and asked[-1].get("role") == "assistant"
    if is_whole and request is row and asked is row.get("messages"):
        return
    answer = _answer(row)
    if request is row and answer is None and not _are_items(row.get("input")):
        return
    if asked is None:
        if answer is not None and row.get("text") is None:
            raise RowError('the row is a response with no request. Add the request to it, as "request".')
        return
    for key in ("previous_response_id", "conversation"):
        if isinstance(request.get(key), str):
            raise RowError(
                f'the request has "{key}", so it lacks the earlier turns. Put them in its "input".'
            )
    if isinstance(asked, str) and request.get("messages") is None and request.get("input") is not None:
        asked = [turn("user", asked)]
    if isinstance(asked, list) and request.get("instructions"):
        asked = [turn("system", request["instructions"]), *asked]
    given = request | extra if isinstance(extra := request.get("extra_body"), dict) else request
    found = {key: given.get(key) for key in _FROM_REQUEST} | {
        "prompt": asked,
        "completion": answer,
        "messages": asked if is_whole and answer is None else None,
        "chosen": row.get("preferred_output"),
        "rejected": row.get("non_preferred_output"),
    }
    row |= {key: value for key, value in found.items() if value is not None and row.get(key) is None}


def _request(row: Row) -> Row:
    """The row itself, if none is nested in it."""
    for column in ("request", "body", "input"):
        request = _body(row.get(column))
        if isinstance(request, dict) and (
            _are_items(request.get("messages")) or _are_items(request.get("input")) or "model" in request
        ):
            return request
    return row


def _body(value: Any) -> Any:
    """A batch file keeps a request or a response under "body"."""
    value = maybe_json(value)
    return maybe_json(value["body"]) if isinstance(value, dict) and value.get("body") else value


def _are_items(value: Any) -> bool:
    if not (isinstance(value, list) and value and isinstance(value[0], dict)):
        return False
    return "role" in value[0] or value[0].get("type") in ("message", "reasoning", "function_call")


def _answer(row: Row) -> Any:
    """None if there is no response. One that failed or was cut off is not to be learnt: it lacks its end."""
    response = nested if isinstance(nested := _body(row.get("response")), dict) else row
    choices, answer, end = response.get("choices"), None, None
    if isinstance(choices, list) and choices and isinstance(first := choices[0], dict):
        if first.get("message") is None and "finish_reason" not in first:
            return None  # the options of a question
        if len(choices) > 1:
            raise RowError(f'the response has {len(choices)} "choices". Give each a row of its own.')
        if first.get("delta") is not None:
            raise RowError('the response is a streamed "delta". Log the whole message.')
        answer = [first["message"]] if first.get("message") else first.get("text")
        end = first.get("finish_reason")
    elif _are_items(response.get("output")):
        answer, end = response["output"], response.get("status")
    elif response is not row and _are_items([response]):
        answer = [response]
    elif ("request" in row or "body" in row or response is not row) and (
        response.get("error") or row.get("error") or response.get("status") in _UNFINISHED
    ):
        end = "error"
    return [turn("assistant", "") | {"weight": 0}] if end in _UNFINISHED else answer
