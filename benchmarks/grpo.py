"""GRPO in float32 on the CPU: syncline beside TRL and beside its own first release, each in its own process.

python benchmarks/grpo.py [--workloads records stories documents gpt2-records gpt2-stories]
                          [--sides trl first-release syncline] [--steps N] [--model MODEL]

The sides take turns on the same cores (see alternation.py), and floor.py says what the floor is. The first release
is taken from this repository's history.

The model is SmolLM2-135M-Instruct, on the tuned path, or GPT-2, on the general one. GPT-2 gets each prompt's last
message as plain text, and a reward that gives nearly every sample an advantage, so that none is skipped.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from alternation import Entrant, alternate, join_at_first_forward
from floor import Rates, Sizes, floor_seconds
from grpo_sides import GENERATIONS, PHASES, Job, mean_times, read_lines, run_syncline, run_trl
from measure import MODEL, ROOT

GPT2 = "openai-community/gpt2"
FIRST_RELEASE = "ce8bcf8"
SIDES = ("trl", "first-release", "syncline")


def exact_match(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [float(c[0]["content"].strip() == a) for c, a in zip(completions, answer, strict=True)]


def distinct_words(completions: list[Any], **_: Any) -> list[float]:
    texts = [completion[0]["content"].split() for completion in completions]
    return [len(set(words)) / max(1, len(words)) for words in texts]


def distinct_characters(completions: list[str], **_: Any) -> list[float]:
    return [len(set(text)) / max(1, len(text)) for text in completions]


@dataclass(frozen=True)
class Workload:
    data: Path
    rows: int
    new_tokens: int
    learning_rate: float
    reward: Callable[..., list[float]]
    steps: int
    targets: dict[str, float]  # times each peer's speed
    memory_target: float | None = 0.8  # times TRL's peak
    model: str = MODEL
    trl_micro_batch: int = GENERATIONS

    def job(self, model: str | None, steps: int | None) -> Job:
        rows = read_lines(self.data)
        if self.model == GPT2:  # it has no chat template
            rows = [row | {"prompt": row["prompt"][-1]["content"]} for row in rows]
        settings = self.rows, self.new_tokens, self.learning_rate, self.reward
        return Job(model or self.model, rows, *settings, steps or self.steps, self.trl_micro_batch)


def beside(trl: float, first_release: float) -> dict[str, float]:
    return {"trl": trl, "first-release": first_release}


DATA = ROOT / "benchmarks/data"
WORKLOADS = {
    "records": Workload(ROOT / "examples/records/train.jsonl", 8, 16, 2e-5, exact_match, 5, beside(12, 1.25)),
    "stories": Workload(DATA / "stories.jsonl", 2, 128, 1e-6, distinct_words, 2, beside(3, 1.5)),
    # One sample of this length keeps the cores busy, and each further one costs TRL about 2 GB.
    "documents": Workload(
        DATA / "documents.jsonl", 1, 32, 1e-6, distinct_words, 2, beside(10, 6), trl_micro_batch=1
    ),
}
TUNED = list(WORKLOADS)
WORKLOADS |= {
    f"gpt2-{name}": replace(
        WORKLOADS[name],
        model=GPT2,
        reward=distinct_characters,
        steps=2,
        targets={"trl": 1},
        memory_target=None,
    )
    for name in ("records", "stories")
}


def run_side(side: str, job: Job) -> dict[str, Any]:
    join_at_first_forward()
    with tempfile.TemporaryDirectory() as folder:
        times = mean_times((run_trl if side == "trl" else run_syncline)(job, folder))
        return times | {"samples": read_lines(Path(folder, "samples.jsonl")) if side == "syncline" else []}


def first_release_source(folder: str) -> str:
    archive = subprocess.run(["git", "-C", ROOT, "archive", FIRST_RELEASE, "src"], stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(
            f"The first release needs a clone with commit {FIRST_RELEASE}. Or pass --sides trl syncline."
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return f"{folder}/src"


def measure(name: str, sides: list[str]) -> dict[str, dict[str, Any]]:
    """A peer is expected to take its target times syncline's time, so that near the target they end together."""
    with tempfile.TemporaryDirectory() as folder:
        entrants = {
            side: Entrant(
                [__file__, *sys.argv[1:], "--one", name, side],
                WORKLOADS[name].targets.get(side, 1),
                {"PYTHONPATH": first_release_source(folder)} if side == "first-release" else {},
            )
            for side in sides
        }
        return alternate(entrants)


def report_floor(ours: dict[str, Any], job: Job, rates: Rates) -> None:
    floor = floor_seconds(ours["samples"], Sizes.of(job.model), rates)
    floor["step"] = sum(floor.values())
    rows = {
        "floor": {name: f"{seconds:.2f}" for name, seconds in floor.items()},
        "reached": {name: f"{seconds / ours[name]:.0%}" for name, seconds in floor.items()},
    }
    for title, row in rows.items():
        print(f"{title:<14}" + "".join(f"{row.get(column, ''):>8}" for column in ("step", *PHASES)))
    print(f"The floor is at {rates.flops / 1e9:.0f} GFLOP/s and {rates.bandwidth / 1e9:.1f} GB/s.")


def report_targets(workload: Workload, results: dict[str, dict[str, Any]]) -> bool:
    ours, is_met = results["syncline"], True
    for peer, target in workload.targets.items():
        if theirs := results.get(peer):
            speed, memory = theirs["step"] / ours["step"], ours["peak_bytes"] / theirs["peak_bytes"]
            most = workload.memory_target if peer == "trl" else None
            print(
                f"Beside {peer}: {speed:.2f}x the speed (target {target}x), {memory:.2f}x the memory"
                + (f" (target {most}x)" if most else "")
            )
            is_met &= speed >= target and memory <= (most or memory)
    return is_met


def compare(name: str, options: argparse.Namespace) -> bool:
    workload = WORKLOADS[name]
    sides = [side for side in options.sides if side == "syncline" or side in workload.targets]
    before, results = Rates.measure(), measure(name, sides)
    print(f"\n{name:<14}{'step s':>8}" + "".join(f"{phase:>8}" for phase in PHASES) + "  peak GiB  ended at")
    for side, result in results.items():
        times = "".join(f"{result[column]:8.2f}" for column in ("step", *PHASES))
        print(f"{side:<14}{times}{result['peak_bytes'] / 2**30:10.2f}{result['ended_s']:8.0f} s")
    if "syncline" not in results:
        return True
    if name in TUNED:
        rates = Rates(*map(max, before, Rates.measure()))
        report_floor(results["syncline"], workload.job(options.model, options.steps), rates)
    return report_targets(workload, results)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=TUNED)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--steps", type=int, help="for every side, in place of the workload's number")
    parser.add_argument("--model", help="a model of Llama's form, in place of the workload's")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        name, side = options.one
        print("\n" + json.dumps(run_side(side, WORKLOADS[name].job(options.model, options.steps))))
        return
    sys.stdout.reconfigure(line_buffering=True)
    met = [compare(name, options) for name in options.workloads]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
