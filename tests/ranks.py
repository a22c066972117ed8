"""Real workers with a model loaded, on any layout."""

from dataclasses import replace

import pytest
import torch

import syncline
from syncline.config.load import load_config
from syncline.runtime.inputs import read_model
from syncline.runtime.loading import starting_weights
from syncline.sampling import generate


def policy_gradient(logprobs, sample):
    if sample.data.get("fails"):
        raise ValueError("planted")
    return -sample.advantage * logprobs


def at(temperature, samples):
    """A sample with a temperature of its own keeps it."""
    return [replace(each, temperature=each.temperature or temperature) for each in samples]


class Ranks(syncline.Runtime):
    @property
    def trainers(self):
        return self.workers.trainers

    def generate(self, requests, sampling):
        return generate(self, [replace(request, sampling=sampling) for request in requests])

    def logprobs(self, samples, temperature=1.0):
        return [each.tolist() for each in self.forward(at(temperature, samples))]

    def gradients(self, samples, temperature=1.0, loss=policy_gradient, divisor=None):
        self.forward_backward(at(temperature, samples), loss)
        return self.models["policy"].gradients(divisor)

    def accumulate(self, samples):
        """In two calls of unequal sizes, with a forward pass between them. Returns what all three gave."""
        first, between = self.forward_backward(samples[:2], policy_gradient), self.forward(samples[:1])
        return first + self.forward_backward(samples[2:], policy_gradient), between

    def accumulated_gradients(self, samples, divisor=None):
        self.accumulate(samples)
        return self.models["policy"].gradients(divisor)

    def fail(self, samples, culprit):
        """A call whose loss raises on one of the samples."""
        marked = [replace(each, data={"fails": i == culprit}) for i, each in enumerate(samples)]
        with pytest.raises(syncline.RunError, match="the loss failed with ValueError: planted"):
            self.forward_backward(marked, policy_gradient)

    def step(self, samples, rate):
        self.forward_backward(samples, policy_gradient)
        return self.optim_step(learning_rate=rate)


def start(folder, overrides="", publish=True):
    overrides = overrides.split() if isinstance(overrides, str) else overrides
    inputs = read_model(load_config({"model": str(folder), "device": "cpu"}, overrides, runs_algorithm=False))
    ranks = Ranks.open(inputs, starting_weights(inputs))
    if publish:
        ranks.sync(0)
    return ranks


def trainer_keys(text):
    """Overrides from the trainer's keys without their sections. One rank samples, which is enough to test a sync."""
    sections = dict.fromkeys(["stage", "reduce_avg", "group_size"], "sharding.")
    sections |= dict.fromkeys(["schedule", "num_micro_batches", "num_slots", "chunks"], "pipeline.")
    keys = [f"trainer.{sections.get(pair.split('=')[0], '')}{pair}" for pair in text.split()]
    return " ".join([*keys, "rollout.dp=1"])


def depth(layout):
    """Every layer costs its own collectives, so only a pipeline gets more than two."""
    return {} if "pp=" in layout else {"num_hidden_layers": 2}


def assert_shards_match(by_rank, expected, tolerance=1e-4):
    """Every shard of every rank is right, and together they cover every tensor."""
    covered = {name: torch.zeros_like(tensor, dtype=torch.bool) for name, tensor in expected.items()}
    for shards in by_rank:
        for shard in shards:
            name, index = shard.spec.name, tuple(map(slice, *shard.spec.box))
            assert (shard.tensor - expected[name][index]).norm() <= tolerance * expected[name].norm(), name
            covered[name][index] = True
    assert all(mask.all() for mask in covered.values())
