"""The keys of the losses of DPO, KTO and reward models, and of a user's in their place."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from syncline.config.algorithm.common import CommonKeys, PairLossType, Share
from syncline.config.fields import Function, NonNegative, Number, Positive

SORTING_LOSSES = ("aot", "aot_unpaired")
# These read only the difference of the two sides, in which alone an f-divergence's normaliser cancels.
_OF_DIFFERENCES = ("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "udpo")
_READ_BY = {
    "label_smoothing": ("robust", "udpo", "exo_pair", *SORTING_LOSSES),
    "discopop_tau": ("discopop",),
    "f_divergence_type": _OF_DIFFERENCES,
    "ld_alpha": tuple(name for name in get_args(PairLossType) if name != "sft"),
}


class PairKeys(CommonKeys):
    """What DPO and online DPO read."""

    loss_weights: tuple[NonNegative, ...] | None = None
    """One for each of [DPO's losses](offline.md#dpos-losses) in `loss_type`. With `null`, all are 1."""
    label_smoothing: Annotated[Number, Field(ge=0, lt=0.5)] = 0.0
    """The chance that a pair is the wrong way round, for `robust`, `udpo`, `exo_pair`, `aot` and `aot_unpaired`."""
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = "reverse_kl"
    """The divergence by which DPO keeps the policy near the reference."""
    f_alpha_divergence_coef: Number = 0.5
    """The alpha of `alpha_divergence`. At 1 that is `reverse_kl`."""
    ld_alpha: Share | None = None
    """In DPO, the weight of the tokens by which one side is longer than the other. With `null`, 1."""
    discopop_tau: Positive = 0.05
    """The width of the margins over which `discopop` goes from a logistic loss to an exponential one."""
    use_weighting: bool = False
    """In `dpo`, weigh each pair by how likely the policy is to write it, as WPO does."""

    @model_validator(mode="after")
    def _suit_the_losses(self) -> Self:
        if self.name not in ("dpo", "online_dpo"):
            return self
        names, weights = self.loss_types, self.loss_weights
        if weights is not None and (len(weights) != len(names) or not any(weights)):
            raise ValueError(
                f"algorithm.loss_weights is {list(weights)}, and the losses are {', '.join(names)}. "
                "Give one weight for each, and at least one above 0."
            )
        for key, readers in _READ_BY.items():
            if set(names).isdisjoint(readers):
                self.refuse_idle(f"unless algorithm.loss_type has one of {', '.join(readers)}", key)
        if self.f_divergence_type != "alpha_divergence":
            self.refuse_idle("unless algorithm.f_divergence_type=alpha_divergence", "f_alpha_divergence_coef")
        if self.changed("f_divergence_type") and (others := set(names) - {*_OF_DIFFERENCES, "sft"}):
            raise ValueError(
                f"algorithm.f_divergence_type={self.f_divergence_type} isn't defined for the loss {min(others)}. "
                "Remove one of the two."
            )
        if "exo_pair" in names and not self.label_smoothing:
            raise ValueError(
                "algorithm.loss_type=exo_pair is infinite with no label smoothing. "
                "Set algorithm.label_smoothing above 0, such as 0.001."
            )
        if self.use_weighting and self.name == "online_dpo":
            raise ValueError(
                "algorithm.use_weighting makes given pairs count as if the policy had written them, and in "
                "online_dpo it has. Remove it."
            )
        if self.use_weighting and not set(names).isdisjoint(SORTING_LOSSES):
            raise ValueError(
                "algorithm.use_weighting weighs pairs, which aot and aot_unpaired take apart. Remove one of the two."
            )
        return self


class KtoKeys(CommonKeys):
    """What KTO reads."""

    desirable_weight: Positive = 1.0
    """In [KTO](offline.md#kto), the weight of an answer whose label is true."""
    undesirable_weight: Positive = 1.0
    """And of one whose label is false."""


class RankingKeys(CommonKeys):
    """What a reward model reads."""

    center_rewards_coefficient: NonNegative = 0.0
    """Weight of a term that keeps a [reward model's](offline.md#reward-models) scores around 0, such as 0.01."""


class OwnLossKeys(CommonKeys):
    """What every offline algorithm reads."""

    loss: Function | None = None
    """In place of an offline algorithm's, [a loss of your own](extending.md#a-loss-of-your-own-offline), as
    `FILE.py:FUNCTION` or `MODULE:FUNCTION`. The built-in ones are in `loss_type`."""

    @model_validator(mode="after")
    def _takes_the_place(self) -> Self:
        if self.loss is not None:
            keys = {*PairKeys.model_fields, *KtoKeys.model_fields, *RankingKeys.model_fields}
            keys -= {*CommonKeys.model_fields}
            keys |= {"loss_type"} if self.name == "dpo" and self.loss_type != "sigmoid" else set()
            self.refuse_idle("with a loss of your own", *sorted(keys))
        return self
