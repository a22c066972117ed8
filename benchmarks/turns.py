"""Times how tokenising an SFT conversation grows with its turns, under real chat templates.

    python benchmarks/turns.py

Ten times the messages should take at most 15 times as long. Where a template rewrites earlier turns, each
answer is a sequence of its own, so the tokens that come out grow with the square of the turns.
"""

import argparse
import sys
import time
from importlib.metadata import distribution
from typing import Any

import transformers
from measure import MODEL

from syncline.data.offline_examples import Demonstrations
from syncline.data.rows import load_rows

TARGET = 15
REPEATS = 3
# The template, what the answers hold, and markers to add, of which the first ends a turn.
CASES = [
    ("smollm2", "text", ["<|im_end|>"]),
    ("qwen2_5", "calls", ["<|im_end|>"]),
    ("llama3_1", "text", ["<|eot_id|>"]),
    ("qwen3_training", "reasoning", ["<|im_end|>"]),  # marks its answers
    ("qwen3", "reasoning", ["<|im_end|>"]),  # rewrites earlier turns, as does the next
    ("gptoss", "reasoning", ["<|return|>", "<|end|>"]),
]


def conversation(messages: int, holds: str) -> list[dict[str, Any]]:
    talk: list[dict[str, Any]] = []
    while len(talk) < messages:
        number = len(talk)
        talk.append({"role": "user", "content": f"What is {number} and one more, if you would be so kind?"})
        if holds == "calls":
            call = {"type": "function", "function": {"name": "add", "arguments": {"a": number, "b": 1}}}
            talk.append({"role": "assistant", "content": "", "tool_calls": [call]})
            talk.append({"role": "tool", "content": str(number + 1)})
        thought = {"reasoning_content": "One more is the next number."} if holds == "reasoning" else {}
        talk.append({"role": "assistant", "content": f"That makes {number + 1}, by my count.", **thought})
    return talk


def timed(lessons: Demonstrations, row: int) -> tuple[float, int]:
    """The least processor time of a few tries, and the tokens in all of the row's sequences."""
    times = []
    for _ in range(REPEATS):
        started = time.process_time()
        lesson = lessons[row]
        times.append(time.process_time() - started)
    assert lesson is not None
    return min(times), sum(len(each.prompt_ids) + len(each.completion_ids) for each in lesson.sequences)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="whose tokenizer to use")
    parser.add_argument("--messages", type=int, default=1000)
    parser.add_argument(
        "--max-length", type=int, default=sys.maxsize, help="at which to split a conversation"
    )
    options = parser.parse_args()
    sizes, worst = (options.messages // 10, options.messages), 0.0
    print(
        f"| Template | Answers | {sizes[0]} messages | {sizes[1]} messages | Time | Tokens out |\n{'|---' * 6}|"
    )
    for name, holds, markers in CASES:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        tokenizer.chat_template = (
            distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
        )
        tokenizer.add_tokens(markers, special_tokens=True)
        rows = load_rows([{"messages": conversation(size, holds)} for size in sizes], {}, "dataset")
        end_ids = frozenset(tokenizer.convert_tokens_to_ids(markers[:1]))
        lessons = Demonstrations(rows, tokenizer, options.max_length, end_ids, len(tokenizer))
        (short_s, few), (long_s, many) = timed(lessons, 0), timed(lessons, 1)
        worst = max(worst, long_s / short_s)
        print(
            f"| {name} | {holds} | {short_s:.3f} s | {long_s:.3f} s | {long_s / short_s:.1f}x | {many / few:.0f}x |"
        )
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
