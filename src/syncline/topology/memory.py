"""The bytes of weights, gradients and moments on each rank, from the models' configs alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial

from syncline.models.decoder import Decoder
from syncline.models.paths import outline
from syncline.models.sizes import layer_kinds
from syncline.models.spec import ModelSpec
from syncline.models.stages import split_layers
from syncline.parallel.mesh import Axis, Layout, Mesh, make_mesh
from syncline.pipeline.schedules import resolve_chunks
from syncline.shards.box import Box
from syncline.topology.topology import Role, SamplerRole, Topology
from syncline.trainer.optimizer import MOMENTS
from syncline.trainer.sharding import kept_rows, sharding_stage


@dataclass(frozen=True)
class RankPlan:
    """Bytes on one rank."""

    trainer_state: int = 0  # between steps: master weights, optimizer moments, frozen models' weights
    step_buffers: int = 0  # during a step: gradients and gathered weights
    activations: int = 0
    sampler_weights: int = 0
    sync_received: int = 0

    @property
    def peak(self) -> int:
        return self.trainer_state + self.step_buffers + self.activations + self.sampler_weights


@dataclass(frozen=True)
class _Holding:
    """A rank's tensors. Layers of a kind are cut alike, so the first stands for all."""

    layers: dict[int, int]  # each layer that the rank has -> the one that stands for it
    boxes: dict[int | None, dict[str, list[Box]]]  # by such a layer (None: outside the layers) and tensor

    def numel_of(self, layer: int | None) -> int:
        return sum(box.numel for boxes in self.boxes.get(layer, {}).values() for box in boxes)

    @property
    def layer_numels(self) -> list[int]:
        numels = {first: self.numel_of(first) for first in set(self.layers.values())}
        return sorted(numels[first] for first in self.layers.values())

    @property
    def numel(self) -> int:
        return sum(self.layer_numels) + self.numel_of(None)

    @property
    def in_flight(self) -> int:
        """The ends, and two layers."""
        return self.numel - sum(self.layer_numels[:-2])

    def trained(self, spec: ModelSpec) -> "_Holding":
        boxes = {
            layer: {name: boxes for name, boxes in tensors.items() if spec.trains(name)}
            for layer, tensors in self.boxes.items()
        }
        return _Holding(self.layers, boxes)

    def common(self, other: "_Holding") -> "_Holding":
        boxes = {
            layer: {
                name: [
                    both
                    for a in ours
                    for b in other.boxes.get(layer, {}).get(name, ())
                    if (both := a.intersect(b))
                ]
                for name, ours in tensors.items()
            }
            for layer, tensors in self.boxes.items()
        }
        return _Holding({i: first for i, first in self.layers.items() if i in other.layers}, boxes)


class Footprint:
    """Of one of the run's models."""

    def __init__(self, role: Role) -> None:
        self.role, self.spec = role, role.spec
        self._slice, self._mesh = cache(self._make_slice), cache(partial(make_mesh, connect=False))
        self._stages = cache(partial(split_layers, self.spec))
        self._chunks = resolve_chunks(role.trainer.pipeline, role.trainer.pp)
        self._firsts = layer_kinds(self.spec.config)

    def _make_slice(self, tp: Axis, ep: Axis, is_first: bool, is_last: bool) -> Decoder:
        """A stage's ends and a layer of each kind, cut by the code that cuts the real ones."""
        pp = Axis(tuple(range(3 - is_first - is_last)), int(not is_first))
        return Decoder(self.spec, Mesh(pp=pp, tp=tp, ep=ep), self.role.dtype, layers=set(self._firsts))

    def holding(
        self, layout: Layout, chunks: int, rank: int, kept: bool = False, owned: bool = False
    ) -> _Holding:
        """What the rank computes with; or what it keeps of that between steps; or what it answers for."""
        mesh = self._mesh(layout, rank)
        assert mesh is not None
        tp, ep = (Axis(tuple(range(axis.size)), axis.index) for axis in (mesh.tp, mesh.ep))
        boxes: dict[int | None, dict[str, list[Box]]] = {}
        for path, places in self._slice(tp, ep, mesh.pp.index == 0, mesh.pp.is_last).placements.items():
            tensors = boxes.setdefault(int(path.split(".")[2]) if ".layers." in path else None, {})
            for place in [place for place, _ in kept_rows(places, mesh)] if kept else places:
                tensors.setdefault(place.spec.name, []).append(place.owned if owned else place.spec.box)
        spans = self._stages(layout.pp * chunks)[mesh.pp.index :: layout.pp]
        return _Holding({i: self._firsts[i] for span in spans for i in span}, boxes)

    @property
    def parameters(self) -> int:
        return self.holding(Layout(), 1, 0).numel

    def training(self, rank: int) -> RankPlan:
        role, layout, dtype, chunks = self.role, self.role.layout, self.role.dtype, self._chunks
        if rank >= layout.ranks:
            return RankPlan()
        whole = self.holding(layout, chunks, rank)
        kept = self.holding(layout, chunks, rank, kept=True)
        if role.optimizer is None:
            return RankPlan(kept.numel * dtype.itemsize, self._gathered(whole))
        moments = 0 if role.optimizer.offload else len(MOMENTS[role.optimizer.name])
        state = 4 * (kept.numel + kept.trained(self.spec).numel * moments)
        return RankPlan(state, self._gradients(whole, kept) + self._gathered(whole))

    def chunk_share(self, rank: int) -> float:
        """The share of the model's layers that one of the rank's pipeline stages has, on average."""
        layers = self.holding(self.role.layout, self._chunks, rank).layers
        return len(layers) / self._chunks / self.spec.config.num_hidden_layers

    def sampling(self, sampler: SamplerRole, rank: int, trainer_ranks: int) -> RankPlan:
        """The policy's."""
        layout, chunks, sampler_rank = self.role.layout, self._chunks, rank - trainer_ranks * sampler.is_apart
        if not 0 <= sampler_rank < sampler.layout.ranks or sampler.shares_weights:
            return RankPlan()
        wanted = self.holding(sampler.layout, 1, sampler_rank)
        synced = wanted.trained(self.spec)  # after the first sync, which moves frozen weights too
        received, size = synced.numel, sampler.dtype.itemsize
        if rank < layout.ranks:
            kept = self.holding(layout, chunks, rank, kept=True)
            received -= kept.common(self.holding(layout, chunks, rank, owned=True)).common(synced).numel
        return RankPlan(sampler_weights=wanted.numel * size, sync_received=received * size)

    @property
    def _stage(self) -> int:
        config = self.role.trainer
        return sharding_stage(config) if config.pp == 1 else 1

    def _gradients(self, whole: _Holding, kept: _Holding) -> int:
        trained = whole.trained(self.spec)
        if self.role.trainer.replicas == 1 or self._stage < 2:
            return 4 * trained.numel
        return 4 * (kept.trained(self.spec).numel + trained.in_flight)

    def _gathered(self, whole: _Holding) -> int:
        if self.role.trainer.replicas == 1:
            return 0
        return self.role.dtype.itemsize * (whole.in_flight if self._stage == 3 else whole.numel)


class GeneralFootprint(Footprint):
    """Of a model on the general path, which every rank computes with whole."""

    def __init__(self, role: Role) -> None:
        self.role, self.spec, self._chunks = role, role.spec, 1
        decoder = outline(self.spec)
        units = {each: index for index, unit in enumerate(decoder.units) for each in unit.parameters()}
        self._places = [
            (units.get(each), decoder.placements[path]) for path, each in decoder.named_parameters()
        ]

    def holding(
        self, layout: Layout, chunks: int, rank: int, kept: bool = False, owned: bool = False
    ) -> _Holding:
        mesh, boxes = make_mesh(layout, rank, connect=False), dict[int | None, dict[str, list[Box]]]()
        assert mesh is not None
        for layer, places in self._places:
            for place in [place for place, _ in kept_rows(places, mesh)] if kept else places:
                boxes.setdefault(layer, {})[place.spec.name] = [place.spec.box]
        return _Holding({layer: layer for layer in boxes if layer is not None}, boxes)

    def chunk_share(self, rank: int) -> float:
        return 1.0

    def _gathered(self, whole: _Holding) -> int:
        role = self.role
        if role.trainer.replicas == 1 and role.optimizer is not None and role.dtype.itemsize < 4:  # the casts
            return role.dtype.itemsize * whole.numel
        return super()._gathered(whole)


def footprint(role: Role) -> Footprint:
    return (GeneralFootprint if role.spec.general else Footprint)(role)


def plan_ranks(
    topology: Topology, ranks: int, activations: Callable[[Footprint, int], int] = lambda *_: 0
) -> list[RankPlan]:
    """All the run's models together. `activations` gives a trained model's on one of its ranks."""
    footprints = {name: footprint(role) for name, role in topology.roles.items()}
    whole = topology.dtype.itemsize * sum(
        each.count_parameters() for each in topology.whole_classifiers.values()
    )
    policy, sampler = footprints.get("policy"), topology.sampler

    def training(model: Footprint, rank: int) -> RankPlan:
        trains = model.role.optimizer is not None and rank < model.role.layout.ranks
        return replace(model.training(rank), activations=activations(model, rank) if trains else 0)

    def plan_rank(rank: int) -> RankPlan:
        parts = [training(model, rank) for model in footprints.values()]
        working = max(parts, key=lambda part: part.step_buffers + part.activations)  # one runs at a time
        return replace(
            policy.sampling(sampler, rank, topology.trainer_ranks) if policy and sampler else RankPlan(),
            trainer_state=sum(part.trainer_state for part in parts)
            + whole * (rank < topology.whole_replicas),
            step_buffers=working.step_buffers,
            activations=working.activations,
        )

    return [plan_rank(rank) for rank in range(ranks)]
