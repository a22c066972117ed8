"""One PEFT adapter for a LoRA run whose `model` is itself an adapter. PEFT loads only one onto the plain base."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from syncline.checkpoint.stored import Stored
from syncline.models.peft import Adapter
from syncline.models.spec import SCORE, ModelSpec
from syncline.pretrained.adapters import LowRank, with_adapter
from syncline.pretrained.names import names_of
from syncline.pretrained.weights import file_tensors, with_changes

Factors = tuple[Tensor, Tensor]  # A [rank, columns], and B [rows, rank] times its scale


def stack_adapters(
    spec: ModelSpec, config: dict[str, Any], trained: Mapping[str, Tensor]
) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
    """The run's adapter config and tensors, made to include the adapters under them.

    Factors are joined along their rank, and a module that was changed in another way is stored whole."""
    if not spec.adapters:
        return config, trained
    assert spec.lora is not None
    names = names_of(spec)
    base, others = names.tensors(file_tensors(spec)), {n: t for n, t in trained.items() if ".lora_" not in n}
    merged = with_adapter(with_changes(base, spec), Adapter(spec.folder, config), spec, others)
    trained = {names.in_text(name): tensor for name, tensor in trained.items()}
    pair = (names.embedding, names.head)
    merged = {
        name: t for name, t in merged.items() if name != SCORE and not (name == names.head and spec.scores)
    }
    changed = [name for name, t in merged.items() if _unstacked(t, name in pair)[0] is not base[name]]
    whole = {_module(name) for name in changed if name.endswith(".weight")}
    tensors, ranks = {SCORE: trained[SCORE]} if spec.scores else {}, {}
    for name, stored in merged.items():
        module, own = _module(name), []
        if name.endswith(".weight") and (a := trained.get(f"{module}.lora_A.weight")) is not None:
            own = [(a, trained[f"{module}.lora_B.weight"] * spec.lora.scale)]
        if module in whole or name in changed:
            changes = [(b @ a).T if names.is_transposed(name) else b @ a for a, b in own]
            tensors[name] = stored.read() + sum(changes)
        elif factors := _unstacked(stored, name in pair)[1] + own:
            tensors[f"{module}.lora_A.weight"] = torch.cat([a for a, _ in factors])
            tensors[f"{module}.lora_B.weight"] = torch.cat([b for _, b in factors], 1)
            ranks[module] = sum(len(a) for a, _ in factors)
    for module in ranks:  # PEFT's name for the bias of a layer that it wraps
        if f"{module}.bias" in tensors:
            tensors[f"{module}.base_layer.bias"] = tensors.pop(f"{module}.bias")
    tensors = {names.in_whole(name): tensor for name, tensor in tensors.items()}
    whole = {names.module_in_whole(module) for module in whole}
    ranks = {names.in_whole(module): rank for module, rank in ranks.items()}
    patterns = {re.escape(module): rank for module, rank in ranks.items()}
    plain = spec.chain[-1]
    return {key: value for key, value in config.items() if key != "trainable_token_indices"} | {
        "base_model_name_or_path": plain.source.path,
        "revision": plain.commit,
        "target_modules": sorted(ranks),
        "rank_pattern": patterns,
        "alpha_pattern": patterns,  # the scales are in B
        "bias": "all" if any(name.endswith(".bias") for name in changed) else "none",
        "modules_to_save": [*sorted(whole), *["score"] * spec.scores] or None,
    }, tensors


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _unstacked(stored: Stored, stays_whole: bool) -> tuple[Stored, list[Factors]]:
    """The tensor that lies under a linear layer's adapters, and their factors."""
    read = stored.pieces[0].read
    if not isinstance(read, LowRank) or stays_whole:
        return stored, []
    under, factors = _unstacked(read.base, False)
    return under, [*factors, (read.a.read(), read.b.read() * read.scale)]
