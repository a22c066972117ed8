"""Where a rank's parameters lie among the tensors of the model's files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from syncline.parallel.mesh import Axis
from syncline.shards.box import Box, ShardSpec


@dataclass(frozen=True)
class Placement:
    """A run of a parameter's rows. Most parameters are one run; fused projections and experts are more."""

    spec: ShardSpec
    owned: Box  # the part that this rank answers for; over pp and tp, each element has one owner
    partial_gradient: bool = False  # each tp rank sees only its own heads' share of the gradient
    is_expert: bool = False  # only one rank of an ep group has it


def replicated(name: str, parameter: Tensor, tp: Axis, partial_gradient: bool = False) -> Placement:
    box = Box.whole(tuple(parameter.shape))
    owned = box if tp.index == 0 else box.along(0, range(0))
    return Placement(ShardSpec(name, box.stop, box), owned, partial_gradient)


def sliced(name: str, shape: tuple[int, ...], dim: int, held: range, owned: range) -> Placement:
    whole = Box.whole(shape)
    return Placement(ShardSpec(name, shape, whole.along(dim, held)), whole.along(dim, owned))


def parameter_shape(placements: Sequence[Placement]) -> tuple[int, ...]:
    return (sum(place.spec.box.shape[0] for place in placements), *placements[0].spec.box.shape[1:])


def in_rows(placements: Sequence[Placement], rows: range) -> Iterator[tuple[Placement, slice]]:
    """What of a parameter's placements lies in `rows` of it, and where among those rows."""
    offset = 0
    for place in placements:
        box = place.spec.box
        start, stop = max(offset, rows.start), min(offset + box.shape[0], rows.stop)
        if start < stop:
            shift = box.start[0] - offset
            spec = place.spec._replace(box=box.along(0, range(start + shift, stop + shift)))
            yield replace(place, spec=spec), slice(start - rows.start, stop - rows.start)
        offset += box.shape[0]
