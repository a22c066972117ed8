"""Which models a run holds on the trainer's side, and the layout and optimizer of each."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace

from syncline.config.inputs import ModelConfig
from syncline.config.roles import CriticConfig, ReferenceConfig
from syncline.config.schema import Config
from syncline.config.trainer import OptimizerConfig, TrainerConfig
from syncline.errors import InputError
from syncline.models.spec import ModelSpec, find_model
from syncline.models.split import check_layout
from syncline.parallel.mesh import Layout
from syncline.pipeline.schedules import resolve_chunks
from syncline.trainer.sharding import trainer_layout


@dataclass(frozen=True)
class Role:
    key: str  # its section of the config, such as roles.critic; empty for the policy
    spec: ModelSpec
    trainer: TrainerConfig
    optimizer: OptimizerConfig | None  # None: frozen

    @property
    def layout(self) -> Layout:
        return trainer_layout(self.trainer)


def cast_roles(config: Config, policy: ModelSpec, trains: bool) -> dict[str, Role]:
    """By name, the policy first. Refuses a layout that its model can't take."""

    def role(key: str, own: ReferenceConfig, values: bool, optimizer: OptimizerConfig | None) -> Role:
        spec = _role_model(key, own.model, policy, values)
        return make_role(key, spec, own.trainer, optimizer, config)

    sections = config.roles
    roles = {"policy": Role("", policy, config.trainer, config.optimizer if trains else None)}
    if config.algorithm.is_online and not trains:  # an evaluation only samples and scores
        return roles
    reference = sections.reference or ReferenceConfig()
    # With LoRA, the policy with its adapters off is the reference, unless that has a model or layout of its own.
    needs_weights = config.lora is None or reference.changed("model", "trainer")
    if (config.algorithm.beta or sections.reference) and needs_weights:
        roles["reference"] = role("roles.reference", reference, False, None)
    name: str = config.algorithm.name
    if name == "ppo" or sections.critic:
        critic = sections.critic or CriticConfig()
        roles["critic"] = role("roles.critic", critic, True, critic.optimizer or config.optimizer)
    for name, extra in sections.extra.items():
        roles[name] = role(f"roles.extra.{name}", extra, extra.head == "values", extra.optimizer)
    return roles


def make_role(
    key: str, spec: ModelSpec, own: TrainerConfig | None, optimizer: OptimizerConfig | None, config: Config
) -> Role:
    trainer = own or config.trainer
    try:
        check_layout(spec, trainer_layout(trainer), resolve_chunks(trainer.pipeline, trainer.pp), "trainer")
    except InputError as error:
        if own is not None:
            raise InputError(f"{key}.{error}") from None
        raise InputError(f"{key}: {error} Or give it a layout of its own, as {key}.trainer.") from None
    return Role(key, spec, trainer, optimizer)


def reward_role(name: str) -> str:
    """The role of the entry of `rewards` with that name, if our own decoder runs it."""
    return f"rewards/{name}"


def _role_model(key: str, source: ModelConfig | None, policy: ModelSpec, values: bool) -> ModelSpec:
    spec = replace(policy, lora=None)
    if source is not None:
        try:
            spec = find_model(source)
            _require_same_tokens(spec, policy)
        except InputError as error:
            raise InputError(f"{key}.{error}") from None
    if not values:
        return spec
    config = copy.deepcopy(spec.config)
    config.tie_word_embeddings = False  # there is no head over the vocabulary to tie
    return replace(spec, config=config, scores=True)


def _require_same_tokens(spec: ModelSpec, policy: ModelSpec) -> None:
    """It is given the policy's token ids, which must mean the same to it."""
    ours, theirs = policy.load_tokenizer().get_vocab(), spec.load_tokenizer().get_vocab()
    for token, index in sorted(ours.items(), key=lambda item: item[1]):
        if theirs.get(token) != index or spec.config.vocab_size <= index < policy.config.vocab_size:
            raise InputError(
                f"model: {spec.source.path} doesn't have the policy's token {token!r} as id {index}. "
                "Use a model with the policy's tokenizer."
            )


def require_every_id(roles: Iterable[Role], policy: ModelSpec) -> None:
    """A policy can sample any row of its head, even one that pads it beyond the tokenizer's tokens."""
    needed = policy.config.vocab_size
    for role in roles:
        if (size := role.spec.config.vocab_size) < needed and not role.spec.scores:
            raise InputError(
                f"{role.key}.model: {role.spec.source.path} has a vocab_size of {size}, and the policy can sample "
                f"any of {needed} ids. Use a model with as many, or save this one after "
                f"resize_token_embeddings({needed})."
            )
