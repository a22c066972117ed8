"""Real workers with a model loaded, on any layout."""

from dataclasses import replace

import torch

import syncline
from syncline.config.load import load_config
from syncline.runtime.inputs import read_model
from syncline.runtime.loading import starting_weights
from syncline.sampling import generate


def policy_gradient(logprobs, sample):
    return -sample.advantage * logprobs


class Ranks(syncline.Runtime):
    @property
    def trainers(self):
        return self.workers.trainers

    def generate(self, requests, sampling):
        return generate(self, [replace(request, sampling=sampling) for request in requests])

    def gradients(self, samples, temperature=1.0):
        self.forward_backward([replace(each, temperature=temperature) for each in samples], policy_gradient)
        return self.models["policy"].gradients()

    def step(self, samples, rate):
        self.forward_backward(samples, policy_gradient)
        return self.optim_step(learning_rate=rate)


def start(folder, overrides="", publish=True):
    inputs = read_model(
        load_config({"model": str(folder), "device": "cpu"}, overrides.split(), runs_algorithm=False)
    )
    ranks = Ranks.open(inputs, starting_weights(inputs))
    if publish:
        ranks.sync(0)
    return ranks


def assert_shards_match(by_rank, expected, tolerance=1e-4):
    """Every shard of every rank is right, and together they cover every tensor."""
    covered = {name: torch.zeros_like(tensor, dtype=torch.bool) for name, tensor in expected.items()}
    for shards in by_rank:
        for shard in shards:
            name, index = shard.spec.name, tuple(map(slice, *shard.spec.box))
            assert (shard.tensor - expected[name][index]).norm() <= tolerance * expected[name].norm(), name
            covered[name][index] = True
    assert all(mask.all() for mask in covered.values())
