"""How many of a model's parameters a rank has, by the code that cuts the real ones."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch

from syncline.models.decoder import Decoder
from syncline.models.layers.placement import Placement
from syncline.models.paths import outline
from syncline.models.sizes import layer_kinds
from syncline.models.spec import ModelSpec
from syncline.models.stages import split_layers
from syncline.models.tower_sizes import TowerSize, tower_size
from syncline.parallel.mesh import Axis, Layout, Mesh, make_mesh
from syncline.shards.box import Box
from syncline.trainer.memory import token_size
from syncline.trainer.sharding import kept_rows

TEMPORARIES = 0.7  # of one layer's forward or backward pass, as a share of what it keeps
_KEPT = 16
_known: dict[int, "Footprint"] = {}  # by the id of the spec that each holds


@dataclass(frozen=True)
class Unit:
    """The parameters on a rank of one layer, or of all that lies outside the layers."""

    copies: int  # layers of a kind are cut alike, so one stands for all
    whole: int  # that the rank computes with
    trained: int  # of those
    kept: int  # between steps
    kept_trained: int
    local: int  # experts that no other rank has, which FSDP leaves alone
    local_trained: int
    largest: int  # of the tensors that it keeps


@dataclass(frozen=True)
class Holding:
    ends: Unit
    layers: list[Unit]

    def total(self, field: str) -> int:
        return sum(unit.copies * getattr(unit, field) for unit in (self.ends, *self.layers))


class Footprint:
    """Of a model on the tuned path."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.token_size = spec, cache(partial(token_size, spec))
        self.stages, self._trains = cache(partial(split_layers, spec)), cache(spec.trains)
        self._slice, self._units = cache(self._make_slice), cache(self._make_units)
        self._firsts = [] if spec.general else layer_kinds(spec.config)

    @cached_property
    def tower(self) -> TowerSize | None:
        """What trains of it is among the parameters outside the layers."""
        return None if self.spec.why_blind else tower_size(self.spec)

    @property
    def parameters(self) -> int:
        return self.holding(Layout(), 1, 0).total("whole")

    def holding(self, layout: Layout, chunks: int, rank: int) -> Holding:
        mesh = _mesh(layout, rank)
        units = self._units(_cut_by(mesh), layout.ep == layout.replicas > 1)
        copies = self._copies(mesh, chunks)
        ends, *layers = (Unit(count, *units.get(layer, (0,) * 7)) for layer, count in copies.items())
        return Holding(ends, layers)

    def synced_in_place(self, layout: Layout, chunks: int, rank: int, sampler: Layout) -> int:
        """Of what trains, how much a rank that trains and samples copies from itself."""
        source, target = _mesh(layout, rank), _mesh(sampler, rank)
        wanted: dict[str, list[Box]] = {}
        for _, places in self._places(target):
            for place in places:
                wanted.setdefault(place.spec.name, []).append(place.spec.box)
        copies = self._copies(source, chunks, also_on=target)
        return sum(
            copies[layer] * both.numel
            for layer, places in self._places(source)
            for place, _ in kept_rows(places, source)
            if self._trains(place.spec.name) and (given := place.owned.intersect(place.spec.box))
            for box in wanted.get(place.spec.name, ())
            if (both := given.intersect(box))
        )

    def _make_units(self, mesh: Mesh, has_local_experts: bool) -> dict[int | None, tuple[int, ...]]:
        units: dict[int | None, tuple[int, ...]] = {}
        for layer, places in self._places(mesh):
            whole = sum(place.spec.box.numel for place in places)
            kept = [place.spec.box.numel for place, _ in kept_rows(places, mesh)]
            trains = self._trains(places[0].spec.name)
            local = whole * (has_local_experts and places[0].is_expert)
            own = (each * factor for each in (whole, sum(kept), local) for factor in (1, trains))
            *sums, largest = units.get(layer, (0,) * 7)
            units[layer] = *(a + b for a, b in zip(sums, own, strict=True)), max([largest, *kept])
        return units

    def _copies(self, mesh: Mesh, chunks: int, also_on: Mesh | None = None) -> Counter[int | None]:
        """The ends, under None, and then how many layers of each kind the rank has."""
        own = {i for span in self.stages(mesh.pp.size * chunks)[mesh.pp.index :: mesh.pp.size] for i in span}
        if also_on is not None:
            own &= set(self.stages(also_on.pp.size)[also_on.pp.index])
        return Counter([None, *(self._firsts[index] for index in own)])

    def _places(self, mesh: Mesh) -> Iterator[tuple[int | None, list[Placement]]]:
        """Each parameter's, with its layer."""
        cut = _cut_by(mesh)
        for path, places in self._slice(cut.pp, cut.tp, cut.ep).placements.items():
            yield int(path.split(".")[2]) if ".layers." in path else None, places

    def _make_slice(self, pp: Axis, tp: Axis, ep: Axis) -> Decoder:
        """A stage's ends and a layer of each kind."""
        return Decoder(self.spec, Mesh(pp=pp, tp=tp, ep=ep), torch.float32, layers=set(self._firsts))


class GeneralFootprint(Footprint):
    """Of a model on the general path, which every rank computes with whole."""

    def _copies(self, mesh: Mesh, chunks: int, also_on: Mesh | None = None) -> Counter[int | None]:
        return Counter([None, *range(len(outline(self.spec).units))])

    def _places(self, mesh: Mesh) -> Iterator[tuple[int | None, list[Placement]]]:
        decoder = outline(self.spec)
        units = {each: index for index, unit in enumerate(decoder.units) for each in unit.parameters()}
        return ((units.get(each), decoder.placements[path]) for path, each in decoder.named_parameters())


def footprint(spec: ModelSpec) -> Footprint:
    """Kept, since a search for a layout asks about the same slices again and again."""
    if id(spec) not in _known:
        if len(_known) >= _KEPT:
            _known.clear()
        _known[id(spec)] = (GeneralFootprint if spec.general else Footprint)(spec)
    return _known[id(spec)]


def _mesh(layout: Layout, rank: int) -> Mesh:
    mesh = make_mesh(layout, rank, connect=False)
    assert mesh is not None
    return mesh


def _cut_by(mesh: Mesh) -> Mesh:
    """Only what decides a rank's part of a layer and of the ends, so that ranks with equal parts have equal meshes."""
    is_first, axes = mesh.pp.index == 0, ("tp", "ep", "shard", "expert_shard")
    plain = {name: Axis(tuple(range((axis := getattr(mesh, name)).size)), axis.index) for name in axes}
    return Mesh(pp=Axis(tuple(range(3 - is_first - mesh.pp.is_last)), int(not is_first)), **plain)
