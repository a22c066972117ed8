"""The quickstart's task with a flow that replays earlier right answers. Run: python examples/flow.py"""

from collections import deque
from pathlib import Path
from statistics import fmean

from torch import Tensor

import syncline

RECORDS = Path(__file__).with_name("records")
CONFIG = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "output_dir": "runs/flow",
    "max_steps": 20,
    "batch_size": 4,
    "data": {"train": RECORDS / "train.jsonl", "eval": RECORDS / "test.jsonl"},
    "rewards": ["exact_match"],
    "algorithm": {"name": "flow", "num_generations": 8},
    "roles": {"reference": {}},  # a frozen copy of the model
    "optimizer": {"learning_rate": 2e-5},
    "rollout": {"max_completion_length": 16},
}


def loss(logprobs: Tensor, sample: syncline.Sample) -> Tensor:
    # A replayed sample came from older weights, so it gets a capped importance weight.
    weight = (logprobs.detach() - sample.logprobs).exp().clamp(max=2)
    drift = (logprobs - sample.data["reference"]).square()
    return -weight * sample.advantage * logprobs + 0.001 * drift


def flow(groups: list[list[syncline.Sample]], context: syncline.FlowContext) -> None:
    fresh = []
    for group in groups:
        mean = fmean(sample.reward for sample in group)
        for sample in group:
            sample.advantage = sample.reward - mean
        fresh += [sample for sample in group if sample.advantage]
    for sample, logprobs in zip(fresh, context.forward(fresh, "reference"), strict=True):
        sample.data["reference"] = logprobs

    memory = context.state.setdefault("memory", deque(maxlen=64))  # checkpoints hold `state`
    replayed = context.random.sample(list(memory), min(4, len(memory)))
    context.step(fresh + replayed, loss)
    memory.extend(sample for sample in fresh if sample.advantage > 0)
    context.log("memory", len(memory))


if __name__ == "__main__":
    syncline.train(CONFIG, flow=flow)
