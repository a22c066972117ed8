"""The `roles` section: the models that a run holds beside the policy."""

import re
from typing import Literal, Self

from pydantic import field_validator, model_validator

from syncline.config.algorithm import AlgorithmConfig
from syncline.config.fields import Section
from syncline.config.inputs import LoraConfig, ModelConfig
from syncline.config.trainer import OptimizerConfig, TrainerConfig


class ReferenceConfig(Section):
    model: ModelConfig | None = None
    """Its starting weights, with the policy's tokenizer. By default, `model`."""
    trainer: TrainerConfig | None = None
    """A layout of its own, in place of the whole `trainer` section."""

    @field_validator("model")
    @classmethod
    def _no_template(cls, model: ModelConfig | None) -> ModelConfig | None:
        if model is not None and model.chat_template is not None:
            raise ValueError("its chat_template has no effect, as it is given the policy's tokens. Remove it")
        return model

    @field_validator("trainer")
    @classmethod
    def _no_timeline(cls, trainer: TrainerConfig | None) -> TrainerConfig | None:
        if trainer is not None and trainer.pipeline.timeline_step is not None:
            raise ValueError("pipeline.timeline_step has no effect, as only the policy is traced. Remove it")
        return trainer


class TeacherConfig(ReferenceConfig):
    model: ModelConfig
    """A model with the policy's tokenizer."""

    @field_validator("model")
    @classmethod
    def _no_tokens(cls, model: ModelConfig) -> ModelConfig:
        if keys := model.changed("add_tokens", "eos_token"):
            raise ValueError(
                f"its {keys[0]} is of no use, as it can teach only the tokens that it has learnt. Remove it"
            )
        return model


class CriticConfig(ReferenceConfig):
    optimizer: OptimizerConfig | None = None
    """An optimizer of its own, in place of the whole `optimizer` section."""
    lora: LoraConfig | None = None
    """Train [only adapters and the value head](lora.md#a-critic), whatever the policy does. `{}` takes the defaults."""

    @field_validator("lora")
    @classmethod
    def _no_adapter(cls, lora: LoraConfig | None) -> LoraConfig | None:
        if lora is not None and lora.adapter is not None:
            raise ValueError(
                "a critic can't go on with an adapter. Give it as roles.critic.model, to train over it"
            )
        return lora


class ExtraConfig(ReferenceConfig):
    optimizer: OptimizerConfig | None = None
    """With one, even `{}`, the model can be trained and is saved in checkpoints. Without, it is frozen."""
    head: Literal["logprobs", "values"] = "logprobs"
    """What it gives for each token: its log-prob, or a number for the text before it, as a critic does."""


class RewardModelConfig(Section):
    trainer: TrainerConfig | None = None
    """A layout of their own, in place of the whole `trainer` section."""

    @field_validator("trainer")
    @classmethod
    def _only_scores(cls, trainer: TrainerConfig | None) -> TrainerConfig | None:
        if trainer is not None and (keys := trainer.pipeline.changed("num_micro_batches", "timeline_step")):
            raise ValueError(f"pipeline.{keys[0]} has no effect on a reward model. Remove it")
        return trainer


class RolesConfig(Section):
    critic: CriticConfig | None = None
    """PPO's value model. A flow has one if this is set, even to `{}`."""
    reference: ReferenceConfig | None = None
    """The frozen model that `algorithm.beta` keeps the policy near. A flow has one if this is set, even to `{}`."""
    teacher: TeacherConfig | None = None
    """The frozen model that [distillation](distillation.md) learns from."""
    reward_model: RewardModelConfig = RewardModelConfig()
    """The [models that `rewards` names](rewards.md#reward-models)."""
    extra: dict[str, ExtraConfig] = {}
    """More models, by name, for a flow or a loop of your own."""

    @field_validator("extra")
    @classmethod
    def _plain_names(cls, extra: dict[str, ExtraConfig]) -> dict[str, ExtraConfig]:
        for name in extra:
            if name in ("policy", *cls.model_fields) and name != "teacher":
                raise ValueError(f'the name "{name}" is taken. Choose another')
            if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
                raise ValueError(f'"{name}" is no name. Use a letter, then letters, digits and underscores')
        return extra

    @model_validator(mode="after")
    def _one_teacher(self) -> Self:
        if self.teacher and "teacher" in self.extra:
            raise ValueError("roles.teacher and roles.extra.teacher are both set. Rename the second.")
        return self

    @model_validator(mode="after")
    def _towers_can_train(self) -> Self:
        for name, role in self.companions.items():
            if role.model is None or role.model.tower == "frozen":
                continue
            setting, is_critic = f"roles.{name}.model.tower={role.model.tower}", role is self.critic
            if not is_critic and getattr(role, "optimizer", None) is None:
                raise ValueError(f"{setting} has no effect, as that model doesn't train. Remove it.")
            if role.model.tower == "lora" and getattr(role, "lora", None) is None:
                fix = "Set roles.critic.lora={}, or use full" if is_critic else "Use full"
                raise ValueError(f"{setting}, but that model has no adapters. {fix}.")
        return self

    @property
    def companions(self) -> dict[str, ReferenceConfig]:
        """The sections that are set and can name a model, by their keys within `roles`."""
        own = {name: each for name, each in self if isinstance(each, ReferenceConfig)}
        return own | {f"extra.{name}": each for name, each in self.extra.items()}

    def refuse_idle(self, algorithm: AlgorithmConfig) -> None:
        name: str = algorithm.name
        if self.changed("reward_model") and not algorithm.is_online:
            raise ValueError(f"roles.reward_model has no effect with {algorithm.setting}. Remove it.")
        if name == "flow":
            return
        if self.teacher is None and name == "distill":
            raise ValueError("algorithm.name=distill needs a teacher. Set roles.teacher.model.")
        if self.teacher is not None and name != "distill":
            raise ValueError(
                f"roles.teacher has no effect with algorithm.name={name}. Remove it, or use distill, which with "
                "`rewards` adds the teacher's term to GRPO's loss."
            )
        if self.critic is not None and name != "ppo":
            raise ValueError(f"roles.critic has no effect with algorithm.name={name}. Remove it, or use ppo.")
        if self.reference is not None and not algorithm.beta:
            cause = "algorithm.beta=0" if algorithm.is_online else algorithm.setting
            raise ValueError(f"roles.reference has no effect with {cause}. Remove it.")
        if self.extra:
            raise ValueError(
                f"roles.extra has no effect with algorithm.name={name}: only a flow or a Runtime can call it."
            )
