"""What a config's `auto` values come to, for its models on some hardware. Every rank is sent this."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch

from syncline.config.rollout import SyncConfig
from syncline.config.trainer import OptimizerConfig, TrainerConfig
from syncline.models.classifier import Classifier
from syncline.models.spec import ModelSpec
from syncline.parallel.mesh import Layout
from syncline.pipeline.schedules import resolve_chunks
from syncline.topology.replay import Replays
from syncline.topology.workload import MicroBatches, Workload
from syncline.trainer.sharding import trainer_layout
from syncline.trainer.sharing import Budget

TEACHER = "roles.teacher"  # the key of its role. A flow's `roles.extra.teacher` has the same name


@dataclass(frozen=True)
class Hardware:
    gpu_bytes: int | None = None  # of one GPU; None on CPUs
    host_bytes: int = 0  # all of it, not what is free
    is_assumed: bool = False  # no GPU could be asked, so the sizes are a guess
    swap_bytes: int = 0
    other_hosts_bytes: int = 0  # of a cluster of CPUs, beside its smallest host's

    @property
    def capacity(self) -> int:
        """What a GPU has for its rank, or the hosts for all CPU ranks."""
        return self.gpu_bytes or self.host_bytes + self.other_hosts_bytes


@dataclass(frozen=True)
class Role:
    """A model with weights of its own on the trainer's ranks."""

    key: str  # its section of the config, such as roles.critic; empty for the policy
    spec: ModelSpec
    trainer: TrainerConfig
    optimizer: OptimizerConfig | None  # None: frozen
    dtype: torch.dtype  # of compute
    router_aux_loss_coef: float
    token_budget: int = 0  # of a micro-batch
    kept_tokens: int = 0  # `activation_checkpointing: auto` recomputes a pass over more
    budget: Budget = field(default_factory=Budget)  # of its micro-batches and the prefixes that they share

    @property
    def layout(self) -> Layout:
        return trainer_layout(self.trainer)

    @property
    def chunks(self) -> int:
        """Pipeline stages on each rank."""
        return resolve_chunks(self.trainer.pipeline, self.trainer.pp)

    def least_micro_batches(self, sequences: int) -> tuple[int, int | None]:
        """The fewest micro-batches that a dp rank gets, and the token budget, if any, that may make it more."""
        config = self.trainer
        if (count := config.pipeline.num_micro_batches) != "auto":
            return count, None if config.micro_batch_tokens == "auto" else self.token_budget
        # A pipeline needs a few micro-batches to keep its stages busy.
        count = 1 if config.pp == 1 else min(2 * config.pp, math.ceil(sequences / config.dp))
        return count, self.token_budget

    def micro_batches(self, workload: Workload) -> MicroBatches:
        count, tokens = self.least_micro_batches(workload.step_samples)
        if self.spec.general:  # it shares no prompts
            workload = replace(workload, group=1)
        return workload.micro_batches(self.trainer.dp, replace(self.budget, tokens=tokens), count)


@dataclass(frozen=True)
class SamplerRole:
    """The policy as it samples."""

    spec: ModelSpec
    layout: Layout
    dtype: torch.dtype
    end_token_ids: frozenset[int]
    kv_cache_mb: float | None  # None: as much as there is room for
    is_vllm: bool
    is_apart: bool  # it has ranks or servers of its own, beside the trainer's
    shares_weights: bool  # a single rank can sample straight from the trainer's float32 weights, with no copy
    sync: SyncConfig
    # vLLM's servers lie on the trainer's first GPUs, and the two take turns. Awake, a server has its weights, KV cache
    # and scratch beside the trainer's state: weights, moments and frozen models, with no gradients or activations.
    # Asleep, while the trainer computes, it keeps only its CUDA context, graphs and NCCL buffers (2 to 3 GB a rank).
    sleeps: bool = False
    is_external: bool = False  # servers that others started
    replays: Replays = field(default_factory=Replays)


@dataclass(frozen=True)
class Topology:
    spec: ModelSpec  # the policy's
    hardware: Hardware
    workload: Workload
    dtype: torch.dtype  # the trainer's compute dtype
    roles: Mapping[str, Role]  # the policy first, unless only its sampler is evaluated
    sampler: SamplerRole | None
    classifiers: Mapping[str, Classifier]  # the reward models, by name
    whole_replicas: int  # the ranks that hold the `whole_classifiers`
    # Of sharding, by `section`, where none was set and the default left too little room.
    picked_stages: Mapping[str, int] = field(default_factory=dict)

    @property
    def device_type(self) -> str:
        return "cpu" if self.hardware.gpu_bytes is None else "cuda"

    @property
    def whole_classifiers(self) -> dict[str, Classifier]:
        """The reward models that transformers runs, each whole on a rank."""
        return {name: each for name, each in self.classifiers.items() if each.decoder is None}

    @property
    def companions(self) -> dict[str, Role]:
        """The roles that belong to a run's state: all but the policy and the reward models."""
        apart = {"policy", *map(reward_role, self.classifiers)}
        return {name: role for name, role in self.roles.items() if name not in apart}

    @property
    def teacher(self) -> Role | None:
        return next((role for role in self.roles.values() if role.key == TEACHER), None)

    @property
    def trained_roles(self) -> list[str]:
        """The policy first."""
        return [name for name, role in self.roles.items() if role.optimizer is not None]

    @property
    def trainer_ranks(self) -> int:
        """The roles share ranks: each takes the first so many."""
        return max([self.whole_replicas, *(role.layout.ranks for role in self.roles.values())])

    @property
    def ranks(self) -> int:
        """Those that the cluster seats, which leaves out vLLM's."""
        if self.sampler is None or self.sampler.is_vllm:
            return self.trainer_ranks
        sides = self.trainer_ranks, self.sampler.layout.ranks
        return sum(sides) if self.sampler.is_apart else max(sides)

    @property
    def first_sampler_rank(self) -> int:
        """In a plan, a sampler with devices of its own comes after the trainer."""
        return self.trainer_ranks if self.sampler and self.sampler.is_apart and not self.sampler.sleeps else 0

    @property
    def devices(self) -> int:
        """The GPUs or CPU processes that the run takes: its ranks, and those of the vLLM servers that it starts."""
        if self.sampler is None or self.sampler.is_external:
            return self.trainer_ranks
        return max(self.trainer_ranks, self.first_sampler_rank + self.sampler.layout.ranks)

    def section(self, role: Role) -> str:
        """The config's key for that role's layout."""
        policy = self.roles.get("policy")
        is_own = role.key and not (policy and policy.trainer == role.trainer)
        return f"{role.key}.trainer" if is_own else "trainer"

    def base_dtype(self, role: str) -> torch.dtype:
        """In which a role holds the frozen weights under its adapters: the compute dtype, unless they are synced to a
        sampler of another dtype, which would get them less exact than the files have them."""
        own, sampler = self.roles[role].dtype, self.sampler if role == "policy" else None
        return torch.float32 if sampler and own not in (sampler.dtype, self.spec.config.dtype) else own

    @property
    def is_exact(self) -> bool:
        """Whether, on the same weights, sampler and trainer differ by no more than float32's rounding."""
        return self.dtype == (self.sampler or self).dtype == torch.float32


def reward_role(name: str) -> str:
    """The role of the entry of `rewards` with that name, if our own decoder runs it."""
    return f"rewards/{name}"
