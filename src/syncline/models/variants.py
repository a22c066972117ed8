"""What a run makes of a language model: a reward model, a model with adapters, or both."""

import copy
from dataclasses import replace
from typing import Any

from torch import nn

from syncline.config.inputs import LoraConfig
from syncline.errors import InputError
from syncline.models.general.adapters import adaptable_names
from syncline.models.paths import outline, tensor_shapes
from syncline.models.sizes import all_blocks, expert_layers
from syncline.models.skeleton import skeleton
from syncline.models.spec import SCORE, ModelSpec


def with_score_head(spec: ModelSpec) -> ModelSpec:
    if spec.classifier is None:
        raise InputError(
            f"model: transformers has no sequence classifier for {spec.config.model_type}, so a reward model "
            "made from it couldn't be loaded. Use a model of another family."
        )
    scorer = with_value_head(spec)
    if spec.general:
        _require_plain_classifier(scorer)
    return scorer


def _require_plain_classifier(spec: ModelSpec) -> None:
    config, ours = copy.deepcopy(spec.config), tensor_shapes(spec)
    config.num_labels = 1
    theirs = skeleton(config, spec.source.trust_remote_code, "AutoModelForSequenceClassification")
    if other := next(
        (name for name, each in theirs.named_parameters() if ours.get(name) != each.shape), None
    ):
        raise InputError(
            f"model: transformers' sequence classifier for {config.model_type} has {other}, where a reward model "
            f"has only {SCORE}, so it couldn't be loaded. Use a model of another family."
        )


def with_value_head(spec: ModelSpec) -> ModelSpec:
    config = copy.deepcopy(spec.config)
    config.tie_word_embeddings = False  # there is no head over the vocabulary to tie
    return replace(spec, config=config, scores=True)


def with_adapters(spec: ModelSpec, lora: LoraConfig) -> ModelSpec:
    """The spec names its target modules, so `all-linear` is settled here."""
    if spec.general:
        model = outline(replace(spec, lora=None)).model
        known = adaptable_names(model, None if spec.scores else model.get_output_embeddings())
        limit = "Only plain linear modules, outside the head and the experts,"
    elif expert_layers(spec.config):
        known, limit = _linear_names(spec.config, mixers_only=True), "In a model with experts, only attention"
    else:
        known, limit = _linear_names(spec.config, mixers_only=False), "Only the layers' linear modules"
    if not known:
        raise InputError(
            f"lora: {spec.source.path} has no linear module that can have an adapter. Remove it."
        )
    targets = known if lora.target_modules == "all-linear" else lora.target_modules
    if unknown := [name for name in targets if name not in known]:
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
