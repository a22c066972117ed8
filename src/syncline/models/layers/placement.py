"""Where a rank's parameters lie among the tensors of the model's files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from operator import itemgetter

from torch import Tensor

from syncline.parallel.mesh import Axis
from syncline.shards.box import Box, ShardSpec

View = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Placement:
    """A run of a parameter's rows. Most parameters are one run; fused projections and experts are more."""

    spec: ShardSpec
    owned: Box  # the part that this rank answers for; over pp and tp, each element has one owner
    partial_gradient: bool = False  # each tp rank sees only its own heads' share of the gradient
    is_expert: bool = False  # only one rank of an ep group has it
    is_stack: bool = False  # its box is [experts, rows, columns], and the parameter has those end to end


def replicated(name: str, parameter: Tensor, tp: Axis, partial_gradient: bool = False) -> Placement:
    box = Box.whole(tuple(parameter.shape))
    owned = box if tp.index == 0 else box.along(0, range(0))
    return Placement(ShardSpec(name, box.stop, box), owned, partial_gradient)


def sliced(name: str, shape: tuple[int, ...], dim: int, held: range, owned: range) -> Placement:
    whole = Box.whole(shape)
    return Placement(ShardSpec(name, shape, whole.along(dim, held)), whole.along(dim, owned))


def parameter_shape(placements: Sequence[Placement]) -> tuple[int, ...]:
    shape = placements[0].spec.box.shape
    if placements[0].is_stack:
        return shape[0] * shape[1], *shape[2:]
    return (sum(place.spec.box.shape[0] for place in placements), *shape[1:])


def in_rows(placements: Sequence[Placement], rows: range) -> Iterator[tuple[Placement, View]]:
    """What of a parameter's placements lies in `rows` of it, and how to find that in a tensor of those rows."""
    if placements[0].is_stack:
        yield from _stack_in_rows(placements[0], rows)
        return
    offset = 0
    for place in placements:
        box = place.spec.box
        start, stop = max(offset, rows.start), min(offset + box.shape[0], rows.stop)
        if start < stop:
            shift = box.start[0] - offset
            spec = place.spec._replace(box=box.along(0, range(start + shift, stop + shift)))
            yield replace(place, spec=spec), itemgetter(slice(start - rows.start, stop - rows.start))
        offset += box.shape[0]


def _stack_in_rows(place: Placement, rows: range) -> Iterator[tuple[Placement, View]]:
    """At most three boxes: the end of one expert, whole experts, and the start of another."""
    box, size = place.spec.box, place.spec.box.shape[1]
    first = min(rows.stop, rows.start + -rows.start % size)
    for start, stop in pairwise([rows.start, first, max(first, rows.stop - rows.stop % size), rows.stop]):
        if start < stop:
            count = max(1, (stop - start) // size)
            expert, row = box.start[0] + start // size, box.start[1] + start % size
            part = box.along(0, range(expert, expert + count)).along(
                1, range(row, row + (stop - start) // count)
            )
            view = partial(_stacked, slice(start - rows.start, stop - rows.start), count)
            yield replace(place, spec=place.spec._replace(box=part)), view


def _stacked(rows: slice, count: int, tensor: Tensor) -> Tensor:
    return tensor[rows].unflatten(0, (count, -1))
