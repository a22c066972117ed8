"""The keys of the `algorithm` section that choose a method, and that most methods read."""

from typing import Annotated, Literal

from pydantic import Field

from syncline.config.fields import Count, NonNegative, Number, Section

Share = Annotated[Number, Field(ge=0, le=1)]
Name = Literal["grpo", "rloo", "ppo", "online_dpo", "distill", "flow", "sft", "dpo", "kto", "reward_model"]
PolicyLossType = Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"]
PairLossType = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard",
    "aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "udpo", "sft",
]  # fmt: skip
UnpairedLossType = Literal["kto", "apo_zero_unpaired"]


class CommonKeys(Section):
    name: Name = "grpo"
    """See [methods](methods.md), and [your own flow](extending.md)."""
    loss_type: PolicyLossType | PairLossType | UnpairedLossType | tuple[PairLossType, ...] = "dapo"
    """One of the [algorithm's losses](methods.md), or for DPO a list of them to add up. For `dpo` and
    `online_dpo` it defaults to `sigmoid`, and for `kto` to `kto`."""
    beta: NonNegative = 0.0
    """Weight of the KL to the reference model. For `dpo`, `online_dpo` and `kto` it defaults to 0.1, and can't be 0."""
    num_generations: Count = 8
    """Completions for each row. Only `ppo`, `flow` and `distill` can do with 1."""
    mask_truncated_completions: bool = False
    """Leave cut-off completions out of the loss."""
    num_minibatches: Count = 1
    """Parts of a batch, each with an optimizer step of its own."""
    num_iterations: Count = 1
    """Passes over each batch."""
    router_aux_loss_coef: NonNegative = 0.0
    """Weight of the experts' [balance loss](models.md#the-balance-loss)."""

    @property
    def loss_types(self) -> tuple[str, ...]:
        return self.loss_type if isinstance(self.loss_type, tuple) else (self.loss_type,)

    def refuse_idle(self, cause: str, *keys: str) -> None:
        """Refuses any of `keys` that is set. `cause` ends the sentence "It has no effect ..."."""
        if idle := self.changed(*keys):
            raise ValueError(f"algorithm.{idle[0]} has no effect {cause}. Remove it.")
