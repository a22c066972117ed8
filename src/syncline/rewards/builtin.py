"""The rewards that a config names with one word. Each scores one completion, so each has its own deadline."""

import contextlib
import itertools
import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from syncline.errors import InputError
from syncline.rewards.outcome import GaveUp
from syncline.rewards.values import shown

# Only a number that ends its line: "#### 1. Add the eggs" is a Markdown heading.
_GSM8K_RESULT = re.compile(r"####[ \t]*\$?(-?\d[\d,]*(?:[./]\d+)?)\.?[ \t\r]*$", re.MULTILINE)
# As spreadsheets and pandas write numbers, in any script's digits. "2e-5" is left to mean 2e minus 5.
_SHEET_NUMBER = re.compile(r"-?(\d+|\d{1,3}(\s\d{3})+)(\.\d+)?([eE](\d\d?|[-+]\d\d))?")
_LATEX_DELIMITER = re.compile(r"\$.+\$|\\boxed|\\\(|\\\[", re.DOTALL)


def _spellings(answer: Any) -> list[str]:
    """The ways to write a row's answer, plainest first. Empty if the row has none."""
    if answer is None or answer != answer:  # tables mark a missing number with NaN
        return []
    if isinstance(answer, list | tuple | dict):
        raise InputError(f"the answer is {shown(answer)}. Make it one text or number.")
    if isinstance(answer, float | Decimal):  # a column that holds 7 and 7.5 is read as 7.0 and 7.5
        return [format(Decimal(str(answer)).normalize(), "f"), str(answer)]
    return [text] if (text := _composed(str(answer))) else []  # in CSV, a missing answer is an empty cell


def _composed(text: str) -> str:
    """macOS may store an accent apart from its letter, and it is the same text."""
    return unicodedata.normalize("NFC", text.strip())


def _exact_match() -> Callable[..., float | None]:
    def score(solution_str: str, ground_truth: Any) -> float | None:
        spellings = _spellings(ground_truth)
        return float(_composed(solution_str) in spellings) if spellings else None

    return score


def _regex(pattern: str) -> Callable[..., float | None]:
    if not isinstance(pattern, str):
        raise InputError(f"args.pattern is {pattern!r}, not text. Put it in quotes.")
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"args.pattern={pattern!r} is not a regular expression: {error}.") from None

    def score(solution_str: str) -> float:
        return float(compiled.search(solution_str) is not None)

    return score


def _math() -> Callable[..., float | None]:
    import math_verify  # brings in sympy, which the other rewards needn't wait for
    from math_verify.errors import TimeoutException

    def parse(text: str) -> list[Any]:
        # Left to itself, it would print the text on a timeout, and call that a wrong answer.
        try:
            return math_verify.parse(text, raise_on_error=True)
        except TimeoutException:
            raise GaveUp("ran out of time in math-verify's parser") from None
        except Exception:
            return []

    def parse_solution(text: str) -> list[Any]:
        results = _GSM8K_RESULT.findall(text)
        return parse(results[-1].replace(",", "") if results else text)

    def parse_answer(text: str) -> list[Any]:
        if _GSM8K_RESULT.search(text) or _LATEX_DELIMITER.search(text):
            return parse_solution(text)
        if _SHEET_NUMBER.fullmatch(text):
            text = format(Decimal("".join(text.split())), "f")
        # Without delimiters, math-verify would read "2\sqrt{3}" as 2; with them, a sentence as a product.
        is_sentence = "\\" not in text and re.search(r"[A-Za-z]{3,}\s|\s[A-Za-z]{3,}", text)
        return (is_sentence and parse(text)) or parse(f"${text}$")

    def score(solution_str: str, ground_truth: Any) -> float | None:
        spellings = _spellings(ground_truth)
        if not spellings or not (answer := parse_answer(spellings[0])):
            return None
        return float(_any_equal(answer, parse_solution(solution_str)))

    score("$1$", "1")  # the parser builds its tables on first use, which shouldn't count against a deadline
    return score


def _any_equal(answers: list[Any], results: list[Any]) -> bool:
    from math_verify import verify
    from math_verify.errors import TimeoutException

    timed_out = False
    for answer, result in itertools.product(answers, results):
        try:
            with contextlib.suppress(Exception):  # as in math-verify, what can't be compared isn't equal
                if verify(answer, result, raise_on_error=True):
                    return True
        except TimeoutException:
            timed_out = True
    if timed_out:
        raise GaveUp("ran out of time in math-verify's comparison")
    return False


# name -> a function that takes the entry's `args` and returns the reward function
BUILT_IN: dict[str, Callable[..., Callable[..., float | None]]] = {
    "exact_match": _exact_match,
    "regex": _regex,
    "math": _math,
}
