"""`lora.adapter`: a PEFT adapter that a run goes on training."""

import logging
import os
from dataclasses import replace
from functools import partial

import torch

from syncline.checkpoint.stored import Stored
from syncline.config.inputs import LoraConfig
from syncline.errors import InputError
from syncline.models.hub import find_folder
from syncline.models.paths import tensor_shapes
from syncline.models.peft import read_adapter
from syncline.models.spec import ModelSpec
from syncline.models.variants import modules_named, with_adapters
from syncline.pretrained.adapters import adapter_tensors, decoder_name
from syncline.pretrained.names import names_of
from syncline.pretrained.rows import tokens_new_to, with_rows
from syncline.pretrained.weights import are_equal, stored_tensors
from syncline.shards.files import TOKEN_ROWS, is_adapter

logger = logging.getLogger(__name__)

_AS_MODEL = "Give it as `model` instead, to train new adapters over it."
_FIRST_FACTOR = ".lora_A.weight"


def with_continued_adapter(spec: ModelSpec, lora: LoraConfig) -> ModelSpec:
    """`with_adapters`, with the settings of that one. `lora` may add modules to save, and `spec` tokens."""
    start, place = _with_merged(spec, lora), f"lora.adapter: {lora.adapter}"
    assert start.adapter is not None
    adapter, tensors = start.adapter, _own_tensors(start)
    for key in filter(adapter.config.get, ("rank_pattern", "alpha_pattern", "ensure_weight_tying")):
        raise InputError(f"{place} sets {key}, which a run's adapters don't have. {_AS_MODEL}")
    factors = {n: each for n, each in tensors.items() if n.endswith(_FIRST_FACTOR) and not spec.in_tower(n)}
    if not factors:
        raise InputError(f"{place} adapts no linear module of the text model. {_AS_MODEL}")
    rank, targets = next(iter(factors.values())).shape[0], {name.split(".")[-3] for name in factors}
    alpha = adapter.scale("", rank) * rank if adapter.config.get("use_rslora") else adapter.scale("", 1)
    own = {"rank": rank, "alpha": alpha, "target_modules": tuple(sorted(targets))}
    listed = (names_of(spec).in_text(f"{name}.")[:-1] for name in adapter.config.get("modules_to_save") or ())
    saved = [name for name in listed if modules_named(spec, name)]
    both = {"modules_to_save": tuple(sorted({*saved, *lora.modules_to_save}))}
    tables = [name.removesuffix(TOKEN_ROWS) for name in tensors if name.endswith(TOKEN_ROWS)]
    rows = {table: adapter.trained_tokens(names_of(spec).module_in_whole(table)) for table in tables}
    try:
        adapted = replace(with_adapters(spec, lora.model_copy(update=own | both), rows), start=start)
    except InputError as error:
        raise InputError(f"{place}: {error} Or give it as `model`, to train new adapters over it.") from None
    asked = with_adapters(spec, lora).lora if "target_modules" in lora.model_fields_set else lora
    for key in (key for key in own if key in lora.model_fields_set and getattr(asked, key) != own[key]):
        raise InputError(
            f"lora.{key}={getattr(lora, key)}, but {lora.adapter} has {own[key]}. Remove the key."
        )
    _require_same_tensors(place, adapted, tensors)
    if dropout := adapter.config.get("lora_dropout"):
        logger.warning("%s has lora_dropout=%s, and goes on training with none.", place, dropout)
    # A folder may hold any model, so only two hub ids can be told apart.
    bases = [str(adapter.config.get("base_model_name_or_path") or ""), spec.source.path]
    if (
        all(each.count("/") == 1 and not os.path.exists(each) for each in bases)
        and bases[0].lower() != bases[1].lower()
    ):
        logger.warning("%s was trained on %s, and now lies on `model`, %s.", place, *bases)
    return adapted


def continued_tensors(spec: ModelSpec) -> dict[str, Stored]:
    """The adapter's values for what trains, but for token rows."""
    if spec.start is None:
        return {}
    own = _own_tensors(spec.start)
    _require_same_frozen(spec, own)
    tensors = stored_tensors(spec.start) | own
    trained = (name for name in tensor_shapes(spec) if spec.trains(name) and not name.endswith(TOKEN_ROWS))
    return {name: tensors[name] for name in trained if name in tensors}


def _with_merged(spec: ModelSpec, lora: LoraConfig) -> ModelSpec:
    assert lora.adapter is not None
    place = f"lora.adapter: {lora.adapter}"
    folder = find_folder(place, lora.adapter, None)
    if (adapter := read_adapter(place, folder)) is None:
        raise InputError(
            f"{place} has no adapter_config.json. Give an adapter's folder, such as final/adapter."
        )
    # An export's adapter/ is merged into the weights beside it.
    merged = [folder, folder.parent] if folder.name == "adapter" else [folder]
    if {each.resolve() for each in merged} & {each.folder.resolve() for each in spec.chain}:
        raise InputError(
            f"{place} is already part of `model`, {spec.source.path}, and would count twice. Set `model` to the "
            f"adapter's base, {adapter.config.get('base_model_name_or_path')}, or remove lora.adapter."
        )
    lacking = tokens_new_to(place, folder, spec)
    if adapter.vocab_size > spec.config.vocab_size:
        raise InputError(
            f"{place} was trained with more tokens than `model` has. List them in model.add_tokens."
        )
    source = spec.source.model_copy(update={"path": lora.adapter, "revision": None})
    return replace(spec, source=source, folder=folder, adapter=adapter, base=spec, added=lacking)


def _own_tensors(start: ModelSpec) -> dict[str, Stored]:
    assert start.adapter is not None
    start.fetch_own_weights()
    return {
        decoder_name(name, names_of(start)): each for name, each in adapter_tensors(start.adapter).items()
    }


def _require_same_tensors(place: str, spec: ModelSpec, tensors: dict[str, Stored]) -> None:
    """Otherwise the run wouldn't start from the adapter's model."""
    assert spec.lora is not None
    shapes = tensor_shapes(spec)
    for name in sorted(filter(is_adapter, tensors.keys() - shapes.keys())):
        if spec.in_tower(name):
            if spec.source.tower == "frozen":
                raise InputError(f"{place} has adapters in the vision tower. Set model.tower=lora.")
            if spec.source.tower == "lora":
                raise InputError(f"{place} has {name}, which isn't a linear module's. Set model.tower=full.")
        elif not spec.lora.saves(name) and name.removesuffix(TOKEN_ROWS) not in spec.token_rows:
            raise InputError(f"{place} has {name}, which a run's adapters don't train. {_AS_MODEL}")
    for name in (name for name in shapes if ".lora_" in name):
        if name not in tensors and not spec.in_tower(name):  # the tower's other adapters start afresh
            raise InputError(f"{place} leaves out {name}, and a run adapts every layer alike. {_AS_MODEL}")
        if name in tensors and tensors[name].shape != shapes[name]:
            raise InputError(
                f"{place} has {name} as {list(tensors[name].shape)}, and `model` needs {list(shapes[name])}. "
                "Set `model` to the adapter's base."
            )


def _require_same_frozen(spec: ModelSpec, own: dict[str, Stored]) -> None:
    """After a resize PEFT saves the whole tables too, which are the base's but for the rows that train."""
    base = stored_tensors(spec)
    held = [*tensor_shapes(spec), *filter(spec.in_tower, base)]
    for name in (name for name in held if name in own and not spec.trains(name)):
        pair = [base[name], own[name]]
        if ids := spec.token_rows.get(name.removesuffix(".weight")):
            pair = [with_rows(each, ids, partial(torch.zeros, len(ids), each.shape[1])) for each in pair]
        if not are_equal(pair[0], pair[1], own[name].dtype):
            assert spec.lora is not None
            raise InputError(
                f"lora.adapter: {spec.lora.adapter} has another {name} than `model`, and a run's adapters don't "
                f"train that. {'Set model.tower=full.' if spec.in_tower(name) else _AS_MODEL}"
            )
