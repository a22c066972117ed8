"""Writes the walk-through's data, from templates and a fixed seed. No model or person wrote any of it.

python examples/rlhf/make_data.py

A row gives a made-up person's record and asks for one field. The wanted answer is a line of JSON. Only a third
of the demonstrations are that, so a model that imitates them has something left to learn from preferences.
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
SIZES = {
    "demonstrations": 96,
    "preferences-train": 128,
    "preferences-test": 48,
    "prompts-train": 192,
    "prompts-test": 48,
}


def turn(role: str, content: str) -> list[dict[str, str]]:
    return [{"role": role, "content": content}]


def make_row(rng: random.Random, kind: str, index: int) -> dict[str, Any]:
    record = {field: rng.choice(FIELDS[field]) for field in rng.sample(list(FIELDS), rng.randint(2, 3))}
    asked, other = rng.sample(list(record), 2)
    facts = ", ".join(f"{field}: {value}" for field, value in record.items())
    prompt = turn("user", f"{facts}\nWhat is the {asked}?")
    wanted = json.dumps({asked: record[asked]})
    styles = [f"The {asked} is {record[asked]}.", f"I think it is {record[asked]}."]
    if kind == "demonstrations":
        return {"prompt": prompt, "completion": turn("assistant", [wanted, *styles][index % 3])}
    if kind == "preferences":
        faults = [*styles, json.dumps({other: record[other]}), json.dumps(record)]
        chosen, rejected = turn("assistant", wanted), turn("assistant", faults[index % 4])
        return {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    return {"prompt": prompt, "answer": wanted}


def main() -> None:
    rng, seen = random.Random(0), set()
    for name, size in SIZES.items():
        rows: list[dict[str, Any]] = []
        while len(rows) < size:
            row = make_row(rng, name.partition("-")[0], len(rows))
            if (question := row["prompt"][0]["content"]) not in seen:  # none is in two files
                seen.add(question)
                rows.append(row)
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
