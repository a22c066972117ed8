"""The `code` reward: the share of a row's tests that the answer's last fenced block passes."""

import re
import textwrap
from collections.abc import Callable
from typing import Any

from syncline.errors import InputError
from syncline.rewards.outcome import GaveUp
from syncline.rewards.reasoning import final_answer
from syncline.sandbox.cases import read_tests
from syncline.sandbox.client import ServerLost, read_limits, run
from syncline.sandbox.testing import failures

# Models also open a block after some words or a tag, and close one at the end of its last line.
_OPENS = re.compile(r"\s*+(`{3,}+|~{3,}+)[^`]*+$|(?:(?!```).)*+(`{3,}+)\w*+\s*+$")
_FIRST_FENCE_CLOSES = re.compile(r"(?:(?!```).)*+`++(?!\w)", re.DOTALL)


def code_reward(
    all_or_nothing: bool = False, seconds: float = 5, memory_mb: float = 512, isolation: str = "auto"
) -> Callable[..., Any]:
    if not isinstance(all_or_nothing, bool):
        raise InputError(f"args.all_or_nothing is {all_or_nothing!r}. Give true or false.")
    limits = read_limits(seconds, memory_mb, isolation, "args.")
    run(limits, "")  # so that a machine with no isolation is refused before anything is sampled

    def score(solution_str: str, tests: Any, prompt: Any) -> dict[str, Any] | None:
        if not (read := read_tests(tests)):
            return None
        if (code := _program(prompt, solution_str)) is None:
            return {"score": 0.0, "code_error": "no fenced block"}
        errors = []
        try:
            for number, failure in enumerate(failures(code, read, limits), 1):
                if failure:
                    errors.append(f"test {number}: {failure}")
                    if all_or_nothing:
                        return {"score": 0.0, "code_error": errors[0]}
        except ServerLost:
            raise GaveUp("lost the process that ran the program") from None
        return {"score": (len(read) - len(errors)) / len(read), "code_error": errors[0] if errors else None}

    return score


def _program(prompt: Any, turn: str) -> str | None:
    """A prompt that the model goes on from may have opened the block, and hold its first lines."""
    if not isinstance(prompt, str):
        prompt = prompt[-1].get("content") if prompt[-1]["role"] == "assistant" else None
    answer = final_answer(turn)
    opened = fenced_blocks(prompt)[1] if isinstance(prompt, str) else ""
    goes_on = answer == turn and opened.lstrip().startswith("```") and _FIRST_FENCE_CLOSES.match(answer)
    blocks = fenced_blocks(opened + answer if goes_on else answer)[0]
    return blocks[-1] if blocks else None


def fenced_blocks(text: str) -> tuple[list[str], str]:
    """The contents of the blocks that are closed, and one that is still open, with its fence."""
    blocks, fence, indent = [], "", 0
    lines: list[str] = []
    for line in text.replace("\r\n", "\n").split("\n"):
        if not fence:
            if found := _OPENS.match(line):
                fence, indent, lines = found[1] or found[2], _indent(line), [line]
            continue
        bare = line.strip()
        is_fence = bare.startswith(fence) and not bare.lstrip(fence[0])[:1].isalnum()
        if is_fence and _indent(line) < indent + 4:
            lines.append("")
        elif not is_fence and bare.endswith(fence) and "#" not in bare:
            lines.append(line.rstrip().rstrip(fence[0]) + "\n")
        else:
            lines.append(line)
            continue
        code = "\n".join(lines[1:])
        blocks.append(textwrap.dedent(code) if indent else code)
        fence = ""
    return blocks, "\n".join(lines) if fence else ""


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
