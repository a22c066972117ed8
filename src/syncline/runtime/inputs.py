"""Everything that is read of the models before their weights are, so that a fault in any of it shows early."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch

from syncline.algorithms.off_policy import Correction, resolve_correction
from syncline.config.schema import Config
from syncline.data.forms.defaults import Defaults
from syncline.data.prompts import Prompts
from syncline.data.rows import Rows
from syncline.data.tokenised import suggest_chat
from syncline.data.transcripts import Transcriber
from syncline.errors import InputError
from syncline.models.processor import Processor
from syncline.models.sizes import expert_count, experts_per_token
from syncline.models.spec import ModelSpec
from syncline.models.templates import pin_templates
from syncline.models.tower_sizes import tower_key
from syncline.models.variants import text_scorer
from syncline.pretrained.tower import with_tower_checked
from syncline.pretrained.weights import with_head_as_stored
from syncline.rewards.loading import Reward
from syncline.runtime.hardware import find_hardware
from syncline.runtime.role_models import check_towers, find_models
from syncline.sampling import Sampling
from syncline.topology.fit import explain, require_fit
from syncline.topology.resolve import Models, resolve_dtype, resolve_topology
from syncline.topology.topology import TEACHER, Hardware, Topology, reward_role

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

    @property
    def defaults(self) -> Defaults:
        return Defaults.of(self.config.data)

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
        size = self.spec.config.vocab_size
        return kind(rows, self.tokenizer, self.max_length, room, size, self.processor, self.defaults)

    def suggest_chat(self, rows: Rows) -> None:
        is_told = self.config.data.chat is not None or rows.source.chat is not None
        if not is_told and not self.defaults.for_source(rows.source) and not self._suggested_chat:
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
    only_rewards: bool = False,
) -> Inputs:
    """With `planned_for`, no device is looked for, and no weights are fetched or looked at.
    `must_fit` is what the caller is certain to hold, and `rows` what it will read. `is_text_only` says that no
    picture will come from elsewhere either. With `only_rewards`, only the reward models' weights are wanted."""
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
    topology = resolve_topology(config, models, hardware, trains=trains, only_rewards=only_rewards)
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
        held = {n: spec for n, spec in models.specs.items() if n in topology.roles or not only_rewards}
        read = Models(held).changed(with_head_as_stored).changed(partial(with_tower_checked, digests={}))
        models = replace(models, specs={**models.specs, **read.specs})
        check_towers(models, topology)
        if any(spec.untied or spec.vision for spec in models.specs.values()):
            topology = resolve_topology(config, models, hardware, trains=trains, only_rewards=only_rewards)
    return Inputs(config, models, hardware, topology, tokenizer, correction, started)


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
