"""The keys of distillation."""

from typing import Literal, Self

from pydantic import field_validator, model_validator

from syncline.config.algorithm.common import CommonKeys
from syncline.config.fields import Number, Positive


class DivergenceKeys(CommonKeys):
    """What distillation reads, wherever its completions come from."""

    divergence: Literal["reverse_kl", "forward_kl", "jsd"] = "reverse_kl"
    """What [distillation](distillation.md) minimises, over the whole vocabulary."""
    jsd_weight: Number = 0.5
    """The teacher's share of the mixture in `jsd`, between 0 and 1. TRL calls it `beta`."""
    on_policy: bool = True
    """The student writes the completions. With `false`, they are the rows' own, as in SFT."""

    @field_validator("jsd_weight")
    @classmethod
    def _is_a_mixture(cls, weight: float) -> float:
        if not 0 < weight < 1:
            raise ValueError(
                "must lie between 0 and 1. For TRL's beta=0 use divergence=forward_kl, and for 1 reverse_kl"
            )
        return weight

    @model_validator(mode="after")
    def _weight_is_read(self) -> Self:
        if self.name == "distill" and self.divergence != "jsd":
            self.refuse_idle(f"with algorithm.divergence={self.divergence}", "jsd_weight")
        return self

    @property
    def teacher_share(self) -> float:
        return {"reverse_kl": 1.0, "forward_kl": 0.0, "jsd": self.jsd_weight}[self.divergence]


class DistillKeys(DivergenceKeys):
    distill_coef: Positive = 1.0
    """With `rewards`, the weight of the divergence beside GRPO's loss."""
