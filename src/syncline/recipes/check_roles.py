"""For `syncline check`: what each model beside the policy gives on a layout, started by itself."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from syncline.checkpoint.source import Source
from syncline.cluster.start import open_cluster
from syncline.config.trainer import TrainerConfig
from syncline.models.decoder import first_layers
from syncline.runtime.fresh import fresh_tensors
from syncline.runtime.loading import load_weights, model_weights
from syncline.runtime.model import Model, preloaded_modules
from syncline.runtime.worker import Worker
from syncline.samples import TokenSequence
from syncline.shards.box import Box, Shard, ShardSpec
from syncline.topology.roles import Role, make_role
from syncline.topology.topology import Setup


def shortened(setup: Setup, role: Role, layers: int | None) -> Role:
    if layers is None or layers >= role.spec.config.num_hidden_layers:
        return role
    own = None if role.trainer == setup.config.trainer else role.trainer
    spec = first_layers(role.spec, layers)
    return make_role(role.key, spec, own, role.optimizer, setup.config)


def in_one_process(role: Role) -> Role:
    return replace(role, trainer=TrainerConfig())


def lively_weights(setup: Setup, role: Role) -> Source:
    """A new head is not zero here, as it is in a run: no gradient would get past it."""
    source = model_weights(role.spec)
    return replace(source, tensors={**fresh_tensors(role.spec, setup.config.seed), **source.tensors})


def try_role(
    setup: Setup, role: Role, weights: Source, examples: Sequence[TokenSequence]
) -> list[list[Shard]]:
    """Every rank's shards of a trained model's gradient, or a frozen model's outputs as one tensor."""
    setup, ranks = replace(setup, roles={"tried": role}, classifiers={}), role.layout.ranks
    size = role.spec.config.vocab_size  # a reward model's may be smaller than the policy's
    examples = [
        TokenSequence([t % size for t in e.prompt_ids], [t % size for t in e.completion_ids])
        for e in examples
    ]
    with open_cluster(setup.config.cluster, setup.device_type, ranks) as cluster:
        factory = partial(Worker, setup, samples=False)
        workers = cluster.start(factory, range(ranks), preloaded_modules(setup), role.layout.tp)
        load_weights(workers, "tried", [weights])
        model = Model(workers, setup, "tried")
        if role.optimizer is not None:
            return model.gradients(examples, 1.0, _distance_from_one, len(examples))
        outputs = torch.tensor([value for row in model.logprobs(examples, 1.0) for value in row])
    shape = tuple(outputs.shape)
    return [[Shard(ShardSpec("its outputs", shape, Box.whole(shape)), outputs)]]


def _distance_from_one(outputs: Tensor, examples: Sequence[TokenSequence]) -> Tensor:
    return (outputs - 1).square().sum()
