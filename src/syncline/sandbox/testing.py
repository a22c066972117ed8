"""Runs a program against its tests."""

from collections.abc import Iterator, Sequence
from typing import Any

from syncline.sandbox.cases import Exchange, Test, read_tests
from syncline.sandbox.client import ProgramResult, read_limits, run
from syncline.sandbox.programs import BEGUN
from syncline.sandbox.usage import Limits

_SHOWN_CHARACTERS = 200


def run_tests(
    code: str, tests: Any, *, seconds: float = 5, memory_mb: float = 512, isolation: str = "auto"
) -> list[bool]:
    """Whether a Python program passes each of the tests, which are as in the `code` reward's rows."""
    limits = read_limits(seconds, memory_mb, isolation)
    return [failure is None for failure in failures(code, read_tests(tests), limits)]


def failures(code: str, tests: Sequence[Test], limits: Limits) -> Iterator[str | None]:
    """For each test, why the program fails it, or None."""
    unloadable = None  # then it would fail every statement alike
    for test in tests:
        if isinstance(test, Exchange):
            (result,) = run(limits, code, test.input)
            is_right = _lines(result.stdout) == _lines(test.output)
            yield _fault(result) if result.returncode else None if is_right else "wrong output"
        elif unloadable:
            yield unloadable
        else:
            program, verdict = run(limits, code, test=test)
            has_begun = verdict.stderr.startswith(BEGUN)
            fault = _fault(verdict if has_begun else program) if verdict.returncode else None
            unloadable = None if has_begun else fault
            yield fault


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]


def _fault(result: ProgramResult) -> str:
    if result.limit:
        return f"over the {result.limit} limit"
    last = result.stderr.removeprefix(BEGUN).strip().rpartition("\n")[2]
    return last[:_SHOWN_CHARACTERS] or "it exited early"
