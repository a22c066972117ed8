"""Measures a rank's activations for one long sample, with and without context parallelism.

    python benchmarks/context.py [--tokens 3072] [--cp 4] [--set trainer.activation_checkpointing=true]

They are what malloc has handed out when the forward pass ends, less the same for a short sample. The busiest rank at
cp=4 should have at most 0.35 of one process's. Needs glibc.
"""

import argparse
import ctypes
import random
import sys
from typing import Any

from measure import MODEL

from syncline import Runtime, Sample
from syncline.config.load import load_config

TARGET = 0.35
SHORT = 16


def allocated_bytes() -> int:
    class Counts(ctypes.Structure):
        _fields_ = [("of", ctypes.c_size_t * 10)]

    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Counts
    counts = mallinfo2().of
    return counts[4] + counts[7]  # mapped, and in use on the heaps


def noting_loss(logprobs: Any, _: Sample) -> Any:
    sys.held_at_loss = allocated_bytes()
    return -logprobs


def measure(cp: int, tokens: int, overrides: list[str]) -> tuple[int, float]:
    """The bytes, and the gradient's norm."""
    settings = ["trainer.activation_checkpointing=false", "rollout.dp=1", f"trainer.cp={cp}", *overrides]
    held = []
    with Runtime(load_config({"model": MODEL, "device": "cpu"}, settings, runs_algorithm=False)) as runtime:
        for length in (SHORT, SHORT, tokens):  # the first step makes the optimizer's moments
            sample = Sample(prompt_ids=[1], completion_ids=random.Random(0).choices(range(1000), k=length))
            runtime.forward_backward([sample], noting_loss)
            norm = runtime.optim_step(learning_rate=0.0)["grad_norm"]
            held.append(runtime.workers.trainers.call(lambda _: sys.held_at_loss))
    return max(long - short for short, long in zip(*held[1:], strict=True)), norm


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=3072)
    parser.add_argument("--cp", type=int, default=4)
    parser.add_argument("--set", nargs="+", default=[], help="overrides of the config")
    args, sizes = parser.parse_args(), []
    for cp in (1, args.cp):
        size, norm = measure(cp, args.tokens, args.set)
        sizes.append(size)
        print(f"cp={cp}: {size / 2**20:,.0f} MiB, {size / sizes[0]:.3f} of cp=1's; gradient norm {norm:.6f}")
    return int(sizes[1] > TARGET * sizes[0])


if __name__ == "__main__":
    sys.exit(main())
