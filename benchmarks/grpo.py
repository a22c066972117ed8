"""GRPO on SmolLM2-135M-Instruct in float32 on the CPU: TRL and syncline back to back, each in its own process.

python benchmarks/grpo.py [--workloads records stories] [--sides trl syncline]
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import MODEL, ROOT, matmul_gflops, run_measured

GENERATIONS = 8
MEMORY_TARGET = 0.8  # times TRL's peak
PHASES = ("sample", "score", "update", "sync")


def exact_match(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    return [float(c[0]["content"].strip() == a) for c, a in zip(completions, answer, strict=True)]


def distinct_words(completions: list[Any], **_: Any) -> list[float]:
    texts = [completion[0]["content"].split() for completion in completions]
    return [len(set(words)) / max(1, len(words)) for words in texts]


@dataclass(frozen=True)
class Workload:
    data: Path
    rows: int
    new_tokens: int
    learning_rate: float
    reward: Callable[..., list[float]]
    steps: int
    target: float  # times TRL's speed


WORKLOADS = {
    "records": Workload(ROOT / "examples/records/train.jsonl", 8, 16, 2e-5, exact_match, 5, 11.0),
    "stories": Workload(ROOT / "benchmarks/data/stories.jsonl", 2, 128, 1e-6, distinct_words, 2, 2.0),
}


def run_trl(workload: Workload, folder: str) -> dict[str, Any]:
    import datasets
    import transformers
    import trl

    marks: list[float] = []
    spent: dict[str, float] = defaultdict(float)

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            marks.append(time.perf_counter())

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            spent["step"] += time.perf_counter() - marks[-1]

    def timed(phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = method(*args, **kwargs)
            spent[phase] += time.perf_counter() - started
            return result

        return call

    arguments = trl.GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=GENERATIONS,
        gradient_accumulation_steps=workload.rows,
        num_generations=GENERATIONS,
        max_completion_length=workload.new_tokens,
        learning_rate=workload.learning_rate,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        max_steps=workload.steps,
        save_strategy="no",
        report_to=[],
    )
    rows = datasets.Dataset.from_list([json.loads(line) for line in workload.data.read_text().splitlines()])
    trainer = trl.GRPOTrainer(MODEL, workload.reward, arguments, rows, callbacks=[Clock()])
    trainer._generate = timed("sample", trainer._generate)
    trainer._calculate_rewards = timed("score", trainer._calculate_rewards)
    trainer.train()
    spent["update"] = spent["step"] - spent["sample"] - spent["score"]
    return {phase: seconds / workload.steps for phase, seconds in spent.items()}


def run_syncline(workload: Workload, folder: str) -> dict[str, Any]:
    import syncline

    config = {
        "model": MODEL,
        "output_dir": folder,
        "device": "cpu",
        "max_steps": workload.steps,
        "batch_size": workload.rows,
        "data": {"train": str(workload.data), "shuffle": False},
        "algorithm": {"num_generations": GENERATIONS},
        "optimizer": {"learning_rate": workload.learning_rate},
        "rollout": {"max_completion_length": workload.new_tokens},
        "log": {"samples_per_step": "all"},
    }
    syncline.train(config, rewards=[workload.reward])
    steps, samples = (
        [json.loads(line) for line in Path(folder, f"{name}.jsonl").read_text().splitlines()]
        for name in ("metrics", "samples")
    )
    times = {phase: statistics.fmean(step[f"time/{phase}"] for step in steps) for phase in PHASES}
    return times | {
        "step": statistics.fmean(step["step_time"] for step in steps),
        "gflop": needed_gflop(samples) / len(steps),
    }


def needed_gflop(samples: list[dict[str, Any]]) -> float:
    """The weights' matrix products that the steps can't do without: a forward pass over each distinct prefix
    to sample, and a forward and a backward over those with an advantage to train. Attention isn't counted."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(MODEL)
    heads = config.num_attention_heads + config.num_key_value_heads
    body = (
        config.num_hidden_layers
        * config.hidden_size
        * (2 * heads * config.head_dim + 3 * config.intermediate_size)
    )
    head = config.hidden_size * config.vocab_size

    def forward(chosen: list[dict[str, Any]]) -> int:
        prefixes: dict[tuple[int, ...], bool] = {}  # -> whether its next token is sampled
        for sample in chosen:
            ids = (sample["step"], *sample["prompt_ids"], *sample["completion_ids"])
            prefixes |= {ids[:stop]: stop > len(sample["prompt_ids"]) for stop in range(2, len(ids))}
        return 2 * (body * len(prefixes) + head * sum(prefixes.values()))

    return (forward(samples) + 3 * forward([sample for sample in samples if sample["advantage"]])) / 1e9


SIDES = {"trl": run_trl, "syncline": run_syncline}


def compare(name: str, sides: list[str], peak_gflops: float) -> bool:
    print(f"\n{name:<10}{'step s':>8}" + "".join(f"{phase:>8}" for phase in PHASES) + f"{'peak GiB':>10}")
    results = {}
    for side in sides:
        result = results[side] = run_measured([__file__, "--one", name, side])
        phases = "".join(f"{result.get(phase, 0):8.2f}" for phase in PHASES)
        print(f"{side:<10}{result['step']:8.2f}{phases}{result['peak_bytes'] / 2**30:10.2f}", flush=True)
    if ours := results.get("syncline"):
        rate = ours["gflop"] / ours["step"]
        print(
            f"syncline does {rate:.0f} GFLOP/s of needed products: {rate / peak_gflops:.0%} of the machine's rate"
        )
    if len(results) < 2:
        return True
    speed, memory = results["trl"]["step"] / ours["step"], ours["peak_bytes"] / results["trl"]["peak_bytes"]
    print(
        f"{speed:.2f}x TRL's speed (target {WORKLOADS[name].target}x), "
        f"{memory:.2f}x its memory (target {MEMORY_TARGET}x)"
    )
    return speed >= WORKLOADS[name].target and memory <= MEMORY_TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        with tempfile.TemporaryDirectory() as folder:
            print("\n" + json.dumps(SIDES[options.one[1]](WORKLOADS[options.one[0]], folder)))
        return
    peak_gflops = matmul_gflops()
    print(f"This machine's float32 matrix products reach {peak_gflops:.0f} GFLOP/s.")
    met = [compare(name, options.sides, peak_gflops) for name in options.workloads]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
