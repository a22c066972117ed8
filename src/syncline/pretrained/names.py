"""Stored tensors under the names that the decoder has for them, however they were saved."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from syncline.checkpoint.stored import Piece, Stored
from syncline.models.decoder import EMBEDDING
from syncline.models.families import EXPERT_NAMES
from syncline.models.spec import ModelSpec
from syncline.shards.box import Box

EMBEDDINGS, HEAD = f"{EMBEDDING}.weight", "lm_head.weight"
_PREFIXED = re.compile(r"(?:model\.)*((?:layers|embed_tokens|norm)\..*)|(?:model\.)?((?:lm_head|score)\..*)")
_FUSED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def our_name(config: Any, name: str) -> str:
    """A model that was saved without its head has no `model.`, and Mixtral's `mlp` has two names."""
    if match := _PREFIXED.fullmatch(name):
        name = match[2] or f"model.{match[1]}"
    experts = EXPERT_NAMES.get(config.model_type)
    return name.replace(".mlp.", f".{experts.block}.") if experts else name


def under_our_names(spec: ModelSpec, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """Where one of a tied pair is stored, both are given."""
    tensors: dict[str, Stored] = {}
    for name, tensor in stored.items():
        tensors |= _unfused(spec.config, our_name(spec.config, name), tensor)
    if spec.tied_in_files and (either := tensors.get(EMBEDDINGS, tensors.get(HEAD))):
        return {EMBEDDINGS: either, HEAD: either} | tensors
    return tensors


def _unfused(config: Any, name: str, stored: Stored) -> dict[str, Stored]:
    """transformers holds a layer's experts as [experts, rows, columns], with each gate's rows before up's."""
    match, names = _FUSED.fullmatch(name), EXPERT_NAMES.get(config.model_type)
    if not match or not names or len(stored.shape) != 3 or len(stored.pieces) != 1:
        return {name: stored}
    parts = [names.down] if match[2] == "down" else [names.gate, names.up]
    shape = (stored.shape[1] // len(parts), stored.shape[2])
    return {
        f"{match[1]}.{expert}.{part}.weight": Stored.whole(
            shape, stored.dtype, partial(_read_expert, stored.pieces[0], expert, index * shape[0])
        )
        for expert in range(stored.shape[0])
        for index, part in enumerate(parts)
    }


def _read_expert(fused: Piece, expert: int, first_row: int, box: Box, out: Tensor) -> None:
    (top, left), (bottom, right) = box
    fused.read(Box((expert, first_row + top, left), (expert + 1, first_row + bottom, right)), out[None])
