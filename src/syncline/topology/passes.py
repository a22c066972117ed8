"""The bytes that one role holds on one rank, between steps and at the fullest moments of its passes."""

from dataclasses import dataclass
from functools import partial

from syncline.models.layers.head import CHUNK_LOGITS, KEPT_LOGITS, chunk_rows
from syncline.parallel.mesh import Axis
from syncline.pipeline.schedules import make_schedule
from syncline.topology.footprint import TEMPORARIES, Unit, footprint
from syncline.topology.topology import Role, Topology
from syncline.topology.towers import picture_bytes
from syncline.topology.workload import MicroBatches
from syncline.trainer.flash import GATHERED_TOKENS
from syncline.trainer.memory import prefix_key_bytes, recomputes
from syncline.trainer.optimizer import MOMENTS
from syncline.trainer.sharding import running_stage

_KEPT_CHUNKS = KEPT_LOGITS // CHUNK_LOGITS


@dataclass(frozen=True)
class Moment:
    """What a pass holds at one time, beside the state."""

    buffers: int  # gradients and gathered weights
    activations: int = 0
    logits: int = 0

    @property
    def total(self) -> int:
        return self.buffers + self.activations + self.logits


def peak_slots(role: Role, micro_batches: int) -> list[int]:
    """By pp rank."""
    pipeline, pp = role.trainer.pipeline, role.trainer.pp
    if pipeline.schedule == "gpipe":
        cap = micro_batches if pipeline.num_slots == "auto" else pipeline.num_slots
        return [min(micro_batches, cap)] * pp
    # More micro-batches than this take no more slots, and would make a long dry run.
    return make_schedule(pipeline, pp, min(micro_batches, 2 * pp)).peak_slots


class RoleMemory:
    def __init__(self, topology: Topology, name: str, rank: int, cut: MicroBatches) -> None:
        self._role = role = topology.roles[name]
        self._workload = topology.workload
        self._is_masked = bool(
            topology.workload.is_cut and topology.sampler and topology.sampler.replays.mask
        )
        layout, model = role.layout, footprint(role.spec)
        self._cut, self._size, self._gpu_bytes = cut, model.token_size(layout.tp), topology.hardware.gpu_bytes
        self._held = held = model.holding(layout, role.chunks, rank)
        self._compute, self._frozen = role.dtype.itemsize, topology.base_dtype(name).itemsize
        self._stage = running_stage(role.trainer) if layout.replicas > 1 else None  # None: without FSDP
        self._pp_index = rank // (layout.replicas * layout.tp)
        self._has_head = self._pp_index == layout.pp - 1 and not role.spec.scores
        self._vocabulary = len(
            Axis(tuple(range(layout.tp)), rank % layout.tp).share(role.spec.config.vocab_size)
        )
        self._table = min(held.ends.whole, self._vocabulary * getattr(role.spec.config, "hidden_size", 0))
        self._layer = max(held.layers, key=lambda unit: unit.whole, default=held.ends)
        layers = sum(unit.copies for unit in held.layers)
        self._picture = partial(picture_bytes, topology, role.spec, role.dtype, layout, rank)
        self._share = 1.0 if layout.pp == 1 else layers / role.chunks / role.spec.config.num_hidden_layers

    @property
    def state(self) -> int:
        kept, trained = self._held.total("kept"), self._held.total("kept_trained")
        if (optimizer := self._role.optimizer) is None:
            return self._compute * kept
        return self._frozen * (kept - trained) + 4 * trained + (0 if optimizer.offload else self.moments)

    @property
    def moments(self) -> int:
        optimizer = self._role.optimizer
        return self.gradient * len(MOMENTS[optimizer.name]) if optimizer else 0

    @property
    def gradient(self) -> int:
        """As the optimizer takes it."""
        return 4 * self._held.total("kept_trained") if self._role.optimizer else 0

    @property
    def gathered(self) -> int:
        """Weights in the compute dtype at the end of a forward pass."""
        if self._stage is None:
            casts = self._role.spec.general and self._role.optimizer and self._compute < 4
            return self._compute * self._wide_weights if casts else 0
        if self._stage == 3:
            return self._compute * self._held.ends.whole
        return self._compute * (self._held.total("whole") - self._held.total("local"))

    @property
    def roundable(self) -> int:
        """The copies in the compute dtype that a GPU makes for a whole call, where it has room."""
        rounds = self._stage is None and self._gpu_bytes and self._role.optimizer and self._compute < 4
        return self._compute * self._wide_weights if rounds and not self._role.spec.general else 0

    @property
    def _wide_weights(self) -> int:
        return self._held.total("whole" if self._frozen == 4 else "trained")

    def moments_of_passes(self) -> list[Moment]:
        return self._forward_only() + (self._training() if self._role.optimizer else [])

    def _forward_only(self) -> list[Moment]:
        cut, size, ends = self._cut, self._size, self._held.ends
        working = self._tokens(max(cut.tokens, cut.prefix)) * self._compute * size.layer * TEMPORARIES
        prefix = self._tokens(cut.prefix) * self._compute * size.keys * self._share * self._role.chunks
        return [
            Moment(self._gathering(ends) + self._gathered_of(ends)),
            Moment(self.gathered, self._picture(False) * bool(cut.tokens)),
            Moment(self.gathered + self._in_flight(), int(working + prefix) + self._shared_keys()),
            Moment(
                self.gathered + self._rounded_head(),
                int(working / 4 + prefix),
                self._logits(2) + self._mask(),
            ),
        ]

    def _training(self) -> list[Moment]:
        """The backward passes of the head, the last and first layers, a tower and the embedding, and the optimizer."""
        role, cut, ends, layer, compute = self._role, self._cut, self._held.ends, self._layer, self._compute
        is_whole = self._stage is None or self._stage < 2  # until the last backward pass
        accumulates = cut.passes > 1 or role.layout.pp > 1
        final = 4 * self._held.total("trained") if is_whole and accumulates else self.gradient
        slots = peak_slots(role, cut.passes)[self._pp_index] // role.chunks
        # Where all forward passes come before the first backward one, no gradient lies beside all their activations.
        fills_first = role.chunks == 1 and cut.passes <= slots and not cut.prefix
        earlier, gathered = final * (accumulates and not fills_first), self.gathered
        is_base_frozen = role.spec.lora and not role.spec.lora.modules_to_save  # a tower may train beside it
        table = self._table * (ends.trained >= self._table and not is_base_frozen)
        if self._stage is not None and compute < 4:  # summed in float32, beside one in the compute dtype
            head, summing = compute * table, 4 * table
        else:
            head, summing = 4 * table * (not (is_whole and accumulates)), 0
        kept, working = self._activations()
        waiting = kept * (slots - 1) // slots if fills_first else 0
        picture = self._picture(True) * bool(cut.tokens)
        in_layer = self._in_flight() + self._reducing(layer)
        at_head = gathered + earlier + (head + summing) * self._has_head + self._rounded_head()
        stays = gathered if accumulates and self._stage != 3 else 0  # otherwise, freed layer by layer
        last_reduction = (stays * (self._stage == 2) + self.gradient) + self._reducing(ends)
        chunks = _KEPT_CHUNKS * (role.layout.cp == 1)
        others = self._logits(chunks) * max(0, slots - 1)  # of those that wait for their backward pass
        logits = self._logits(max(2, chunks + 1)) + self._logits(1) * compute // 4
        assert role.optimizer is not None
        fetched = 8 * max(ends.largest, layer.largest) * role.optimizer.offload
        late = max(stays, self._gathered_of(ends)) + final  # from the first layer on
        return [
            Moment(at_head, kept, others + logits + self._mask()),
            Moment(gathered + earlier + head * self._has_head + in_layer, kept + working, others),
            Moment(late + in_layer, waiting + working, others),
            Moment(late, picture and picture + kept * max(0, slots - 1) // max(1, slots)),
            Moment(late + (head + summing) * (self._stage is not None)),
            Moment(
                stays + final + 4 * ends.trained if role.layout.pp > 1 and self._stage else last_reduction
            ),
            Moment(self.gradient + fetched),
        ]

    def _activations(self) -> tuple[int, int]:
        """What the forward passes in flight leave, and what a layer's backward pass takes beside that."""
        role, cut, size = self._role, self._cut, self._size
        slots = peak_slots(role, cut.passes)[self._pp_index]
        is_again = recomputes(role.trainer, cut.tokens, role.kept_tokens)
        own = self._tokens(cut.tokens) * self._compute
        kept = own * (size.inputs if is_again else size.layers) * self._share * slots
        # The head's inputs, or a stage's outputs.
        kept += own * 3 * getattr(role.spec.config, "hidden_size", 0)
        if is_again and role.trainer.pipeline.schedule == "zero_bubble":
            # A weight gradient that is put off holds what was recomputed for it. Later stages put more of them off.
            kept += own * (size.layers - size.inputs) * self._share * min(slots, self._pp_index + 1)
        working = own * size.layer * (is_again + TEMPORARIES)
        if cut.prefix:
            is_again = recomputes(role.trainer, cut.prefix + cut.tokens, role.kept_tokens)
            token_bytes = self._compute * (size.inputs if is_again else size.layers)
            token_bytes += prefix_key_bytes(size, role.dtype)
            kept += self._tokens(cut.prefix) * token_bytes * self._share * role.chunks
            of_prefix = self._tokens(cut.prefix) * self._compute * size.layer * (is_again + TEMPORARIES)
            working = max(working, of_prefix - own * size.layers * self._share * (not is_again))
        return int(kept), int(working) + self._shared_keys() + self._path_keys()

    def _tokens(self, of_all_cp_ranks: int) -> int:
        return -(-of_all_cp_ranks // self._role.layout.cp)

    def _shared_keys(self) -> int:
        """Under cp, a layer gathers all ranks' keys and values: two copies, and two of their gradients."""
        tokens = (self._cut.tokens + self._cut.prefix) * (self._role.layout.cp > 1)
        return tokens * self._size.layer_keys * 2 * (self._compute + 4)

    def _path_keys(self) -> int:
        """FlashAttention's backward pass, on keys that are gathered path by path: those, their gradient for each query
        head and summed, and half of that in float32."""
        workload, cut, cp = self._workload, self._cut, self._role.layout.cp
        paths = -(-cut.targets // workload.completion_tokens) if cut.tokens else 0
        gathers = cp > 1 or cut.prefix or min(paths, workload.group) > 1
        if not (self._gpu_bytes and self._compute == 2 and gathers and paths):
            return 0
        tokens = min(max(GATHERED_TOKENS // cp, workload.longest), workload.longest * (paths + (cp > 1)))
        return tokens * self._size.layer_keys * (self._compute * (2 + self._size.key_copies) + 2)

    def _logits(self, chunks: int) -> int:
        rows = min(self._tokens(self._cut.targets), chunks * chunk_rows(self._vocabulary, self._gpu_bytes))
        return 4 * rows * self._vocabulary * self._has_head

    def _mask(self) -> int:
        """Of a chunk's kept tokens: a byte for each logit, and the copy that is cut where entropies need the whole."""
        return self._logits(1) * 5 // 4 * self._is_masked

    def _rounded_head(self) -> int:
        return self._compute * self._table * (self._has_head and self.roundable > 0)

    def _gathered_of(self, unit: Unit) -> int:
        return 0 if self._stage is None else self._compute * (unit.whole - unit.local)

    def _gathering(self, unit: Unit) -> int:
        """The buffer that an all-gather fills. gloo has another."""
        return self._gathered_of(unit) * (self._role.layout.shard > 1) * (1 if self._gpu_bytes else 2)

    def _in_flight(self) -> int:
        """Weights for the layer that runs and for the next one, and what is rounded at each use."""
        layer = self._layer
        rounded = layer.whole if self._stage is None else layer.local
        rounded *= self._compute * (self._compute < 4 and self._role.optimizer is not None)
        return rounded + self._gathering(layer) + self._gathered_of(layer) * (self._stage == 3)

    def _reducing(self, unit: Unit) -> int:
        """A unit's gradient, its float32 copy for the reduce-scatter, and the result. gloo copies that copy."""
        if self._stage is None:
            return 0
        numel = unit.trained - unit.local_trained
        result = 4 * (unit.kept_trained - unit.local_trained)
        return numel * (4 + (self._compute if self._gpu_bytes else 4)) + result
