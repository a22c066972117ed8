"""`syncline plan`: what a run would need, from the model's config.json alone, and one row as it would see it."""

from dataclasses import dataclass
from functools import cache

from syncline.algorithms.off_policy import resolve_correction
from syncline.config.limits import MOST_PIPELINE_PASSES
from syncline.config.schema import Config
from syncline.episodes.toolbox import Toolbox
from syncline.errors import InputError
from syncline.models.sizes import CacheShapes, cache_shapes
from syncline.models.stages import split_layers
from syncline.parallel.mesh import Axis, Layout
from syncline.pipeline.schedules import Schedule, make_schedule
from syncline.report.example import Piece
from syncline.rewards.entries import reward_models
from syncline.run.example import example_pieces
from syncline.run.task import read_rows, tokenised
from syncline.runtime.hardware import find_hardware
from syncline.runtime.inputs import find_models, read_model
from syncline.runtime.model import least_micro_batches
from syncline.topology.memory import Footprint, RankPlan, footprint, plan_ranks
from syncline.topology.resolve import resolve_topology
from syncline.topology.topology import Role, SamplerRole, Topology, reward_role
from syncline.trainer.memory import activation_bytes_per_token
from syncline.vllm.settings import vllm_settings
from syncline.vllm.support import require_support

ASSUMED_PROMPT_TOKENS = 256  # the rows aren't measured
ASSUMED_ANSWER_TOKENS = 256  # of an offline row
EXAMPLE_ROWS = 1000


@dataclass(frozen=True)
class OtherModel:
    """A model beside the policy."""

    name: str
    parameters: int
    layout: str
    trains: bool


@dataclass(frozen=True)
class Plan:
    config: Config
    topology: Topology
    parameters: int
    micro_batches: int
    schedule: Schedule
    kv_bytes_per_token: int  # on the sampler rank that needs most
    state_bytes_per_sequence: int  # the same, of recurrent layers
    ranks: list[RankPlan]
    others: list[OtherModel]


def _step_size(config: Config) -> tuple[int, int]:
    """A step's tokens, and how many parts they can be shared out in."""
    algorithm = config.algorithm
    if not algorithm.is_online:
        answers = 1 if algorithm.name == "sft" else 2
        return config.batch_size * (
            ASSUMED_PROMPT_TOKENS + answers * ASSUMED_ANSWER_TOKENS
        ), config.batch_size
    samples = -(-config.batch_size * algorithm.num_generations // algorithm.num_minibatches)
    prompts = -(-samples // algorithm.num_generations)
    return prompts * ASSUMED_PROMPT_TOKENS + samples * config.rollout.max_completion_length, samples


def _micro_batches(config: Config, role: Role) -> tuple[int, int]:
    """How many a dp rank gets in a step, and the tokens of each."""
    total, samples = _step_size(config)
    tokens = -(-total // role.trainer.dp)
    count, budget = least_micro_batches(role, samples)
    if budget is not None:
        count = max(count, min(-(-tokens // budget), -(-samples // role.trainer.dp)))
    if count * role.trainer.pp > MOST_PIPELINE_PASSES:
        raise InputError(
            f"A step could take {count:,} micro-batches on each rank, and plan schedules at most "
            f"{MOST_PIPELINE_PASSES // role.trainer.pp:,}. Lower batch_size or rollout.max_completion_length."
        )
    return count, -(-tokens // count)


def make_plan(config: Config) -> Plan:
    models = find_models(config, reward_models(config.rewards))
    topology = resolve_topology(config, models, find_hardware(config, needs_device=False))
    resolve_correction(config, topology.is_exact)  # for what it refuses
    sampler, vllm_ranks, schedule_of = topology.sampler, 0, cache(make_schedule)
    if sampler and sampler.is_vllm:
        require_support(vllm_settings(config, topology))
        vllm_ranks = sampler.layout.ranks

    def activations(model: Footprint, rank: int) -> int:
        (count, tokens), trainer = _micro_batches(config, model.role), model.role.trainer
        recompute = trainer.activation_checkpointing is True
        token_bytes = activation_bytes_per_token(model.spec, trainer.tp, topology.dtype, recompute)
        slot = tokens * model.chunk_share(rank) * token_bytes
        slots = schedule_of(trainer.pipeline, trainer.pp, count).peak_slots
        return int(slot * slots[rank // (trainer.replicas * trainer.tp)])

    others = [
        OtherModel(name, footprint(role).parameters, str(role.layout), role.optimizer is not None)
        for name, role in topology.roles.items()
        if name != "policy"
    ] + [
        OtherModel(
            reward_role(name), each.count_parameters(), str(Layout(replicate=topology.whole_replicas)), False
        )
        for name, each in topology.whole_classifiers.items()
    ]
    policy = footprint(topology.roles["policy"])
    count, _ = _micro_batches(config, policy.role)
    caches = _cache_shapes(sampler) if sampler and not sampler.spec.general else []
    return Plan(
        config,
        topology,
        policy.parameters,
        count,
        schedule_of(config.trainer.pipeline, config.trainer.pp, count),
        max(each.token_bytes(sampler.dtype) for each in caches) if sampler and caches else 0,
        max((each.sequence_bytes for each in caches), default=0),
        plan_ranks(topology, topology.ranks + vllm_ranks, activations),
        others,
    )


def _cache_shapes(sampler: SamplerRole) -> list[CacheShapes]:
    """Of each rank of a replica."""
    ranks = tuple(range(sampler.layout.tp))
    stages = split_layers(sampler.spec, sampler.layout.pp)
    return [cache_shapes(sampler.spec.config, Axis(ranks, index), span) for index in ranks for span in stages]


def plan_example(config: Config) -> list[Piece]:
    """From the first rows alone, so that a large dataset is neither read nor downloaded."""
    rows = read_rows(config, "train", None, first=EXAMPLE_ROWS)
    inputs = read_model(config, reward_models(config.rewards), needs_device=False)
    with Toolbox(config) as toolbox:
        return example_pieces(tokenised(inputs, rows, toolbox), config)
