"""Kills a run with SIGKILL at a random moment, resumes it, and compares it with a run that never stopped.

    python benchmarks/kill_soak.py [--kills 50] [--seed 0] [key.path=value ...]

The run is a tiny model's, with AdamW, a KL term, a schedule, evaluations, and a save at every step.
Weights, metrics and samples must be bit-identical every time.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measure import ROOT

import syncline
from syncline.config.load import load_config

sys.path.insert(0, str(ROOT))
from tests import tiny

# Imported once here, and never run here, so that each forked run starts at once.
PRELOAD = (
    "syncline.recipes.commands",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
)
DEADLINE_S = 300


def run_forked(function: Callable[..., Any], *arguments: Any, kill_after_s: float = DEADLINE_S) -> int | None:
    """The exit status, negative for a signal."""

    def quietly() -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        function(*arguments)

    process = multiprocessing.get_context("fork").Process(target=quietly)
    process.start()
    process.join(kill_after_s)
    process.kill()
    process.join()
    return process.exitcode


def make_config(folder: Path, overrides: list[str]) -> syncline.Config:
    run_forked(tiny.save_model, folder / "model", "llama")
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in tiny.ROWS))
    config = {
        "model": str(folder / "model"),
        "output_dir": str(folder / "run"),
        "max_steps": 6,
        "batch_size": 3,
        "device": "cpu",
        "data": {"train": str(rows), "eval": str(rows)},
        "rewards": [f"{tiny.REWARDS}:letters"],
        "algorithm": {"num_generations": 4, "beta": 0.05},
        "optimizer": {"learning_rate": 3e-3, "schedule": "cosine"},
        "rollout": {"max_completion_length": 6},
        "checkpoint": {"every": 1, "keep": 1},
        "eval": {"every": 2},
        "log": {"samples_per_step": "all"},
    }
    return load_config(config, overrides)


def result(config: syncline.Config) -> dict[str, Any]:
    return {
        "weights": {path.name: path.read_bytes() for path in Path(config.output_dir).glob("final/model*")},
        "metrics": tiny.step_metrics(config),
        "evaluations": [line for line in tiny.read_log(config, "metrics") if "loss" not in line],
        "samples": tiny.read_log(config, "samples"),
    }


def moment(run: Path) -> str:
    """What the killed run was doing, by what it left."""
    traces = {
        "final": "after the export",
        ".final-*": "exporting",
        "checkpoints/.deleting-*": "pruning",
        "checkpoints/.saving-*": "saving",
        "checkpoints/step-*": "between saves",
    }
    return next((text for pattern, text in traces.items() if any(run.glob(pattern))), "before the first save")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for name in PRELOAD:
        importlib.import_module(name)
    chance, moments, failures = random.Random(options.seed), Counter[str](), 0
    with tempfile.TemporaryDirectory() as folder:
        config, run = make_config(Path(folder), options.overrides), Path(folder, "run")
        started = time.perf_counter()
        if run_forked(syncline.train, config):
            sys.exit("The run failed without being killed.")
        run_s, expected = time.perf_counter() - started, result(config)
        while moments.total() < options.kills:
            shutil.rmtree(run, ignore_errors=True)
            delay_s = chance.uniform(0, run_s)
            status = run_forked(syncline.train, config, kill_after_s=delay_s)
            if status == 0:  # it finished first, which doesn't count
                continue
            if status != -signal.SIGKILL:
                sys.exit("The run failed without being killed.")
            moments[when := moment(run)] += 1
            found = {} if run_forked(syncline.train, config) else result(config)
            if differing := [name for name in expected if found.get(name) != expected[name]]:
                failures += 1
                print(f"Killed at {delay_s:.3f} s, {when}: {', '.join(differing)} differ.", flush=True)
    print("Killed " + ", ".join(f"{when}: {count}" for when, count in moments.most_common()))
    print(f"{options.kills - failures} of {options.kills} resumed to the identical result (target: all)")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
