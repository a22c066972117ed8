"""The keys of the policy-gradient losses, and of their advantages."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from syncline.config.algorithm.common import CommonKeys
from syncline.config.fields import NonNegative, Number


class ClippedKeys(CommonKeys):
    """What GRPO, RLOO and PPO all read."""

    epsilon: NonNegative = 0.2
    """The probability ratio is clipped to within this of 1."""
    epsilon_high: NonNegative | None = None
    """The upper clip, if it differs."""
    entropy_coef: NonNegative = 0.0
    """Weight of a bonus for the mean entropy per token."""
    off_policy_correction: Literal[
        "auto", "none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"
    ] = "auto"
    """See [drivers](drivers.md#off-policy-correction)."""
    importance_cap: Annotated[Number, Field(ge=1)] = 3.0
    """The largest importance weight."""


class GrpoKeys(CommonKeys):
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """What GRPO's ratio is taken over. `sequence` is [GSPO](algorithms.md#gspo)."""

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _as_in_trl(cls, value: Any) -> Any:
        return ("group" if value else "none") if isinstance(value, bool) else value


class RlooKeys(CommonKeys):
    normalize_advantages: bool = False
    """Divide RLOO's advantages by their standard deviation over the batch."""
