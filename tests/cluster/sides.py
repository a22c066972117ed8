"""A trainer's and a sampler's worker that do nothing but sync, for tests on either back end."""

import os
import time
from contextlib import suppress

import psutil
import torch
import torch.distributed as dist

from syncline.cluster.group import call_together
from syncline.parallel.bridge import Bridge, BridgeBroken
from syncline.shards.box import Box, Shard, ShardSpec, split_evenly
from syncline.sync.weights import WeightSync

SHAPE = (600, 500)


def weights(version):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(version))


class Side:
    """The trainer splits the rows and the sampler the columns. `fault` maps a moment to what rank 0 does then."""

    def __init__(self, trains, rank):
        self.trains, self.rank, self.fault, self.bridge = trains, rank, {}, None
        dim = 0 if trains else 1
        box = Box.whole(SHAPE).along(dim, split_evenly(SHAPE[dim], rank.world_size, rank.index))
        self.index = box.within(Box.whole(SHAPE))
        self.shard = Shard(ShardSpec("w", SHAPE, box), torch.full(box.shape, torch.nan))
        self.lists = ([self.shard], []) if trains else ([], [self.shard])

    def arm(self, moment, action):
        self.fault = {moment: action} if self.rank.index == 0 else {}

    def reach(self, moment):
        self.fault.pop(moment, lambda: None)()

    def connect(self, meeting, first, size):
        if self.bridge is not None:
            self.bridge.close()
        try:
            self.reach("arriving")
            bridge = self.bridge = Bridge(meeting, first + self.rank.index, size, self.rank.device)
            self.reach("planning")
            options = {"dtype": torch.float32, "bucket_bytes": 2**16, "validate": True}
            self.sync = WeightSync(*self.lists, device=self.rank.device, bridge=bridge, **options)
        except BridgeBroken:
            return self.give_up()
        wait, reduce = bridge.wait, bridge.all_reduce
        bridge.wait = lambda works: (wait(works), self.reach("moving"))
        bridge.all_reduce = lambda table: (self.reach("validating"), reduce(table))
        return True

    def publish(self, version):
        """Whether this rank now holds that version."""
        if self.trains:
            self.shard.tensor.copy_(weights(version)[self.index])
        try:
            self.sync.run(*self.lists)
        except BridgeBroken:
            return self.give_up()
        return torch.equal(self.shard.tensor, weights(version)[self.index])

    def give_up(self):
        if not self.trains:
            raise
        return False


def trainer_side(rank):
    return Side(True, rank)


def sampler_side(rank):
    return Side(False, rank)


def connect(cluster, trainer, sampler):
    meeting, size = cluster.rendezvous(trainer), trainer.size + sampler.size
    return call_together(
        (trainer, Side.connect, (meeting, 0, size)), (sampler, Side.connect, (meeting, trainer.size, size))
    )


def publish(trainer, sampler, version):
    results = call_together((trainer, Side.publish, (version,)), (sampler, Side.publish, (version,)))
    return results == [[True] * trainer.size, [True] * sampler.size]


def sum_of_ranks(worker):
    total = torch.tensor(worker.rank.index + 1)
    dist.all_reduce(total)
    return int(total)


def processes(group):
    return [psutil.Process(pid) for pid in group.call(lambda _: os.getpid())]


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def survivors(family, patience_s=60):
    deadline = time.monotonic() + patience_s
    while any(map(alive, family)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(filter(alive, family))
