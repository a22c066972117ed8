"""How much the overlapping modes gain, on the same two ranks.

python benchmarks/drivers.py [stories] [long-tail]

stories    SmolLM2 with one core a side: `one_step_off` against the slower side's time alone.
long-tail  A tiny model with SCRIPTED delays and lengths: `async` against `disaggregated`. As on a GPU, a
           forward pass takes the same time for any batch, so the longest completion sets a batch's time.
"""

import contextlib
import io
import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from grpo import WORKLOADS
from measure import MODEL, ROOT

import syncline
from syncline.config.load import load_config
from syncline.driver import producer
from syncline.runtime.model import Model

PASS_S, STEP_S = 0.01, 0.5
MEDIAN_TOKENS, LOG_SIGMA, MAX_TOKENS = 16, 1.0, 256


def steps_of(
    config: dict[str, Any], overrides: Sequence[str], reward: Callable[..., Any]
) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        syncline.train(load_config(config | {"output_dir": folder, "device": "cpu"}, overrides), [reward])
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def mean(steps: Sequence[dict[str, Any]], name: str) -> float:
    return statistics.fmean(step[name] for step in steps)


def stories() -> bool:
    workload = WORKLOADS["stories"]
    config = {
        "model": MODEL,
        "batch_size": workload.rows,
        "data": {"train": str(workload.data), "shuffle": False},
        "optimizer": {"learning_rate": workload.learning_rate},
        "rollout": {"max_completion_length": workload.new_tokens},
    }
    # A first step warms up, and in one_step_off it also fills the look-ahead.
    alone = steps_of(config, ["driver.mode=disaggregated", "max_steps=2"], workload.reward)[1:]
    overlapped = mean(
        steps_of(config, ["driver.mode=one_step_off", "max_steps=3"], workload.reward)[1:], "step_time"
    )
    sampling, training = mean(alone, "time/sample"), mean(alone, "time/update")
    share = max(sampling, training) / overlapped
    print(f"stories, a step: sampling alone {sampling:.1f} s, training alone {training:.1f} s")
    print(f"disaggregated {mean(alone, 'step_time'):.1f} s, one_step_off {overlapped:.1f} s")
    print(f"one_step_off reaches {share:.0%} of the ideal (target 85%)")
    return share >= 0.85


def at_least(method: Callable[..., Any], seconds: float) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        end = time.perf_counter() + seconds
        result = method(*args)
        time.sleep(max(0.0, end - time.perf_counter()))
        return result

    return call


def slow_down(worker: Any) -> None:
    worker.engine._run_passes = at_least(worker.engine._run_passes, PASS_S)


def long_tail() -> bool:
    sys.path.append(str(ROOT))
    from tests import tiny, tiny_rewards

    def scripted_length(*args: Any, request_for: Any = producer.request_for) -> Any:
        request = request_for(*args)
        length = MEDIAN_TOKENS * random.Random(request.noise_key).lognormvariate(0, LOG_SIGMA)
        return replace(request, max_new_tokens=min(MAX_TOKENS, 1 + int(length)))

    def sync_and_slow_down(runtime: Any, version: int, sync: Any = syncline.Runtime.sync) -> int:
        if version == 0:
            runtime.workers.sampler.workers.call(slow_down)
        return sync(runtime, version)

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(tiny, "END_TOKENS", [2]),
        patch.object(producer, "request_for", scripted_length),
        patch.object(syncline.Runtime, "sync", sync_and_slow_down),
        patch.object(Model, "optim_step", at_least(Model.optim_step, STEP_S)),
    ):
        tiny.save_model(folder, "llama", num_hidden_layers=1)
        Path(folder, "rows.jsonl").write_text(
            "".join(json.dumps({"prompt": f"{n}:"}) + "\n" for n in range(99))
        )
        config = {
            "model": folder,
            "max_steps": 23,
            "data": {"train": f"{folder}/rows.jsonl"},
            "algorithm": {"num_generations": 4},
        }
        print(
            f"long-tail, SCRIPTED: {PASS_S} s a pass, {STEP_S} s an update, log-normal lengths up to {MAX_TOKENS}"
        )
        times = {}
        for mode in ("mode=disaggregated", "mode=async", "mode=async driver.max_staleness=4"):
            steps = steps_of(config, f"driver.{mode}".split(), tiny_rewards.letters)[3:]
            times[mode] = mean(steps, "step_time")
            gain = times["mode=disaggregated"] / times[mode]
            idle = mean(steps, "trainer_idle_ratio")
            print(f"{mode:<36}{times[mode]:6.2f} s a step {gain:5.2f}x  trainer idle {idle:.0%}")
    print("target: 2.5x for async at its default staleness")
    return times["mode=disaggregated"] / times["mode=async"] >= 2.5


if __name__ == "__main__":
    torch.set_num_threads(2)  # one for each side
    benchmarks = {"stories": stories, "long-tail": long_tail}
    met = [benchmarks[name]() for name in sys.argv[1:] or benchmarks]
    sys.exit(0 if all(met) else 1)
