"""On-policy distillation in float32 on the CPU: syncline beside TRL's DistillationTrainer, each in its own process.

python benchmarks/distill.py [--workloads records stories] [--steps N]

SmolLM2-135M-Instruct learns from SmolLM2-360M-Instruct by reverse KL, with one completion for each prompt, as TRL has
it. The sides take turns on the same cores (see alternation.py).
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from alternation import Entrant, alternate, join_at_first_forward
from grpo_sides import Job, Times, mean_times, read_lines, run_syncline, shared_trl_settings, time_trl
from measure import MODEL, ROOT

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TARGET = 2.0  # times TRL's speed, in less memory
# The rows, how many make a step, and the most new tokens.
WORKLOADS = {
    "records": ("examples/records/train.jsonl", 32, 24),
    "stories": ("benchmarks/data/stories.jsonl", 8, 128),
}


def run_trl(job: Job, folder: str) -> list[Times]:
    import datasets
    import trl

    settings = shared_trl_settings(job, folder, 1)
    config = trl.DistillationConfig(**settings, teacher_model_init_kwargs={"dtype": "float32"})
    return time_trl(
        job, trl.DistillationTrainer(job.model, TEACHER, config, datasets.Dataset.from_list(job.rows))
    )


def run_ours(job: Job, folder: str) -> list[Times]:
    sections = {
        "algorithm": {"name": "distill", "num_generations": 1},
        "roles": {"teacher": {"model": TEACHER}},
    }
    return run_syncline(job, folder, **sections)


SIDES = {"trl": run_trl, "syncline": run_ours}


def run_side(name: str, side: str, steps: int) -> dict[str, Any]:
    path, size, new_tokens = WORKLOADS[name]
    rows = [{"prompt": row["prompt"]} for row in read_lines(Path(ROOT, path))]
    join_at_first_forward()
    with tempfile.TemporaryDirectory() as folder:
        return mean_times(SIDES[side](Job(MODEL, rows, size, new_tokens, 1e-6, None, steps), folder))


def compare(name: str) -> bool:
    expected = {"trl": TARGET, "syncline": 1}
    results = alternate(
        {side: Entrant([__file__, *sys.argv[1:], "--one", name, side], expected[side]) for side in SIDES}
    )
    print(f"\n{name:<12}{'step s':>8}{'sample':>8}{'update':>8}  peak GiB")
    for side, result in results.items():
        times = "".join(f"{result[column]:8.2f}" for column in ("step", "sample", "update"))
        print(f"{side:<12}{times}{result['peak_bytes'] / 2**30:10.2f}")
    ours, theirs = results["syncline"], results["trl"]
    speed, memory = theirs["step"] / ours["step"], ours["peak_bytes"] / theirs["peak_bytes"]
    print(
        f"Beside TRL: {speed:.2f}x the speed (target {TARGET}x), {memory:.2f}x the memory (target under 1x)"
    )
    return speed >= TARGET and memory < 1


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print("\n" + json.dumps(run_side(*options.one, options.steps)))
        return
    sys.stdout.reconfigure(line_buffering=True)
    met = [compare(name) for name in options.workloads]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
