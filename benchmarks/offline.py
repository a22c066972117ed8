"""SFT and DPO on SmolLM2-135M-Instruct in float32 on the CPU: TRL and syncline, each in its own process.

python benchmarks/offline.py [--workloads sft dpo] [--sides trl syncline] [--trl-setting NAME] [--model MODEL]

Both sides make the same steps on the same ragged rows, and their losses must agree. The first step isn't timed.
They take turns on the same cores: see alternation.py.
"""

import argparse
import json
import math
import random
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alternation import Entrant, alternate, join_at_first_forward
from measure import MODEL, ROOT

STEPS = 3
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    rows: int  # in a step
    settings: dict[str, tuple[int, dict[str, Any]]]  # TRL's rows in a micro-batch, and its other options
    target: float  # times TRL's speed


# The first setting is the default. None recomputes activations, and micro-batches hold rows of like length.
# On a CPU a row of these lengths keeps the cores busy, so padding costs more than batching saves.
# `padding_free` is right on a CPU too (transformers masks by position), but attends over the whole
# micro-batch and then masks. `packing` is that with other rows in each step, so it makes other updates.
WORKLOADS = {
    "sft": Workload(
        8, {"single": (1, {}), "grouped": (2, {}), "padding_free": (4, {"padding_free": True})}, 1.3
    ),
    "dpo": Workload(4, {"single": (1, {}), "grouped": (2, {})}, 1.6),
}


def make_rows(name: str) -> list[dict[str, Any]]:
    """Words of the project's own prompts, drawn at random. Prompts have 20 to 160 words, and answers 8 to 80."""
    lines = (ROOT / "benchmarks/data/stories.jsonl").read_text().splitlines()
    words = [
        word for line in lines for word in json.loads(line)["prompt"][-1]["content"].split() if word.isalpha()
    ]
    rng, size = random.Random(0), WORKLOADS[name].rows

    def turn(role: str, least: int, most: int) -> list[dict[str, str]]:
        count = round(least * (most / least) ** rng.random())
        return [{"role": role, "content": " ".join(rng.choices(words, k=count))}]

    answers = ["completion"] if name == "sft" else ["chosen", "rejected"]
    rows = []
    for _ in range(STEPS):
        step = [
            {"prompt": turn("user", 20, 160)} | {key: turn("assistant", 8, 80) for key in answers}
            for _ in range(size)
        ]
        rows += sorted(step, key=lambda row: len(json.dumps(row)))
    return rows


def run_trl(name: str, options: argparse.Namespace, folder: str) -> dict[str, Any]:
    import datasets
    import transformers
    import trl

    workload, marks = WORKLOADS[name], []
    size, extra = workload.settings[setting_of(name, options)]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            marks.append(time.perf_counter())

    config_type, trainer_type = (
        (trl.SFTConfig, trl.SFTTrainer) if name == "sft" else (trl.DPOConfig, trl.DPOTrainer)
    )
    arguments = config_type(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=size,
        gradient_accumulation_steps=workload.rows // size,
        train_sampling_strategy="sequential",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_length=None,
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **extra,
    )
    rows = datasets.Dataset.from_list(make_rows(name))
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    if name == "sft":  # TRL would score the newline after the last end token, which is never sampled
        tokenizer.chat_template = (
            "{% set text %}" + tokenizer.chat_template + "{% endset %}"
            "{{ text if add_generation_prompt else text.rstrip() }}"
        )
    trainer = trainer_type(
        options.model, args=arguments, train_dataset=rows, processing_class=tokenizer, callbacks=[Clock()]
    )
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history[:STEPS]]
    return {"step": (marks[-1] - marks[0]) / (STEPS - 1), "losses": losses}


def run_syncline(name: str, options: argparse.Namespace, folder: str) -> dict[str, Any]:
    import syncline

    config = {
        "model": options.model,
        "output_dir": folder,
        "device": "cpu",
        "max_steps": STEPS,
        "batch_size": WORKLOADS[name].rows,
        "data": {"shuffle": False},
        "algorithm": {"name": name},
        "optimizer": {"learning_rate": LEARNING_RATE},
    }
    syncline.train(config, dataset=make_rows(name))
    steps = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return {
        "step": statistics.fmean(step["step_time"] for step in steps[1:]),
        "losses": [step["loss"] for step in steps],
    }


SIDES = {"trl": run_trl, "syncline": run_syncline}


def setting_of(name: str, options: argparse.Namespace) -> str:
    settings = WORKLOADS[name].settings
    return options.trl_setting if options.trl_setting in settings else next(iter(settings))


def compare(name: str, options: argparse.Namespace) -> bool:
    print(f"\n{name:<20}{'step s':>8}{'peak GiB':>10}  losses")
    setting, target = setting_of(name, options), WORKLOADS[name].target
    arguments = [__file__, "--model", options.model, "--trl-setting", setting, "--one", name]
    results = alternate(
        {side: Entrant([*arguments, side], target if side == "trl" else 1) for side in options.sides}
    )
    for side, result in results.items():
        title, losses = (
            f"trl, {setting}" if side == "trl" else side,
            " ".join(f"{x:.4f}" for x in result["losses"]),
        )
        print(f"{title:<20}{result['step']:8.2f}{result['peak_bytes'] / 2**30:10.2f}  {losses}", flush=True)
    if len(results) < 2:
        return True
    ours, theirs = results["syncline"], results["trl"]
    speed, memory = theirs["step"] / ours["step"], ours["peak_bytes"] / theirs["peak_bytes"]
    agree = all(
        math.isclose(a, b, rel_tol=1e-3) for a, b in zip(ours["losses"], theirs["losses"], strict=True)
    )
    print(f"{speed:.2f}x TRL's speed (target {target}x), {memory:.2f}x its memory (target 1x)")
    print("The losses agree." if agree else "The losses DIFFER.")
    return speed >= target and memory <= 1 and agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--trl-setting", choices=WORKLOADS["sft"].settings)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        join_at_first_forward()
        with tempfile.TemporaryDirectory() as folder:
            print("\n" + json.dumps(SIDES[options.one[1]](options.one[0], options, folder)))
        return
    met = [compare(name, options) for name in options.workloads]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
