"""Training state as whole tensors, and the ways that layouts cut it up."""

import os

import torch

from syncline.checkpoint.store import CheckpointStore
from syncline.checkpoint.writer import ShardWriter
from syncline.config.checkpoint import CheckpointConfig
from syncline.shards.box import Box, Shard, ShardSpec, split_evenly

SHAPES = {
    "embed.weight": (23, 6),
    "layers.0.q.weight": (9, 6),
    "layers.0.o.weight": (6, 9),
    "layers.0.norm.weight": (6,),
    "layers.1.experts.weight": (2, 5, 7),
    "layers.1.o.weight": (6, 9),
    "score.weight": (1, 6),
}
MODEL_FILES = {"config.json": b'{"model_type": "tiny"}', "tokenizer.json": b"{}"}


def make_state(seed=0, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    state = {}
    for name, shape in shapes.items():
        state[name] = torch.randn(shape, generator=generator)
        state[f"{name}@exp_avg"] = torch.randn(shape, generator=generator) * 1e-3
        state[f"{name}@exp_avg_sq"] = torch.rand(shape, generator=generator) * 1e-6
    return state


def weights_of(state):
    return {name: tensor for name, tensor in state.items() if "@" not in name}


def shapes_of(state):
    return {name: tuple(tensor.shape) for name, tensor in state.items()}


def lay_out(state, dp=1, tp=1, pp=1, replicas=1):
    """Each rank's shards, as views of `state`. tp cuts columns and replicates vectors; dp cuts rows."""
    weights = list(weights_of(state))
    ranks = []
    for _, stage, row, column in torch.cartesian_prod(*map(torch.arange, (replicas, pp, dp, tp))).tolist():
        shards = []
        for name, tensor in state.items():
            if weights.index(name.partition("@")[0]) % pp == stage:
                shape = tuple(tensor.shape)
                box = Box.whole(shape)
                if len(shape) > 0:
                    box = box.along(0, split_evenly(shape[0], dp, row))
                if len(shape) > 1:
                    box = box.along(1, split_evenly(shape[1], tp, column))
                shards.append(Shard(ShardSpec(name, shape, box), tensor[box.within(Box.whole(shape))]))
        ranks.append(shards)
    return ranks


def load(source, **layout):
    state = {name: torch.full(shape, torch.nan) for name, shape in source.shapes.items()}
    for shards in lay_out(state, **layout):
        source.read_into(shards)
    return state


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Run:
    """A store and its ranks' writers, all in this process."""

    def __init__(self, folder, layout=None, model_files=MODEL_FILES, timeout_s=60, **config):
        self.store = CheckpointStore(folder, CheckpointConfig(**config), model_files, timeout_s)
        self.layout = layout or {}
        self.writers = [ShardWriter() for _ in lay_out({}, **self.layout)]

    def start(self, step, state, metrics=None, silent=(), **run_state):
        ranks = lay_out(state, **self.layout)
        held = [writer.prepare(shards) for writer, shards in zip(self.writers, ranks, strict=True)]
        jobs = self.store.begin({"step": step, "optimizer_steps": step, **run_state}, held, metrics)
        for writer, job, shards in zip(self.writers, jobs, ranks, strict=True):
            if job.rank not in silent:
                writer.save(job, shards)

    def save(self, step, state, metrics=None, **run_state):
        self.start(step, state, metrics, **run_state)
        self.store.wait()
        return self.store.folder / f"step-{step:06}"

    def names(self):
        return sorted(path.name for path in self.store.folder.iterdir())


def flip(path, index, mask=1):
    with path.open("r+b") as file:  # in place, as ext4 flushes a file that was truncated and written again
        file.seek(index, os.SEEK_END if index < 0 else os.SEEK_SET)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ mask]))
