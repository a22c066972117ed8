"""Whether the tuned path knows every part of a model."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import AttentionInterface

from syncline.models.families import FAMILIES, Family
from syncline.models.layer_inputs import LayerInputs
from syncline.models.layers.attention import KNOWN_ARGUMENTS
from syncline.models.layers.experts import EXPERTS
from syncline.models.layers.norm import is_norm
from syncline.models.layers.rotary import RotaryTables
from syncline.models.skeleton import skeleton

_LAYER_TYPES = {"full_attention", "sliding_attention", "linear_attention", "conv"}
_PROBE = "syncline_probe"
_unknown_parts: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()  # by skeleton


def why_general(config: Any) -> str | None:
    """What keeps a text model off the tuned path, if anything, as a clause about "it"."""
    if (family := FAMILIES.get(config.model_type)) is None:
        return f"its family, {config.model_type}, has no tuned path"
    if any(rope.get("rope_type") == "longrope" for rope in rope_settings(config)):
        return "it uses longrope"
    if varying := set(getattr(config, "per_layer_attributes", None) or ()) - set(family.per_layer_keys):
        return f"its {min(varying)} differs between layers"
    kinds = set(getattr(config, "layer_types", None) or ())
    if kinds - _LAYER_TYPES:
        return f"it has layers of the type {min(kinds - _LAYER_TYPES)}"
    # transformers then masks by the type, and gives its attention function no window.
    if (
        "sliding_attention" in kinds
        and not getattr(config, "use_sliding_window", True)
        and config.sliding_window
    ):
        return "it has sliding_attention layers without use_sliding_window"
    if (model := skeleton(config)) not in _unknown_parts:
        _unknown_parts[model] = next(_unknown(model, family), None)
    return _unknown_parts[model] and f"the tuned path doesn't know its {_unknown_parts[model]}"


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """Some families have them for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def _unknown(model: Any, family: Family) -> Iterator[str]:
    ends = ["embed_tokens", "embed_tokens.embed_scale", family.final_norm]
    if family.has_layer_inputs:
        ends += [*LayerInputs.MODULES, "embed_tokens_per_layer.embed_scale"]
    known, in_layer = {"lm_head", *(f"model.{path}" for path in ends)}, _layer_paths(family)
    known |= {f"model.layers.{index}.{path}" for index in range(len(model.model.layers)) for path in in_layer}
    known |= {path[:dot] for path in known for dot, each in enumerate(path) if each == "."}
    for path, module in model.named_modules():
        if path == "model.rotary_emb":  # which is made anew, and run as it is
            continue
        if path and path not in known:
            yield path
        takes_bias = path != "lm_head" and not is_norm(module)
        for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if f"{path}.{name}" not in known and name != "weight" and not (name == "bias" and takes_bias):
                yield f"{path}.{name}".lstrip(".")
    if model.model.rotary_emb is None:
        yield "attention without rotary embeddings"
    yield from (f"attention argument {name}" for name in sorted(_arguments(model, family) - KNOWN_ARGUMENTS))


def _layer_paths(family: Family) -> list[str]:
    paths = [
        f"{path}.{part}" for path, block in family.blocks.items() for part in (*block.parts, *block.idle)
    ]
    if mixture := family.mixture:
        paths += [mixture.router, *(f"{mixture.router}.{part}" for part in mixture.router_parts)]
        paths += [f"{mixture.experts}.{part}" for part in EXPERTS[mixture.form].PARTS]
    return [*paths, *family.others]


class _Reached(Exception):
    """Ends a layer's pass at its attention function."""


def _probe(*tensors: Any, found: set[str], **arguments: Any) -> None:
    found.update(arguments)
    raise _Reached


AttentionInterface.register(_PROBE, _probe)


def _arguments(model: Any, family: Family) -> set[str]:
    """What the first layer with attention gives its attention function, in a pass with no weights."""
    found: set[str] = set()
    for index, original in enumerate(model.model.layers):
        if hasattr(original, "self_attn"):
            layer, positions = copy.deepcopy(original).float(), torch.zeros(1, dtype=torch.int64)
            layer.self_attn.config._attn_implementation = _PROBE
            (table,) = RotaryTables(model.model)(torch.zeros(1), positions, [index])
            arguments = {
                "position_embeddings": tuple(each.to("meta") for each in table),
                "position_ids": positions[None].to("meta"),
                **({"shared_kv_states": {}} if family.has_layer_inputs else {}),
            }
            with suppress(_Reached), torch.no_grad():
                layer(torch.empty((1, 1, model.config.hidden_size), device="meta"), found=found, **arguments)
            break
    return found
