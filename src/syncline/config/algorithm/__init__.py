"""The `algorithm` section, and what sets each algorithm apart."""

from difflib import get_close_matches
from typing import Any, NamedTuple, Self, get_args

from pydantic import ValidationInfo, field_validator, model_validator

from syncline.config.algorithm.common import CommonKeys, PairLossType, PolicyLossType, UnpairedLossType
from syncline.config.algorithm.critic import CriticKeys
from syncline.config.algorithm.distill import DistillKeys, DivergenceKeys
from syncline.config.algorithm.policy import ClippedKeys, GrpoKeys, RlooKeys
from syncline.config.algorithm.preference import KtoKeys, OwnLossKeys, PairKeys, RankingKeys
from syncline.config.algorithm.replay import ReplayKeys


class _Algorithm(NamedTuple):
    title: str
    learning_rate: float
    keys: tuple[str, ...]  # those of its section that it reads, beside the ones that all do
    loss_types: tuple[str, ...] = ()  # the first is the default
    beta: float = 0.0  # the default. If it has one, its loss is made of beta
    is_online: bool = True
    compares: bool = False  # a row's completions with each other, so it needs two or more

    @property
    def read(self) -> tuple[str, ...]:
        return "name", *["loss_type"] * bool(self.loss_types), *self.keys, "router_aux_loss_coef"


def _keys(*groups: type[CommonKeys]) -> tuple[str, ...]:
    return tuple(key for group in groups for key in group.model_fields if key not in CommonKeys.model_fields)


_SAMPLED = ("num_generations", *_keys(ReplayKeys))
_BATCHED = (*_SAMPLED, "beta", "mask_truncated_completions", "num_minibatches", "num_iterations")
_CLIPPED = (*_BATCHED, *_keys(ClippedKeys))
_GRPO, _PAIRS = (*_CLIPPED, *_keys(GrpoKeys)), _keys(PairKeys)

ALGORITHMS = {
    "grpo": _Algorithm("GRPO", 1e-6, _GRPO, get_args(PolicyLossType), compares=True),
    "rloo": _Algorithm("RLOO", 1e-6, (*_CLIPPED, *_keys(RlooKeys)), compares=True),
    "ppo": _Algorithm("PPO", 1e-6, (*_CLIPPED, *_keys(CriticKeys))),
    "online_dpo": _Algorithm(
        "Online DPO", 1e-6, (*_BATCHED, *_PAIRS), get_args(PairLossType), 0.1, compares=True
    ),
    "distill": _Algorithm("Distillation", 1e-5, (*_GRPO, *_keys(DistillKeys)), get_args(PolicyLossType)),
    "flow": _Algorithm("A flow", 1e-6, _SAMPLED),
    "sft": _Algorithm("SFT", 2e-5, ("loss",), is_online=False),
    "dpo": _Algorithm("DPO", 1e-6, ("loss", "beta", *_PAIRS), get_args(PairLossType), 0.1, is_online=False),
    "kto": _Algorithm(
        "KTO", 1e-6, ("loss", "beta", *_keys(KtoKeys)), get_args(UnpairedLossType), 0.1, is_online=False
    ),
    "reward_model": _Algorithm("A reward model", 1e-4, ("loss", *_keys(RankingKeys)), is_online=False),
}
_OWNERS = ("grpo", "dpo", "kto")  # between them they have every loss
_GIVEN_COMPLETIONS = _Algorithm("Distillation", 2e-5, _keys(DivergenceKeys), is_online=False)
# What distillation reads only where it has rewards to learn from.
ONLY_WITH_REWARDS = ("loss_type", "beta", "distill_coef", *_keys(ClippedKeys, GrpoKeys))


def with_defaults(section: dict[str, Any]) -> dict[str, Any]:
    """With the defaults that depend on the algorithm. The first release stored `dapo` for every algorithm."""
    algorithm = ALGORITHMS.get(str(section.get("name")))
    if algorithm is None or not algorithm.beta:
        return section
    if section.get("loss_type", "dapo") == "dapo":
        section = {**section, "loss_type": algorithm.loss_types[0]}
    return {"beta": algorithm.beta, **section}


# The keys come in the order of these, from the last to the first.
class AlgorithmConfig(
    ReplayKeys,
    DistillKeys,
    OwnLossKeys,
    RankingKeys,
    KtoKeys,
    PairKeys,
    CriticKeys,
    RlooKeys,
    GrpoKeys,
    ClippedKeys,
):
    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, value: Any) -> Any:
        return with_defaults(value) if isinstance(value, dict) else value

    @field_validator("loss_type", mode="before")
    @classmethod
    def _is_its_own(cls, value: Any, field: ValidationInfo) -> Any:
        """Before the key's type is checked, whose message would list every algorithm's losses."""
        if (name := field.data.get("name")) is None:  # it is at fault itself
            return "dapo"
        if not (own := ALGORITHMS[name].loss_types):
            if not any(value in each.loss_types for each in ALGORITHMS.values()):
                raise ValueError(f"algorithm.loss_type has no effect with algorithm.name={name}. Remove it.")
            return value  # refused with the other keys that it doesn't read
        is_list = isinstance(value, list | tuple) and len(value) > 0
        if is_list and own != get_args(PairLossType):
            raise ValueError(f"is a list, but {name} takes one loss. Use one of {', '.join(own)}")
        for each in value if is_list else [value]:
            if each not in own:
                fault = f'has "{each!s:.40}", which isn\'t' if is_list else "isn't"
                guesses = get_close_matches(str(each).lower(), own, n=1, cutoff=0.8)
                fix = f'Did you mean "{guesses[0]}"? Its losses are' if guesses else "Use one of"
                if owner := next((other for other in _OWNERS if each in ALGORITHMS[other].loss_types), None):
                    fix = f"For that loss, set algorithm.name={owner}. Otherwise use one of"
                raise ValueError(f"{fault} a loss of {name}. {fix} {', '.join(own)}")
        return value

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        algorithm = self._algorithm
        if self.loss and "loss" not in algorithm.keys:
            raise ValueError(
                f"algorithm.loss is for sft, dpo, kto and reward_model. In place of {self.name}, write a flow."
            )
        if algorithm.beta and not (self.beta or self.loss):
            raise ValueError(
                f"algorithm.beta=0 leaves {self.name} no gradient. Use more than 0, such as 0.1."
            )
        if algorithm.compares and self.num_generations == 1:
            raise ValueError(
                f"algorithm.num_generations=1, but {self.name} compares a row's completions. Use 2 or more."
            )
        return self

    @property
    def _algorithm(self) -> _Algorithm:
        return _GIVEN_COMPLETIONS if self.name == "distill" and not self.on_policy else ALGORITHMS[self.name]

    @property
    def setting(self) -> str:
        """What chose it, for messages."""
        return (
            "algorithm.on_policy=false"
            if self._algorithm is _GIVEN_COMPLETIONS
            else f"algorithm.name={self.name}"
        )

    @property
    def unread_keys(self) -> list[str]:
        return [key for key in type(self).model_fields if key not in self._algorithm.read]

    @property
    def title(self) -> str:
        return self._algorithm.title

    @property
    def learning_rate(self) -> float:
        """What `auto` comes to."""
        return self._algorithm.learning_rate

    @property
    def is_online(self) -> bool:
        return self._algorithm.is_online

    @property
    def needs_rewards(self) -> bool:
        """A flow may learn from something else, and distillation does."""
        return self.is_online and self.name not in ("flow", "distill")

    @property
    def steps_per_batch(self) -> int:
        return self.num_minibatches * self.num_iterations

    def warmup_left(self, critic_steps: int = 0) -> int:
        """The steps that the critic has yet to make alone, which are whole batches."""
        batches = -(-max(0, self.critic_warmup - critic_steps) // self.steps_per_batch)
        return batches * self.steps_per_batch
