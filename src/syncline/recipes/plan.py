"""`syncline plan`: what a run would need, from the model's config.json alone."""

from dataclasses import dataclass
from functools import cache, partial

from syncline.config.schema import Config
from syncline.driver.roles import least_micro_batches
from syncline.driver.setup import Setup, make_setup
from syncline.models.decoder import EMBEDDING, Decoder, first_layers
from syncline.models.families import expert_layers
from syncline.models.spec import ModelSpec, find_model
from syncline.models.split import split_layers
from syncline.parallel.mesh import Axis, Layout, Mesh, make_mesh
from syncline.pipeline.schedules import Schedule, make_schedule, resolve_chunks
from syncline.shards.box import Box
from syncline.trainer.memory import activation_bytes_per_token
from syncline.trainer.optimizer import MOMENTS
from syncline.trainer.sharding import kept_rows, sharding_stage

ASSUMED_PROMPT_TOKENS = 256  # no data is read
ASSUMED_ANSWER_TOKENS = 256  # of an offline row


@dataclass(frozen=True)
class RankPlan:
    """Bytes on one rank."""

    trainer_state: int = 0  # between steps: master weights, optimizer moments, reference weights
    step_buffers: int = 0  # during a step: gradients and gathered weights
    activations: int = 0
    sampler_weights: int = 0
    sync_received: int = 0

    @property
    def peak(self) -> int:
        return self.trainer_state + self.step_buffers + self.activations + self.sampler_weights


@dataclass(frozen=True)
class Plan:
    setup: Setup
    parameters: int
    micro_batches: int
    schedule: Schedule
    kv_bytes_per_token: int  # on the sampler rank that needs most
    ranks: list[RankPlan]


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
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.slice, self._mesh = cache(self._slice), cache(partial(make_mesh, connect=False))
        sparse = expert_layers(setup.spec.config)
        kinds = [layer in sparse for layer in range(setup.spec.config.num_hidden_layers)]
        self._firsts = [kinds.index(kind) for kind in kinds]

    def _slice(self, tp: int, index: int, ep: int = 1, ep_index: int = 0) -> Decoder:
        """A model with a layer of each kind, cut by the code that cuts the real one."""
        mesh = Mesh(tp=Axis(tuple(range(tp)), index), ep=Axis(tuple(range(ep)), ep_index))
        return Decoder(first_layers(self.setup.spec, max(self._firsts) + 1), mesh, self.setup.dtype)

    def holding(
        self, layout: Layout, chunks: int, rank: int, kept: bool = False, owned: bool = False
    ) -> _Holding:
        """What the rank computes with; or what it keeps of that between steps; or what it answers for."""
        spec, mesh = self.setup.spec, self._mesh(layout, rank)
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

    def rank(self, rank: int, schedule: Schedule, tokens: int) -> RankPlan:
        setup, config, layout = self.setup, self.setup.config, self.setup.trainer
        assert layout is not None
        wanted = _Holding({}, {})
        sampler_rank = rank if setup.colocated else rank - layout.ranks
        if setup.samples and 0 <= sampler_rank < setup.sampler.ranks and not setup.shares_weights:
            wanted = self.holding(setup.sampler, 1, sampler_rank)
        sampler_bytes = wanted.numel * setup.sampler_dtype.itemsize
        synced = wanted.trained(setup.spec)  # after the first sync, which moves frozen weights too
        if rank >= layout.ranks:
            return RankPlan(
                sampler_weights=sampler_bytes, sync_received=synced.numel * setup.sampler_dtype.itemsize
            )

        chunks = resolve_chunks(config.trainer.pipeline, layout.pp)
        whole = self.holding(layout, chunks, rank)
        kept = self.holding(layout, chunks, rank, kept=True)
        local = kept.common(self.holding(layout, chunks, rank, owned=True)).common(synced)
        compute_bytes = setup.dtype.itemsize
        moments = 0 if config.optimizer.offload else len(MOMENTS[config.optimizer.name])
        state = kept.numel * (4 + ("reference" in setup.roles) * compute_bytes)
        state += kept.trained(setup.spec).numel * 4 * moments

        recompute = config.trainer.activation_checkpointing is True
        share = len(whole.layers) / chunks / setup.spec.config.num_hidden_layers
        slot = tokens * share * activation_bytes_per_token(setup.spec, layout.tp, setup.dtype, recompute)
        activations = int(slot * schedule.peak_slots[rank // (layout.dp * layout.tp)])
        return RankPlan(
            state,
            self._step_buffers(whole, kept),
            activations,
            sampler_bytes,
            (synced.numel - local.numel) * setup.sampler_dtype.itemsize,
        )

    def _step_buffers(self, whole: _Holding, kept: _Holding) -> int:
        setup, config = self.setup, self.setup.config.trainer
        trained = whole.trained(setup.spec)
        if config.dp == 1:
            return 4 * trained.numel
        stage = sharding_stage(config) if config.pp == 1 else 1
        gradients = trained.numel if stage < 2 else kept.trained(setup.spec).numel + trained.in_flight
        return 4 * gradients + setup.dtype.itemsize * (whole.in_flight if stage == 3 else whole.numel)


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
    planner, spec, sampler = _Planner(setup), setup.spec, setup.sampler
    total, samples = _step_size(config)
    tokens = -(-total // config.trainer.dp)
    count, budget = least_micro_batches(setup.roles["policy"], samples)
    if budget is not None:
        count = max(count, min(-(-tokens // budget), -(-samples // config.trainer.dp)))
    schedule = make_schedule(config.trainer.pipeline, config.trainer.pp, count)
    kv_heads = max(len(planner.slice(sampler.tp, index).heads.kv) for index in range(sampler.tp))
    layers = max(map(len, split_layers(spec, sampler.pp)))
    return Plan(
        setup,
        planner.holding(Layout(), 1, 0).numel,
        count,
        schedule,
        2 * layers * kv_heads * spec.head_dim * setup.sampler_dtype.itemsize if setup.samples else 0,
        [planner.rank(rank, schedule, -(-tokens // count)) for rank in range(setup.ranks)],
    )
