"""What a config's `auto` values come to, for one model on this machine. Every worker gets this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from syncline.algorithms.off_policy import Correction
from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.models.classifier import Classifier
from syncline.models.families import expert_layers
from syncline.models.spec import ModelSpec
from syncline.models.split import check_layout
from syncline.models.variants import with_adapters, with_score_head
from syncline.parallel.mesh import Layout
from syncline.pipeline.schedules import resolve_chunks
from syncline.pretrained.weights import with_head_as_stored
from syncline.topology.memory import plan_ranks
from syncline.topology.roles import Role, cast_roles, reward_role
from syncline.trainer.memory import token_budget
from syncline.trainer.sharding import trainer_layout


@dataclass(frozen=True)
class Setup:
    config: Config
    spec: ModelSpec
    device_type: str
    dtype: torch.dtype  # the trainer's compute dtype
    sampler_dtype: torch.dtype
    trainer: Layout | None  # None when only a sampler is evaluated
    sampler: Layout  # unused unless the run `samples`
    end_token_ids: frozenset[int]
    roles: Mapping[str, Role]  # the models with weights of their own on the trainer's side
    gpu_bytes: int | None  # of one GPU
    classifiers: Mapping[str, Classifier] = field(default_factory=dict)  # the reward models, by name

    @property
    def trainer_ranks(self) -> int:
        """The roles share ranks: each takes the first so many."""
        return max([self.stock_replicas, *(role.layout.ranks for role in self.roles.values())])

    @property
    def stock_classifiers(self) -> dict[str, Classifier]:
        """The reward models that transformers runs."""
        return {name: each for name, each in self.classifiers.items() if reward_role(name) not in self.roles}

    @property
    def stock_replicas(self) -> int:
        """How many ranks hold those."""
        return self.config.roles.reward_trainer(self.config.trainer).dp if self.stock_classifiers else 0

    def token_budget(self, role: Role) -> int:
        return token_budget(role.spec, role.trainer, self.dtype, self._spare_gpu_bytes)

    @cached_property
    def _spare_gpu_bytes(self) -> int | None:
        """What the models leave of the fullest GPU on the trainer's side."""
        if self.gpu_bytes is None:
            return None
        return self.gpu_bytes - max(rank.peak for rank in plan_ranks(self, self.trainer_ranks))

    @property
    def companions(self) -> dict[str, Role]:
        """The roles that belong to the run's state: all but the policy and the reward models."""
        apart = {"policy", *map(reward_role, self.classifiers)}
        return {name: role for name, role in self.roles.items() if name not in apart}

    @property
    def trained_roles(self) -> list[str]:
        """The policy first."""
        return [name for name, role in self.roles.items() if role.optimizer is not None]

    @property
    def uses_vllm(self) -> bool:
        return self.config.rollout.engine == "vllm"

    @property
    def ranks(self) -> int:
        """Those that the run's cluster seats, which leaves out vLLM's."""
        sides = (0 if self.uses_vllm else self.sampler.ranks, self.trainer_ranks)
        return max(sides) if self.colocated or self.trainer is None else sum(sides)

    @property
    def samples(self) -> bool:
        return self.config.algorithm.is_online

    @property
    def colocated(self) -> bool:
        return self.config.driver.mode == "colocated"

    @property
    def shares_weights(self) -> bool:
        """A single rank can sample straight from the trainer's float32 weights, with no copy."""
        is_alone = self.trainer is not None and self.ranks == 1 and not self.uses_vllm
        return is_alone and self.is_exact and self.config.sync.every == 1

    @property
    def is_exact(self) -> bool:
        """Whether, on the same weights, the two sides differ by no more than float32's rounding."""
        return self.dtype == self.sampler_dtype == torch.float32

    @property
    def correction(self) -> Correction | None:
        algorithm = self.config.algorithm
        mode: str = algorithm.off_policy_correction
        if mode == "auto":
            can_be_stale = self.config.driver.staleness_bound > 0 or self.config.sync.every > 1
            mode = "token_truncate" if can_be_stale or not self.is_exact else "none"
        return None if mode == "none" else Correction.named(mode, algorithm.importance_cap)

    @property
    def export_dtype(self) -> torch.dtype:
        # Adapters are computed apart from the base, and merging them in bfloat16 would round most of them away.
        return _dtype(self.config.export.dtype, torch.float32 if self.config.lora else self.dtype)


def make_setup(
    config: Config,
    spec: ModelSpec,
    end_token_ids: frozenset[int],
    *,
    trains: bool = True,
    needs_device: bool = True,
) -> Setup:
    """Refuses a layout that the model can't take. Without `needs_device`, `device: cuda` needs no GPU here,
    and no weights are looked at."""
    has_gpu = torch.cuda.is_available()
    if config.device == "cuda" and needs_device and not has_gpu:
        raise InputError(
            "device=cuda, but torch finds no GPU. Use device=cpu, or install a CUDA build of torch."
        )
    on_gpu = config.device == "cuda" or (config.device == "auto" and has_gpu)
    dtype = _dtype(config.dtype, torch.bfloat16 if on_gpu else torch.float32)
    if config.algorithm.name == "reward_model":
        spec = with_score_head(spec)
    if config.lora is not None:
        spec = with_adapters(spec, config.lora)
    rollout = config.rollout
    fitting = config.trainer.ranks // (rollout.tp * rollout.pp) if config.driver.mode == "colocated" else 1
    if rollout.engine == "vllm":
        fitting = len(rollout.vllm.urls)
    replicas = max(1, fitting) if rollout.dp == "auto" else rollout.dp
    sampler, trainer = (
        Layout(pp=rollout.pp, replicate=replicas, tp=rollout.tp),
        trainer_layout(config.trainer),
    )
    check_layout(spec, trainer, resolve_chunks(config.trainer.pipeline, trainer.pp), "trainer")
    check_layout(spec, sampler, 1, "rollout")
    if config.algorithm.router_aux_loss_coef and not expert_layers(spec.config):
        raise InputError("algorithm.router_aux_loss_coef has no effect: the model has no experts. Remove it.")
    gpu_bytes = None
    if on_gpu:
        gpu_bytes = torch.cuda.get_device_properties(0).total_memory if has_gpu else 80 * 2**30
    has_trainer = trains or not config.algorithm.is_online or rollout.engine == "vllm"  # it feeds vLLM
    setup = Setup(
        config,
        spec,
        "cuda" if on_gpu else "cpu",
        dtype,
        _dtype(rollout.dtype, dtype),
        trainer if has_trainer else None,
        sampler,
        end_token_ids,
        cast_roles(config, spec, trains) if has_trainer else {},
        gpu_bytes,
    )
    if trains and setup.correction is None and config.algorithm.changed("importance_cap"):
        raise InputError(
            "algorithm.importance_cap has no effect, as this run makes no off-policy correction. "
            "Remove it, or set algorithm.off_policy_correction."
        )
    return _with_heads_as_stored(setup) if needs_device else setup


def _with_heads_as_stored(setup: Setup) -> Setup:
    spec = with_head_as_stored(setup.spec)
    roles = {
        name: replace(role, spec=spec if name == "policy" else with_head_as_stored(role.spec))
        for name, role in setup.roles.items()
    }
    return replace(setup, spec=spec, roles=roles)


def _dtype(name: str, auto: torch.dtype) -> torch.dtype:
    return auto if name == "auto" else getattr(torch, name)
