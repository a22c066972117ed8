"""`syncline plan`: what a run would need, from the model's config.json alone, and one row as it would see it."""

from dataclasses import dataclass, replace

from syncline.algorithms.off_policy import resolve_correction
from syncline.config.limits import MOST_PIPELINE_PASSES
from syncline.config.load import load_config
from syncline.config.schema import Config
from syncline.episodes.toolbox import Toolbox
from syncline.errors import InputError
from syncline.models.spec import ModelSpec
from syncline.models.tower_sizes import TowerSize
from syncline.parallel.mesh import Layout
from syncline.pipeline.schedules import Schedule, make_schedule
from syncline.report.example import Piece
from syncline.rewards.entries import reward_models
from syncline.run.example import example_pieces
from syncline.run.sources import all_rewards, read_sources
from syncline.run.task import mixed
from syncline.runtime.hardware import find_hardware
from syncline.runtime.inputs import read_model
from syncline.runtime.role_models import find_models
from syncline.topology.fit import Verdict, judge
from syncline.topology.footprint import footprint
from syncline.topology.memory import RankPlan, cache_bytes, plan_ranks, sync_received
from syncline.topology.resolve import resolve_topology
from syncline.topology.search import pick_layout
from syncline.topology.topology import Hardware, Topology, reward_role
from syncline.vllm.settings import vllm_settings
from syncline.vllm.support import require_support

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
    parameters: int  # with the vision tower's
    tower: TowerSize | None
    micro_batches: int
    schedule: Schedule
    kv_bytes_per_token: int  # on the sampler rank that needs most
    state_bytes_per_sequence: int  # the same, of recurrent layers
    ranks: list[RankPlan]
    others: list[OtherModel]
    verdict: Verdict
    gpus: int | None  # that a layout was to be picked for
    overrides: list[str]  # that make it, if one fits. `config` has them, or those of the nearest
    fits: bool


def make_plan(config: Config, gpus: int | None = None, gpu_bytes: int | None = None) -> Plan:
    """With `gpus` or `gpu_bytes`, it is for GPUs whatever the config's device."""
    if gpus or gpu_bytes:
        config = load_config(config, ["device=cuda"])
    models = find_models(config, reward_models(all_rewards(config)))
    hardware = Hardware(gpu_bytes) if gpu_bytes else find_hardware(config, needs_device=False)
    overrides, is_found = pick_layout(config, models, hardware, gpus) if gpus else ([], True)
    config = load_config(config, overrides) if overrides else config
    topology = resolve_topology(config, models, hardware)
    resolve_correction(config, topology.is_exact)  # for what it refuses
    sampler, rank_count = topology.sampler, topology.devices
    if sampler and sampler.is_vllm:
        require_support(vllm_settings(config, topology))
        rank_count += sampler.layout.ranks * sampler.is_external
    count = topology.roles["policy"].micro_batches(topology.workload).passes
    if count * config.trainer.pp > MOST_PIPELINE_PASSES:
        raise InputError(
            f"A step could take {count:,} micro-batches on each rank, and plan schedules at most "
            f"{MOST_PIPELINE_PASSES // config.trainer.pp:,}. Lower batch_size or rollout.max_completion_length."
        )
    ranks = [
        replace(plan, sync_received=sync_received(topology, rank))
        for rank, plan in enumerate(plan_ranks(topology, range(rank_count)))
    ]
    verdict = judge(topology, ranks)
    fits = is_found and verdict.fits
    return Plan(
        config,
        topology,
        _parameters(topology.spec),
        footprint(topology.spec).tower,
        count,
        make_schedule(config.trainer.pipeline, config.trainer.pp, count),
        *(cache_bytes(sampler) if sampler else (0, 0)),
        ranks,
        _other_models(topology),
        verdict,
        gpus,
        overrides if fits else [],
        fits,
    )


def _parameters(spec: ModelSpec) -> int:
    model = footprint(spec)
    return model.parameters + (model.tower.parameters if model.tower and spec.source.tower != "full" else 0)


def _other_models(topology: Topology) -> list[OtherModel]:
    whole = str(Layout(replicate=topology.whole_replicas))
    return [
        OtherModel(name, _parameters(role.spec), str(role.layout), role.optimizer is not None)
        for name, role in topology.roles.items()
        if name != "policy"
    ] + [
        OtherModel(reward_role(name), each.count_parameters(), whole, False)
        for name, each in topology.whole_classifiers.items()
    ]


def plan_example(plan: Plan) -> list[Piece]:
    """From the first rows alone, so that a large dataset is neither read nor downloaded."""
    config = plan.config
    rows = read_sources(config, "train", None, first=EXAMPLE_ROWS)
    inputs = read_model(
        config, reward_models(all_rewards(config)), planned_for=plan.topology.hardware, rows=rows
    )
    with Toolbox(config) as toolbox:
        return example_pieces(mixed(inputs, rows, toolbox), config)
