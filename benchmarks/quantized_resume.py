"""How far a run drifts after it resumes from int8 or int4 moments, on SmolLM2 and the records task.

    python benchmarks/quantized_resume.py [--steps 20] [--before 8] [--model MODEL]

Sampling would turn the smallest difference into other samples, so every variant trains on the samples
that the float32 run logged, with its log-probs as the old policy. For scale, one variant loses its moments.
Targets: int8 at most 53% and int4 at most 46% of float32's size, and less drift than without moments.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measure import MODEL, ROOT

import syncline
from syncline.checkpoint.convert import convert

LEARNING_RATE = 2e-5
SIZE_TARGETS = {"int8": 0.53, "int4": 0.46}


def closeness(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Graded, since with exact_match most batches of two rows would have no gradient."""
    texts = [completion[0]["content"].strip() for completion in completions]
    return [(a in text) - abs(len(text) - len(a)) / 100 for text, a in zip(texts, answer, strict=True)]


class Update(NamedTuple):
    loss: float
    logprobs: list[torch.Tensor]  # of the samples that have an advantage


def logged_batches(run: Path, after_step: int) -> list[list[syncline.Sample]]:
    batches = defaultdict(list)
    for line in map(json.loads, (run / "samples.jsonl").read_text().splitlines()):
        if line["step"] > after_step:
            fields = {name: line[name] for name in ("prompt_ids", "completion_ids", "advantage")}
            batches[line["step"]].append(syncline.Sample(**fields, logprobs=torch.tensor(line["logprobs"])))
    return list(batches.values())


def clipped(logprobs: torch.Tensor, sample: syncline.Sample) -> torch.Tensor:
    ratio = (logprobs - sample.logprobs).exp()
    return -torch.minimum(ratio * sample.advantage, ratio.clamp(0.8, 1.2) * sample.advantage)


def replay(model: str, saved: Path, batches: list[list[syncline.Sample]], state: str = "all") -> list[Update]:
    config = {"model": model, "device": "cpu", "checkpoint": {"load_from": str(saved), "load_state": state}}
    updates = []
    with syncline.Runtime(config) as runtime:
        for batch in batches:
            logprobs = runtime.forward_backward([sample for sample in batch if sample.advantage], clipped)
            tokens = sum(len(sample.completion_ids) for sample in batch)
            metrics = runtime.optim_step(learning_rate=LEARNING_RATE, divisor=tokens)
            updates.append(Update(metrics["loss"], logprobs))
    return updates


def report(name: str, size: float, found: list[Update], expected: list[Update]) -> float:
    """Returns the mean difference in loss."""
    pairs = list(zip(found, expected, strict=True))
    losses = [abs(ours.loss - theirs.loss) for ours, theirs in pairs]
    logprobs = [
        abs(a - b)
        for ours, theirs in pairs
        for left, right in zip(ours.logprobs, theirs.logprobs, strict=True)
        for a, b in zip(left, right, strict=True)
    ]
    mean = statistics.fmean(losses)
    print(
        f"{name:<12}{size:7.1%}{mean:12.2e}{max(losses):12.2e}{statistics.fmean(logprobs):16.2e}", flush=True
    )
    return mean


def size_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20, help="after the resume")
    parser.add_argument("--before", type=int, default=8, help="steps before the checkpoint")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        settings = {
            "model": options.model,
            "output_dir": str(run),
            "device": "cpu",
            "batch_size": 2,
            "data": {"train": str(ROOT / "examples/records/train.jsonl")},
            "optimizer": {"learning_rate": LEARNING_RATE},
            "rollout": {"max_completion_length": 16},
            "log": {"samples_per_step": "all"},
        }
        for steps in (options.before, options.before + options.steps):
            syncline.train({**settings, "max_steps": steps}, rewards=[closeness])
        saved, batches = run / f"checkpoints/step-{options.before:06}", logged_batches(run, options.before)
        exact = replay(options.model, saved, batches)
        print(
            f"\n{sum(bool(update.logprobs) for update in exact)} of {len(exact)} steps have a gradient. "
            f"float32's mean |loss| is {statistics.fmean(abs(update.loss) for update in exact):.2e}."
        )
        print(
            f"{'':<12}{'size':>7}{'mean |loss|':>12}{'max |loss|':>12}{'mean |log-prob|':>16}  (differences)"
        )
        worst = report("no moments", 1 / 3, replay(options.model, saved, batches, "weights"), exact)
        met = []
        for quantize, target in SIZE_TARGETS.items():
            convert(saved, small := Path(folder, quantize), "flex", quantize=quantize)
            size = size_bytes(small) / size_bytes(saved)
            met.append(
                report(quantize, size, replay(options.model, small, batches), exact) < worst
                and size <= target
            )
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
