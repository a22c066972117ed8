"""Writes the questions of examples/tools.yaml. No held-out name is trained on."""

import json
import random
from pathlib import Path

from directory import ROOMS

QUESTIONS = ["Where is {}?", "Which room is {} in?", "I am looking for {}.", "Where can I find {}?"]
CALL = {"type": "function", "function": {"name": "find_room", "arguments": {"name": "Zoe"}}}
# So small a model has never called a tool, and would not do so by chance.
SHOWN = [
    {"role": "user", "content": "Where is Zoe?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "find_room", "content": "7"},
    {"role": "assistant", "content": "7"},
]


def main() -> None:
    rng, names = random.Random(0), list(ROOMS)
    for split, people, count in (("train", names[:-16], 96), ("test", names[-16:], 32)):
        rows = [
            {
                "prompt": [*SHOWN, {"role": "user", "content": rng.choice(QUESTIONS).format(name)}],
                "answer": ROOMS[name],
            }
            for name in (people * count)[:count]
        ]
        Path(__file__).with_name(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
