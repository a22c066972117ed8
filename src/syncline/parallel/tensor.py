"""Tensor parallelism: the two collectives around a split block, and who gets which attention heads."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from syncline.parallel.mesh import Axis
from syncline.shards.box import split_evenly


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, tp: Axis) -> Tensor:
        ctx.tp = tp
        return hidden

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.tp.all_reduce(grad.clone()), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, tp: Axis) -> Tensor:
        return tp.all_reduce(partial.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def enter_split(hidden: Tensor, tp: Axis) -> Tensor:
    """Marks a tensor that all ranks hold and each uses in part: its gradient is summed over them."""
    return _Enter.apply(hidden, tp) if tp.size > 1 and hidden.requires_grad else hidden


def leave_split(partial: Tensor, tp: Axis) -> Tensor:
    """Sums the ranks' partial results."""
    return _Leave.apply(partial, tp) if tp.size > 1 and partial.requires_grad else tp.all_reduce(partial)


@dataclass(frozen=True)
class HeadSplit:
    """One rank's attention heads. Query heads are shared out evenly; KV heads follow the queries they serve."""

    num_heads: int
    num_kv_heads: int
    ranks: int
    index: int

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads

    @property
    def queries(self) -> range:
        return split_evenly(self.num_heads, self.ranks, self.index)

    @property
    def kv(self) -> range:
        return range(self.queries.start // self.group_size, (self.queries.stop - 1) // self.group_size + 1)

    @property
    def owned_kv(self) -> range:
        """The KV heads that no earlier rank holds."""
        return range(-(-self.queries.start // self.group_size), self.kv.stop)

    @cached_property
    def shared_kv(self) -> list[int]:
        """The KV heads that several ranks hold. The same list on every rank."""
        starts = (split_evenly(self.num_heads, self.ranks, index).start for index in range(self.ranks))
        return sorted({start // self.group_size for start in starts if start % self.group_size})

    @property
    def kernel_group(self) -> int:
        """How many queries an attention kernel sees for each KV head."""
        return len(self.evened[0] if self.evened else self.queries) // len(self.kv)

    @cached_property
    def evened(self) -> tuple[list[int], list[int]] | None:
        """Attention kernels want as many queries for each KV head. Where this rank's differ, gives an
        index that repeats query heads to even them out, and the index that undoes it."""
        served = [
            [local for local, head in enumerate(self.queries) if head // self.group_size == kv]
            for kv in self.kv
        ]
        width = max(map(len, served))
        if all(len(heads) == width for heads in served):
            return None
        spread = [head for heads in served for head in heads + heads[-1:] * (width - len(heads))]
        return spread, [spread.index(head) for head in range(len(self.queries))]
