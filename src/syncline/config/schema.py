"""A whole config: its sections, and the rules that span them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PrivateAttr, ValidationInfo, model_validator

from syncline.config.algorithm import AlgorithmConfig
from syncline.config.checkpoint import CheckpointConfig
from syncline.config.cluster import ClusterConfig
from syncline.config.duration import Duration
from syncline.config.fields import Auto, Count, Dtype, Positive, Section, Text, Whole, listed
from syncline.config.inputs import DataConfig, EpisodesConfig, LoraConfig, ModelConfig, RewardConfig
from syncline.config.limits import MOST_COMPLETIONS, MOST_RANKS, require_product
from syncline.config.outputs import EvalConfig, ExportConfig, LogConfig
from syncline.config.roles import RolesConfig
from syncline.config.rollout import VLLM_LACKS_LOGPROBS, DriverConfig, RolloutConfig, SyncConfig
from syncline.config.secrets import redacted
from syncline.config.trainer import OptimizerConfig, TrainerConfig


@dataclass(frozen=True)
class _Source:
    file: Path | None = field(default=None, compare=False)  # pydantic compares private attributes too


class Config(Section):
    """A whole run. docs/config.md describes every key."""

    model: ModelConfig
    """The model to train."""
    output_dir: Text | None = None
    """The run's folder. Training needs it."""
    max_steps: Count | None = None
    """Optimizer steps to make."""
    epochs: Positive | None = None
    """Passes over the data, in place of `max_steps`. With neither, 1."""
    time_limit: Duration | Auto | None = "auto"
    """[Save and exit](checkpoints.md#a-time-limit) within this time of the command's start, such as `4h` or
    `3:50:00`, and before a Slurm job's end. `auto` goes by Slurm alone, and `null` by neither."""
    batch_size: Count = 8
    """Rows in a batch, over all ranks. In RL each row gives one group."""
    seed: Whole = 0
    """Of the data's order, of sampling, and of new adapters and score heads."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one: with `cluster.address`, on any of the cluster's hosts."""
    dtype: Dtype = "auto"
    """Of compute. `auto` is `float32` on a CPU and `bfloat16` on a GPU. Master weights are float32."""
    lora: LoraConfig | None = None
    """Train adapters only. Off unless given; `{}` takes the defaults. See [LoRA](lora.md)."""
    data: DataConfig = DataConfig()
    """The rows to learn from."""
    rewards: Annotated[tuple[RewardConfig, ...], BeforeValidator(listed)] = ()
    """A list of reward functions, whose weighted scores are added. See [rewards](rewards.md)."""
    episodes: EpisodesConfig = EpisodesConfig()
    """Completions of several turns, with [tools or an environment](tools.md), or [an agent](agents.md)."""
    algorithm: AlgorithmConfig = AlgorithmConfig()
    """The loss, and how a batch becomes optimizer steps."""
    optimizer: OptimizerConfig = OptimizerConfig()
    """How gradients change the weights."""
    trainer: TrainerConfig = TrainerConfig()
    """The trainer's ranks. See [layouts](layouts.md)."""
    roles: RolesConfig = RolesConfig()
    """The models beside the policy."""
    rollout: RolloutConfig = RolloutConfig()
    """The sampler, which writes the completions in RL."""
    driver: DriverConfig = DriverConfig()
    """Where and when sampler and trainer run. See [drivers](drivers.md)."""
    sync: SyncConfig = SyncConfig()
    """How weights reach the sampler. See [weight sync](layouts.md#weight-sync)."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    """Saving, and where a new run starts. See [checkpoints](checkpoints.md)."""
    export: ExportConfig = ExportConfig()
    """The model in `final/`."""
    eval: EvalConfig = EvalConfig()
    """Evaluation on `data.eval`."""
    log: LogConfig = LogConfig()
    """What a run records."""
    cluster: ClusterConfig = ClusterConfig()
    """Where the ranks run. See [clusters](cluster.md)."""

    _source: _Source = PrivateAttr(_Source())

    @property
    def source_file(self) -> Path | None:
        """The absolute path of the file that this was read from, if any."""
        return self._source.file

    def with_source_file(self, file: Path | None) -> Self:
        copy = self.model_copy()
        copy._source = _Source(file)
        return copy

    def stored(self) -> dict[str, Any]:
        """As a run's folder and its checkpoints hold it: every key, and no credential."""
        return redacted(self.model_dump(mode="json", by_alias=True))

    @property
    def every_reward(self) -> dict[str, RewardConfig]:
        """Those of `rewards`, and the sources' own, by their places."""
        lists = {"rewards": self.rewards} | {
            f"{key}.rewards": each.rewards for key, each in self.data.entries.items()
        }
        return {f"{key}[{at}]": each for key, own in lists.items() for at, each in enumerate(own or ())}

    @property
    def has_reference(self) -> bool:
        return bool(self.algorithm.beta or self.roles.reference)

    @property
    def eval_rollout(self) -> RolloutConfig:
        """`rollout`, with the settings that `eval` has of its own."""
        keys = {"temperature", "top_p", "top_k", "max_completion_length"}
        return self.rollout.model_copy(update=self.eval.model_dump(include=keys, exclude_none=True))

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        unread = {
            "algorithm": self.algorithm.unread_keys,
            "data": ["pass_rate"],
            "episodes": list(EpisodesConfig.model_fields),
            "rollout": list(RolloutConfig.model_fields),
            "driver": list(DriverConfig.model_fields),
            "sync": list(SyncConfig.model_fields),
            "eval": ["temperature", "num_generations", "top_p", "top_k", "max_completion_length"],
            "log": ["samples_per_step", "samples_per_eval"],
        }
        idle = self.changed("rewards") + [
            f"{section}.{key.removesuffix('_')}"
            for section, keys in unread.items()
            for key in getattr(self, section).changed(*keys)
        ]
        idle += [f"{key}.rewards" for key, entry in self.data.entries.items() if entry.rewards is not None]
        if self.algorithm.is_online:
            idle = [key for key in idle if key.startswith("algorithm.")]
        if idle:
            verb, them = ("has", "it") if len(idle) == 1 else ("have", "them")
            raise ValueError(
                f"{', '.join(idle)} {verb} no effect with {self.algorithm.setting}. Remove {them}."
            )
        return self

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        rollout, driver = self.rollout, self.driver
        replicas = 1 if rollout.dp == "auto" else rollout.dp
        require_product(
            {"rollout.dp": replicas, "rollout.tp": rollout.tp, "rollout.pp": rollout.pp}, MOST_RANKS, "ranks"
        )
        if self.algorithm.is_online:
            held = {
                "batch_size": self.batch_size,
                "algorithm.num_generations": self.algorithm.num_generations,
                "driver.max_staleness": driver.staleness_bound or 1,
                "driver.max_draw_batches": driver.max_draw_batches if driver.dynamic_sampling else 1,
            }
            require_product(held, MOST_COMPLETIONS, "completions at once")
        length, most = self.eval.max_completion_length, self.data.max_length
        if length and most and length > most:
            raise ValueError(
                f"eval.max_completion_length={length}, but data.max_length={most} bounds prompt and completion "
                "together. Raise that, or remove it."
            )
        return self

    @model_validator(mode="after")
    def _sections_agree(self, info: ValidationInfo) -> Self:
        if info.context and info.context["runs_algorithm"]:  # a loop of one's own can call any role
            self.roles.refuse_idle(self.algorithm)
            if self.algorithm.replay_sampling_mask is True and not self.rollout.cuts:
                self.algorithm.refuse_idle("without rollout.top_k or rollout.top_p", "replay_sampling_mask")
        if self.max_steps is not None and self.epochs is not None:
            raise ValueError("max_steps and epochs are both set. Keep one, and set the other to null.")
        parts, kind = self.batch_size * self.algorithm.num_generations, "completions"
        if self.algorithm.name == "online_dpo":
            parts, kind = self.batch_size, "pairs"
        if self.algorithm.num_minibatches > parts:
            raise ValueError(
                f"algorithm.num_minibatches={self.algorithm.num_minibatches}, but a batch has {parts} "
                f"{kind}. Use {parts} or fewer."
            )
        if self.algorithm.name == self.algorithm.loss_type == "kto" and self.batch_size == 1:
            raise ValueError(
                "batch_size=1, but KTO estimates its KL from one row's answer to another's prompt. "
                "Use 2 or more, or algorithm.loss_type=apo_zero_unpaired."
            )
        traced, warmup = self.trainer.pipeline.timeline_step, self.algorithm.warmup_left()
        if traced and traced <= warmup:
            raise ValueError(
                f"trainer.pipeline.timeline_step={traced} lies within algorithm.critic_warmup, which lasts "
                f"{warmup} steps, and only the policy is traced. Name a later step."
            )
        if self.driver.dynamic_sampling and self.algorithm.num_generations == 1:
            raise ValueError("driver.dynamic_sampling needs algorithm.num_generations of 2 or more.")
        wanted = self.data.pass_rate
        if wanted and self.algorithm.num_generations == 1 and wanted.min > 0 and wanted.max < 1:
            raise ValueError(
                "With algorithm.num_generations=1 a row is all right or all wrong, so none would be within "
                "data.pass_rate. Use 2 or more, or let the range include 0 or 1."
            )
        if self.model.tower == "lora" and self.lora is None:
            raise ValueError("model.tower=lora needs the lora section. Set lora={}, or model.tower=full.")
        if self.lora is not None and "hf" in self.checkpoint.save_formats:
            raise ValueError(
                "checkpoint.save_formats has hf, but with lora a checkpoint holds only the adapters. "
                "Use flex; final/ has the merged model."
            )
        if self.eval.early_stopping is not None and self.eval.every is None:
            raise ValueError("eval.early_stopping needs evaluations along the way. Set eval.every.")
        return self

    @model_validator(mode="after")
    def _rates_fall(self) -> Self:
        sections = {"": self} | {f"roles.{name}.": role for name, role in self.roles.companions.items()}
        for prefix, section in sections.items():
            if optimizer := getattr(section, "optimizer", None):
                peak = optimizer.resolved(self.algorithm.learning_rate).learning_rate
                if optimizer.min_learning_rate > peak:
                    raise ValueError(
                        f"{prefix}optimizer.min_learning_rate={optimizer.min_learning_rate:g} is above the "
                        f"learning rate, {peak:g}. It is a rate, and not a share of one: use {peak:g} or less."
                    )
        return self

    @model_validator(mode="after")
    def _suits_vllm(self) -> Self:
        if self.rollout.engine != "vllm":
            return self
        rollout = self.rollout
        may_report = rollout.top_k and (rollout.vllm.urls or self.device != "cpu")
        if (
            rollout.cuts
            and rollout.temperature != 1
            and not (may_report and self.algorithm.replay_sampling_mask)
        ):
            raise ValueError(VLLM_LACKS_LOGPROBS)
        is_uncut = self.eval.temperature and not self.eval_rollout.cuts
        if is_uncut and may_report and self.algorithm.replay_sampling_mask:
            raise ValueError(
                "With eval.top_k=0, a vLLM that reports the kept tokens would send the whole vocabulary with each "
                "token. Set eval.top_k, such as 1000, or algorithm.replay_sampling_mask=false."
            )
        if self.sync.changed("bucket_mb"):
            raise ValueError("sync.bucket_mb has no effect with rollout.engine=vllm. Remove it.")
        if self.cluster.address is not None and not self.rollout.vllm.urls:
            raise ValueError(
                "With cluster.address, the run can't start vLLM, as Ray wouldn't know which devices it took. "
                "Start the servers yourself, and name them in rollout.vllm.urls."
            )
        return self
