"""The quick start's task in a loop of one's own. Run: python examples/own_loop.py"""

import json
from pathlib import Path
from statistics import fmean, stdev

import syncline

RECORDS = Path(__file__).with_name("records")
train, test = ([*map(json.loads, (RECORDS / f"{name}.jsonl").open())] for name in ("train", "test"))


def reward(sample: syncline.Sample) -> float:
    return float(sample.completion.strip() == sample.columns["answer"])


with syncline.Runtime({"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}) as runtime:
    for step in range(20):
        groups = runtime.sample(train[4 * step : 4 * step + 4], n=8, max_tokens=16)
        for group in groups:
            rewards = [reward(sample) for sample in group]
            for sample, own in zip(group, rewards, strict=True):
                sample.advantage = (own - fmean(rewards)) / (stdev(rewards) + 1e-4)
        useful = [sample for group in groups for sample in group if sample.advantage]
        runtime.forward_backward(useful, lambda logprobs, sample: -sample.advantage * logprobs)
        print(runtime.optim_step(learning_rate=2e-5))
    greedy = runtime.sample(test, max_tokens=16, temperature=0)
    print(f"held-out accuracy: {fmean(reward(sample) for (sample,) in greedy):.1%}")
    runtime.export("runs/own_loop")
