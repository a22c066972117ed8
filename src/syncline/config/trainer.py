"""The `optimizer` and `trainer` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from syncline.config.fields import Auto, Count, Decay, NonNegative, Positive, Section, Whole
from syncline.config.limits import MOST_PIPELINE_PASSES, MOST_RANKS, require_product


class OptimizerConfig(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    """`sgd` has no momentum."""
    learning_rate: NonNegative | Auto = "auto"
    """`auto` is 1e-6 for RL, `dpo` and `kto`, 1e-5 for `distill`, 2e-5 for `sft` and for `distill` on given
    completions, and 1e-4 for `reward_model`."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """The decay rates of AdamW's two moments."""
    eps: Positive = 1e-8
    """Added to AdamW's denominator."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """`linear` and `cosine` fall to `min_learning_rate` at the run's end."""
    min_learning_rate: NonNegative = 0.0
    """Where `linear` and `cosine` end. The warm-up still rises from 0."""
    warmup_steps: Whole = 0
    """Steps over which the rate rises from 0, as in transformers."""
    warmup_ratio: Annotated[NonNegative, Field(le=1)] = 0.0
    """In place of `warmup_steps`: that share of the run's steps, rounded up."""
    weight_decay: NonNegative = 0.0
    """Decoupled from the gradient. Biases, norms and other vectors don't decay."""
    max_grad_norm: Positive | None = 1.0
    """`null` for no clipping."""
    offload: bool = False
    """Keep AdamW's moments off the device."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.name == "sgd" and (keys := self.changed("betas", "eps", "offload")):
            raise ValueError(
                f"optimizer.{keys[0]} has no effect with optimizer.name=sgd. Remove it, or use adamw."
            )
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("warmup_steps and warmup_ratio are both set. Keep one, and set the other to 0.")
        if self.min_learning_rate and self.schedule == "constant":
            raise ValueError(
                "min_learning_rate has no effect with schedule=constant. Remove it, or use linear or cosine."
            )
        return self

    @property
    def spanning_setting(self) -> str | None:
        """The setting, if any, by which a step's rate depends on the run's length."""
        if self.schedule != "constant":
            return f"schedule={self.schedule}"
        return f"warmup_ratio={self.warmup_ratio:g}" if self.warmup_ratio else None

    def resolved(self, auto_rate: float) -> Self:
        return self.model_copy(update={"learning_rate": auto_rate}) if self.learning_rate == "auto" else self


class ShardingConfig(Section):
    stage: Annotated[Whole, Field(le=3)] | Auto = "auto"
    """ZeRO's stage, 0 to 3. `auto` is 1, or the lowest that [leaves room](layouts.md#data-parallelism)."""
    group_size: Count | Auto = "auto"
    """Ranks in a shard group. `auto` is `dp * cp`."""
    reduce_avg: bool = True
    """Reduce gradients with AVG in place of SUM."""


class PipelineConfig(Section):
    schedule: Literal["gpipe", "1f1b", "interleaved", "zero_bubble"] = "1f1b"
    """`interleaved` and `zero_bubble` need `pp` of 2 or more. See [schedules](layouts.md#schedules)."""
    num_micro_batches: Count | Auto = "auto"
    """For each step and dp rank. `auto` is twice `pp`, or more if `micro_batch_tokens` needs it."""
    num_slots: Count | Auto = "auto"
    """The most [slots](layouts.md#slots) that one rank may hold. `auto` is what the schedule wants."""
    chunks: Count | Auto = "auto"
    """Stages on each rank: 2 for `interleaved`, which also takes more; otherwise 1."""
    timeline_step: Count | None = None
    """The step to write a [timeline](layouts.md#timeline) of."""


class TrainerConfig(Section):
    dp: Count = 1
    """Data-parallel ranks. The trainer uses `dp * cp * tp * pp` ranks."""
    cp: Count = 1
    """Ranks that [share each micro-batch's tokens](layouts.md#context-parallelism), for long samples."""
    tp: Count = 1
    """Ranks that share each layer."""
    pp: Count = 1
    """Pipeline stages."""
    ep: Count = 1
    """Of the `dp * cp` ranks, how many [share out the experts](models.md#expert-parallelism)."""
    micro_batch_tokens: Count | Auto = "auto"
    """The most packed tokens in a micro-batch. A longer prompt runs once for all of its samples' micro-batches."""
    activation_checkpointing: bool | Auto = "auto"
    """Compute each layer again in the backward pass, to save memory."""
    sharding: ShardingConfig = ShardingConfig()
    """What the `dp * cp` ranks [share out](layouts.md#data-parallelism)."""
    pipeline: PipelineConfig = PipelineConfig()
    """See [pipelines](layouts.md#pipeline-parallelism)."""

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        require_product({"dp": self.dp, "cp": self.cp, "tp": self.tp, "pp": self.pp}, MOST_RANKS, "ranks")
        batches, chunks = self.pipeline.num_micro_batches, self.pipeline.chunks
        passes = {
            "pp": self.pp,
            "chunks": 1 if chunks == "auto" else chunks,
            "num_micro_batches": 2 * self.pp if batches == "auto" else batches,
        }
        require_product(passes, MOST_PIPELINE_PASSES, "passes through a stage in each step")
        return self

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        replicas = self.replicas
        keys = "trainer.dp" if self.cp == 1 else "trainer.dp * trainer.cp"
        if replicas % self.ep:
            raise ValueError(
                f"trainer.ep={self.ep} does not divide {keys}={replicas}, whose ranks it spreads the experts "
                f"over. Set {keys} to a multiple of {self.ep}."
            )
        size = self.sharding.group_size
        if size != "auto" and replicas % size:
            divisors = ", ".join(str(n) for n in range(1, replicas + 1) if replicas % n == 0)
            raise ValueError(
                f"trainer.sharding.group_size={size} does not divide {keys}={replicas}. Use one of {divisors}."
            )
        if self.sharding.stage == 0 and size not in ("auto", 1):
            raise ValueError(
                f"trainer.sharding.group_size={size} has no effect at stage 0, which shards nothing. "
                "Remove it, or use stage 1, 2 or 3."
            )
        return self

    @property
    def replicas(self) -> int:
        """The ranks that compute with the same weights, each on tokens of its own."""
        return self.dp * self.cp

    @property
    def ranks(self) -> int:
        return self.replicas * self.tp * self.pp
