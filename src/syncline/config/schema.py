"""Every config key, with its default and its allowed values."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from syncline.config.checkpoint import CheckpointConfig
from syncline.config.cluster import ClusterConfig
from syncline.config.fields import (
    Auto,
    Count,
    Decay,
    Dtype,
    NonNegative,
    Number,
    Positive,
    Section,
    Text,
    Whole,
    listed,
)
from syncline.config.lora import LoraConfig


class _Algorithm(NamedTuple):
    title: str
    learning_rate: float
    keys: tuple[str, ...] | None = None  # of an offline one, the keys of its section that it reads


_ALGORITHMS = {
    "grpo": _Algorithm("GRPO", 1e-6),
    "sft": _Algorithm("SFT", 2e-5, ("name", "router_aux_loss_coef")),
    "dpo": _Algorithm("DPO", 1e-6, ("name", "router_aux_loss_coef", "beta")),
    "reward_model": _Algorithm("A reward model", 1e-4, ("name", "router_aux_loss_coef")),
}


class ModelConfig(Section):
    path: Text
    revision: Text | None = None
    chat_template: Text | None = None  # Jinja text, or a file that holds it

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class DataConfig(Section):
    train: Text | None = None
    eval: Text | None = None
    columns: dict[str, str] = {}  # the name syncline or a reward expects -> the name in the file
    shuffle: bool = True
    max_length: Count | None = None


class RewardConfig(Section):
    name: Text
    weight: Number = 1.0
    args: dict[str, Any] = {}
    timeout_s: Positive = 60.0

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class AlgorithmConfig(Section):
    name: Literal["grpo", "sft", "dpo", "reward_model"] = "grpo"
    num_generations: Annotated[Count, Field(ge=2)] = 8
    beta: NonNegative = 0.0
    epsilon: NonNegative = 0.2
    epsilon_high: NonNegative | None = None
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    mask_truncated_completions: bool = False
    num_minibatches: Count = 1
    num_iterations: Count = 1
    off_policy_correction: Literal[
        "auto", "none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"
    ] = "auto"
    importance_cap: Annotated[Number, Field(ge=1)] = 3.0
    router_aux_loss_coef: NonNegative = 0.0

    @model_validator(mode="before")
    @classmethod
    def _scale_as_in_trl(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(value.get("scale_rewards"), bool):
            return {**value, "scale_rewards": "group" if value["scale_rewards"] else "none"}
        return value

    @model_validator(mode="before")
    @classmethod
    def _dpo_beta(cls, value: Any) -> Any:
        return {"beta": 0.1, **value} if isinstance(value, dict) and value.get("name") == "dpo" else value

    @model_validator(mode="after")
    def _dpo_can_learn(self) -> Self:
        if self.name == "dpo" and not self.beta:
            raise ValueError("algorithm.beta=0 leaves dpo no gradient. Use more than 0, such as 0.1.")
        return self

    @property
    def title(self) -> str:
        return _ALGORITHMS[self.name].title

    @property
    def is_online(self) -> bool:
        return _ALGORITHMS[self.name].keys is None

    @property
    def steps_per_batch(self) -> int:
        return self.num_minibatches * self.num_iterations


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    learning_rate: NonNegative | Auto = "auto"
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Positive = 1e-8
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive | None = 1.0
    offload: bool = False

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.name == "sgd" and (keys := self.changed("betas", "eps", "offload")):
            raise ValueError(
                f"optimizer.{keys[0]} has no effect with optimizer.name=sgd. Remove it, or use adamw."
            )
        return self


class ShardingConfig(Section):
    stage: Annotated[Whole, Field(le=3)] | Auto = "auto"
    group_size: Count | Auto = "auto"
    reduce_avg: bool = True


class PipelineConfig(Section):
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero_bubble"] = "1f1b"
    num_micro_batches: Count | Auto = "auto"
    num_slots: Count | Auto = "auto"
    chunks: Count | Auto = "auto"
    timeline_step: Count | None = None


class TrainerConfig(Section):
    dp: Count = 1
    tp: Count = 1
    pp: Count = 1
    ep: Count = 1
    micro_batch_tokens: Count | Auto = "auto"
    activation_checkpointing: bool | Auto = "auto"
    sharding: ShardingConfig = ShardingConfig()
    pipeline: PipelineConfig = PipelineConfig()

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        if self.dp % self.ep:
            raise ValueError(
                f"trainer.ep={self.ep} does not divide trainer.dp={self.dp}, whose ranks it spreads the experts "
                f"over. Set trainer.dp to a multiple of {self.ep}."
            )
        size = self.sharding.group_size
        if size != "auto" and self.dp % size:
            divisors = ", ".join(str(n) for n in range(1, self.dp + 1) if self.dp % n == 0)
            raise ValueError(
                f"trainer.sharding.group_size={size} does not divide trainer.dp={self.dp}. Use one of {divisors}."
            )
        if self.sharding.stage == 0 and size not in ("auto", 1):
            raise ValueError(
                f"trainer.sharding.group_size={size} has no effect at stage 0, which shards nothing. "
                "Remove it, or use stage 1, 2 or 3."
            )
        return self

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp


class RolloutConfig(Section):
    dp: Count | Auto = "auto"
    tp: Count = 1
    pp: Count = 1
    dtype: Dtype = "auto"
    kv_cache_mb: Positive | Auto = "auto"
    max_completion_length: Count = 512
    temperature: Positive = 1.0
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    top_k: Whole = 0
    stop: Annotated[tuple[Text, ...], BeforeValidator(listed)] = ()


class DriverConfig(Section):
    mode: Literal["colocated", "disaggregated", "one_step_off", "async"] = "colocated"
    max_staleness: Whole = 2
    partial_rollout: bool = True
    dynamic_sampling: bool = False
    max_draw_batches: Annotated[Count, Field(ge=2)] = 4

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.mode != "async" and (keys := self.changed("max_staleness", "partial_rollout")):
            raise ValueError(
                f"driver.{keys[0]} has no effect with driver.mode={self.mode}. Remove it, or use async."
            )
        if not self.dynamic_sampling and self.changed("max_draw_batches"):
            raise ValueError("driver.max_draw_batches has no effect without driver.dynamic_sampling=true.")
        return self

    @property
    def staleness_bound(self) -> int:
        return {"async": self.max_staleness, "one_step_off": 1}.get(self.mode, 0)


class SyncConfig(Section):
    every: Count = 1
    validate_: bool = Field(default=True, alias="validate")  # pydantic keeps the name `validate` for itself
    bucket_mb: Positive = 64.0


class ExportConfig(Section):
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"


class EvalConfig(Section):
    every: Count | None = None
    temperature: NonNegative = 0.0
    num_generations: Count = 1

    @model_validator(mode="after")
    def _samples_can_differ(self) -> Self:
        if self.temperature == 0 and self.num_generations > 1:
            raise ValueError(
                f"eval.num_generations={self.num_generations} at eval.temperature=0 would give the same answer "
                "every time. Set eval.temperature above 0, or eval.num_generations=1."
            )
        return self


class LogConfig(Section):
    samples_per_step: Whole | Literal["all"] = 16


class Config(Section):
    """A whole run. docs/config.md describes every key."""

    model: ModelConfig
    output_dir: Text | None = None
    max_steps: Count | None = None
    epochs: Positive | None = None
    batch_size: Count = 8
    seed: Whole = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Dtype = "auto"
    lora: LoraConfig | None = None
    data: DataConfig = DataConfig()
    rewards: Annotated[tuple[RewardConfig, ...], BeforeValidator(listed)] = ()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    trainer: TrainerConfig = TrainerConfig()
    rollout: RolloutConfig = RolloutConfig()
    driver: DriverConfig = DriverConfig()
    sync: SyncConfig = SyncConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    export: ExportConfig = ExportConfig()
    eval: EvalConfig = EvalConfig()
    log: LogConfig = LogConfig()
    cluster: ClusterConfig = ClusterConfig()

    @property
    def peak_learning_rate(self) -> float:
        rate = self.optimizer.learning_rate
        return _ALGORITHMS[self.algorithm.name].learning_rate if rate == "auto" else rate

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if (read := _ALGORITHMS[self.algorithm.name].keys) is None:
            return self
        unread = {
            "algorithm": [key for key in AlgorithmConfig.model_fields if key not in read],
            "rollout": list(RolloutConfig.model_fields),
            "driver": list(DriverConfig.model_fields),
            "sync": list(SyncConfig.model_fields),
            "eval": ["temperature", "num_generations"],
            "log": ["samples_per_step"],
        }
        idle = self.changed("rewards") + [
            f"{section}.{key.removesuffix('_')}"
            for section, keys in unread.items()
            for key in getattr(self, section).changed(*keys)
        ]
        if idle:
            verb, them = ("has", "it") if len(idle) == 1 else ("have", "them")
            raise ValueError(
                f"{', '.join(idle)} {verb} no effect with algorithm.name={self.algorithm.name}. Remove {them}."
            )
        return self

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.max_steps is not None and self.epochs is not None:
            raise ValueError("max_steps and epochs are both set. Keep one, and set the other to null.")
        samples = self.batch_size * self.algorithm.num_generations
        if self.algorithm.num_minibatches > samples:
            raise ValueError(
                f"algorithm.num_minibatches={self.algorithm.num_minibatches}, but a batch has {samples} "
                f"completions. Use {samples} or fewer."
            )
        if self.lora is not None and "hf" in self.checkpoint.save_formats:
            raise ValueError(
                "checkpoint.save_formats has hf, but with lora a checkpoint holds only the adapters. "
                "Use flex; final/ has the merged model."
            )
        if self.checkpoint.keep_best is not None and self.data.eval is None:
            raise ValueError("checkpoint.keep_best needs evaluations. Set data.eval, or remove it.")
        if self.eval.every is not None and self.data.eval is None:
            raise ValueError(
                "eval.every has no effect without data.eval. Set data.eval, or remove eval.every."
            )
        return self
