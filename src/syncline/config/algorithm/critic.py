"""The keys of PPO's advantages and of its critic's loss."""

from typing import Self

from pydantic import model_validator

from syncline.config.algorithm.common import CommonKeys, Share
from syncline.config.fields import NonNegative, Whole


class CriticKeys(CommonKeys):
    gamma: Share = 1.0
    """PPO's discount for each token."""
    lam: Share = 0.95
    """The lambda of PPO's advantage estimate (GAE)."""
    cliprange_value: NonNegative = 0.2
    """PPO's critic gains nothing by moving a value further than this within a batch."""
    center_values: bool = True
    """[Shift the critic's values](algorithms.md#the-critic) to each batch's mean return, so that it learns only how
    returns differ."""
    vf_coef: NonNegative = 1.0
    """The [weight of the critic's update](algorithms.md#the-critic): it multiplies the critic's learning rate."""
    critic_warmup: Whole = 0
    """Steps at the start in which [only the critic trains](algorithms.md#critic-warm-up). They count in `max_steps`."""

    @model_validator(mode="after")
    def _critic_trains(self) -> Self:
        if not self.vf_coef:
            self.refuse_idle(
                "with algorithm.vf_coef=0, under which the critic doesn't train", "critic_warmup"
            )
        return self
