"""`syncline plan`: what a run would need, from the model's config.json alone."""

from dataclasses import dataclass, replace
from functools import cache, partial

from syncline.config.schema import Config
from syncline.driver.cast import Role, reward_role
from syncline.driver.roles import least_micro_batches
from syncline.driver.setup import Setup, make_setup
from syncline.driver.vllm.support import require_support
from syncline.models.decoder import EMBEDDING, Decoder, first_layers
from syncline.models.families import expert_layers
from syncline.models.spec import ModelSpec, find_model
from syncline.models.split import split_layers
from syncline.parallel.mesh import Axis, Layout, Mesh, make_mesh
from syncline.pipeline.schedules import Schedule, make_schedule, resolve_chunks
from syncline.recipes.reward_models import place_reward_models
from syncline.shards.box import Box
from syncline.trainer.memory import activation_bytes_per_token
from syncline.trainer.optimizer import MOMENTS
from syncline.trainer.sharding import kept_rows, sharding_stage

ASSUMED_PROMPT_TOKENS = 256  # no data is read
ASSUMED_ANSWER_TOKENS = 256  # of an offline row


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
class OtherModel:
    """A model beside the policy."""

    name: str
    parameters: int
    layout: str
    trains: bool


@dataclass(frozen=True)
class Plan:
    setup: Setup
    parameters: int
    micro_batches: int
    schedule: Schedule
    kv_bytes_per_token: int  # on the sampler rank that needs most
    ranks: list[RankPlan]
    others: list[OtherModel]


@dataclass(frozen=True)
class _Holding:
    """A rank's tensors. Layers of a kind (with experts, or without) are cut alike, so the first stands for all."""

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


class _Planner:
    """For one of the run's models."""

    def __init__(self, setup: Setup, role: Role) -> None:
        self.setup, self.role, self.spec = setup, role, role.spec
        self.slice, self._mesh = cache(self._slice), cache(partial(make_mesh, connect=False))
        self._chunks = resolve_chunks(role.trainer.pipeline, role.trainer.pp)
        total, samples = _step_size(setup.config)
        tokens = -(-total // role.trainer.dp)
        count, budget = least_micro_batches(role, samples)
        if budget is not None:
            count = max(count, min(-(-tokens // budget), -(-samples // role.trainer.dp)))
        self.micro_batches, self._tokens = count, -(-tokens // count)
        self.schedule = make_schedule(role.trainer.pipeline, role.trainer.pp, count)
        sparse = expert_layers(self.spec.config)
        kinds = [layer in sparse for layer in range(self.spec.config.num_hidden_layers)]
        self._firsts = [kinds.index(kind) for kind in kinds]

    def _slice(self, tp: int, index: int, ep: int = 1, ep_index: int = 0) -> Decoder:
        """A model with a layer of each kind, cut by the code that cuts the real one."""
        mesh = Mesh(tp=Axis(tuple(range(tp)), index), ep=Axis(tuple(range(ep)), ep_index))
        return Decoder(first_layers(self.spec, max(self._firsts) + 1), mesh, self.setup.dtype)

    def holding(
        self, layout: Layout, chunks: int, rank: int, kept: bool = False, owned: bool = False
    ) -> _Holding:
        """What the rank computes with; or what it keeps of that between steps; or what it answers for."""
        spec, mesh = self.spec, self._mesh(layout, rank)
        assert mesh is not None
        first, last = mesh.pp.index == 0, mesh.pp.is_last
        has_embedding = first or (last and spec.config.tie_word_embeddings and not owned)
        boxes: dict[int | None, dict[str, list[Box]]] = {}
        for path, places in self.slice(layout.tp, mesh.tp.index, layout.ep, mesh.ep.index).placements.items():
            layer = int(path.split(".")[2]) if ".layers." in path else None
            if layer is not None or (has_embedding if path.startswith(EMBEDDING) else last):
                for place in [place for place, _ in kept_rows(places, mesh)] if kept else places:
                    tensors = boxes.setdefault(layer, {})
                    tensors.setdefault(place.spec.name, []).append(place.owned if owned else place.spec.box)
        spans = split_layers(spec, layout.pp * chunks)[mesh.pp.index :: layout.pp]
        return _Holding({i: self._firsts[i] for span in spans for i in span}, boxes)

    @property
    def parameters(self) -> int:
        return self.holding(Layout(), 1, 0).numel

    def training(self, rank: int) -> RankPlan:
        role, layout, dtype, chunks = self.role, self.role.layout, self.setup.dtype, self._chunks
        if rank >= layout.ranks:
            return RankPlan()
        whole = self.holding(layout, chunks, rank)
        kept = self.holding(layout, chunks, rank, kept=True)
        if role.optimizer is None:
            return RankPlan(kept.numel * dtype.itemsize, self._gathered(whole))
        moments = 0 if role.optimizer.offload else len(MOMENTS[role.optimizer.name])
        state = 4 * (kept.numel + kept.trained(self.spec).numel * moments)
        recompute = role.trainer.activation_checkpointing is True
        share = len(whole.layers) / chunks / self.spec.config.num_hidden_layers
        slot = self._tokens * share * activation_bytes_per_token(self.spec, layout.tp, dtype, recompute)
        activations = int(slot * self.schedule.peak_slots[rank // (layout.dp * layout.tp)])
        return RankPlan(state, self._gradients(whole, kept) + self._gathered(whole), activations)

    def sampling(self, rank: int) -> RankPlan:
        """The policy's."""
        setup, layout, chunks = self.setup, self.role.layout, self._chunks
        sampler_rank = rank if setup.colocated and not setup.uses_vllm else rank - setup.trainer_ranks
        if not setup.samples or not 0 <= sampler_rank < setup.sampler.ranks or setup.shares_weights:
            return RankPlan()
        wanted = self.holding(setup.sampler, 1, sampler_rank)
        synced = wanted.trained(self.spec)  # after the first sync, which moves frozen weights too
        received, size = synced.numel, setup.sampler_dtype.itemsize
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
        if self.role.trainer.dp == 1 or self._stage < 2:
            return 4 * trained.numel
        return 4 * (kept.trained(self.spec).numel + trained.in_flight)

    def _gathered(self, whole: _Holding) -> int:
        if self.role.trainer.dp == 1:
            return 0
        return self.setup.dtype.itemsize * (whole.in_flight if self._stage == 3 else whole.numel)


def _step_size(config: Config) -> tuple[int, int]:
    """A step's tokens, and how many parts they can be dealt out in."""
    algorithm = config.algorithm
    if not algorithm.is_online:
        answers = 1 if algorithm.name == "sft" else 2
        return config.batch_size * (
            ASSUMED_PROMPT_TOKENS + answers * ASSUMED_ANSWER_TOKENS
        ), config.batch_size
    samples = -(-config.batch_size * algorithm.num_generations // algorithm.num_minibatches)
    prompts = -(-samples // algorithm.num_generations)
    return prompts * ASSUMED_PROMPT_TOKENS + samples * config.rollout.max_completion_length, samples


def make_plan(config: Config) -> Plan:
    setup = make_setup(config, find_model(config.model), frozenset(), needs_device=False)
    setup = place_reward_models(setup, fetch=False)
    if setup.uses_vllm:
        require_support(setup)
    planners = {name: _Planner(setup, role) for name, role in setup.roles.items()}
    planner, spec, sampler = planners["policy"], setup.spec, setup.sampler
    others = [
        OtherModel(name, each.parameters, str(each.role.layout), each.role.optimizer is not None)
        for name, each in planners.items()
        if each is not planner
    ]
    stock = [
        OtherModel(
            reward_role(name), each.count_parameters(), str(Layout(replicate=setup.stock_replicas)), False
        )
        for name, each in setup.classifiers.items()
        if reward_role(name) not in setup.roles
    ]
    stock_bytes = setup.dtype.itemsize * sum(each.parameters for each in stock)

    def plan_rank(rank: int) -> RankPlan:
        parts = [each.training(rank) for each in planners.values()]
        working = max(parts, key=lambda part: part.step_buffers + part.activations)  # one runs at a time
        return replace(
            planner.sampling(rank),
            trainer_state=sum(part.trainer_state for part in parts)
            + stock_bytes * (rank < setup.stock_replicas),
            step_buffers=working.step_buffers,
            activations=working.activations,
        )

    kv_heads = max(len(planner.slice(sampler.tp, index).heads.kv) for index in range(sampler.tp))
    layers = max(map(len, split_layers(spec, sampler.pp)))
    return Plan(
        setup,
        planner.parameters,
        planner.micro_batches,
        planner.schedule,
        2 * layers * kv_heads * spec.head_dim * setup.sampler_dtype.itemsize if setup.samples else 0,
        [plan_rank(rank) for rank in range(setup.ranks + sampler.ranks * setup.uses_vllm)],
        others + stock,
    )
