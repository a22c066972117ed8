"""500 async steps on a tiny model, watching memory and file handles; then the controller's cost of a step.

python benchmarks/async_soak.py [STEPS]
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from typing import Any, NamedTuple
from unittest.mock import patch

import psutil
from measure import ROOT

import syncline
from syncline.run.run import Run

sys.path.append(str(ROOT))
from tests import tiny, tiny_rewards


class Reading(NamedTuple):
    memory_mib: float  # resident, over all processes
    handles: int
    controller_cpu_s: float


def readings(model: str, steps: int, batch_size: int, watch_every: int) -> list[Reading]:
    found, finish_batch = [], Run.finish_batch

    def watched(run: Run, *args: Any) -> None:
        finish_batch(run, *args)
        if run.state.step % watch_every == 0:
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            memory = sum(process.memory_info().rss for process in family) / 2**20
            found.append(Reading(memory, sum(process.num_fds() for process in family), time.process_time()))

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Run, "finish_batch", watched),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        config = {
            "model": model,
            "output_dir": folder,
            "device": "cpu",
            "max_steps": steps,
            "batch_size": batch_size,
            "rollout": {"max_completion_length": 8},
            "driver": {"mode": "async"},
            "checkpoint": {"every": 37},
        }
        syncline.train(config, [tiny_rewards.letters], tiny.ROWS)
    return found


def main() -> None:
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 500
    with tempfile.TemporaryDirectory() as model:
        tiny.save_model(model, "llama", num_hidden_layers=1)
        soak = readings(model, steps, 8, steps // 20)
        early, late = soak[3:8], soak[-5:]
        memory = [statistics.median(reading.memory_mib for reading in part) for part in (early, late)]
        handles = [statistics.median(reading.handles for reading in part) for part in (early, late)]
        print(
            f"{steps} steps, early and late: {memory[0]:.0f} and {memory[1]:.0f} MiB, "
            f"{handles[0]} and {handles[1]} file handles"
        )
        large = readings(model, 30, 80, 10)
    usual_s = (soak[-1].controller_cpu_s - soak[0].controller_cpu_s) / (19 * (steps // 20))
    large_s = (large[-1].controller_cpu_s - large[0].controller_cpu_s) / 20
    print(f"controller CPU a step: {1e3 * usual_s:.1f} ms at 64 completions, {1e3 * large_s:.1f} ms at 640")
    sys.exit(0 if memory[1] <= 1.02 * memory[0] and handles[1] <= handles[0] else 1)


if __name__ == "__main__":
    main()
