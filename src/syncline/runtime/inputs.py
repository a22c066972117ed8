"""Everything that is read of the models before their weights are, so that a fault in any of it shows early."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch

from syncline.algorithms.off_policy import Correction, resolve_correction
from syncline.config.inputs import ModelConfig
from syncline.config.roles import CriticConfig
from syncline.config.schema import Config
from syncline.data.prompts import Prompts
from syncline.data.rows import Rows
from syncline.data.tokenised import suggest_chat
from syncline.data.transcripts import Transcriber
from syncline.errors import InputError
from syncline.models.classifier import find_classifier
from syncline.models.processor import Processor
from syncline.models.sizes import expert_count, experts_per_token
from syncline.models.spec import ModelSpec, find_model
from syncline.models.templates import pin_templates
from syncline.models.tower_keys import require_sight, try_processor
from syncline.models.tower_sizes import tower_key
from syncline.models.variants import text_scorer, with_adapters, with_score_head, with_value_head
from syncline.pretrained.continued import with_continued_adapter
from syncline.pretrained.tower import with_tower_checked
from syncline.pretrained.weights import with_head_as_stored
from syncline.rewards.loading import Reward
from syncline.runtime.hardware import find_hardware
from syncline.sampling import Sampling
from syncline.topology.fit import explain, require_fit
from syncline.topology.resolve import Companion, Models, companions, resolve_dtype, resolve_topology
from syncline.topology.topology import TEACHER, Hardware, Role, Topology, reward_role

logger = logging.getLogger(__name__)


@dataclass
class Inputs:
    config: Config
    models: Models
    hardware: Hardware
    topology: Topology
    tokenizer: Any
    correction: Correction | None  # of the algorithm's loss, for samples that are off policy
    started: datetime  # what `strftime_now` gives in every chat template
    _suggested_chat: bool = False
    _processors: dict[object, Processor] = field(default_factory=dict)

    @property
    def spec(self) -> ModelSpec:
        return self.topology.spec

    @property
    def end_token_ids(self) -> frozenset[int]:
        return self.models.end_token_ids

    @cached_property
    def processor(self) -> Processor:
        """The policy's. One that is `why_blind` refuses every picture."""
        return self.processor_of(self.spec)

    def processor_of(self, spec: ModelSpec) -> Processor:
        """Roles share one where they can, as it keeps what it found for each size of picture."""
        key = spec.config_folder, tower_key(spec).processor, spec.why_blind
        return self._processors.setdefault(key, Processor(spec))

    @cached_property
    def transcribers(self) -> dict[str, Transcriber]:
        """What tokenises samples for each reward model, by its name."""
        processors = {role: self.processor_of(spec) for role, spec in self.models.specs.items()}
        return {
            name: each.transcriber(name, processors.get(reward_role(name)))
            for name, each in self.topology.classifiers.items()
        }

    @property
    def export_dtype(self) -> torch.dtype:
        # Adapters are computed apart from the base, and merging them in bfloat16 would round most of them away.
        return resolve_dtype(
            self.config.export.dtype, torch.float32 if self.spec.lora else self.topology.dtype
        )

    @property
    def max_length(self) -> int:
        # They read the policy's samples, and on the general path a model takes none beyond its own context.
        # A teacher would take them, and teach noise.
        roles = (
            role for role in self.topology.companions.values() if role.spec.general or role.key == TEACHER
        )
        specs = {"the model": self.spec} | {f"{role.key}.model": role.spec for role in roles}
        name = min(specs, key=lambda key: specs[key].context_length)
        context = specs[name].context_length
        max_length = self.config.data.max_length or context
        if max_length > context:
            raise InputError(
                f"data.max_length={max_length}, but {name}'s context is {context}. Use that or less."
            )
        return max_length

    @cached_property
    def sampled_architecture(self) -> str:
        """What tells another model's samples, whose replays don't hold here, from its own. Empty with no sampler."""
        if self.topology.sampler is None:
            return ""
        model = self.spec.config
        sizes = getattr(model, "hidden_size", 0), getattr(model, "num_hidden_layers", 0)
        return " ".join(map(str, [model.model_type, *sizes, expert_count(model), experts_per_token(model)]))

    def for_training(self, sampling: Sampling) -> Sampling:
        """With the reports that the trainer replays."""
        assert self.topology.sampler is not None
        mask, routing, _ = self.topology.sampler.replays
        return replace(sampling, reports_kept=mask and sampling.cuts, reports_experts=routing)

    def prompts(
        self, rows: Rows, max_new_tokens: int | None = None, kind: type[Prompts] = Prompts
    ) -> Prompts:
        room = max_new_tokens or self.config.rollout.max_completion_length
        return kind(rows, self.tokenizer, self.max_length, room, self.spec.config.vocab_size, self.processor)

    def suggest_chat(self, rows: Rows) -> None:
        if self.config.data.chat is None and not self._suggested_chat:
            self._suggested_chat = suggest_chat(
                rows, self.tokenizer, is_online=self.config.algorithm.is_online
            )

    def model_folders(self) -> Iterator[tuple[str, Path]]:
        """Of every model, adapters' bases too, each with its config key."""
        yield from (("model", each.folder) for each in self.spec.chain)
        if self.spec.start:
            yield "lora.adapter", self.spec.start.folder
        for role in self.topology.companions.values():
            yield from ((f"{role.key}.model", each.folder) for each in role.spec.chain)
        for name, classifier in self.topology.classifiers.items():
            chain = classifier.decoder.chain if classifier.decoder else [classifier]
            yield from ((f"rewards.{name}", each.folder) for each in chain)


def read_model(
    config: Config,
    reward_models: Sequence[Reward] = (),
    *,
    trains: bool = True,
    planned_for: Hardware | None = None,
    started: datetime | None = None,
    must_fit: Literal["step", "weights"] | None = "step",
    rows: Sequence[Rows] = (),
    is_text_only: bool = False,
) -> Inputs:
    """With `planned_for`, no device is looked for, and no weights are fetched or looked at.
    `must_fit` is what the caller is certain to hold, and `rows` what it will read. `is_text_only` says that no
    picture will come from elsewhere either."""
    needs_device = planned_for is None
    started, hardware = started or datetime.now(), planned_for or find_hardware(config, needs_device)
    models = find_models(config, reward_models, trains, started)
    if rows:
        has_pictures = any(each.has_pictures for each in rows)
        models = models.changed(lambda spec: replace(spec, rows_have_pictures=has_pictures))
    if is_text_only:
        models = replace(
            models, specs={n: text_scorer(each, n == "policy") for n, each in models.specs.items()}
        )
    # Before any weights are downloaded.
    topology = resolve_topology(config, models, hardware, trains=trains)
    if needs_device and must_fit:
        _check_memory(topology, makes_steps=must_fit == "step")
    tokenizer = models.specs["policy"].load_tokenizer()
    pin_templates(tokenizer, started)
    models = replace(models, end_token_ids=models.specs["policy"].end_token_ids(tokenizer))
    if topology.sampler:
        for warning in topology.sampler.replays.warnings:
            logger.warning(warning)
        topology = replace(topology, sampler=replace(topology.sampler, end_token_ids=models.end_token_ids))
    correction = resolve_correction(config, topology.is_exact) if trains else None
    if needs_device:
        for classifier in models.classifiers.values():
            classifier.load_tokenizer()
            classifier.fetch_weights()
        models = models.changed(with_head_as_stored).changed(partial(with_tower_checked, digests={}))
        _check_towers(models, topology)
        if any(spec.untied or spec.vision for spec in models.specs.values()):
            topology = resolve_topology(config, models, hardware, trains=trains)
    return Inputs(config, models, hardware, topology, tokenizer, correction, started)


def _check_towers(models: Models, topology: Topology) -> None:
    """Once their files have been looked at."""
    tried = set()
    for name, spec in models.specs.items():
        with _naming(topology.roles[name].key if name in topology.roles else ""):
            require_sight(spec)
            if spec.source.processor and (key := tower_key(spec).processor) not in tried:
                tried.add(key)
                try_processor(spec)


def _check_memory(topology: Topology, makes_steps: bool) -> None:
    verdict = require_fit(topology, makes_steps)
    for section, stage in topology.picked_stages.items():
        logger.warning(
            "Using %s.sharding.stage=%d, as the default of 1 would leave too little memory.", section, stage
        )
    if verdict and verdict.needed > verdict.capacity and makes_steps:
        longest = topology.workload.longest
        logger.warning(
            "With samples of %d tokens, this run may not fit. %s", longest, explain(topology, verdict)
        )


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
