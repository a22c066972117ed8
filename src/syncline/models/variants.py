"""What a run makes of a language model: a reward model, a model with adapters, or both."""

import copy
from dataclasses import replace
from typing import Any

from torch import nn

from syncline.config.inputs import LoraConfig
from syncline.errors import InputError
from syncline.models.sizes import all_blocks, expert_layers
from syncline.models.skeleton import skeleton
from syncline.models.spec import ModelSpec, classifier_name


def with_score_head(spec: ModelSpec) -> ModelSpec:
    if classifier_name(spec.config) is None:
        raise InputError(
            f"model: transformers has no sequence classifier for {spec.config.model_type}, so a reward model "
            "made from it couldn't be loaded. Use a model of another family."
        )
    return with_value_head(spec)


def with_value_head(spec: ModelSpec) -> ModelSpec:
    config = copy.deepcopy(spec.config)
    config.tie_word_embeddings = False  # there is no head over the vocabulary to tie
    return replace(spec, config=config, scores=True)


def with_adapters(spec: ModelSpec, lora: LoraConfig) -> ModelSpec:
    """The spec names its target modules, so `all-linear` is settled here."""
    has_experts = bool(expert_layers(spec.config))
    known = _linear_names(spec.config, mixers_only=has_experts)
    targets = known if lora.target_modules == "all-linear" else lora.target_modules
    if unknown := [name for name in targets if name not in known]:
        limit = (
            "In a model with experts, only attention" if has_experts else "Only the layers' linear modules"
        )
        raise InputError(
            f"lora.target_modules has {unknown[0]!r}. {limit} can have adapters: use some of {', '.join(known)}."
        )
    return replace(spec, lora=lora.model_copy(update={"target_modules": tuple(sorted(targets))}))


def _linear_names(config: Any, mixers_only: bool) -> list[str]:
    """Those in the layers. Mixers are attention and what takes its place."""
    mixers = [module for _, block, module in all_blocks(config) if block.kind != "mlp"]
    found = (
        each
        for root in (mixers if mixers_only else skeleton(config).model.layers)
        for each in root.named_modules()
    )
    return list(
        dict.fromkeys(path.rpartition(".")[2] for path, module in found if isinstance(module, nn.Linear))
    )
