"""Finds the tensors that models start from, and checks them against the models."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from syncline.checkpoint import dcp, flex
from syncline.checkpoint.convert import STATE_FILES
from syncline.checkpoint.manifest import has_manifest, read_manifest
from syncline.checkpoint.model_files import role_folder
from syncline.checkpoint.source import Source, carried_in, open_source
from syncline.checkpoint.stored import Stored, is_moment, role_prefix
from syncline.errors import InputError
from syncline.models.configs import find_quantization, read_settings
from syncline.models.paths import buffer_dtypes, tensor_shapes, trained_rows
from syncline.models.peft import Adapter, read_adapter
from syncline.models.spec import SCORE, ModelSpec
from syncline.models.variants import leaves_whole
from syncline.pretrained.continued import continued_tensors
from syncline.pretrained.dequantize import dequantized
from syncline.pretrained.form import carried_tensors
from syncline.pretrained.names import names_of
from syncline.pretrained.rows import tokens_new_to, with_mean_rows
from syncline.pretrained.tower import with_tower_fitted
from syncline.pretrained.weights import are_equal, has_own_head, stored_tensors
from syncline.runtime.fresh import fresh_tensors, zero_head
from syncline.runtime.inputs import Inputs
from syncline.runtime.saved_state import SavedState
from syncline.shards.files import ADAPTER_CONFIG, CONFIG, is_adapter
from syncline.topology.topology import Role, reward_role
from syncline.trainer.optimizer import MOMENTS

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Weights:
    """What a runtime starts from."""

    sources: Mapping[str, list[Source]]  # by role, in the order in which they are loaded
    # If the optimizers and `state` go on from a checkpoint: that, and the steps of the roles that it trained.
    checkpoint: Source | None = None
    steps: Mapping[str, int] = field(default_factory=dict)
    published: Source | None = None  # the sampler's weights, if they lag the policy's


def starting_weights(inputs: Inputs) -> Weights:
    """`model`, or checkpoint.load_from, or one over the other."""
    source = open_load_from(inputs)
    policy = _policy_weights(inputs, source)
    goes_on = inputs.config.checkpoint.load_state == "all" and bool(inputs.topology.trained_roles)
    if goes_on and source and source.format == "flex":  # the ranks check only tensors
        flex.verify(source.path, read_manifest(source.path), STATE_FILES)
    return _weights(inputs, policy, source, goes_on)


def resumed_weights(inputs: Inputs, checkpoint: Source) -> Weights:
    policy = require_trained(checkpoint.of_role("policy"), inputs.spec, inputs.config.optimizer.name)
    return _weights(inputs, [policy], checkpoint, goes_on=True)


def reward_weights(inputs: Inputs) -> Weights:
    """Of the reward models that our own decoder runs."""
    sources = {}
    for name, classifier in inputs.topology.classifiers.items():
        if role := inputs.topology.roles.get(reward_role(name)):
            sources[reward_role(name)] = [source := model_weights(role.spec)]
            if SCORE not in source.tensors:
                raise InputError(f"{classifier.place}: its files lack {SCORE}. Use a trained classifier.")
    return Weights(sources)


def _weights(inputs: Inputs, policy: list[Source], saved: Source | None, goes_on: bool) -> Weights:
    topology, sources = inputs.topology, {"policy": policy}
    for name, companion in topology.companions.items():
        sources[name] = _role_weights(name, companion, inputs.config.seed, saved, goes_on)
    sources |= reward_weights(inputs).sources
    if saved is None or not goes_on:
        return Weights(sources)
    state = SavedState.of(saved)
    steps = {"policy": state.optimizer_steps, **state.role_steps}
    return Weights(
        sources, saved, {name: steps.get(name, 0) for name in topology.trained_roles if name in saved.roles}
    )


def require_trained(source: Source, spec: ModelSpec, optimizer: str | None = None) -> Source:
    """Refuses a source that doesn't hold exactly the weights that train and, if one is named, an optimizer's
    state. Gives it with the frozen weights added, from the model's own files."""
    every = tensor_shapes(spec)
    shapes = {name: shape for name, shape in every.items() if spec.trains(name)}
    moments, names, buffers = MOMENTS[optimizer] if optimizer else (), names_of(spec), buffer_dtypes(spec)
    shapes |= {f"{name}@{each}": shapes[name] for name in shapes if name not in buffers for each in moments}
    # The first release kept every such head tied.
    if spec.untied and spec.lora is None and names.head not in source.tensors:
        shared = {name: t for name, t in source.tensors.items() if name.startswith(names.embedding)}
        source = _over({name.replace(names.embedding, names.head): t for name, t in shared.items()}, source)
    source.require(shapes, lambda name: name not in every and names.is_expected(name))
    return source if spec.lora is None else _over(model_weights(spec).tensors, source)


def model_weights(spec: ModelSpec) -> Source:
    """The model's own files, which have no adapters and needn't have a score head."""
    source = Source(spec.folder, "hf", stored_tensors(spec))
    shapes = {name: shape for name, shape in tensor_shapes(spec).items() if not is_adapter(name)}
    if SCORE not in source.tensors:
        shapes.pop(SCORE, None)

    names = names_of(spec)

    def is_unused(name: str) -> bool:
        """Not a bias, a scale or an adapter of a weight that is used: without it, that would be another model."""
        owners = (f"{name[:dot]}.weight" for dot, each in enumerate(name) if each == ".")
        return names.is_expected(name) or not any(owner in shapes for owner in owners)

    source.require(shapes, is_unused)
    if unused := [name for name in source.tensors if name not in shapes and not names.is_expected(name)]:
        _warn_of_unused(spec.source.path, min(unused), len(unused))
    if spec.quantization:
        _say_dequantized(spec.source.path, spec.quantization["quant_method"])
    return replace(source, tensors={name: source.tensors[name] for name in shapes})


@cache
def _warn_of_unused(path: str, first: str, count: int) -> None:
    others = f" or {count - 1} other stored tensors" if count > 1 else ""
    logger.warning("%s: as in from_pretrained, the model doesn't use %s%s.", path, first, others)


@cache
def _say_dequantized(path: str, method: str) -> None:
    logger.warning(
        "%s is stored in %s. It is dequantised as it loads, and exports aren't quantised.", path, method
    )


def open_load_from(inputs: Inputs) -> Source | None:
    config = inputs.config.checkpoint
    if config.load_from is None:
        return None
    folder = Path(config.load_from)
    if (folder / ADAPTER_CONFIG).exists() and not has_manifest(folder) and not (folder / dcp.INDEX).exists():
        raise InputError(
            f"checkpoint.load_from: {folder} holds an adapter in PEFT's format. Give it as `model`, or as lora.adapter."
        )
    source = open_source(folder, config.load_format, config.remap)
    names, source = names_of(inputs.spec), _without_carried(_dequantized(source), inputs.spec)
    is_model = source.run_state is None and not any(map(is_moment, source.tensors))  # in any format
    if is_model and (not config.remap or inputs.spec.multimodal):
        source = replace(source, tensors=names.tensors(source.tensors))
    source = _with_our_tokens(source, inputs.spec)
    if inputs.spec.tied and has_own_head(source.tensors, names):
        raise InputError(
            f"checkpoint.load_from: {folder} has an lm_head of its own, and `model` ties its head to the "
            "embedding. Give it as `model`, or drop that tensor with a checkpoint.remap rule."
        )
    return source


def _with_our_tokens(source: Source, spec: ModelSpec) -> Source:
    """New tokens that it lacks start from the mean of its own."""
    if (added := tokens_new_to(f"checkpoint.load_from: {source.path}", source.path, spec)) is None:
        return source
    tensors = dict(source.tensors)
    for role in source.roles:
        own = with_mean_rows(source.of_role(role).tensors, spec, added.new, added.old_rows)
        tensors |= {role_prefix(role) + name: each for name, each in own.items()}
    return replace(source, tensors=tensors)


def _dequantized(source: Source) -> Source:
    if not (source.path / CONFIG).exists():
        return source
    place = f"checkpoint.load_from: {source.path}"
    quantization = find_quantization(place, read_settings(place, source.path))
    return replace(source, tensors=dequantized(source.path, source.tensors, quantization))


def _without_carried(source: Source, spec: ModelSpec) -> Source:
    ours = carried_tensors(replace(spec, scores=False))
    keeps_none = spec.scores and not leaves_whole(spec)
    theirs = {} if keeps_none else {**source.tensors, **carried_in(source)}
    for name in sorted(ours.keys() & theirs.keys()):
        if not are_equal(ours[name], theirs[name], theirs[name].dtype):
            is_tower = spec.in_tower(names_of(spec).ours(name)) and spec.source.tower != "full"
            raise InputError(
                f"checkpoint.load_from: {source.path} has its own {name}, which isn't trained, so the export "
                "would take it from `model`. Give this folder as `model`, in the hf format"
                + (", or set model.tower=full." if is_tower else ".")
            )
    return replace(source, tensors={name: each for name, each in source.tensors.items() if name not in ours})


def _policy_weights(inputs: Inputs, source: Source | None) -> list[Source]:
    config, spec = inputs.config.checkpoint, inputs.spec
    fresh = fresh_tensors(spec, inputs.config.seed)
    if source is None:
        return [_initial(spec, fresh)]
    if config.load_state == "all" and source.format == "hf":
        raise InputError(
            f"{source.path} is in the hf format, which holds only weights. Use checkpoint.load_state=weights."
        )
    source = source.of_role("policy")
    _refuse_other_kind(source, spec)
    if spec.scores and config.load_state == "weights":
        source = _over({SCORE: fresh[SCORE]}, source)
    optimizer = inputs.config.optimizer.name if config.load_state == "all" else None
    source = _fitted(source, spec, "model", partial(_initial, spec, fresh), optimizer)
    return [_initial(spec, fresh), source] if source.kept else [source]


def _fitted(
    source: Source, spec: ModelSpec, key: str, initial: Callable[[], Source], optimizer: str | None
) -> Source:
    source = with_tower_fitted(source, spec, f"{key}.tower", initial, bool(optimizer and MOMENTS[optimizer]))
    return require_trained(source, spec, optimizer)


def _initial(spec: ModelSpec, fresh: Mapping[str, Stored]) -> Source:
    source = model_weights(spec)
    return replace(source, tensors={**fresh, **source.tensors, **continued_tensors(spec)})


def _refuse_other_kind(source: Source, spec: ModelSpec) -> None:
    has_adapters = any(map(is_adapter, source.tensors))
    if spec.lora is not None and not has_adapters:
        raise InputError(
            f"checkpoint.load_from: {source.path} has no adapters, and with lora the base is always `model`. "
            "Name a LoRA run's checkpoint, or give these weights as `model`, in the hf format."
        )
    if spec.lora is None and has_adapters:
        raise InputError(
            f"checkpoint.load_from: {source.path} holds LoRA adapters. Set `lora` as that run did, "
            "or load its final/ folder, which has them merged in."
        )
    if spec.lora is None:
        return
    saved = (source.run_state or {}).get("config", {}).get("lora") or {}
    adapter = read_adapter(f"checkpoint.load_from: {source.path}", source.path)
    alpha = adapter.scale("", 1) if adapter else saved.get("alpha", spec.lora.alpha)
    if alpha != spec.lora.alpha:
        raise InputError(
            f"checkpoint.load_from: {source.path} was trained with lora.alpha={alpha:g}, and another "
            "would rescale its adapters. Use that."
        )
    if adapter and (ids := _other_rows(adapter, spec)):
        raise InputError(
            f"checkpoint.load_from: {source.path} trained the rows of the ids {ids[0]}, and this run those of "
            f"{ids[1]}. Set model.add_tokens and model.eos_token as it did, or give it as lora.adapter."
        )


def _other_rows(adapter: Adapter, spec: ModelSpec) -> tuple[list[int], list[int]] | None:
    """The ids whose rows it trained and those that the model trains, if they differ."""
    for table, ids in trained_rows(spec).items():
        if (theirs := adapter.trained_tokens(names_of(spec).module_in_whole(table))) != [*ids]:
            return theirs, [*ids]
    return None


def _over(tensors: Mapping[str, Stored], source: Source) -> Source:
    """`source`, with whichever of `tensors` it lacks."""
    return replace(source, tensors={**tensors, **source.tensors})


def _role_weights(name: str, role: Role, seed: int, saved: Source | None, with_moments: bool) -> list[Source]:
    """What a model beside the policy loads, in order: its own files, or its part of `saved` if it trains and
    has one there, or one over the other."""

    def initial() -> Source:
        return _over({**fresh_tensors(role.spec, seed), **zero_head(role.spec)}, model_weights(role.spec))

    if saved is None or role.optimizer is None or name not in saved.roles:
        return [initial()]
    _require_same_lora(name, role, saved)
    optimizer = role.optimizer.name if with_moments else None
    source = _fitted(saved.of_role(name), role.spec, f"{role.key}.model", initial, optimizer)
    return [initial(), source] if source.kept else [source]


def _require_same_lora(name: str, role: Role, saved: Source) -> None:
    """Another rank or other targets show in the tensors, but another alpha or other tokens would load unseen."""
    adapter = read_adapter(str(saved.path), saved.path / role_folder(name))
    lora, has_adapters = role.spec.lora, any(map(is_adapter, saved.of_role(name).tensors))
    if has_adapters != bool(lora):
        how = f"with{'' if has_adapters else 'out'} {role.key}.lora"
    elif lora and adapter and (alpha := adapter.scale("", 1)) != lora.alpha:
        how = f"with {role.key}.lora.alpha={alpha:g}"
    elif adapter and (ids := _other_rows(adapter, role.spec)):
        how = f"with model.add_tokens for the ids {ids[0]}, not {ids[1]}"
    else:
        return
    raise InputError(
        f"{saved.path}: its {name} was trained {how}. Set that as it was, or in a new run start the {name} "
        f'afresh, with the checkpoint.remap rule {{drop: "{role_prefix(name)}*"}}.'
    )
