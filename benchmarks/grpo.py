"""GRPO in float32 on the CPU: TRL and syncline back to back, each in its own process.

python benchmarks/grpo.py [--workloads records stories gpt2-records gpt2-stories] [--sides trl syncline]

The model is SmolLM2-135M-Instruct, on the tuned path, or GPT-2, on the general one. GPT-2 gets each prompt's last
message as plain text, and a reward that gives nearly every sample an advantage, so that none is skipped.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from measure import MODEL, ROOT, matmul_gflops, run_measured

GENERATIONS = 8
GPT2 = "openai-community/gpt2"
PHASES = ("sample", "score", "update", "sync")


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
    target: float  # times TRL's speed
    memory_target: float | None = 0.8  # times TRL's peak
    model: str = MODEL

    def read_rows(self) -> list[dict[str, Any]]:
        rows = [json.loads(line) for line in self.data.read_text().splitlines()]
        if self.model == GPT2:  # it has no chat template
            return [row | {"prompt": row["prompt"][-1]["content"]} for row in rows]
        return rows


WORKLOADS = {
    "records": Workload(ROOT / "examples/records/train.jsonl", 8, 16, 2e-5, exact_match, 5, 11.0),
    "stories": Workload(ROOT / "benchmarks/data/stories.jsonl", 2, 128, 1e-6, distinct_words, 2, 2.0),
}
WORKLOADS |= {
    f"gpt2-{name}": replace(
        each, model=GPT2, reward=distinct_characters, steps=2, target=1.0, memory_target=None
    )
    for name, each in WORKLOADS.items()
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
        disable_dropout=True,  # as in syncline. With GPT-2's on, TRL would do more work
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
    rows = datasets.Dataset.from_list(workload.read_rows())
    trainer = trl.GRPOTrainer(workload.model, workload.reward, arguments, rows, callbacks=[Clock()])
    trainer._generate = timed("sample", trainer._generate)
    trainer._calculate_rewards = timed("score", trainer._calculate_rewards)
    trainer.train()
    spent["update"] = spent["step"] - spent["sample"] - spent["score"]
    return {phase: seconds / workload.steps for phase, seconds in spent.items()}


def run_syncline(workload: Workload, folder: str) -> dict[str, Any]:
    import syncline

    config = {
        "model": workload.model,
        "output_dir": folder,
        "device": "cpu",
        "max_steps": workload.steps,
        "batch_size": workload.rows,
        "data": {"shuffle": False},
        "algorithm": {"num_generations": GENERATIONS},
        "optimizer": {"learning_rate": workload.learning_rate},
        "rollout": {"max_completion_length": workload.new_tokens},
        "log": {"samples_per_step": "all"},
    }
    syncline.train(config, rewards=[workload.reward], dataset=workload.read_rows())
    steps, samples = (
        [json.loads(line) for line in Path(folder, f"{name}.jsonl").read_text().splitlines()]
        for name in ("metrics", "samples")
    )
    times = {phase: statistics.fmean(step[f"time/{phase}"] for step in steps) for phase in PHASES}
    return times | {
        "step": statistics.fmean(step["step_time"] for step in steps),
        "gflop": needed_gflop(samples) / len(steps) if workload.model == MODEL else None,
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
    print(f"\n{name:<14}{'step s':>8}" + "".join(f"{phase:>8}" for phase in PHASES) + f"{'peak GiB':>10}")
    results = {}
    for side in sides:
        result = results[side] = run_measured([__file__, "--one", name, side])
        phases = "".join(f"{result.get(phase, 0):8.2f}" for phase in PHASES)
        print(f"{side:<14}{result['step']:8.2f}{phases}{result['peak_bytes'] / 2**30:10.2f}", flush=True)
    if (ours := results.get("syncline")) and ours["gflop"]:
        rate = ours["gflop"] / ours["step"]
        print(
            f"syncline does {rate:.0f} GFLOP/s of needed products: {rate / peak_gflops:.0%} of the machine's rate"
        )
    if len(results) < 2:
        return True
    speed, memory = results["trl"]["step"] / ours["step"], ours["peak_bytes"] / results["trl"]["peak_bytes"]
    target, most = WORKLOADS[name].target, WORKLOADS[name].memory_target
    print(
        f"{speed:.2f}x TRL's speed (target {target}x), {memory:.2f}x its memory"
        + (f" (target {most}x)" if most else "")
    )
    return speed >= target and memory <= (most or memory)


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
