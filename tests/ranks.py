"""Real workers with a model loaded, on any layout."""

from contextlib import contextmanager
from dataclasses import replace

import torch

from syncline.algorithms.policy_loss import PolicyLoss
from syncline.config.load import load_config
from syncline.recipes.inputs import read_model
from syncline.runtime.loading import load_weights, starting_weights
from syncline.runtime.model import Model, start_workers
from syncline.runtime.sampler import BuiltinSampler
from syncline.runtime.worker import Worker
from syncline.sampling import generate


class Ranks:
    def __init__(self, workers, setup):
        self.workers, self.setup = workers, setup
        self.policy, self.sampler = Model(workers, setup, "policy"), BuiltinSampler(workers, setup)

    def generate(self, requests, sampling):
        return generate(self.sampler, [replace(request, sampling=sampling) for request in requests])

    def gradients(self, examples, temperature=1.0):
        tokens = sum(len(example.completion_ids) for example in examples)
        return self.policy.gradients(examples, temperature, PolicyLoss(0.2, 0.2, 0.0), tokens)

    def step(self, examples, rate):
        tokens = sum(len(example.completion_ids) for example in examples)
        return self.policy.step(examples, 1.0, PolicyLoss(0.2, 0.2, 0.0), tokens, rate)


@contextmanager
def start(folder, overrides="", publish=True):
    setup = read_model(load_config({"model": str(folder), "device": "cpu"}, overrides.split())).setup
    with start_workers(setup) as workers:
        load_weights(workers, "policy", starting_weights(setup))
        if publish:
            workers.call(Worker.publish, 0)
        yield Ranks(workers, setup)


def assert_shards_match(by_rank, expected, tolerance=1e-4):
    """Every shard of every rank is right, and together they cover every tensor."""
    covered = {name: torch.zeros_like(tensor, dtype=torch.bool) for name, tensor in expected.items()}
    for shards in by_rank:
        for shard in shards:
            name, index = shard.spec.name, tuple(map(slice, *shard.spec.box))
            assert (shard.tensor - expected[name][index]).norm() <= tolerance * expected[name].norm(), name
            covered[name][index] = True
    assert all(mask.all() for mask in covered.values())
