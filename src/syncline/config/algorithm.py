"""The `algorithm` section, and what sets each algorithm apart."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from syncline.config.fields import (
    Count,
    NonNegative,
    Number,
    Section,
)


class _Algorithm(NamedTuple):
    title: str
    learning_rate: float
    keys: tuple[str, ...] | None = None  # of an offline one, the keys of its section that it reads


ALGORITHMS = {
    "grpo": _Algorithm("GRPO", 1e-6),
    "sft": _Algorithm("SFT", 2e-5, ("name", "router_aux_loss_coef")),
    "dpo": _Algorithm("DPO", 1e-6, ("name", "router_aux_loss_coef", "beta")),
    "reward_model": _Algorithm("A reward model", 1e-4, ("name", "router_aux_loss_coef")),
}


class AlgorithmConfig(Section):
    name: Literal["grpo", "sft", "dpo", "reward_model"] = "grpo"
    """See [training](training.md) and [offline training](offline.md)."""
    num_generations: Annotated[Count, Field(ge=2)] = 8
    """Completions for each row."""
    beta: NonNegative = 0.0
    """Weight of the KL to the reference model. For DPO it defaults to 0.1, and can't be 0."""
    epsilon: NonNegative = 0.2
    """The probability ratio is clipped to within this of 1."""
    epsilon_high: NonNegative | None = None
    """The upper clip, if it differs."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """How token losses are averaged. See [the update](training.md#the-update)."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages."""
    mask_truncated_completions: bool = False
    """Leave cut-off completions out of the loss."""
    num_minibatches: Count = 1
    """Parts of a batch, each with an optimizer step of its own."""
    num_iterations: Count = 1
    """Passes over each batch."""
    off_policy_correction: Literal[
        "auto", "none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"
    ] = "auto"
    """See [drivers](drivers.md#off-policy-correction)."""
    importance_cap: Annotated[Number, Field(ge=1)] = 3.0
    """The largest importance weight."""
    router_aux_loss_coef: NonNegative = 0.0
    """Weight of the experts' [balance loss](models.md#the-balance-loss)."""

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
        return ALGORITHMS[self.name].title

    @property
    def is_online(self) -> bool:
        return ALGORITHMS[self.name].keys is None

    @property
    def steps_per_batch(self) -> int:
        return self.num_minibatches * self.num_iterations
