"""The rewards that a config names with one word. Each scores one completion, so each has its own deadline."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from datetime import datetime, time
from decimal import Decimal
from typing import Any

from syncline.errors import InputError
from syncline.processes.values import shown
from syncline.rewards.code import code_reward
from syncline.rewards.reasoning import final_answer, names_reasoning

_CLOSES = re.compile(r"[})\]$]|</|\\[)\]]")  # a stop string that is the end of the answer itself


def _spellings(answer: Any) -> list[str]:
    """The ways to write a row's answer, plainest first. Empty if the row has none."""
    if answer is None or answer != answer:  # tables mark a missing number with NaN
        return []
    if isinstance(answer, list | tuple | dict):
        raise InputError(f"the answer is {shown(answer)}. Make it one text or number.")
    if isinstance(answer, float | Decimal):  # a column that holds 7 and 7.5 is read as 7.0 and 7.5
        return [format(Decimal(str(answer)).normalize(), "f"), str(answer)]
    if isinstance(answer, datetime):  # as Arrow reads a JSON text that looks like a date
        return [str(answer.date())] * (answer.time() == time()) + [str(answer), answer.isoformat()]
    return [text] if (text := _composed(str(answer))) else []  # in CSV, a missing answer is an empty cell


def _composed(text: str) -> str:
    """macOS may store an accent apart from its letter, and it is the same text."""
    return unicodedata.normalize("NFC", text.strip())


def _answer_in(turn: str, stop: Sequence[str]) -> str:
    """The final answer, up to a stop string that starts something else."""
    answer = final_answer(turn)
    for text in stop:
        if text in answer and not _CLOSES.match(text):
            answer = answer.rpartition(text)[0]
    return answer


def _exact_match() -> Callable[..., float | None]:
    def score(solution_str: str, ground_truth: Any, stop: Sequence[str] = ()) -> float | None:
        spellings = _spellings(ground_truth)
        answers = final_answer(solution_str), _answer_in(solution_str, stop)
        return float(any(_composed(each) in spellings for each in answers)) if spellings else None

    return score


def _regex(pattern: str, reasoning: bool | None = None) -> Callable[..., float | None]:
    if not isinstance(pattern, str):
        raise InputError(f"args.pattern is {pattern!r}, not text. Put it in quotes.")
    if not isinstance(reasoning, bool | None):
        raise InputError(f"args.reasoning is {reasoning!r}. Give true or false.")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"args.pattern={pattern!r} is not a regular expression: {error}.") from None
    reads_all = names_reasoning(pattern) if reasoning is None else reasoning

    def score(solution_str: str) -> float:
        return float(compiled.search(solution_str if reads_all else final_answer(solution_str)) is not None)

    return score


def _math() -> Callable[..., float | None]:
    from syncline.rewards.math_grader import grade  # brings in sympy, which the others needn't wait for

    def score(solution_str: str, ground_truth: Any, stop: Sequence[str] = ()) -> float | None:
        if not (spellings := _spellings(ground_truth)):
            return None
        return grade(_composed(_answer_in(solution_str, stop)), final_answer(spellings[0]))

    # The parser builds its tables on first use, which shouldn't count against a deadline.
    score("So $1$", "1")
    return score


# name -> a function that takes the entry's `args` and returns the reward function
BUILT_IN: dict[str, Callable[..., Callable[..., Any]]] = {
    "exact_match": _exact_match,
    "regex": _regex,
    "math": _math,
    "code": code_reward,
}
