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
    """Replicas. Colocated, `auto` is as many as fit the trainer's ranks; otherwise 1."""
    tp: Count = 1
    """Ranks that share each layer of a replica."""
    pp: Count = 1
    """Pipeline stages of a replica."""
    dtype: Dtype = "auto"
    """`auto` is the trainer's compute dtype."""
    kv_cache_mb: Positive | Auto = "auto"
    """The cap on each rank's KV cache."""
    max_completion_length: Count = 512
    """In tokens."""
    temperature: Positive = 1.0
    """Above 0. See [sampling](training.md#sampling)."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Sample among the likeliest tokens that make up this much probability."""
    top_k: Whole = 0
    """Sample among this many tokens. 0 is off."""
    stop: Annotated[tuple[Text, ...], BeforeValidator(listed)] = ()
    """Strings that end a completion."""


class DriverConfig(Section):
    mode: Literal["colocated", "disaggregated", "one_step_off", "async"] = "colocated"
    """Whether sampler and trainer share ranks, and whether they take turns."""
    max_staleness: Whole = 2
    """How many publishes old a sample may be when it is trained on. `async` only."""
    partial_rollout: bool = True
    """Publish in the middle of sequences. `async` only."""
    dynamic_sampling: bool = False
    """Replace groups whose scores are all equal."""
    max_draw_batches: Annotated[Count, Field(ge=2)] = 4
    """The most rows that dynamic sampling draws for one batch, in batches."""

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
    """Batches that made a step, for each publish."""
    validate_: bool = Field(default=True, alias="validate")  # pydantic keeps the name `validate` for itself
    """[Check the sampler's weights](sync.md#validation) at every sync."""
    bucket_mb: Positive = 64.0
    """The most that a rank sends, or receives, in one step of a sync. On a CPU, at most 32."""
