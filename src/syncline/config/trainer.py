"""The `optimizer` and `trainer` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from syncline.config.fields import (
    Auto,
    Count,
    Decay,
    NonNegative,
    Positive,
    Section,
    Whole,
)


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
