"""What ZeRO saves in memory and a pipeline in time, on SmolLM2 with AdamW in float32.

    python benchmarks/layouts.py [--parts state pipeline] [--model MODEL]

state: every tensor alive on a rank after a step, less the sampler's weights, at stage 3 and dp=4.
  Targets: at most 0.3 of one process's, and within 15% of `syncline plan`.
pipeline: a training step at pp=2, one core a stage, beside one process on one core. Target: faster.
"""

import argparse
import gc
import random
import statistics
import sys
import time
from collections.abc import Iterable

import torch
from measure import MODEL
from torch.distributed.tensor import DTensor

from syncline import Runtime, Sample
from syncline.recipes.plan import make_plan
from syncline.runtime.worker import Worker

MICRO_BATCHES, TOKENS, TIMED_STEPS = 8, 48, 2


def start(model: str, trainer: dict[str, object]) -> Runtime:
    return Runtime({"model": model, "device": "cpu", "rollout": {"dp": 1}, "trainer": trainer})


def step(runtime: Runtime, count: int, tokens: int) -> float:
    """Seconds for one step on `count` random samples, each half prompt and half completion."""
    chance, half = random.Random(0), tokens // 2
    ids = [chance.choices(range(runtime.tokenizer.vocab_size), k=tokens) for _ in range(count)]
    samples = [Sample(prompt_ids=row[:half], completion_ids=row[half:]) for row in ids]
    began = time.perf_counter()
    runtime.forward_backward(samples, lambda logprobs, _: -logprobs)
    runtime.optim_step()
    return time.perf_counter() - began


def storage_bytes(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """By address, so that views count once."""
    plain = (tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors)
    storages = (tensor.untyped_storage() for tensor in plain if tensor.is_cpu and not tensor.is_mkldnn)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}


@torch.no_grad()
def live_bytes(worker: Worker) -> int:
    """From the garbage collector's list, so that what the trainer forgot to free counts too."""
    gc.collect()
    tensors = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    own_sampler = worker.engine is not None and not worker.topology.sampler.shares_weights
    sampler = storage_bytes(worker.engine.decoder.parameters() if own_sampler else ())
    packed = sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor.is_mkldnn)
    return packed + sum(size for address, size in storage_bytes(tensors).items() if address not in sampler)


def state(model: str) -> bool:
    largest, errors = [], []
    for name, trainer in (("one process", {}), ("stage 3, dp=4", {"dp": 4, "sharding": {"stage": 3}})):
        with start(model, trainer) as runtime:
            step(runtime, 4, 16)
            measured = runtime.workers.trainers.call(live_bytes)
        planned = [rank.trainer_state for rank in make_plan(runtime.config).ranks]
        for rank, (live, plan) in enumerate(zip(measured, planned, strict=True)):
            print(f"{name:<15}rank {rank}: {live / 2**20:8.1f} MiB live, {plan / 2**20:8.1f} MiB planned")
            errors.append(abs(plan / live - 1))
        largest.append(max(measured))
    share = largest[1] / largest[0]
    print(f"{share:.3f} of one process's (target 0.3); the plan is within {max(errors):.1%} (target 15%)\n")
    return share <= 0.3 and max(errors) <= 0.15


def pipeline(model: str) -> bool:
    torch.set_num_threads(1)  # and so one for each rank
    seconds = []
    layouts = {
        "one process": {"micro_batch_tokens": TOKENS},
        "pp=2, 1f1b": {"pp": 2, "pipeline": {"num_micro_batches": MICRO_BATCHES}},
    }
    for name, trainer in layouts.items():
        with start(model, trainer) as runtime:
            step(runtime, MICRO_BATCHES, 4)  # a warm-up
            seconds.append(
                statistics.median(step(runtime, MICRO_BATCHES, TOKENS) for _ in range(TIMED_STEPS))
            )
        print(f"{name:<15}{seconds[-1]:6.2f} s a step of {MICRO_BATCHES} micro-batches of {TOKENS} tokens")
    ideal = 2 * MICRO_BATCHES / (MICRO_BATCHES + 1)
    print(f"{seconds[0] / seconds[1]:.2f}x as fast (target above 1x; the bubble alone allows {ideal:.2f}x)")
    return seconds[1] < seconds[0]


PARTS = {"state": state, "pipeline": pipeline}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()
    met = [PARTS[part](options.model) for part in options.parts]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
