"""From the forms that rows come in to one checked form, and the prompt that RL reads of that.

Loading doesn't know the algorithm, so it only adds the standard columns and leaves the row's own for reward
functions. What says which tokens to learn is read, and checked, in offline.py.
"""

from collections.abc import Collection, Mapping
from typing import Any

from syncline.data.forms.arguments import asks_to_continue
from syncline.data.forms.cells import maybe_json
from syncline.data.forms.columns import TEXT_COLUMNS, Renamer
from syncline.data.forms.context import SYSTEM_COLUMNS, TEMPLATED, read_alpaca, with_system
from syncline.data.forms.logs import LOG_COLUMNS, read_log
from syncline.data.forms.messages import check_content, standard_content, turn
from syncline.data.forms.pictures import MEDIA_COLUMNS, read_columns, read_parts
from syncline.data.stored_pictures import PictureReader
from syncline.data.table import Row, RowError, excerpt, quoted
from syncline.samples import Messages

QUESTION_COLUMNS = ("question", "problem", "instruction", "query", "input")
# Most rows have none of these, and so skip the work.
_RARE_COLUMNS = frozenset((*LOG_COLUMNS, *SYSTEM_COLUMNS, *MEDIA_COLUMNS, "instruction", "functions"))


def standard_row(record: Any, rename: Renamer, chat: bool | None, pictures: PictureReader) -> Row:
    """`chat` is data.chat."""
    if not isinstance(record, dict):
        if not isinstance(record, Mapping):
            raise RowError(f'the row is {excerpt(record)}. Make it an object, such as {{"prompt": "..."}}.')
        record = dict(record)
    row = rename(record)
    if is_rare := not _RARE_COLUMNS.isdisjoint(row):
        has_pictures = pictures.reads_columns and read_columns(row, pictures)
        read_log(row)
        chat = _as_chat(row, chat) if has_pictures else chat
    is_plain = True
    for column in TEXT_COLUMNS:
        if column in row:
            written = row[column]
            row[column] = standard_content(written, column)
            is_plain = is_plain and row[column] is written
    if not is_plain:
        read_parts(row, pictures)
    if is_rare or rename.prompt_column == "instruction":
        read_alpaca(row, rename.prompt_column, chat)
    if "messages" in row and row.get("prompt") is None and _ends_unanswered(row["messages"]):
        row["prompt"] = row["messages"]
    if chat:
        _make_chat(row)
    if is_rare:
        if "prompt" in row:
            row["prompt"] = with_system(row, row["prompt"], chat)
        _read_functions(row)
    return row


def _as_chat(row: Row, chat: bool | None) -> bool | None:
    """For a row with pictures, which only the chat template can place."""
    if isinstance(prompt := row.get("prompt"), str) and TEMPLATED.search(prompt):
        raise RowError(
            "the row has a picture, and its prompt has been through a chat template. Give the bare text, or messages."
        )
    return True if chat is None and (prompt is not None or "instruction" in row) else chat


def _ends_unanswered(messages: Any) -> bool:
    last = messages[-1] if isinstance(messages, list) and messages else None
    return isinstance(last, dict) and last.get("role") != "assistant"


def _make_chat(row: Row) -> None:
    """Applies data.chat. Text that answers a prompt of messages is read as the assistant's turn anyway."""
    prompt = row.get("prompt")
    if isinstance(prompt, str):
        if prompt.strip():  # an empty one is left to be refused
            row["prompt"] = [turn("user", prompt)]
    elif prompt is None and row.get("messages") is None:
        for column in ("text", "chosen"):
            if isinstance(row.get(column), str):
                raise RowError(
                    f'data.chat=true needs a "prompt" for the user\'s turn; found {quoted(row)}. '
                    "Set data.columns.prompt=NAME, or remove data.chat."
                )


def _read_functions(row: Row) -> None:
    """OpenAI's older name for tools."""
    functions = maybe_json(row.get("functions"))
    is_chat = any(isinstance(row.get(column), list) for column in ("prompt", "messages", "chosen"))
    if not (is_chat and row.get("tools") is None and isinstance(functions, list) and functions):
        return
    if all(isinstance(each, dict) and {"parameters", "description"} & set(each) for each in functions):
        row["tools"] = functions


def prompt_of(row: Row, column_names: Collection[str]) -> str | Messages:
    """For RL. `column_names` are those of all the rows."""
    if "prompt" not in row:
        fix = "Add one as in the other rows, or remove the row."
        if "prompt" not in column_names:
            likely = next((name for name in (*QUESTION_COLUMNS, "messages", "text") if name in row), "NAME")
            fix = f"Set data.columns.prompt={likely}."
            # The model would go on from the answer.
            if likely == "messages" and isinstance(row[likely], list):
                fix = 'They end with an answer. Remove it, or add a "prompt" with the messages before it.'
        raise RowError(f'no "prompt" column; found {quoted(row)}. {fix}')
    check_content(row["prompt"], "prompt")
    continues(row)
    return row["prompt"]


def continues(row: Row) -> bool:
    """For RL: whether the model goes on from the prompt's last message, and opens no new turn."""
    prompt, asked = row["prompt"], asks_to_continue(row)
    is_open = isinstance(prompt, list) and prompt[-1]["role"] == "assistant"
    if asked and not is_open:
        raise RowError(
            '"continue_final_message" is true, but the prompt does not end with an assistant message. '
            "Add the start of the answer as one, or remove the key."
        )
    if is_open and asked is not False and prompt[-1].get("tool_calls"):
        raise RowError(
            "the prompt ends with a tool call, which the model can't go on from. Add the tool's result, "
            'or set "continue_final_message" to false in the row.'
        )
    return is_open and asked is not False
