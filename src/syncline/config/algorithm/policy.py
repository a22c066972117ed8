"""The keys of the policy-gradient losses, and of their advantages."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from syncline.config.algorithm.common import CommonKeys, Share
from syncline.config.fields import NonNegative, Number, Positive

_CISPO_CAP = 5.0
# The keys that only some losses read. A loss that isn't named has PPO's clip.
_KEYS_OF_CLIP = ("epsilon", "epsilon_high", "delta", "importance_sampling_level")
_KEYS_OF_LOSS: dict[object, tuple[str, ...]] = {
    "cispo": ("epsilon_high", "importance_sampling_level"),
    "sapo": ("sapo_temperature_pos", "sapo_temperature_neg", "importance_sampling_level"),
    "vespo": ("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"),
}


class ClippedKeys(CommonKeys):
    """What GRPO, RLOO and PPO all read."""

    epsilon: NonNegative = 0.2
    """The probability ratio is clipped to within this of 1."""
    epsilon_high: NonNegative | None = None
    """The upper clip, if it differs. For `cispo` it is the largest ratio itself, and defaults to 5."""
    entropy_coef: NonNegative = 0.0
    """Weight of a bonus for the mean entropy per token."""
    off_policy_correction: Literal[
        "auto", "none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"
    ] = "auto"
    """See [drivers](drivers.md#off-policy-correction)."""
    importance_cap: Annotated[Number, Field(ge=1)] = 3.0
    """The largest importance weight."""

    @property
    def resolved_epsilon_high(self) -> float:
        default = _CISPO_CAP if self.loss_type == "cispo" else self.epsilon
        return default if self.epsilon_high is None else self.epsilon_high


class EntropyKeys(ClippedKeys):
    """GRPO's entropy mask, and the control of its entropy bonus."""

    top_entropy_quantile: Share = 1.0
    """Train only on this share of a step's tokens, [those of highest entropy](algorithms.md#entropy)."""
    use_adaptive_entropy: bool = False
    """[Adapt](algorithms.md#entropy) `entropy_coef` at each step, to hold the entropy above `entropy_target`."""
    entropy_target: NonNegative = 0.2
    """In nats per token. The adaptive bonus is given only after a step at or below it."""
    entropy_coef_delta: NonNegative = 0.005
    """By how much the adaptive coefficient moves at each step."""
    entropy_coef_min: NonNegative = 0.0
    """The lowest that it falls to."""
    entropy_coef_max: Positive = 1.0
    """The highest that it rises to."""

    @property
    def has_entropy_bonus(self) -> bool:
        return bool(self.entropy_coef) or self.use_adaptive_entropy

    def _check_entropy(self) -> None:
        if not self.use_adaptive_entropy:
            adaptive = "entropy_target", "entropy_coef_delta", "entropy_coef_min", "entropy_coef_max"
            return self.refuse_idle("without algorithm.use_adaptive_entropy=true", *adaptive)
        for key in ("entropy_coef", "entropy_coef_min"):
            if (value := getattr(self, key)) > self.entropy_coef_max:
                raise ValueError(
                    f"algorithm.{key}={value:g} is above algorithm.entropy_coef_max={self.entropy_coef_max:g}. "
                    "Lower the one, or raise the other."
                )
        if not (self.entropy_coef or self.entropy_coef_delta or self.entropy_coef_min):
            raise ValueError(
                "algorithm.use_adaptive_entropy has no effect with algorithm.entropy_coef_delta=0, as the "
                "coefficient stays at 0. Raise that, or algorithm.entropy_coef."
            )


class GrpoKeys(EntropyKeys):
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """`normalize_then_sum` [normalises each reward by itself](algorithms.md#several-rewards) (GDPO)."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """What GRPO's ratio is taken over. `sequence` is [GSPO](algorithms.md#gspo)."""
    use_bias_correction_kl: bool = True
    """Weigh each token's KL by its ratio. `false` gives the [KL of the first GRPO](algorithms.md#grpo)."""
    delta: Annotated[Number, Field(gt=1)] | None = None
    """Dual clipping: the upper clip of the ratio itself where the advantage is negative, such as 3."""
    sapo_temperature_pos: Positive = 1.0
    """How fast `sapo`'s gate closes as the ratio leaves 1, where the advantage is positive."""
    sapo_temperature_neg: Positive = 1.05
    """The same, where it is negative."""
    vespo_k_pos: NonNegative = 2.0
    """How fast `vespo`'s weight falls for a completion that has become less likely, if its advantage is positive."""
    vespo_lambda_pos: NonNegative = 3.0
    """The same, for one that has become more likely."""
    vespo_k_neg: NonNegative = 3.0
    """As `vespo_k_pos`, for a negative advantage."""
    vespo_lambda_neg: NonNegative = 2.0
    """As `vespo_lambda_pos`, for a negative advantage."""
    off_policy_mask_threshold: Positive | None = None
    """[Leave out](algorithms.md#off-policy-masking) a completion of negative advantage once its mean log-prob is
    this far below the sampler's, such as 0.5."""

    @property
    def normalizes_each_reward(self) -> bool:
        return self.multi_objective_aggregation == "normalize_then_sum"

    @model_validator(mode="after")
    def _suits_the_loss(self) -> Self:
        """Other algorithms refuse all of these keys, in their own name."""
        if self.name not in ("grpo", "distill"):
            return self
        read = _KEYS_OF_LOSS.get(self.loss_type, _KEYS_OF_CLIP)
        unread = [key for keys in (_KEYS_OF_CLIP, *_KEYS_OF_LOSS.values()) for key in keys if key not in read]
        self.refuse_idle(f"with algorithm.loss_type={self.loss_type}", *unread)
        if self.loss_type == "cispo" and self.resolved_epsilon_high < 1:
            raise ValueError(
                f"algorithm.epsilon_high={self.epsilon_high:g} would cap every weight: for cispo it is the largest "
                f"ratio itself, not its distance from 1. Use 1 or more, or remove it for {_CISPO_CAP:g}."
            )
        if self.loss_type == "vespo" and self.off_policy_correction.startswith("sequence"):
            raise ValueError(
                f"algorithm.off_policy_correction={self.off_policy_correction} doesn't go with vespo, which itself "
                "multiplies a completion's weights. Use token_truncate or token_mask."
            )
        if not self.beta:
            self.refuse_idle("with algorithm.beta=0", "use_bias_correction_kl")
        if self.normalizes_each_reward:
            self.refuse_idle("with algorithm.multi_objective_aggregation=normalize_then_sum", "scale_rewards")
        self._check_entropy()
        return self

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _as_in_trl(cls, value: Any) -> Any:
        return ("group" if value else "none") if isinstance(value, bool) else value


class RlooKeys(CommonKeys):
    normalize_advantages: bool = False
    """Divide RLOO's advantages by their standard deviation over the batch."""
