"""Counts the tokens that go through the model for one group of `documents`, whose prompt is over the token budget.

    python benchmarks/prefix.py [--new-tokens 32 256] [--set trainer.micro_batch_tokens=512]

A forward-only pass and an update should each take at most 1.2 times the tokens of the group's prefix tree. Tokens
that are recomputed for the backward pass count twice. The answers are random tokens.
"""

import argparse
import json
import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from measure import MODEL, ROOT

from syncline import Runtime, Sample
from syncline.config.load import load_config

TARGET = 1.2
GENERATIONS = 8


def passes_of(call: Callable[..., Any], *arguments: Any) -> list[int]:
    """The tokens of each pass through the first layer."""
    passes = []

    def count(module: Any, inputs: Any) -> None:
        if type(module).__name__.endswith("DecoderLayer") and module.self_attn.layer_idx == 0:
            passes.append(inputs[0].shape[:-1].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        call(*arguments)
    return passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--new-tokens", type=int, nargs="+", default=[32, 256])
    parser.add_argument("--set", nargs="+", default=[], help="overrides of the config, for one rank")
    args, rng, is_met = parser.parse_args(), random.Random(0), True
    row = json.loads((ROOT / "benchmarks/data/documents.jsonl").read_text().splitlines()[0])
    with Runtime(load_config({"model": MODEL, "device": "cpu"}, args.set, runs_algorithm=False)) as runtime:
        prompt = runtime.tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        print(f"A prompt of {len(prompt):,} tokens, {GENERATIONS} answers")
        print("new tokens    tree  unshared  forward  update  passes")
        for length in args.new_tokens:
            answers = [[first, *rng.choices(range(1000), k=length - 1)] for first in range(GENERATIONS)]
            samples = [Sample(prompt_ids=prompt, completion_ids=each) for each in answers]
            tree, unshared = (
                len(prompt) + GENERATIONS * (length - 1),
                GENERATIONS * (len(prompt) + length - 1),
            )
            forward = passes_of(runtime.forward, samples)
            update = passes_of(runtime.forward_backward, samples, lambda logprobs, _: -logprobs)
            runtime.optim_step(learning_rate=0.0)
            print(f"{length:10} {tree:7,} {unshared:9,} {sum(forward):8,} {sum(update):7,}  {forward}")
            is_met &= max(sum(forward), sum(update)) <= TARGET * tree
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
