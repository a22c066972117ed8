"""Ranks arranged on named axes."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from syncline import peers
from syncline.shards.box import split_evenly

# Outermost first: neighbouring ranks share a host, and tp talks the most.
AXES = ("pp", "replicate", "shard", "tp")
# The same ranks as experts see them: ep takes its ranks out of the data-parallel ones.
EXPERT_AXES = ("pp", "expert_replicate", "expert_shard", "ep", "tp")
# And as tokens see them: a micro-batch goes to one dp index, whose cp ranks share it out.
TOKEN_AXES = ("pp", "dp", "cp", "tp")


@dataclass(frozen=True)
class Layout:
    """How many ranks lie along each axis. The dp * cp ranks are `replicate` copies of a `shard` group."""

    pp: int = 1
    replicate: int = 1
    shard: int = 1
    tp: int = 1
    ep: int = 1  # divides `replicas`
    cp: int = 1  # and so does this

    @property
    def expert_shard(self) -> int:
        """ep has spread the experts already, so only what it leaves of a `shard` group cuts them further."""
        return self.shard // math.gcd(self.shard, self.ep)

    @property
    def expert_replicate(self) -> int:
        return self.replicas // self.ep // self.expert_shard

    @property
    def replicas(self) -> int:
        """The ranks that compute with the same weights, each on tokens of its own."""
        return self.replicate * self.shard

    @property
    def dp(self) -> int:
        return self.replicas // self.cp

    @property
    def ranks(self) -> int:
        return self.pp * self.replicas * self.tp

    def dp_index(self, rank: int) -> int:
        return rank // (self.cp * self.tp) % self.dp

    def lines(self, *axes: str) -> list[tuple[int, ...]]:
        """The sets of ranks that differ only along `axes`."""
        order = next(each for each in (AXES, EXPERT_AXES, TOKEN_AXES) if set(axes) <= set(each))
        grid = np.arange(self.ranks).reshape([getattr(self, axis) for axis in order])
        grid = np.moveaxis(grid, [order.index(axis) for axis in axes], range(-len(axes), 0))
        size = int(np.prod(grid.shape[-len(axes) :]))
        return [tuple(line) for line in grid.reshape(-1, size).tolist()]

    def __str__(self) -> str:
        rarer = "".join(f" {axis}={size}" for axis in ("cp", "ep") if (size := getattr(self, axis)) > 1)
        return f"dp={self.dp} tp={self.tp} pp={self.pp}{rarer}"


@dataclass(frozen=True)
class Axis:
    """One rank's line through the mesh. Every rank on the line must call its collectives."""

    ranks: tuple[int, ...] = (0,)
    index: int = 0
    group: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def is_last(self) -> bool:
        return self.index == self.size - 1

    def share(self, total: int) -> range:
        return split_evenly(total, self.size, self.index)

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """The reduced tensor. A contiguous `tensor` is reduced in place."""
        if self.size > 1:
            tensor = tensor.contiguous()  # gloo would write over a view's neighbours
            dist.all_reduce(tensor, op, group=self.group)
        return tensor


@dataclass(frozen=True)
class Mesh:
    pp: Axis = Axis()
    replicate: Axis = Axis()
    shard: Axis = Axis()
    tp: Axis = Axis()
    model: Axis = Axis()  # pp and tp together: the ranks that work on the same samples
    ends: Axis = Axis()  # the first and last pp rank, on those two; they share tied embeddings
    everyone: Axis = Axis()
    ep: Axis = Axis()
    expert_replicate: Axis = Axis()
    expert_shard: Axis = Axis()
    cp: Axis = Axis()

    @property
    def replicas(self) -> int:
        return self.replicate.size * self.shard.size


def make_mesh(layout: Layout, rank: int, *, connect: bool = True) -> Mesh | None:
    """The mesh as `rank` sees it, or None if the layout doesn't use it.

    With `connect`, every rank of the world must call this, in the layout or not. Without, the axes
    have no process groups, which is enough to work out who holds what.
    """
    groups: dict[tuple[int, ...], Any] = {}
    axes = {}
    for name, line_of in _lines_by_rank(layout).items():
        for line in dict.fromkeys(line_of.values()) if connect else ():
            # FSDP wants a group for its shard axis even where that is a single rank.
            needed = len(line) > 1 or (name in ("shard", "expert_shard") and layout.replicas > 1)
            if needed and line not in groups:
                groups[line] = dist.new_group(list(line))
                if rank in line and dist.get_backend() == dist.Backend.GLOO:
                    peers.check_members(groups[line])
        if own := line_of.get(rank):
            axes[name] = Axis(own, own.index(rank), groups.get(own))
    return Mesh(**axes) if rank < layout.ranks else None


@cache
def _lines_by_rank(layout: Layout) -> dict[str, dict[int, tuple[int, ...]]]:
    """For each axis of a mesh. Kept, since a plan asks for the mesh of every rank."""
    lines = {axis: layout.lines(axis) for axis in (*AXES, *EXPERT_AXES, "cp")}
    lines["model"] = layout.lines("pp", "tp")
    lines["ends"] = [tuple(sorted({line[0], line[-1]})) for line in lines["pp"]]
    lines["everyone"] = layout.lines(*AXES)
    return {name: {rank: line for line in own for rank in line} for name, own in lines.items()}
