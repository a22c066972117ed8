"""A tensor that is put together from boxes of others, as a layer's stacked experts are from each one's matrices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from syncline.shards.box import Box

if TYPE_CHECKING:
    from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]


class Part(NamedTuple):
    """`box` of one tensor has the values of `source_box` of the tensor named `source`."""

    box: Box
    source: str
    source_box: Box
    axes: tuple[int | None, ...]  # the source's dimension along each of ours. Any other is 1 wide

    def clip(self, box: Box) -> Part | None:
        """What of it lies in `box`."""
        if (common := self.box.intersect(box)) is None:
            return None
        source_box = self.source_box
        for axis, span in zip(self.axes, common.within(self.box), strict=True):
            if axis is not None:
                first = self.source_box.start[axis]
                source_box = source_box.along(axis, range(first + span.start, first + span.stop))
        return self._replace(box=common, source_box=source_box)

    def reverse(self, name: str) -> Part:
        """The same values as a part of the source. `name` is our tensor's."""
        dims = range(len(self.source_box.start))
        axes = tuple(self.axes.index(dim) if dim in self.axes else None for dim in dims)
        return Part(self.source_box, name, self.box, axes)

    def as_source(self, values: Tensor) -> Tensor:
        """A view, in the shape of `source_box`, of `values` in the shape of `box`."""
        strides = dict(zip(self.axes, values.stride(), strict=True))
        shape = self.source_box.shape
        return values.as_strided(shape, [strides.get(dim, 1) for dim in range(len(shape))])


class Assembly(NamedTuple):
    shape: tuple[int, ...]
    parts: list[Part]

    @classmethod
    def copy_of(cls, source: str, shape: tuple[int, ...]) -> Assembly:
        whole = Box.whole(shape)
        return cls(shape, [Part(whole, source, whole, tuple(range(len(shape))))])

    def clip(self, box: Box) -> list[Part]:
        return [clipped for part in self.parts if (clipped := part.clip(box))]


def reverse(assemblies: Mapping[str, Assembly], shapes: Shapes) -> dict[str, Assembly]:
    """Their sources, which have `shapes`, as put together from them."""
    parts = defaultdict(list)
    for name, assembly in assemblies.items():
        for part in assembly.parts:
            parts[part.source].append(part.reverse(name))
    return {source: Assembly(shapes[source], own) for source, own in parts.items()}


def compose(outer: Mapping[str, Assembly], inner: Mapping[str, Assembly]) -> dict[str, Assembly]:
    """`outer`, whose sources are `inner`, as put together from the sources of those."""
    by_box = {(name, part.box): part for name, assembly in inner.items() for part in assembly.parts}

    def resolve(part: Part) -> list[Part]:
        same = by_box.get((part.source, part.source_box))  # which spares a search through every expert
        back = part.reverse("")
        return [
            Part(
                ours.source_box,
                found.source,
                found.source_box,
                tuple(None if axis is None else found.axes[axis] for axis in part.axes),
            )
            for found in ([same] if same else inner[part.source].clip(part.source_box))
            if (ours := back.clip(found.box))
        ]

    return {
        name: Assembly(assembly.shape, [each for part in assembly.parts for each in resolve(part)])
        for name, assembly in outer.items()
    }
