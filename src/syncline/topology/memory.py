"""The bytes on each rank, of all the run's models together, from their configs alone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from syncline.models.sizes import cache_shapes
from syncline.parallel.mesh import Axis
from syncline.parallel.transfer import bucket_size
from syncline.rollout.base import MB, auto_cache_bytes
from syncline.rollout.scheduler import most_samples, pass_tokens
from syncline.topology.footprint import footprint
from syncline.topology.passes import Moment, RoleMemory
from syncline.topology.topology import Role, SamplerRole, Topology
from syncline.topology.towers import frozen_towers, picture_bytes
from syncline.topology.workload import MicroBatches
from syncline.trainer.sharding import ROUNDED_SHARE

_GIB = 2**30
_CONTEXT_BYTES = _GIB  # CUDA's context, with its libraries
_NCCL_BYTES = 2 * _GIB  # the communicators' buffers
_GAPS_SHARE = 0.05  # of a GPU: between the allocator's blocks
_HEAP_GAPS_SHARE = 0.13  # the same on a CPU, of what a rank holds: about the middle of what is measured
_SLEEPING_BYTES = 3 * _GIB  # what vLLM keeps of a GPU meanwhile
_VLLM_SHARE = 0.9  # of a GPU, which it fills with its cache


@dataclass(frozen=True)
class RankPlan:
    """Bytes on one rank. The parts of a step, and the KV cache, are largest at different times."""

    trainer_state: int = 0  # between steps: master weights, optimizer moments, frozen models' weights
    frozen_towers: int = 0
    step_buffers: int = 0  # during a step: gradients and gathered weights
    activations: int = 0
    logits: int = 0
    sampler_weights: int = 0
    kv_cache: int = 0  # with the sampler's own activations and logits
    sync_buffers: int = 0
    reserved: int = 0  # the allocator's gaps, and on a GPU CUDA's and NCCL's own
    peak: int = 0
    least_weights: int = 0  # what it is certain to hold in a forward pass, however short the samples
    least_step: int = 0  # and in a step
    kv_missing: int = 0  # what the cache lacks to hold one sample
    host_copies: int = 0  # on the host, beside the peak: a save's copy, offload, and pictures' features
    sync_received: int = 0

    @property
    def held(self) -> int:
        """Between steps, beside the KV cache."""
        weights = self.trainer_state + self.frozen_towers + self.sampler_weights
        return weights + self.sync_buffers + self.reserved


def plan_ranks(topology: Topology, ranks: Iterable[int], *, with_tokens: bool = True) -> list[RankPlan]:
    """Without `with_tokens`, steps have no activations but all their logits, and the sampler no cache."""
    cuts = {
        name: role.micro_batches(topology.workload) if with_tokens else MicroBatches(2, 0, 2**40)
        for name, role in topology.roles.items()
    }
    whole = topology.dtype.itemsize * sum(
        each.count_parameters() for each in topology.whole_classifiers.values()
    )
    sampler = topology.sampler and _Sampling(topology, topology.sampler)

    def plan_rank(rank: int) -> RankPlan:
        plan = sampler.weights(rank) if sampler else RankPlan()
        towers, features = frozen_towers(topology, rank)
        plan = replace(
            plan,
            trainer_state=whole * (rank < topology.whole_replicas),
            frozen_towers=towers,
            reserved=_reserved(topology),
            host_copies=features * with_tokens,
        )
        plan = _with_roles(plan, topology, rank, cuts)
        plan = sampler.with_cache(plan, rank) if sampler and with_tokens else plan
        gaps = 0 if topology.hardware.gpu_bytes else int(_HEAP_GAPS_SHARE * plan.peak)
        return replace(plan, reserved=plan.reserved + gaps, peak=plan.peak + gaps)

    return list(map(plan_rank, ranks))


def fullest_ranks(topology: Topology) -> list[int]:
    """The first of each pipeline stage, as uneven shares are largest there."""
    starts = [(0, role.layout) for role in topology.roles.values()]
    if sampler := topology.sampler:
        starts.append((topology.first_sampler_rank, sampler.layout))
    return sorted(
        {first + rank for first, each in starts for rank in range(0, each.ranks, each.ranks // each.pp)}
    )


def _reserved(topology: Topology) -> int:
    if (gpu_bytes := topology.hardware.gpu_bytes) is None:
        return 0
    return _CONTEXT_BYTES + _NCCL_BYTES * (topology.devices > 1) + int(_GAPS_SHARE * gpu_bytes)


def _with_roles(plan: RankPlan, topology: Topology, rank: int, cuts: dict[str, MicroBatches]) -> RankPlan:
    """One role runs at a time."""
    roles = {name: role for name, role in topology.roles.items() if rank < role.layout.ranks}
    models = {name: RoleMemory(topology, name, rank, cuts[name]) for name in roles}
    state = plan.trainer_state + sum(model.state for model in models.values())
    head, hidden = _of_teacher(topology, rank, cuts)
    state += head
    sleeps = topology.sampler is not None and topology.sampler.sleeps
    beside = _SLEEPING_BYTES if sleeps and plan.sampler_weights else plan.sampler_weights + plan.sync_buffers
    held, gpu_bytes = state + plan.frozen_towers + beside + plan.reserved, topology.hardware.gpu_bytes or 0
    moments, host_copies = [Moment(0)], plan.host_copies
    for name, model in models.items():
        rounded = int(min(model.roundable, ROUNDED_SHARE * max(0, gpu_bytes - held - model.gradient)))
        moments += [
            replace(each, buffers=each.buffers + rounded, activations=each.activations + hidden.get(name, 0))
            for each in model.moments_of_passes()
        ]
        if optimizer := roles[name].optimizer:
            host_copies += (model.gradient + model.moments) // roles[name].layout.replicate
            host_copies += model.moments * (optimizer.offload and gpu_bytes > 0)  # a CPU's are in a file
    if (policy := roles.get("policy")) and (sampler := topology.sampler):
        if sampler.sync.every > 1:  # the published weights, and a save's copy of them
            host_copies += 2 * models["policy"].gradient
        if sampler.is_vllm:  # a sync's files, in shared memory
            host_copies += sampler.dtype.itemsize * footprint(policy.spec).parameters // policy.layout.ranks
    least = state + plan.sampler_weights * (not sleeps)
    least_weights = max(
        state + plan.sampler_weights, least + max((model.gathered for model in models.values()), default=0)
    )
    return replace(
        plan,
        trainer_state=state,
        step_buffers=max(each.buffers for each in moments),
        activations=max(each.activations for each in moments),
        logits=max(each.logits for each in moments),
        peak=held + max(each.total for each in moments),
        least_weights=least_weights,
        least_step=max([least_weights, *(least + model.gradient for model in models.values())]),
        host_copies=host_copies,
    )


def _of_teacher(topology: Topology, rank: int, cuts: dict[str, MicroBatches]) -> tuple[int, dict[str, int]]:
    """A copy of its head beside the student's, and by role the hidden states of a step that are held meanwhile."""
    if (teacher := topology.teacher) is None or "teacher" not in cuts:
        return 0, {}
    student, config, workload = topology.roles["policy"], teacher.spec.config, topology.workload
    row = teacher.dtype.itemsize * getattr(config, "hidden_size", 0)

    def hidden(role: Role) -> int:
        layout = role.layout
        has_head = layout.ranks - layout.ranks // layout.pp <= rank < layout.ranks
        targets = -(-workload.step_samples // layout.dp) * workload.completion_tokens
        return has_head * row * (targets if cuts["policy"].tokens else 1)

    # The teacher's own will do where it is there, and not sharded.
    is_shared = hidden(teacher) and teacher.layout.shard == 1 and teacher.layout.tp in (1, student.layout.tp)
    rows = -(-student.spec.config.vocab_size // student.layout.tp)
    head = row * rows if hidden(student) and not is_shared else 0
    return head, {"teacher": hidden(teacher) + hidden(student), "policy": hidden(student)}


def cache_bytes(sampler: SamplerRole) -> tuple[int, int]:
    """For a token, and for a sequence's recurrent states, on the rank that needs most. 0 on the general path."""
    if sampler.spec.general:
        return 0, 0
    ranks, stages = tuple(range(sampler.layout.tp)), footprint(sampler.spec).stages(sampler.layout.pp)
    shapes = [cache_shapes(sampler.spec.config, Axis(ranks, i), span) for i in ranks for span in stages]
    token_bytes = max(each.token_bytes(sampler.dtype) for each in shapes)
    return token_bytes, max(each.sequence_bytes for each in shapes)


class _Sampling:
    def __init__(self, topology: Topology, sampler: SamplerRole) -> None:
        self._topology, self._sampler, self._model = topology, sampler, footprint(sampler.spec)
        self._cache_bytes = cache(lambda: cache_bytes(sampler))

    def _has(self, rank: int) -> bool:
        return 0 <= rank - self._topology.first_sampler_rank < self._sampler.layout.ranks

    def weights(self, rank: int) -> RankPlan:
        topology, sampler, size = self._topology, self._sampler, self._sampler.dtype.itemsize
        wanted = 0
        if self._has(rank) and not sampler.shares_weights:
            wanted = self._model.holding(sampler.layout, 1, rank - topology.first_sampler_rank).total("whole")
        return RankPlan(sampler_weights=size * wanted, sync_buffers=self._sync_buffers())

    def _sync_buffers(self) -> int:
        """Buckets for pieces that are cast or packed on their way to another rank, and one for a GPU's checksums."""
        topology, sampler, size = self._topology, self._sampler, self._sampler.dtype.itemsize
        if "policy" not in topology.roles or sampler.is_vllm or sampler.shares_weights:
            return 0
        source, target = topology.roles["policy"].layout, sampler.layout
        on_gpu = topology.device_type == "cuda"
        # With equal layouts, only the norms that tp's first rank answers for move.
        packing = 4 if sampler.is_apart or source != target else int(source.tp > 1)
        bucket = bucket_size(int(sampler.sync.bucket_mb * MB), on_gpu)
        return min((packing + on_gpu) * bucket, size * self._model.parameters)

    def with_cache(self, plan: RankPlan, rank: int) -> RankPlan:
        if not self._has(rank):
            return plan
        topology, sampler, workload = self._topology, self._sampler, self._topology.workload.of_sampler
        (token_bytes, state_bytes), gpu_bytes = self._cache_bytes(), topology.hardware.gpu_bytes
        samples = -(-workload.sampled // sampler.layout.dp)
        running, config = min(samples, most_samples(gpu_bytes is not None)), sampler.spec.config
        tokens = min(pass_tokens(gpu_bytes is not None), workload.tokens(samples))
        scratch = tokens * sampler.dtype.itemsize * self._model.token_size(sampler.layout.tp).layer
        scratch += 3 * 4 * running * config.vocab_size // sampler.layout.tp  # logits, and the draw's copies
        own = rank - topology.first_sampler_rank
        scratch = max(
            scratch, picture_bytes(topology, sampler.spec, sampler.dtype, sampler.layout, own, False)
        )
        held = plan.held + _CONTEXT_BYTES * sampler.sleeps  # vLLM's process has one of its own
        wanted = workload.tokens(samples) * token_bytes + running * state_bytes
        longest = workload.longest
        if sampler.kv_cache_mb is not None:
            room = int(sampler.kv_cache_mb * MB)
        elif sampler.is_vllm and gpu_bytes:
            room = max(0, int(_VLLM_SHARE * gpu_bytes) - held - scratch)
        else:
            spare = None if gpu_bytes is None else max(0, gpu_bytes - held)
            room = int(auto_cache_bytes(spare, topology.hardware.host_bytes, sampler.layout.ranks))
        if sampler.is_vllm and gpu_bytes:
            # It takes all its room at the start, and wants a whole context to fit.
            wanted, longest = room, workload.max_length
        kv_cache = min(room, wanted) + scratch
        return replace(
            plan,
            kv_cache=kv_cache,
            kv_missing=max(0, longest * token_bytes + state_bytes - room),
            peak=max(plan.peak, held + kv_cache),
        )


def sync_received(topology: Topology, rank: int) -> int:
    """From other ranks, in each sync but the first, which moves frozen weights too."""
    sampler, policy, own = topology.sampler, topology.roles["policy"], rank - topology.first_sampler_rank
    if sampler is None or sampler.shares_weights or not 0 <= own < sampler.layout.ranks:
        return 0
    model = footprint(sampler.spec)
    numel = model.holding(sampler.layout, 1, own).total("trained")
    if not sampler.is_apart and rank < policy.layout.ranks:
        numel -= model.synced_in_place(policy.layout, policy.chunks, rank, sampler.layout)
    return numel * sampler.dtype.itemsize
