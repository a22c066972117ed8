"""A whole config: its sections, and the rules that span them."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from syncline.config.algorithm import ALGORITHMS, AlgorithmConfig
from syncline.config.checkpoint import CheckpointConfig
from syncline.config.cluster import ClusterConfig
from syncline.config.fields import (
    Count,
    Dtype,
    Positive,
    Section,
    Text,
    Whole,
    listed,
)
from syncline.config.inputs import DataConfig, ModelConfig
from syncline.config.lora import LoraConfig
from syncline.config.outputs import EvalConfig, ExportConfig, LogConfig
from syncline.config.rewards import RewardConfig
from syncline.config.rollout import DriverConfig, RolloutConfig, SyncConfig
from syncline.config.trainer import OptimizerConfig, TrainerConfig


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
        return ALGORITHMS[self.algorithm.name].learning_rate if rate == "auto" else rate

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if (read := ALGORITHMS[self.algorithm.name].keys) is None:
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
