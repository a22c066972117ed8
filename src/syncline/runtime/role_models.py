"""Finds the model of each role, and checks that it can read what the policy writes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime

from syncline.config.inputs import ModelConfig
from syncline.config.roles import CriticConfig
from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.models.classifier import find_classifier
from syncline.models.finding import find_model
from syncline.models.spec import ModelSpec
from syncline.models.tower_keys import require_sight, try_processor
from syncline.models.tower_sizes import tower_key
from syncline.models.variants import with_adapters, with_score_head, with_value_head
from syncline.pretrained.continued import with_continued_adapter
from syncline.rewards.loading import Reward
from syncline.topology.resolve import Companion, Models, companions
from syncline.topology.topology import TEACHER, Role, Topology, reward_role


def find_models(
    config: Config, reward_models: Sequence[Reward], trains: bool = True, started: datetime | None = None
) -> Models:
    require_sight(policy := find_model(config.model))
    if config.algorithm.name == "reward_model":
        policy = with_score_head(policy)
    specs = {"policy": policy}
    if lora := config.lora:
        specs["policy"] = (
            with_continued_adapter(policy, lora) if lora.adapter else with_adapters(policy, lora)
        )
    start = specs["policy"].start or policy
    specs |= {
        name: _companion_model(each, start if each.section.model is None else policy)
        for name, each in companions(config, trains).items()
    }
    classifiers = {}
    for reward in reward_models:
        place = f'rewards[{reward.position}], "{reward.source}"'
        source = ModelConfig(
            path=str(reward.source), **{k: v for k, v in reward.args.items() if k != "label"}
        )
        found = find_classifier(place, source, reward.args.get("label"))
        classifiers[reward.name] = replace(found, started=started)
        if found.decoder is not None:
            specs[reward_role(reward.name)] = found.decoder
    return Models(specs, classifiers=classifiers)


def _companion_model(companion: Companion, policy: ModelSpec) -> ModelSpec:
    spec = policy.with_frozen_tower()
    if (source := companion.section.model) is not None:
        if not source.tokens and companion.key != TEACHER:
            source = source.model_copy(update={"add_tokens": policy.source.tokens})
        with _naming(companion.key):
            require_sight(spec := find_model(source))
            (_require_teacher if companion.key == TEACHER else _require_same_tokens)(spec, policy)
        if not source.processor and not spec.why_blind:
            spec = replace(spec, source=source.model_copy(update={"processor": policy.source.processor}))
    spec = with_value_head(spec) if companion.gives_values else spec
    if isinstance(companion.section, CriticConfig) and companion.section.lora:
        with _naming(companion.key):
            return with_adapters(spec, companion.section.lora)
    return spec


def check_towers(models: Models, topology: Topology) -> None:
    """Once their files have been looked at."""
    tried = set()
    for name, spec in models.specs.items():
        with _naming(topology.roles[name].key if name in topology.roles else ""):
            require_sight(spec)
            if spec.source.processor and (key := tower_key(spec).processor) not in tried:
                tried.add(key)
                try_processor(spec)


@contextmanager
def _naming(key: str) -> Iterator[None]:
    """An error about `model` or `lora` is about those of the role with this key, if it has one."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}.{error}".removeprefix(".")) from None


def _require_same_tokens(spec: ModelSpec, policy: ModelSpec) -> None:
    """It is given the policy's token ids, which must mean the same to it."""
    ours, theirs = policy.load_tokenizer().get_vocab(), spec.load_tokenizer().get_vocab()
    for token, index in sorted(ours.items(), key=lambda item: item[1]):
        if theirs.get(token) != index or spec.config.vocab_size <= index < policy.config.vocab_size:
            raise InputError(
                f"model: {spec.source.path} doesn't have the policy's token {token!r} as id {index}. "
                "Use a model with the policy's tokenizer, or if that only has more, list those in its add_tokens."
            )


def _require_teacher(spec: ModelSpec, student: ModelSpec) -> None:
    """The two distributions must be over the same tokens. Rows that only pad a larger head are left out of it."""
    path, (ours, theirs) = spec.source.path, (each.load_tokenizer().get_vocab() for each in (student, spec))
    if differing := ours.items() ^ theirs.items():
        token, index = min(differing, key=lambda item: (item[1], item not in ours.items()))
        has, lacks = ("student", "teacher") if ours.get(token) == index else ("teacher", "student")
        raise InputError(
            f"model: the tokens of {path} differ from the student's. The {has} has {token!r} as id {index}, and the "
            f"{lacks} doesn't. Use a teacher with the student's tokenizer, or train on its texts with sft."
        )
    if (size := spec.config.vocab_size) < (needed := student.config.vocab_size):
        raise InputError(
            f"model: {path} has a vocab_size of {size}, and the student's distribution is over {needed} ids. Use a "
            f"teacher with as many, or save the student after resize_token_embeddings({size})."
        )


def require_every_id(roles: Iterable[Role], policy: ModelSpec) -> None:
    """A policy can sample any row of its head, even one that pads it beyond the tokenizer's tokens."""
    needed = policy.config.vocab_size
    for role in roles:
        reads_zeros = role.spec.scores and not role.spec.general  # for an id beyond its embedding
        if (size := role.spec.config.vocab_size) < needed and not reads_zeros:
            raise InputError(
                f"{role.key}.model: {role.spec.source.path} has a vocab_size of {size}, and the policy can sample "
                f"any of {needed} ids. Use a model with as many, or save this one after "
                f"resize_token_embeddings({needed})."
            )
