"""The `algorithm` section, and what sets each algorithm apart."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from syncline.config.fields import Count, NonNegative, Number, Section

_Share = Annotated[Number, Field(ge=0, le=1)]


class _Algorithm(NamedTuple):
    title: str
    learning_rate: float
    keys: tuple[str, ...]  # those of its section that it reads, beside the ones that all do
    is_online: bool = True
    compares: bool = False  # a row's completions with each other, so it needs two or more


_BATCHED = ("num_generations", "beta", "mask_truncated_completions", "num_minibatches", "num_iterations")
_CLIPPED = (*_BATCHED, "epsilon", "epsilon_high", "entropy_coef", "off_policy_correction", "importance_cap")
_DPO_FAMILY = ("dpo", "online_dpo")

ALGORITHMS = {
    "grpo": _Algorithm(
        "GRPO", 1e-6, (*_CLIPPED, "loss_type", "scale_rewards", "importance_sampling_level"), compares=True
    ),
    "rloo": _Algorithm("RLOO", 1e-6, (*_CLIPPED, "normalize_advantages"), compares=True),
    "ppo": _Algorithm("PPO", 1e-6, (*_CLIPPED, "gamma", "lam", "cliprange_value")),
    "online_dpo": _Algorithm("Online DPO", 1e-6, _BATCHED, compares=True),
    "flow": _Algorithm("A flow", 1e-6, ("num_generations",)),
    "sft": _Algorithm("SFT", 2e-5, (), is_online=False),
    "dpo": _Algorithm("DPO", 1e-6, ("beta",), is_online=False),
    "reward_model": _Algorithm("A reward model", 1e-4, (), is_online=False),
}


class AlgorithmConfig(Section):
    name: Literal["grpo", "rloo", "ppo", "online_dpo", "flow", "sft", "dpo", "reward_model"] = "grpo"
    """See [algorithms](algorithms.md), [your own flow](extending.md) and [offline training](offline.md)."""
    num_generations: Count = 8
    """Completions for each row. Only `ppo` and `flow` can do with 1."""
    beta: NonNegative = 0.0
    """Weight of the KL to the reference model. For `dpo` and `online_dpo` it defaults to 0.1, and can't be 0."""
    epsilon: NonNegative = 0.2
    """The probability ratio is clipped to within this of 1."""
    epsilon_high: NonNegative | None = None
    """The upper clip, if it differs."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """How token losses are averaged. See [GRPO](algorithms.md#grpo)."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """What GRPO's ratio is taken over. `sequence` is [GSPO](algorithms.md#gspo)."""
    normalize_advantages: bool = False
    """Divide RLOO's advantages by their standard deviation over the batch."""
    gamma: _Share = 1.0
    """PPO's discount for each token."""
    lam: _Share = 0.95
    """The lambda of PPO's advantage estimate (GAE)."""
    cliprange_value: NonNegative = 0.2
    """PPO's critic gains nothing by moving a value further than this within a batch."""
    entropy_coef: NonNegative = 0.0
    """Weight of a bonus for the mean entropy per token."""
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
    def _as_in_trl(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if isinstance(scales := value.get("scale_rewards"), bool):
            value = {**value, "scale_rewards": "group" if scales else "none"}
        return {"beta": 0.1, **value} if value.get("name") in _DPO_FAMILY else value

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.name in _DPO_FAMILY and not self.beta:
            raise ValueError(
                f"algorithm.beta=0 leaves {self.name} no gradient. Use more than 0, such as 0.1."
            )
        if ALGORITHMS[self.name].compares and self.num_generations == 1:
            raise ValueError(
                f"algorithm.num_generations=1, but {self.name} compares a row's completions. Use 2 or more."
            )
        return self

    @property
    def unread_keys(self) -> list[str]:
        read = ("name", "router_aux_loss_coef", *ALGORITHMS[self.name].keys)
        return [key for key in type(self).model_fields if key not in read]

    @property
    def title(self) -> str:
        return ALGORITHMS[self.name].title

    @property
    def learning_rate(self) -> float:
        """What `auto` comes to."""
        return ALGORITHMS[self.name].learning_rate

    @property
    def is_online(self) -> bool:
        return ALGORITHMS[self.name].is_online

    @property
    def steps_per_batch(self) -> int:
        return self.num_minibatches * self.num_iterations
