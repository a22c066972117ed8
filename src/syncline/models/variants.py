"""What a run makes of a language model: a reward model, a model with adapters, or both."""

import copy
from dataclasses import replace

from syncline.config.inputs import LoraConfig
from syncline.errors import InputError
from syncline.models.decoder import first_layers
from syncline.models.families import expert_layers
from syncline.models.paths import tensor_shapes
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
    paths = [name.split(".") for name in tensor_shapes(first_layers(replace(spec, lora=None), 1))]
    known = [
        path[-2]
        for path in paths
        if path[-1] == "weight"
        and path[-2].endswith("_proj")
        and (path[-3] == "self_attn" or not has_experts)
    ]
    targets = known if lora.target_modules == "all-linear" else lora.target_modules
    if unknown := [name for name in targets if name not in known]:
        limit = (
            "In a model with experts, only attention" if has_experts else "Only the layers' linear modules"
        )
        raise InputError(
            f"lora.target_modules has {unknown[0]!r}. {limit} can have adapters: use some of {', '.join(known)}."
        )
    return replace(spec, lora=lora.model_copy(update={"target_modules": tuple(sorted(targets))}))
