"""Boxes in tensors, and the shards that holders of weights describe themselves with."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Box(NamedTuple):
    """The elements from `start` up to but not including `stop`, in whole-tensor coordinates."""

    start: tuple[int, ...]
    stop: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in zip(self.start, self.stop, strict=True))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def intersect(self, other: Box) -> Box | None:
        """The common part, or None if it is empty."""
        start, stop = tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop))
        return Box(start, stop) if all(a < b for a, b in zip(start, stop, strict=True)) else None

    def along(self, dim: int, span: range) -> Box:
        """This box with dimension `dim` replaced by `span`."""
        return Box(
            (*self.start[:dim], span.start, *self.start[dim + 1 :]),
            (*self.stop[:dim], span.stop, *self.stop[dim + 1 :]),
        )

    def within(self, outer: Box) -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(slice(a - o, b - o) for a, b, o in zip(self.start, self.stop, outer.start, strict=True))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{a}:{b}" for a, b in zip(self.start, self.stop, strict=True)) + "]"


class ShardSpec(NamedTuple):
    """Which part of which tensor a holder has."""

    name: str  # the Hugging Face name; a tied head goes by the name of the embedding
    shape: tuple[int, ...]  # of the whole tensor
    box: Box

    @classmethod
    def whole(cls, name: str, shape: tuple[int, ...]) -> ShardSpec:
        return cls(name, shape, Box.whole(shape))


@dataclass(frozen=True)
class Shard:
    """A spec with a view of the live storage behind it, which need not be contiguous."""

    spec: ShardSpec
    tensor: Tensor

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> Shard:
        return cls(ShardSpec.whole(name, tuple(tensor.shape)), tensor)

    def view(self, box: Box) -> Tensor:
        return self.tensor[box.within(self.spec.box)]

    def narrow(self, box: Box) -> Shard:
        return Shard(self.spec._replace(box=box), self.view(box))


def split_evenly(total: int, parts: int, index: int) -> range:
    """Part `index` of `total` items. Sizes differ by at most one, and the larger parts come first."""
    size, extra = divmod(total, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))


def dtype_name(dtype: object) -> str:
    """A torch dtype as configs and manifests spell it."""
    return str(dtype).removeprefix("torch.")
