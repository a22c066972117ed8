"""Makes the example's problems: filter a list of numbers, and then reduce it. No model or person wrote any of them.

The demonstrations spell out each operation. The problems for RL say it in everyday words, and come only with tests.
"""

import json
import random
from itertools import product
from pathlib import Path

# Python's way to say it: how a demonstration says it, and then the everyday ways.
REDUCTIONS = {
    "sum": ["the sum of", "the total of", "what you get by adding up"],
    "len": ["the len of", "the count of", "how many there are of"],
    "sorted": ["the sorted list of", "an ordered list of", "a rising list of"],
}
COMPARISONS = {
    ">": ["> {}", "above {}", "that exceed {}"],
    "<": ["< {}", "below {}", "under {}"],
    ">=": [">= {}", "that are at least {}", "from {} up"],
    "<=": ["<= {}", "that are at most {}", "up to {}"],
}
BOUNDS, HELD_OUT_BOUNDS = range(10, 60), range(60, 90)


def prompt(reduction: str, comparison: str) -> str:
    return f"Write f(xs), which returns {reduction} the numbers {comparison}.\n"


def program(reduction: str, comparison: str, bound: int) -> str:
    return f"def f(xs):\n    return {reduction}([x for x in xs if x {comparison} {bound}])\n"


def demonstration(draw: random.Random) -> dict[str, str]:
    reduction, comparison, bound = (
        draw.choice([*REDUCTIONS]),
        draw.choice([*COMPARISONS]),
        draw.choice(BOUNDS),
    )
    plan = f"<think>Keep x {comparison} {bound}, then {reduction}.</think>"
    return {
        "prompt": prompt(REDUCTIONS[reduction][0], COMPARISONS[comparison][0].format(bound)),
        "completion": f"{plan}```python\n{program(reduction, comparison, bound)}```",
    }


def problems(draw: random.Random, bounds: range) -> list[dict[str, object]]:
    """One for each wording. Each test has the bound itself, and so fails any of the other programs."""
    rows: list[dict[str, object]] = []
    for reduction, comparison, first, second in product(REDUCTIONS, COMPARISONS, (1, 2), (1, 2)):
        bound = draw.choice(bounds)
        exec(program(reduction, comparison, bound), names := {})
        lists = [[bound + step for step in steps] for steps in ([-2, 0, 1, -7, 5, 3], [4, -1, -3, 9, 0, -5])]
        rows.append(
            {
                "prompt": prompt(REDUCTIONS[reduction][first], COMPARISONS[comparison][second].format(bound)),
                "tests": [f"assert f({xs}) == {names['f'](xs)}" for xs in lists],
            }
        )
    return rows


def main() -> None:
    draw = random.Random(0)
    files = {
        "demonstrations": [demonstration(draw) for _ in range(128)],
        "train": problems(draw, BOUNDS) + problems(draw, BOUNDS),
        "test": problems(draw, HELD_OUT_BOUNDS),
    }
    for name, rows in files.items():
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        Path(__file__).with_name(f"{name}.jsonl").write_text(lines, encoding="utf-8")


if __name__ == "__main__":
    main()
