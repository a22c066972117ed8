"""Who sends what to whom. Weight sync, loading, saving and export are this plan on different transports."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

from syncline.errors import RunError
from syncline.shards.box import Box, ShardSpec


class PlanError(RunError):
    """The sources can't fill the targets."""


class Slot(NamedTuple):
    holder: int  # a rank or a file: its index in the list given to `plan`
    shard: int  # index in that holder's list of shards


class Move(NamedTuple):
    source: Slot
    target: Slot
    box: Box  # in whole-tensor coordinates


Holders = Sequence[Sequence[ShardSpec]]


def plan(sources: Holders, targets: Holders, *, same_holders: bool = False) -> list[Move]:
    """Moves that write every element of every target exactly once. Equal arguments give an equal plan.

    Sources with the same box are replicas, and the one that has sent least so far is used. With
    `same_holders`, source i and target i are one process, which takes from itself whatever it has.
    Sources that overlap without being equal, and gaps that a target needs, raise `PlanError`.
    """
    shapes, replicas = _index(sources)
    pieces_of: dict[tuple[tuple[Box, ...], Box], list[tuple[Box, Box]]] = {}  # layers repeat their geometry
    sent: Counter[int] = Counter()
    moves = []
    for holder, specs in enumerate(targets):
        for index, spec in enumerate(specs):
            _check_bounds(spec)
            if not spec.box.numel:
                continue
            if spec.name not in shapes:
                raise PlanError(f"{spec.name}: no source holds this tensor.")
            if shapes[spec.name] != spec.shape:
                raise PlanError(
                    f"{spec.name}: the source has shape {shapes[spec.name]}, the target {spec.shape}."
                )
            owners = replicas[spec.name]
            geometry = (tuple(owners), spec.box)
            if geometry not in pieces_of:
                pieces_of[geometry] = _cover(spec, geometry[0])
            for source_box, piece in pieces_of[geometry]:
                slots = owners[source_box]
                source = slots.get(holder) if same_holders else None
                if source is None:
                    source = slots[min(slots, key=sent.__getitem__)]
                    sent[source.holder] += piece.numel
                moves.append(Move(source, Slot(holder, index), piece))
    return moves


def _index(sources: Holders) -> tuple[dict[str, tuple[int, ...]], dict[str, dict[Box, dict[int, Slot]]]]:
    """Each tensor's shape, and the holders of each of its boxes."""
    shapes: dict[str, tuple[int, ...]] = {}
    replicas: dict[str, dict[Box, dict[int, Slot]]] = defaultdict(dict)
    for holder, specs in enumerate(sources):
        for index, spec in enumerate(specs):
            _check_bounds(spec)
            if shapes.setdefault(spec.name, spec.shape) != spec.shape:
                raise PlanError(
                    f"{spec.name}: sources disagree on its shape: {shapes[spec.name]}, {spec.shape}."
                )
            if spec.box.numel:
                replicas[spec.name].setdefault(spec.box, {})[holder] = Slot(holder, index)
    for boxes, name in {tuple(owners): name for name, owners in replicas.items()}.items():
        _check_disjoint(name, boxes)
    return shapes, replicas


def _check_bounds(spec: ShardSpec) -> None:
    start, stop = spec.box
    if not len(start) == len(stop) == len(spec.shape) or not all(
        0 <= a <= b <= size for a, b, size in zip(start, stop, spec.shape, strict=True)
    ):
        raise PlanError(f"{spec.name}: the box from {start} to {stop} is not inside its shape {spec.shape}.")


def _check_disjoint(name: str, boxes: Sequence[Box]) -> None:
    ordered = sorted(boxes)
    for index, box in enumerate(ordered):
        for other in ordered[index + 1 :]:
            if other.start[0] >= box.stop[0]:
                break
            if box.intersect(other):
                raise PlanError(f"{name}: the sources {box} and {other} overlap without being replicas.")


def _cover(spec: ShardSpec, boxes: Sequence[Box]) -> list[tuple[Box, Box]]:
    """Each source box that meets the target, with the common part. The boxes are disjoint."""
    pieces = [(box, piece) for box in boxes if (piece := box.intersect(spec.box)) is not None]
    missing = spec.box.numel - sum(piece.numel for _, piece in pieces)
    if missing:
        raise PlanError(f"{spec.name}: no source holds {missing} of the elements in {spec.box}.")
    return pieces


def cut(box: Box, max_numel: int) -> list[Box]:
    """`box` as pieces of at most `max_numel` elements, cut along the leading dimensions first."""
    edges = []
    inner = box.numel
    if inner <= max_numel:
        return [box]
    for start, stop in zip(box.start, box.stop, strict=True):
        inner //= stop - start
        edges.append(list(pairwise([*range(start, stop, max(1, max_numel // inner)), stop])))
    return [Box(tuple(a for a, _ in spans), tuple(b for _, b in spans)) for spans in product(*edges)]
