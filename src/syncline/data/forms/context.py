"""Columns that belong in front of the model beside the prompt: `system`, and Alpaca's `input` and `history`."""

import re
from typing import Any

from syncline.data.forms.cells import maybe_json, number_as_text
from syncline.data.forms.messages import standard_content, turn
from syncline.data.table import Row, RowError
from syncline.samples import Messages

SYSTEM_COLUMNS = ("system", "system_prompt")
_OTHER_PROMPTS = ("messages", "question", "problem", "query")
TEMPLATED = re.compile(r"<[|\uff5c]\w+[|\uff5c]?>|\[INST\]|<start_of_turn>")


def read_alpaca(row: Row, prompt_column: str | None, chat: bool | None) -> None:
    """Fills in `prompt` and `completion`. `prompt_column` is the one that data.columns calls the prompt."""
    is_named = prompt_column in ("instruction", "input") and row.get("prompt") is not None
    if is_named:
        given = row | {str(prompt_column): row["prompt"]}
    elif "instruction" in row and all(row.get(column) is None for column in ("prompt", *_OTHER_PROMPTS)):
        given = row
    else:
        return
    if not isinstance(number_as_text(given.get("instruction")), str):
        return
    more = "input" if given.get("input") is not None else "context"
    parts = (number_as_text(given.get(column)) for column in ("instruction", more))
    prompt = "\n".join(part for part in parts if isinstance(part, str) and part.strip())
    history = history_of(row)
    is_chat = history or (chat is None and not is_named)
    row["prompt"] = [*history, turn("user", prompt)] if prompt and is_chat else prompt
    if row.get("completion") is None and (is_named or chat or row.get("text") is None):
        answer = row.get("output") if row.get("output") is not None else row.get("response")
        if answer is not None:
            row["completion"] = standard_content(answer, "completion")
    # A prompt that is the user's own column, as it was, may be meant to run into its answer.
    is_ours = isinstance(row["prompt"], str) and not (is_named and prompt == given[str(prompt_column)])
    if is_ours and not chat and isinstance(answer := row.get("completion"), str) and prompt[-1:].strip():
        row["completion"] = f"\n{answer}" if answer[:1].strip() else answer


def history_of(row: Row) -> Messages:
    """Empty unless the column holds pairs of a question and its answer, or messages."""
    history = maybe_json(row["history"]) if "history" in row else None
    if not isinstance(history, list):
        return []
    pairs = [maybe_json(pair) for pair in history]
    if all(isinstance(pair, list | tuple) and [*map(type, pair)] == [str, str] for pair in pairs):
        return [each for asked, said in pairs for each in (turn("user", asked), turn("assistant", said))]
    messages = standard_content(history, "history")
    return messages if all(isinstance(each, dict) and "role" in each for each in messages) else []


def with_system(row: Row, content: Any, chat: bool | None = None) -> Any:
    """The text or conversation with the row's system prompt, once. Text becomes a chat, unless `chat` is False."""
    # A column of such a name that is not text means something else.
    column = next((name for name in SYSTEM_COLUMNS if isinstance(row.get(name), str)), None)
    if column is None or not content:
        return content
    system = row[column] if row[column].strip() else ""
    if isinstance(content, str):
        if TEMPLATED.search(content):
            return content if system.strip() in content else _refuse(column, "has been through a template")
        if not content.strip() or (system and content.startswith(f"{system}\n")):
            return content
        if chat is False:
            return f"{system}\n\n{content}" if system else content
        content = [turn("user", content)]
    if not (system and isinstance(content, list) and isinstance(first := content[0], dict)):
        return content
    opening = str(first.get("content"))
    if first.get("role") in ("system", "developer"):
        return content if system.strip() in opening else _refuse(column, "has another system message")
    return content if opening.startswith(f"{system}\n") else [turn("system", system), *content]


def _refuse(column: str, reason: str) -> Any:
    raise RowError(
        f'the row has "{column}", but its prompt or conversation {reason}. Keep one, or give the column '
        f"another name: data.columns.row_{column}={column}."
    )
