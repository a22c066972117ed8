"""What a short program costs under the `code` reward, beside a bare interpreter's start, and what `workers` gains.

python benchmarks/programs.py [HUMANEVAL.jsonl]. With HumanEval's file, it also scores each solution, whole and emptied.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from syncline.rewards.scorer import Scorer, TrainerState
from syncline.samples import Completion, Group, Prompt

ROUNDS, ROWS, SIZE = 7, 8, 8
MOST_STARTS, LEAST_GAIN = 2, 6
PROGRAMS = {
    "an assert": ("def add(a, b):\n    return a + b", "assert add(1, 2) == 3"),
    "input and output": ("print(sum(map(int, input().split())))", {"input": "1 2", "output": "3"}),
}


def scores(scorer: Scorer, rows: list[tuple[list[str], Any]]) -> list[float | None]:
    """Each row is its programs and its test."""
    groups = [
        Group(
            row,
            Prompt(row, f"row {row}", "", {"tests": [test]}, [0], 1),
            [Completion(text=f"```\n{code}\n```") for code in codes],
        )
        for row, (codes, test) in enumerate(rows)
    ]
    scorer.score(groups, TrainerState(0, 1, 0))
    return [each.reward for group in groups for each in group.completions]


def batch(scorer: Scorer, code: str, test: Any) -> Callable[[], None]:
    def run() -> None:
        assert scores(scorer, [([code] * SIZE, test)] * ROWS) == [1] * ROWS * SIZE

    return run


def milliseconds(sides: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """For each sample of a batch. The sides take turns, and each has the median of its rounds."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, run in sides.items():
            started = time.perf_counter()
            run()
            times[name].append(1000 * (time.perf_counter() - started) / (ROWS * SIZE))
    return {name: statistics.median(each) for name, each in times.items()}


def start_interpreters() -> None:
    for _ in range(ROWS * SIZE):
        subprocess.run([sys.executable, "-I", "-S", "-c", "pass"], check=True)


def waits(solution_str: str) -> float:
    time.sleep(0.05)
    return 1


def humaneval(path: str) -> bool:
    problems = [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]
    rows = [
        (
            [each["prompt"] + body for body in (each["canonical_solution"], "    pass")],
            f"{each['test']}\ncheck({each['entry_point']})",
        )
        for each in problems
    ]
    with Scorer(["code"]) as scorer:
        found = scores(scorer, rows)
    right, emptied = found[::2].count(1), found[1::2].count(0)
    print(f"Of {len(rows)} solutions, {right} score 1, and {emptied} score 0 with the body emptied.")
    return right == emptied == len(rows)


def main(*paths: str) -> int:
    with Scorer([{"name": "code", "workers": 1}]) as scorer:
        costs = milliseconds(
            {"bare": start_interpreters} | {name: batch(scorer, *each) for name, each in PROGRAMS.items()}
        )
    bare = costs.pop("bare")
    print(f"python -I -S starts in {bare:.1f} ms.")
    for name, cost in costs.items():
        print(f"A program with {name}: {cost:.1f} ms, {cost / bare:.2f}x (at most {MOST_STARTS}x).")
    with Scorer([waits]) as one, Scorer([{"name": waits, "workers": 8}]) as eight:
        waited = milliseconds({"one": batch(one, "", ""), "eight": batch(eight, "", "")})
    gain = waited["one"] / waited["eight"]
    print(f"A reward that waits 50 ms is {gain:.2f}x as fast with workers: 8 (at least {LEAST_GAIN}x).")
    is_met = max(costs.values()) <= MOST_STARTS * bare and gain >= LEAST_GAIN
    return not all([is_met, *map(humaneval, paths)])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
