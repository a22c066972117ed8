"""The `rollout`, `driver` and `sync` sections."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from syncline.config.fields import (
    Auto,
    Count,
    Dtype,
    Positive,
    Section,
    Text,
    Whole,
    listed,
)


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
