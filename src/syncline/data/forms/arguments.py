"""What a row gives the chat template beside its messages: `tools`, `chat_template_kwargs` and the like."""

from typing import Any

from syncline.config.template import reserved
from syncline.data.forms.calls import standard_tools
from syncline.data.forms.cells import as_flag, from_json_text, is_missing
from syncline.data.table import Row, RowError, excerpt, quoted

_COLUMNS = frozenset(("tools", "chat_template_kwargs", "enable_thinking"))


def template_arguments(row: Row) -> dict[str, Any]:
    if _COLUMNS.isdisjoint(row):  # as in most rows, and every row is checked at the start
        return {"tools": None}
    given = own_arguments(row)
    if asks_to_continue(row) is not None:
        given.pop("continue_final_message", None)
    if taken := reserved(given):
        raise RowError(
            f'"chat_template_kwargs" may not set {quoted(taken)}, which is not for a row to choose. Remove that.'
        )
    tools = from_json_text(given.get("tools"), '"tools"') or from_json_text(row.get("tools"), '"tools"')
    # Given an empty list of tools, some templates still explain how to call one.
    return given | {"tools": standard_tools(tools) if tools else None}


def own_arguments(row: Row) -> dict[str, Any]:
    """Unchecked, and without its `tools` column."""
    given = _given(row)
    if (thinks := _flag(row.get("enable_thinking"), "enable_thinking")) is not None:  # verl's column
        given.setdefault("enable_thinking", thinks)
    return given


def asks_to_continue(row: Row) -> bool | None:
    """The row's `continue_final_message`. None if it doesn't say."""
    asked = as_flag(_given(row).get("continue_final_message")) if "chat_template_kwargs" in row else None
    return _flag(row.get("continue_final_message"), "continue_final_message") if asked is None else asked


def _given(row: Row) -> dict[str, Any]:
    given = from_json_text(row.get("chat_template_kwargs"), '"chat_template_kwargs"')
    if not isinstance(given, dict | None):
        raise RowError(f'"chat_template_kwargs" is {excerpt(given)}. Make it an object.')
    return dict(given or {})


def _flag(value: Any, column: str) -> bool | None:
    if is_missing(value):
        return None
    if (flag := as_flag(value)) is None:
        raise RowError(f'"{column}" is {excerpt(value)}. Make it true or false.')
    return flag
