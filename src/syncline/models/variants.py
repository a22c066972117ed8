"""What a run makes of a language model: a reward model, a model with adapters, or both."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from syncline.config.inputs import LoraConfig
from syncline.errors import InputError
from syncline.models.general.adapters import adaptable_names
from syncline.models.general.build import base_name
from syncline.models.paths import buffer_dtypes, outline, tensor_shapes
from syncline.models.sizes import all_blocks, expert_layers
from syncline.models.skeleton import module_name, skeleton
from syncline.models.spec import SCORE, ModelSpec


def with_score_head(spec: ModelSpec) -> ModelSpec:
    if spec.classifier is None and spec.why_blind:  # one that sees can leave as the whole model
        raise InputError(
            f"model: transformers has no sequence classifier for {spec.config.model_type}, so a reward model "
            "made from it couldn't be loaded. Use a model of another family."
        )
    scorer = with_value_head(spec)
    if spec.general and spec.classifier:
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
    return replace(untied(spec), scores=True)  # there is no head over the vocabulary to tie


def leaves_whole(spec: ModelSpec) -> bool:
    """Whether its export is the multimodal model. A reward model that reads no pictures leaves as a text model."""
    return spec.multimodal is not None and not (spec.scores and spec.why_blind)


def text_scorer(spec: ModelSpec, is_exported: bool) -> ModelSpec:
    """A scorer that meets no picture needs no tower, unless only the whole model would load its export."""
    if not spec.scores or (is_exported and not spec.classifier) or spec.source.changed("tower", "processor"):
        return spec
    return replace(spec, tower_fault="it is trained on text alone. Train it on rows with pictures.")


def with_tower_held(spec: ModelSpec) -> ModelSpec:
    """For a tower with adapters, the model that has all its parameters, into which they can be merged."""
    if spec.source.tower != "lora":
        return spec
    return replace(spec, source=spec.source.model_copy(update={"tower": "full"}))


def with_adapters(spec: ModelSpec, lora: LoraConfig, rows: Mapping[str, Sequence[int]] = {}) -> ModelSpec:
    """The spec names its target modules, so `all-linear` is settled here. `rows` train beside the added tokens'."""
    spec = _with_saved_modules(spec, lora)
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
    lora = lora.model_copy(update={"target_modules": tuple(sorted(targets))})
    spec = replace(spec, lora=lora, token_rows=_token_rows(spec, lora, rows))
    if lora.modules_to_save and not any(".lora_" in name for name in tensor_shapes(spec)):
        raise InputError(
            "lora.modules_to_save has all of lora.target_modules, so none has an adapter. Drop some."
        )
    return spec


def modules_named(spec: ModelSpec, ending: str) -> list[str]:
    """As PEFT finds one of `modules_to_save`. A reward model has no head over the vocabulary."""
    model = spec.skeleton
    head = model.get_output_embeddings() if spec.scores else None
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, each in modules if f".{name}".endswith(f".{ending}") and each is not head]


def _with_saved_modules(spec: ModelSpec, lora: LoraConfig) -> ModelSpec:
    """As in PEFT, a saved embedding or head is a copy, so the other one stays as it was."""
    if not lora.modules_to_save:
        return spec
    model = spec.skeleton
    ends = [
        module_name(model, each) for each in (model.get_input_embeddings(), model.get_output_embeddings())
    ]
    if spec.tied and any(map(lora.saves, filter(None, ends))):
        spec = untied(spec)
    held = tensor_shapes(spec.with_frozen_tower()).keys() - buffer_dtypes(spec).keys()
    plain = {name for name in held if "expert" not in name}
    for ending in (each for each in lora.modules_to_save if not (spec.scores and each == "score")):
        paths = modules_named(spec, ending)
        tensors = {name for path in paths for name in model.get_submodule(path).state_dict(prefix=f"{path}.")}
        if not tensors or not tensors <= plain:
            fault = (
                "holds experts, buffers or another's weights" if tensors else "names no module with weights"
            )
            known = dict.fromkeys(name.split(".")[-2] for name in sorted(plain - {SCORE}) if "." in name)
            raise InputError(
                f"lora.modules_to_save has {ending!r}, which {fault}. It has {', '.join(known)}."
                + " A vision tower trains whole with model.tower=full." * bool(spec.vision)
            )
    return spec


def first_layers(spec: ModelSpec, count: int) -> ModelSpec:
    """The same model cut down to its first `count` layers."""
    cut_layers(config := copy.deepcopy(spec.config), count)
    return replace(spec, config=config)


def cut_layers(config: Any, count: int) -> None:
    config.num_hidden_layers = count
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:count]


def untied(spec: ModelSpec) -> ModelSpec:
    config = copy.deepcopy(spec.config)
    config.tie_word_embeddings = False
    return replace(spec, config=config)


def _token_rows(
    spec: ModelSpec, lora: LoraConfig, others: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]]:
    rows, model = {table: set(ids) for table, ids in others.items()}, spec.skeleton
    for name in (name for name in (spec.token_tensors if spec.added else ()) if not lora.saves(name)):
        assert spec.added is not None
        table, _, kind = name.rpartition(".")
        module = model.get_submodule(table)
        if spec.scores and not name.startswith(f"{base_name(model)}."):
            continue
        if kind == "weight" and isinstance(module, nn.Embedding | nn.Linear):
            rows[table] = {*rows.get(table, ()), *spec.added.named, *spec.added.new}
        elif spec.added.new and (kind != "bias" or spec.added.new[0] < spec.added.stored_rows):
            # A bias that PEFT lengthens gets the mean too, but a spare entry would keep its value.
            raise InputError(
                f"lora: a PEFT adapter can't hold the new tokens' part of {name} alone. Add "
                f"{table.rpartition('.')[2]} to lora.modules_to_save, or train without lora."
            )
    return {table: tuple(sorted(ids)) for table, ids in rows.items() if not lora.saves(table)}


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
