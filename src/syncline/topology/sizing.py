"""What `auto` comes to where memory decides it: the sharding stage, micro-batches' sizes, and what is recomputed."""

from dataclasses import replace

from syncline.topology.fit import judge
from syncline.topology.footprint import footprint
from syncline.topology.memory import fullest_ranks, plan_ranks
from syncline.topology.passes import peak_slots
from syncline.topology.topology import Role, Topology
from syncline.trainer.memory import kept_tokens, longest_prefix, token_budget
from syncline.trainer.sharing import Budget

_LEAST_SPARE_SHARE = 0.15  # of a rank's memory, as samples may be longer than was assumed


def sized(topology: Topology) -> Topology:
    """Each stage moves more bytes than the one before, so it takes the lowest that leaves room, or else the leanest."""
    sections = [topology.section(role) for role in topology.roles.values() if _may_choose_stage(role)]
    if not sections:
        return _with_budgets(topology, _spare_bytes(topology))
    # The KV cache is held between steps, when all stages hold the same.
    tried, no_cache = [], topology.sampler and replace(topology.sampler, kv_cache_mb=0)
    for stage in (None, 2, 3):
        roles = {name: _at_stage(role, stage) for name, role in topology.roles.items()}
        staged = replace(topology, roles=roles, picked_stages=dict.fromkeys(sections, stage) if stage else {})
        staged = _with_budgets(staged, spare_bytes := _spare_bytes(staged))
        verdict = judge(replace(staged, sampler=no_cache))
        if verdict.is_roomy and spare_bytes >= _LEAST_SPARE_SHARE * _rank_bytes(topology):
            return staged
        tried.append((verdict.needed, staged))
    return min(tried, key=lambda each: each[0])[1]


def _may_choose_stage(role: Role) -> bool:
    return role.trainer.sharding.stage == "auto" and role.trainer.replicas > 1 and role.trainer.pp == 1


def _at_stage(role: Role, stage: int | None) -> Role:
    if stage is None or not _may_choose_stage(role):
        return role
    sharding = role.trainer.sharding.model_copy(update={"stage": stage})
    return replace(role, trainer=role.trainer.model_copy(update={"sharding": sharding}))


def _rank_bytes(topology: Topology) -> int:
    """On CPUs, all ranks are taken to share one host."""
    return topology.hardware.gpu_bytes or topology.hardware.host_bytes // topology.devices


def _spare_bytes(topology: Topology) -> int:
    """What the models and their logits leave a trainer's rank."""
    ranks = [rank for rank in fullest_ranks(topology) if rank < topology.trainer_ranks]
    plans, on_cpu = plan_ranks(topology, ranks, with_tokens=False), topology.device_type == "cpu"
    return _rank_bytes(topology) - max(plan.peak + plan.host_copies * on_cpu for plan in plans)


def _with_budgets(topology: Topology, spare_bytes: int) -> Topology:
    roles = {name: _with_budget(role, topology, spare_bytes) for name, role in topology.roles.items()}
    return replace(topology, roles=roles)


def _with_budget(role: Role, topology: Topology, spare_bytes: int) -> Role:
    config, on_gpu = role.trainer, topology.device_type == "cuda"
    model = footprint(role.spec).token_size(config.tp), config, role.dtype
    tokens = token_budget(*model, spare_bytes if on_gpu else None)
    budget = Budget(
        tokens,
        recomputes=config.activation_checkpointing == "auto",
        longest_prefix=max(tokens, longest_prefix(*model, spare_bytes)),
        is_for_speed=config.micro_batch_tokens == "auto" and not on_gpu,
    )
    role, kept = replace(role, token_budget=tokens, budget=budget), kept_tokens(*model, spare_bytes)
    if is_gpipe := config.pipeline.schedule == "gpipe":  # it holds every micro-batch at once
        slots = peak_slots(role, role.micro_batches(topology.workload).passes)
        kept = kept * config.pp // max(config.pp, *slots)
    # A general model's attention may grow with the square, and GPipe's micro-batches be more than was planned for.
    if config.micro_batch_tokens != "auto" or is_gpipe or role.spec.general:
        kept = min(kept, tokens)
    return replace(role, kept_tokens=kept)
