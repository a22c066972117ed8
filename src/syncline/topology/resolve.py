"""From a config, its models and the hardware to a topology."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from syncline.config.roles import CriticConfig, ReferenceConfig
from syncline.config.schema import Config
from syncline.config.trainer import OptimizerConfig, TrainerConfig
from syncline.errors import InputError
from syncline.models.classifier import Classifier
from syncline.models.families import FAMILIES
from syncline.models.paths import check_layout, tuned_only
from syncline.models.sizes import expert_layers
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Layout
from syncline.pipeline.schedules import resolve_chunks
from syncline.topology.replay import Replays, resolve_replays
from syncline.topology.sizing import sized
from syncline.topology.topology import TEACHER, Hardware, Role, SamplerRole, Topology, reward_role
from syncline.topology.workload import find_workload
from syncline.trainer.sharding import trainer_layout


@dataclass(frozen=True)
class Models:
    """The models that a config names, without their weights."""

    specs: Mapping[str, ModelSpec]  # by role
    end_token_ids: frozenset[int] = frozenset()
    classifiers: Mapping[str, Classifier] = field(default_factory=dict)  # the reward models, by name

    def changed(self, change: Callable[[ModelSpec], ModelSpec]) -> "Models":
        return replace(self, specs={name: change(spec) for name, spec in self.specs.items()})


class Companion(NamedTuple):
    """A model beside the policy, as the config describes it."""

    key: str
    section: ReferenceConfig
    gives_values: bool = False
    optimizer: OptimizerConfig | None = None


def companions(config: Config, trains: bool) -> dict[str, Companion]:
    roles, found = config.roles, {}
    if roles.teacher and (trains or config.algorithm.name == "distill"):
        found["teacher"] = Companion(TEACHER, roles.teacher)
    if config.algorithm.is_online and not trains:  # an evaluation samples and scores
        return found
    reference = roles.reference or ReferenceConfig()
    # With LoRA, the policy with its adapters off is the reference, if that is the model from which it started.
    is_apart = config.lora is None or bool(config.lora.changed("modules_to_save", "adapter"))
    is_apart |= config.model.tower == "full"
    if config.has_reference and (is_apart or reference.changed("model", "trainer")):
        found["reference"] = Companion("roles.reference", reference)
    if config.algorithm.name == "ppo" or roles.critic:
        critic = roles.critic or CriticConfig()
        found["critic"] = Companion("roles.critic", critic, True, critic.optimizer or config.optimizer)
    for name, extra in roles.extra.items():
        found[name] = Companion(f"roles.extra.{name}", extra, extra.head == "values", extra.optimizer)
    return found


def resolve_topology(
    config: Config, models: Models, hardware: Hardware, *, trains: bool = True, only_rewards: bool = False
) -> Topology:
    """Refuses a layout that its model can't take. With `only_rewards`, the ranks hold just the reward models."""
    on_gpu, policy = hardware.gpu_bytes is not None, models.specs["policy"]
    dtype = resolve_dtype(config.dtype, torch.bfloat16 if on_gpu else torch.float32)
    roles = _roles(config, models, dtype, trains)
    if only_rewards:
        roles = {name: roles[name] for name in map(reward_role, models.classifiers) if name in roles}
    if config.algorithm.router_aux_loss_coef:
        _require_balance_loss(policy)
    is_any_whole = any(each.decoder is None for each in models.classifiers.values())
    replicas = (config.roles.reward_model.trainer or config.trainer).dp * is_any_whole
    workload = find_workload(config, policy.context_length)
    topology = Topology(policy, hardware, workload, dtype, roles, None, models.classifiers, replicas)
    if config.algorithm.is_online and not only_rewards:
        topology = replace(topology, sampler=_sampler(config, topology, models.end_token_ids, trains))
    return sized(topology) if roles else topology


def _require_balance_loss(spec: ModelSpec) -> None:
    if spec.general:
        raise tuned_only(spec, "algorithm.router_aux_loss_coef", "Remove it.")
    if not expert_layers(spec.config):
        raise InputError("algorithm.router_aux_loss_coef has no effect: the model has no experts. Remove it.")
    if (family := FAMILIES[spec.config.model_type]).mixture and not family.mixture.has_balance_loss:
        raise InputError(
            f"algorithm.router_aux_loss_coef: transformers defines no balance loss for {family.name}. Remove it."
        )


def resolve_dtype(name: str, auto: torch.dtype) -> torch.dtype:
    return auto if name == "auto" else getattr(torch, name)


def _roles(config: Config, models: Models, dtype: torch.dtype, trains: bool) -> dict[str, Role]:
    roles = {}

    def add(name: str, key: str, own: TrainerConfig | None, optimizer: OptimizerConfig | None) -> None:
        spec, trainer = models.specs[name], own or config.trainer
        try:
            check_layout(
                spec, trainer_layout(trainer), resolve_chunks(trainer.pipeline, trainer.pp), "trainer"
            )
        except InputError as error:
            if key and own is None:
                raise InputError(
                    f"{key}: {error} Or give it a layout of its own, as {key}.trainer."
                ) from None
            raise InputError(f"{key}.{error}".lstrip(".")) from None
        optimizer = optimizer and optimizer.resolved(config.algorithm.learning_rate)
        roles[name] = Role(key, spec, trainer, optimizer, dtype, config.algorithm.router_aux_loss_coef)

    add("policy", "", None, config.optimizer if trains else None)
    # The built-in sampler can read the weights itself, but vLLM gets them from the trainer's ranks.
    only_samples = not trains and config.algorithm.is_online and config.algorithm.name != "distill"
    if only_samples and config.rollout.engine != "vllm":
        del roles["policy"]
    for name, each in companions(config, trains).items():
        add(name, each.key, each.section.trainer, each.optimizer)
    own = config.roles.reward_model.trainer
    if own is not None and not models.classifiers:
        raise InputError("roles.reward_model has no effect, as `rewards` names no model. Remove it.")
    for name, classifier in models.classifiers.items():
        if classifier.decoder is not None:
            add(reward_role(name), "roles.reward_model", own, None)
        elif own and (keys := own.changed(*(key for key in type(own).model_fields if key != "dp"))):
            raise InputError(
                f"roles.reward_model.trainer.{keys[0]} can't apply to {classifier.source.path}, which "
                "transformers runs whole on each rank. Set only dp."
            )
    return roles


def _sampler(config: Config, trainers: Topology, end_token_ids: frozenset[int], trains: bool) -> SamplerRole:
    rollout, is_vllm = config.rollout, config.rollout.engine == "vllm"
    colocated, has_policy = config.driver.mode == "colocated", "policy" in trainers.roles
    sleeps = is_vllm and colocated and not rollout.vllm.urls and trainers.device_type == "cuda"
    shared = config.trainer.ranks if sleeps or (colocated and not is_vllm) else 0
    fitting = len(rollout.vllm.urls) or shared // (rollout.tp * rollout.pp)
    layout = Layout(
        pp=rollout.pp, replicate=max(1, fitting) if rollout.dp == "auto" else rollout.dp, tp=rollout.tp
    )
    check_layout(trainers.spec, layout, 1, "rollout")
    if is_vllm and trainers.spec.general:
        raise tuned_only(trainers.spec, "rollout.engine=vllm", "Use rollout.engine=builtin.")
    dtype, is_apart = resolve_dtype(rollout.dtype, trainers.dtype), is_vllm or (has_policy and not colocated)
    is_alone = has_policy and not is_apart and layout.ranks == trainers.ranks == 1
    return SamplerRole(
        trainers.spec,
        layout,
        dtype,
        end_token_ids,
        None if rollout.kv_cache_mb == "auto" else rollout.kv_cache_mb,
        is_vllm,
        is_apart,
        is_alone and dtype == trainers.dtype == torch.float32 and config.sync.every == 1,
        config.sync,
        sleeps,
        bool(rollout.vllm.urls),
        resolve_replays(config, trainers.spec, trainers.device_type) if trains else Replays(),
    )
