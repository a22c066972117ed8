"""What SFT, DPO, KTO and reward models read of a row in the standard form."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from syncline.data.forms.arguments import asks_to_continue
from syncline.data.forms.cells import as_flag, is_missing, maybe_json
from syncline.data.forms.context import SYSTEM_COLUMNS, history_of, with_system
from syncline.data.forms.messages import check_content, turn
from syncline.data.forms.standard import QUESTION_COLUMNS
from syncline.data.forms.token_ids import MASK_COLUMNS, Ids, column_of, demonstration_ids, pair_ids
from syncline.data.table import Row, RowError, excerpt, quoted
from syncline.messages import text_of
from syncline.samples import Messages, common_prefix

_PROMPT_PARTS = ("instruction", "input")
_ANSWER_COLUMNS = ("completion", "messages", "completion_ids", "completion_input_ids")
_OPENING_ROLES = ("system", "developer", "user")
_LABEL_WORDS = dict.fromkeys(("yes", "good", "desirable", "positive", "chosen"), True)
_LABEL_WORDS |= dict.fromkeys(("no", "bad", "undesirable", "negative", "rejected"), False)
LEARNING_COLUMNS = frozenset(
    ("label", "kto_tag", "weight", "labels", "input_ids", "completions", *MASK_COLUMNS)
)


def has_classes(rows: Iterable[Row]) -> bool:
    """Whether "label" numbers more than two classes, so that its 0 can't mean a bad answer."""
    return any(str(row.get("label")) in ("2", "2.0") for row in rows)


def demonstration_of(row: Row, label_is_class: bool = False) -> tuple[Any, Any] | None:
    """For SFT: the prompt, or None, and the whole text or conversation. None if the row says not to learn it."""
    if not LEARNING_COLUMNS.isdisjoint(row):
        if not _is_wanted(row, label_is_class):
            return None
        steps = maybe_json(row.get("completions"))
        if row.get("completion") is None and row.get("labels") is not None and isinstance(steps, list):
            if not all(_step_labels(row, steps)):
                return None
            row = row | {"completion": "\n".join(steps)}
    _refuse_to_continue(row)
    prompt, whole = _demonstration(row)
    if isinstance(whole, list):
        answers = [each for each in whole[len(prompt) if prompt else 1 :] if each["role"] == "assistant"]
        if not answers:
            column = '"completion"' if prompt else '"messages"'
            raise RowError(f"{column} has no answer by the assistant to learn. Add one, or remove the row.")
        if all("weight" in each for each in answers):
            return None
    return prompt, whole


def _demonstration(row: Row) -> tuple[Any, Any]:
    if row.get("prompt") is not None and row.get("completion") is not None:
        prompt, whole = _joined(row, "completion")
        _refuse_left_out(row, whole, _PROMPT_PARTS, "prompt")
        # As in LLaMA-Factory, the answers in a history are learnt too.
        return None if "history" in row and isinstance(whole, list) and history_of(row) else prompt, whole
    if (messages := row.get("messages")) is not None:
        check_content(messages, "messages")
        if isinstance(messages, str):
            raise RowError('"messages" is text. Make it a list of messages, or name the column "text".')
        return None, with_system(row, messages)
    if "text" in row:
        check_content(row["text"], "text")
        if not isinstance(row["text"], str):
            raise RowError('"text" is a list of messages. Set data.columns.messages=text.')
        _refuse_left_out(row, row["text"], SYSTEM_COLUMNS, "text")
        return None, row["text"]
    raise RowError(
        f'sft needs "messages", "text", or "prompt" and "completion"; found {_filled(row)}. '
        "Name yours in data.columns, such as data.columns.completion=answer."
    )


def _refuse_left_out(row: Row, shown: Any, columns: tuple[str, ...], holder: str) -> None:
    """With no reward function to read it, such a column can only be meant for the model."""
    for column in columns:
        if not isinstance(text := row.get(column), str) or isinstance(maybe_json(text), dict | list):
            continue
        whole = shown if isinstance(shown, str) else " ".join(text_of(each["content"]) for each in shown)
        if "".join(text.split()) not in "".join(whole.split()):
            raise RowError(
                f'the row has "{column}", which its "{holder}" doesn\'t hold, so the model would never see it. '
                f'Put it into "{holder}", or give the column another name: data.columns.row_{column}={column}.'
            )


def _refuse_to_continue(row: Row) -> None:
    if ("continue_final_message" in row or "chat_template_kwargs" in row) and asks_to_continue(row):
        raise RowError(
            '"continue_final_message" is only for RL prompts. Make the answer one whole turn, and remove it.'
        )


def demonstrated_ids(row: Row, label_is_class: bool) -> list[Ids] | None:
    """For SFT: its sequences that have a token to learn. None if the row is to be read as text."""
    if (found := demonstration_ids(row)) is None:
        return None
    return [each for each in found if _has_targets(each)] if _is_wanted(row, label_is_class) else []


def compared_ids(row: Row, *, is_scored_whole: bool = False) -> list[Ids] | None:
    """A pair's two sequences. None if the row is to be read as text."""
    if (pair := pair_ids(row, is_scored_whole=is_scored_whole)) is not None:
        _refuse_weight(row.get("weight", 1), (1,), "every pair counts alike")
    return pair


def labelled_ids(row: Row) -> list[Ids] | None:
    """For KTO: its answer after the prompt, or a pair's two. None if the row is to be read as text."""
    if label_of(row) is None:
        return compared_ids(row)
    if (found := demonstration_ids(row)) is None:
        return None
    if len(found) > 1 or found[0].learnt is None:
        raise RowError('kto needs one answer, and where it starts. Give "prompt_ids" and "completion_ids".')
    _refuse_weight(row.get("weight", 1), (1, 0), "only its label weighs a row")
    return [] if as_flag(row.get("weight")) is False else found


def _has_targets(sequence: Ids) -> bool:
    """Nothing predicts the first token."""
    return len(sequence.token_ids) > 1 if sequence.learnt is None else any(sequence.learnt)


def _is_wanted(row: Row, label_is_class: bool) -> bool:
    label, weight = row.get("label"), row.get("weight", 1)
    if as_flag(label) is False and str(label).strip().lower() != "false":
        if not label_is_class and any(row.get(name) is not None for name in _ANSWER_COLUMNS):
            raise RowError(
                f'"label" is {excerpt(label)}, which may be a class, or may mean that the answer is bad. Make it '
                "false to skip the row, or give the column another name: data.columns.row_label=label."
            )
        label = None
    _refuse_weight(weight, (1, 0), "a row is learnt or not")
    return False not in map(as_flag, (label, weight, row.get("kto_tag")))


def _refuse_weight(weight: Any, allowed: tuple[int, ...], reason: str) -> None:
    """One that is no number means something else."""
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(float(weight)) and float(weight) not in allowed:
            raise RowError(
                f'"weight" is {weight}, but {reason}. Make it {" or ".join(map(str, allowed))}, or give the '
                "column another name: data.columns.row_weight=weight."
            )


def _step_labels(row: Row, steps: list[Any]) -> list[bool | None]:
    labels = maybe_json(row["labels"])
    flags: list[bool | None] = [as_flag(label) for label in labels] if isinstance(labels, list) else [None]
    if None in flags or len(flags) != len(steps) or not all(isinstance(step, str) for step in steps):
        raise RowError(
            '"completions" must be texts, with one true or false for each in "labels". Mend the row.'
        )
    return flags


def pair_of(row: Row) -> tuple[Any, Any, Any]:
    """The prompt, or None, and the whole chosen and rejected texts or conversations."""
    for column in ("chosen", "rejected"):
        if column not in row:
            raise RowError(f'no "{column}" column; found {_filled(row)}. Set data.columns.{column}=NAME.')
        check_content(row[column], column)
    chosen, rejected = row["chosen"], row["rejected"]
    if type(chosen) is not type(rejected):
        raise RowError('one of "chosen" and "rejected" is text, and one is messages. Make them alike.')
    _refuse_to_continue(row)
    if "weight" in row:
        _refuse_weight(row["weight"], (1,), "every pair counts alike")
    prompt = row.get("prompt")
    if prompt is None and isinstance(chosen, list) and chosen[0]["role"] not in _OPENING_ROLES:
        prompt = row.get("messages")  # which here end with the assistant, as the answers do
    is_whole = isinstance(chosen, list) and chosen[0]["role"] in _OPENING_ROLES
    if prompt is None and not is_whole:
        _refuse_unnamed_prompt(row)
    if prompt is not None and not (is_whole and (prompt == [] or is_missing(prompt))):
        row = row | {"prompt": prompt}
        (prompt, chosen), (_, rejected) = _joined(row, "chosen"), _joined(row, "rejected")
        _refuse_left_out(row, chosen, _PROMPT_PARTS, "prompt")
    elif isinstance(chosen, list):
        prompt, chosen, rejected = None, with_system(row, chosen), with_system(row, rejected)
    if is_whole or (prompt is None and isinstance(chosen, list)):
        prompt = chosen[: common_prefix(chosen[:-1], rejected[:-1])] or None
    if isinstance(chosen, list):
        start = len(prompt or ())
        if any("weight" in each for each in chosen[start:] + rejected[start:]):
            raise RowError(
                'an answer has "weight": 0, but a pair\'s answers are compared whole. Remove that.'
            )
    return prompt, chosen, rejected


def label_of(row: Row) -> bool | None:
    """For KTO: whether the row's answer is desirable. None for a pair, which has one of each."""
    if any(not is_missing(row.get(side)) or column_of(row, side) for side in ("chosen", "rejected")):
        return None
    labels = set()
    for column in ("label", "kto_tag"):
        if not is_missing(given := row.get(column)):
            labels.add(label := _LABEL_WORDS.get(str(given).strip().lower(), as_flag(given)))
            if label is None:
                raise RowError(
                    f'"{column}" is {excerpt(given)}. Make it true or 1 for an answer that is desirable, and '
                    "false or 0 for one that isn't."
                )
    if not labels and (empty := {"label", "kto_tag"}.intersection(row)):
        raise RowError(f'"{min(empty)}" is empty. Make it true or false, or remove the row.')
    if not labels:
        raise RowError(
            f'kto needs a "label", or "chosen" and "rejected"; found {_filled(row)}. '
            "Fill it in, or name yours: data.columns.label=NAME."
        )
    if len(labels) > 1:
        raise RowError('"label" and "kto_tag" disagree. Remove one.')
    return labels.pop()


def labelled_of(row: Row) -> tuple[Any, ...] | None:
    """For KTO: the prompt, and the whole text or conversation, or a pair's two. None if the row says to skip it."""
    if label_of(row) is None:
        return pair_of(row)
    _refuse_to_continue(row)
    _refuse_weight(row.get("weight", 1), (1, 0), "only its label weighs a row")
    if row.get("prompt") is not None and row.get("completion") is not None:
        prompt, whole = _joined(row, "completion")
        _refuse_left_out(row, whole, _PROMPT_PARTS, "prompt")
    elif row.get("messages") is not None:
        # The label is of the reply to the last question, with its tool calls.
        whole = _demonstration(row)[1]
        prompt = whole[: max((at for at, each in enumerate(whole) if each["role"] == "user"), default=0) + 1]
    else:
        lacking = "prompt" if row.get("prompt") is None else "completion"
        raise RowError(
            f'kto needs "messages", or "prompt" and "completion"; found {_filled(row)}. '
            f"Name yours: data.columns.{lacking}=NAME."
        )
    if isinstance(whole, list):
        if not (answers := [each for each in whole[len(prompt) :] if each["role"] == "assistant"]):
            raise RowError("the row ends with no answer by the assistant. Add one, or remove the row.")
        if all("weight" in each for each in answers):
            return None
    return None if as_flag(row.get("weight")) is False else (prompt, whole)


def _refuse_unnamed_prompt(row: Row) -> None:
    """Answers that lack their question would pass for whole texts."""
    chosen = row["chosen"] if isinstance(row["chosen"], str) else ""
    for column in (*QUESTION_COLUMNS, *SYSTEM_COLUMNS):
        if isinstance(text := row.get(column), str) and text.strip() not in chosen:
            raise RowError(
                f'no "prompt" column, and "chosen" doesn\'t hold the row\'s "{column}". '
                f"Set data.columns.prompt={column if column in QUESTION_COLUMNS else 'NAME'}."
            )


def margin_of(row: Row) -> float:
    """In a CSV file it is text."""
    margin = row.get("margin")
    if margin is None or margin == "":
        return 0.0
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(float(margin)):
            return float(margin)
    raise RowError(f'"margin" is {excerpt(margin)}. Make it a number.')


def _repeat_of(prompt: Any, answer: Any) -> int | None:
    """Where an answer that is a whole conversation has the prompt's last message, as in many datasets."""
    if not isinstance(answer, list) or answer[0]["role"] not in _OPENING_ROLES:
        return None
    last = turn("user", prompt) if isinstance(prompt, str) else prompt[-1]
    asked = text_of(last["content"]).strip()
    said = [
        (at, text_of(each["content"]).strip())
        for at, each in enumerate(answer)
        if each["role"] == last["role"]
    ]
    found = [at for at, text in said if asked == text] or [at for at, text in said if asked in text]
    if isinstance(prompt, str):  # which may be the conversation in some other format
        return min(found or [at for at, text in said if text and text in asked], default=None)
    return min(found, key=lambda at: abs(at + 1 - len(prompt)), default=None)


def _joined(row: Row, column: str) -> tuple[Any, Any]:
    """The prompt, and the prompt with its answer. If one is messages and one is text, the text becomes a turn."""
    prompt, answer = row["prompt"], row[column]
    check_content(prompt, "prompt")
    check_content(answer, column)
    if (at := _repeat_of(prompt, answer)) is not None:
        has_picture = isinstance(prompt, list) and isinstance(prompt[-1]["content"], list)
        if has_picture and isinstance(answer[at]["content"], str):  # it repeats only the text
            answer = [*answer[:at], prompt[-1], *answer[at + 1 :]]
        before = [each for each in prompt[:-1] if each not in answer] if isinstance(prompt, list) else []
        whole = with_system(row, before + answer)
        return whole[: len(whole) - len(answer) + at + 1], whole
    if "history" in row:
        prompt = _with_history(history_of(row), prompt)
    if isinstance(prompt, str) and isinstance(answer, list):
        prompt = [turn("user", prompt)]
    if isinstance(prompt, list) and isinstance(answer, str):
        answer = [turn("assistant", answer)]
    return prompt, prompt + answer


def _with_history(history: Messages, prompt: Any) -> Any:
    check_content(history or "none", "history")
    if isinstance(prompt, str):
        is_there = all(text_of(each["content"]) in prompt for each in history)
        return prompt if is_there else [*history, turn("user", prompt)]
    if all(each in prompt for each in history):
        return prompt
    start = int(prompt[0]["role"] == "system")
    return [*prompt[:start], *history, *prompt[start:]]


def _filled(row: Row) -> str:
    return quoted([name for name, value in row.items() if value is not None])
