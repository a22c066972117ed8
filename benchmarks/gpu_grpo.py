"""A whole GRPO step on one GPU: syncline and TRL, one after the other, each in its own process.

    python benchmarks/gpu_grpo.py [--sides syncline trl] [--model FOLDER] [--steps 2]

The model has Qwen2.5-1.5B's shape and random weights, so nothing is downloaded. Both sides compute in bfloat16,
with float32 master weights and AdamW. syncline has its default settings. TRL samples the whole batch at once,
without vLLM, and recomputes no activations. With no GPU, it runs a tiny model on the CPU, which only shows that
the script works.
"""

import argparse
import json
import os
import random
import string
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from grpo_sides import GENERATIONS, PHASES, Job, Times, mean_times, run_syncline, run_trl
from measure import run_measured

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
PROMPTS, PROMPT, NEW = (16, 256, 256) if ON_GPU else (4, 16, 8)
# TRL keeps about 3.5 MB for each token, beside 25 GB of weights, gradients and moments: 32 wouldn't fit 80 GB.
TRL_MICRO_BATCH = 16
TARGET = 5


def checksum(completions: list[str], **_: Any) -> list[float]:
    """No two samples score the same, so each has an advantage and none is skipped."""
    return [zlib.crc32(text.encode()) / 2**32 for text in completions]


def save_model(folder: str) -> None:
    """Its tokenizer reads each byte as a token, and has a word for every other id, so that all can be decoded."""
    import tokenizers
    import transformers
    from gpu import SHAPE

    tokens = ["<|endoftext|>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"w{index}" for index in range(len(tokens), SHAPE["vocab_size"])]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    config = transformers.AutoConfig.for_model("qwen2", eos_token_id=0, **SHAPE)
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def run_syncline_unsaved(job: Job, folder: str) -> list[Times]:
    """The closing checkpoint and export are no part of a step, and would take longer than all of them."""
    with mock.patch("syncline.run.run.Run._finish"):
        return run_syncline(job, folder)


SIDES = {"syncline": run_syncline_unsaved, "trl": run_trl}


def measure(side: str, model: str, timed_steps: int) -> dict[str, Any]:
    steps, letters = 1 + timed_steps, random.Random(0)
    rows = [
        {"prompt": "".join(letters.choices(string.ascii_letters, k=PROMPT))} for _ in range(steps * PROMPTS)
    ]
    job = Job(model, rows, PROMPTS, NEW, 1e-6, checksum, steps, TRL_MICRO_BATCH, DEVICE, "bfloat16")
    with tempfile.TemporaryDirectory() as folder:
        warm_up, *timed = SIDES[side](job, folder)
    gpu_bytes = torch.cuda.max_memory_allocated() if ON_GPU else 0
    return mean_times(timed) | {"warm_up": warm_up["step"], "gpu_bytes": gpu_bytes}


def compare(sides: list[str], model: str, timed_steps: int) -> bool:
    name = torch.cuda.get_device_name() if ON_GPU else "CPU, at a tiny size"
    print(f"{name}: {PROMPTS} prompts of {PROMPT} tokens x {GENERATIONS} samples x {NEW} new tokens")
    columns, seconds = ("step", *PHASES, "warm_up"), {}
    print(
        f"{'seconds':<10}" + "".join(f"{column:>9}" for column in columns) + f"{'peak GiB':>10}", flush=True
    )
    for side in sides:
        result = run_measured([__file__, "--one", side, "--model", model, "--steps", str(timed_steps)])
        times = "".join(f"{result[column]:9.3f}" for column in columns)
        print(f"{side:<10}{times}{result['gpu_bytes'] / 2**30:10.1f}", flush=True)
        seconds[side] = result["step"]
    if len(seconds) < len(SIDES):
        return True
    speed = seconds["trl"] / seconds["syncline"]
    print(f"{speed:.2f}x TRL's speed (target {TARGET}x)")
    return speed >= TARGET or not ON_GPU


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--model", help="a folder that keeps the random model. It is made if it is missing")
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    if options.one:
        print("\n" + json.dumps(measure(options.one, options.model, options.steps)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or scratch
        if not Path(model, "config.json").exists():
            save_model(model)
            torch.cuda.empty_cache()
        sys.exit(0 if compare(options.sides, model, options.steps) else 1)


if __name__ == "__main__":
    main()
