"""`syncline plan`: what a run would need, from the model's config.json alone."""

from dataclasses import dataclass
from functools import cache

from syncline.config.schema import Config
from syncline.driver.roles import least_micro_batches
from syncline.driver.setup import Setup, make_setup
from syncline.models.decoder import EMBEDDING, Decoder, first_layers
from syncline.models.spec import find_model
from syncline.models.split import split_layers
from syncline.parallel.mesh import Axis, Layout, Mesh
from syncline.pipeline.schedules import Schedule, make_schedule, resolve_chunks
from syncline.shards.box import Box
from syncline.trainer.memory import activation_bytes_per_token
from syncline.trainer.optimizer import MOMENTS
from syncline.trainer.sharding import shard_box, sharding_stage

ASSUMED_PROMPT_TOKENS = 256  # no data is read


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
    """A rank's tensors. All layers are cut alike, so one layer's boxes stand for every layer's."""

    layers: frozenset[int]
    layer_boxes: dict[str, Box]
    other_boxes: dict[str, Box]

    @property
    def layer_numel(self) -> int:
        return sum(box.numel for box in self.layer_boxes.values())

    @property
    def numel(self) -> int:
        return len(self.layers) * self.layer_numel + sum(box.numel for box in self.other_boxes.values())

    def sharded(self, shard: Axis) -> "_Holding":
        parts = (self.layer_boxes, self.other_boxes)
        return _Holding(
            self.layers, *({name: shard_box(box, shard) for name, box in part.items()} for part in parts)
        )

    def common(self, other: "_Holding") -> "_Holding":
        pairs = ((self.layer_boxes, other.layer_boxes), (self.other_boxes, other.other_boxes))
        parts = ({n: both for n in a.keys() & b.keys() if (both := a[n].intersect(b[n]))} for a, b in pairs)
        return _Holding(self.layers & other.layers, *parts)


class _Planner:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.slice = cache(self._slice)

    def _slice(self, tp: int, index: int) -> Decoder:
        """A one-layer model, cut by the code that cuts the real one."""
        return Decoder(
            first_layers(self.setup.spec, 1), Mesh(tp=Axis(tuple(range(tp)), index)), self.setup.dtype
        )

    def holding(self, layout: Layout, chunks: int, rank: int, owned: bool = False) -> _Holding:
        spec, stage = self.setup.spec, rank // (layout.dp * layout.tp)
        placements = self.slice(layout.tp, rank % layout.tp).placements
        boxes = {name: place.owned if owned else place.spec.box for name, place in placements.items()}
        first, last = stage == 0, stage == layout.pp - 1
        has_embedding = first or (last and spec.config.tie_word_embeddings and not owned)
        others = {
            n: b
            for n, b in boxes.items()
            if ".layers." not in n and (has_embedding if n.startswith(EMBEDDING) else last)
        }
        layers = frozenset(
            i for span in split_layers(spec, layout.pp * chunks)[stage :: layout.pp] for i in span
        )
        return _Holding(layers, {name: box for name, box in boxes.items() if ".layers." in name}, others)

    def rank(self, rank: int, schedule: Schedule, tokens: int) -> RankPlan:
        setup, config, layout = self.setup, self.setup.config, self.setup.trainer
        assert layout is not None
        wanted = _Holding(frozenset(), {}, {})
        sampler_rank = rank if setup.colocated else rank - layout.ranks
        if 0 <= sampler_rank < setup.sampler.ranks and not setup.shares_weights:
            wanted = self.holding(setup.sampler, 1, sampler_rank)
        sampler_bytes = wanted.numel * setup.sampler_dtype.itemsize
        if rank >= layout.ranks:
            return RankPlan(sampler_weights=sampler_bytes, sync_received=sampler_bytes)

        chunks = resolve_chunks(config.trainer.pipeline, layout.pp)
        whole = self.holding(layout, chunks, rank)
        kept = whole.sharded(Axis(tuple(range(layout.shard)), rank // layout.tp % layout.shard))
        local = kept.common(self.holding(layout, chunks, rank, owned=True)).common(wanted)
        compute_bytes = setup.dtype.itemsize
        moments = 0 if config.optimizer.offload else len(MOMENTS[config.optimizer.name])
        state = kept.numel * (4 + 4 * moments + bool(config.algorithm.beta) * compute_bytes)

        stage = sharding_stage(config.trainer) if layout.pp == 1 else 1
        in_flight = (
            whole.numel - max(0, len(whole.layers) - 2) * whole.layer_numel
        )  # the ends, and two layers
        buffers = 4 * whole.numel
        if layout.dp > 1:
            gradients = whole.numel if stage < 2 else kept.numel + in_flight
            buffers = 4 * gradients + compute_bytes * (in_flight if stage == 3 else whole.numel)
        recompute = config.trainer.activation_checkpointing is True
        share = len(whole.layers) / chunks / setup.spec.config.num_hidden_layers
        slot = tokens * share * activation_bytes_per_token(setup.spec, layout.tp, setup.dtype, recompute)
        activations = int(slot * schedule.peak_slots[rank // (layout.dp * layout.tp)])
        return RankPlan(
            state,
            buffers,
            activations,
            sampler_bytes,
            sampler_bytes - local.numel * setup.sampler_dtype.itemsize,
        )


def make_plan(config: Config) -> Plan:
    setup = make_setup(config, find_model(config.model), frozenset(), needs_device=False)
    planner, spec, sampler = _Planner(setup), setup.spec, setup.sampler
    samples = -(-config.batch_size * config.algorithm.num_generations // config.algorithm.num_minibatches)
    prompts = -(-samples // config.algorithm.num_generations)
    tokens = -(
        -(prompts * ASSUMED_PROMPT_TOKENS + samples * config.rollout.max_completion_length)
        // config.trainer.dp
    )
    count, budget = least_micro_batches(setup, samples)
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
        2 * layers * kv_heads * spec.head_dim * setup.sampler_dtype.itemsize,
        [planner.rank(rank, schedule, -(-tokens // count)) for rank in range(setup.ranks)],
    )
