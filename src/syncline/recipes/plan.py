"""`syncline plan`: what a run would need, from the model's config.json alone, and one row as it would see it."""

from dataclasses import dataclass
from functools import cache

from syncline.config.limits import MOST_PIPELINE_PASSES
from syncline.config.schema import Config
from syncline.episodes.toolbox import Toolbox
from syncline.errors import InputError
from syncline.models.spec import find_model
from syncline.models.split import split_layers
from syncline.parallel.mesh import Layout
from syncline.pipeline.schedules import Schedule, make_schedule
from syncline.recipes.inputs import read_model, read_prompts, read_rows
from syncline.recipes.offline import read_lessons
from syncline.recipes.reward_models import place_reward_models
from syncline.report.example import Piece
from syncline.run.example import example_pieces
from syncline.runtime.model import least_micro_batches
from syncline.topology.memory import Footprint, RankPlan, plan_ranks
from syncline.topology.roles import Role, reward_role
from syncline.topology.topology import Setup, make_setup
from syncline.trainer.memory import activation_bytes_per_token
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
    setup: Setup
    parameters: int
    micro_batches: int
    schedule: Schedule
    kv_bytes_per_token: int  # on the sampler rank that needs most
    ranks: list[RankPlan]
    others: list[OtherModel]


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


def _micro_batches(setup: Setup, role: Role) -> tuple[int, int]:
    """How many a dp rank gets in a step, and the tokens of each."""
    total, samples = _step_size(setup.config)
    tokens = -(-total // role.trainer.dp)
    count, budget = least_micro_batches(setup, role, samples)
    if budget is not None:
        count = max(count, min(-(-tokens // budget), -(-samples // role.trainer.dp)))
    if count * role.trainer.pp > MOST_PIPELINE_PASSES:
        raise InputError(
            f"A step could take {count:,} micro-batches on each rank, and plan schedules at most "
            f"{MOST_PIPELINE_PASSES // role.trainer.pp:,}. Lower batch_size or rollout.max_completion_length."
        )
    return count, -(-tokens // count)


def make_plan(config: Config) -> Plan:
    setup = make_setup(config, find_model(config.model), frozenset(), needs_device=False)
    setup = place_reward_models(setup, fetch=False)
    if setup.uses_vllm:
        require_support(setup)
    schedule_of = cache(make_schedule)

    def activations(model: Footprint, rank: int) -> int:
        (count, tokens), trainer = _micro_batches(setup, model.role), model.role.trainer
        recompute = trainer.activation_checkpointing is True
        token_bytes = activation_bytes_per_token(model.spec, trainer.tp, setup.dtype, recompute)
        slot = tokens * model.chunk_share(rank) * token_bytes
        slots = schedule_of(trainer.pipeline, trainer.pp, count).peak_slots
        return int(slot * slots[rank // (trainer.dp * trainer.tp)])

    others = [
        OtherModel(name, Footprint(setup, role).parameters, str(role.layout), role.optimizer is not None)
        for name, role in setup.roles.items()
        if name != "policy"
    ] + [
        OtherModel(
            reward_role(name), each.count_parameters(), str(Layout(replicate=setup.stock_replicas)), False
        )
        for name, each in setup.stock_classifiers.items()
    ]
    policy, spec, sampler = Footprint(setup, setup.roles["policy"]), setup.spec, setup.sampler
    count, _ = _micro_batches(setup, policy.role)
    kv_heads = max(len(policy.slice(sampler.tp, index).heads.kv) for index in range(sampler.tp))
    layers = max(map(len, split_layers(spec, sampler.pp)))
    return Plan(
        setup,
        policy.parameters,
        count,
        schedule_of(config.trainer.pipeline, config.trainer.pp, count),
        2 * layers * kv_heads * spec.head_dim * setup.sampler_dtype.itemsize if setup.samples else 0,
        plan_ranks(setup, setup.ranks + sampler.ranks * setup.uses_vllm, activations),
        others,
    )


def plan_example(config: Config) -> list[Piece]:
    """From the first rows alone, so that a large dataset is neither read nor downloaded."""
    rows = read_rows(config, "train", None, first=EXAMPLE_ROWS)
    inputs = read_model(config, needs_device=False)
    if not config.algorithm.is_online:
        return example_pieces(read_lessons(inputs, rows), config)
    with Toolbox(config) as toolbox:
        return example_pieces(read_prompts(inputs, rows, toolbox), config)
