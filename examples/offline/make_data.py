"""Writes the offline examples' data, from templates and a fixed seed. No model or person wrote any of it.

python examples/offline/make_data.py

A row gives a made-up person's record and asks for one field. The wanted answer is a line of JSON. A rejected
answer is a sentence in prose for DPO, and for the reward model the same JSON with another field in it. For KTO,
every other row has the wanted answer, labelled true, and the rest have the prose, labelled false.
"""

import json
import random
from pathlib import Path
from typing import Any

FIELDS = {
    "name": ["Emma", "Uma", "Alice", "Bob", "Omar", "Mei", "Ravi", "Lena", "Tom", "Sara", "Ivan", "Nina"],
    "job": ["writer", "baker", "teacher", "pilot", "nurse", "farmer", "lawyer", "dentist", "painter"],
    "city": ["Toronto", "Dublin", "Boston", "London", "Cairo", "Lima", "Oslo", "Delhi", "Tokyo", "Rome"],
    "age": [str(age) for age in range(18, 80)],
}
SIZES = {"train": 192, "test": 48}


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def make_rows(rng: random.Random, label: bool) -> dict[str, dict[str, Any]]:
    record = {field: rng.choice(FIELDS[field]) for field in rng.sample(list(FIELDS), rng.randint(2, 4))}
    asked, other = rng.sample(list(record), 2)
    facts = ", ".join(f"{field}: {value}" for field, value in record.items())
    prompt = turn("user", f"{facts}\nWhat is the {asked}?")
    right, wrong = (turn("assistant", json.dumps({field: record[field]})) for field in (asked, other))
    prose = turn("assistant", f"The {asked} is {record[asked]}.")
    return {
        "chats": {"messages": prompt + right},
        "styles": {"prompt": prompt, "chosen": right, "rejected": prose},
        "labels": {"prompt": prompt, "completion": right if label else prose, "label": label},
        "answers": {"prompt": prompt, "chosen": right, "rejected": wrong},
    }


def main() -> None:
    rng, seen = random.Random(0), set()
    for split, size in SIZES.items():
        rows = []
        while len(rows) < size:
            row = make_rows(rng, len(rows) % 2 == 0)
            if (question := row["chats"]["messages"][0]["content"]) not in seen:  # none is in both splits
                seen.add(question)
                rows.append(row)
        for name in rows[0]:
            lines = (json.dumps(row[name]) + "\n" for row in rows)
            Path(__file__).with_name(f"{name}-{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
