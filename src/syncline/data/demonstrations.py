"""A sampled completion as rows for SFT, which tokenise as it was sampled wherever text can say so."""

from collections.abc import Mapping
from typing import Any

from syncline.data.forms.arguments import template_arguments
from syncline.data.forms.columns import TEXT_COLUMNS, Renamer
from syncline.data.forms.context import SYSTEM_COLUMNS
from syncline.data.forms.messages import standard_content, turn
from syncline.data.forms.offline import LEARNING_COLUMNS, demonstration_of
from syncline.data.forms.standard import standard_row
from syncline.data.stored_pictures import PictureReader
from syncline.data.table import Row, RowError
from syncline.samples import Completion, EpisodeRecord, Prompt

# SFT would take these for a part of the prompt, or for word on what to learn.
_STEERING = frozenset((*LEARNING_COLUMNS, *SYSTEM_COLUMNS, "history", "functions", "continue_final_message"))
_READ_BY_SFT = _STEERING | {*TEXT_COLUMNS, "conversations", "instruction", "input"}
_FOR_THE_TEMPLATE = ("tools", "chat_template_kwargs", "enable_thinking")


def demonstrations(prompt: Prompt, completion: Completion, columns: Mapping[str, str]) -> list[Row]:
    """One for each of its sequences. None at all if it was cut off, or SFT couldn't read it, as when it is empty.

    `columns` is data.columns. The rows can be read with it, and without.
    """
    if completion.failed or any(each.finish_reason == "length" for each in completion.sequences):
        return []
    others = {
        f"row_{name}" if name.strip().lower() in _READ_BY_SFT else name: value
        for name, value in prompt.columns.items()
        if name not in _FOR_THE_TEMPLATE
    }
    try:
        rows = [
            _of_episode(each, each.episode) if each.episode else _of_answer(prompt, each)
            for each in completion.sequences
        ]
        for row in rows:
            demonstration_of(standard_row(row, Renamer({}), None, PictureReader()))
    except RowError:
        return []
    rows = [row | others for row in rows]
    named = {old: new for new, old in columns.items() if old.lower() not in (*_STEERING, "tools")}
    return [
        row | {old: row[new] for old, new in named.items() if new in row and old not in row} for row in rows
    ]


def _of_answer(prompt: Prompt, completion: Completion) -> Row:
    asked, text = prompt.content, completion.text
    if isinstance(asked, str):
        if standard_content(text, "completion") != text:
            raise RowError("the answer would be read as messages.")
        return {"prompt": asked, "completion": text}
    message = turn("assistant", completion.last_turn or text)
    if prompt.continues:
        *asked, begun = asked
        message = {key: value for key, value in begun.items() if key != "weight"}
        message["content"] += text
    elif completion.message and any(completion.message[key] for key in completion.message.keys() - message):
        message = completion.message  # the marks between its parts are the template's to write
    content = message["content"]
    is_text = len(message) == 2 and standard_content(content, "completion") == content
    answer = content if is_text else [message]
    return {"prompt": asked, "completion": answer} | _template_columns(template_arguments(prompt.columns))


def _of_episode(sequence: Completion, episode: EpisodeRecord) -> Row:
    if episode.template_arguments is None:  # an agent that writes its own prompts
        if len(episode.prompt) + len(episode.messages) != 2:
            raise RowError("a text can't say which of its parts are the model's.")
        return {"prompt": episode.prompt[0]["content"], "completion": sequence.text}
    start = [each["role"] for each in episode.messages].index("assistant")
    return {
        "prompt": episode.prompt + episode.messages[:start],
        "completion": episode.messages[start:],
    } | _template_columns(episode.template_arguments)


def _template_columns(arguments: Mapping[str, Any]) -> Row:
    rest = {name: value for name, value in arguments.items() if name != "tools"}
    found = {"tools": arguments.get("tools"), "chat_template_kwargs": rest}
    return {name: value for name, value in found.items() if value}
