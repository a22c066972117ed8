"""A PEFT adapter, merged into its base's tensors a few rows at a time as they are read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from syncline.checkpoint import hf
from syncline.checkpoint.manifest import has_manifest
from syncline.checkpoint.source import open_source
from syncline.checkpoint.stored import Stored, is_moment
from syncline.checkpoint.tensorfile import PIECE_NUMEL
from syncline.errors import InputError
from syncline.models.peft import MERGE, Adapter
from syncline.models.spec import SCORE, ModelSpec
from syncline.pretrained.names import Names, names_of
from syncline.pretrained.rows import with_mean_rows, with_rows
from syncline.shards.box import Box
from syncline.shards.files import ADAPTER_FILES, first_file, is_adapter
from syncline.shards.planner import cut

_FIRST_FACTOR = re.compile(r"(.*)\.lora_(A\.weight|embedding_A)")
_SECOND_FACTOR = {"A.weight": "B.weight", "embedding_A": "embedding_B"}
_TOKEN_ROWS = re.compile(r"(.*?)(\.token_adapter)?\.trainable_tokens_delta")
_WRAPPED = re.compile(r"(\.token_adapter)?\.base_layer")


@dataclass(frozen=True)
class LowRank:
    """`base` plus `scale` times B A. The factors of an embedding and of a Conv1D are for its transpose."""

    base: Stored
    a: Stored
    b: Stored
    scale: float
    is_transposed: bool

    def __call__(self, box: Box, out: Tensor) -> None:
        # In float64, so that the rounded result is the same however the ranks cut the tensor.
        a, b = self.a.read(dtype=torch.float64), self.b.read(dtype=torch.float64)
        left, right = (a.T, b.T) if self.is_transposed else (b, a)
        for part in cut(box, PIECE_NUMEL):
            rows, columns = part.within(Box.whole(self.base.shape))
            values = self.base.read(part, torch.float64)
            values.addmm_(left[rows], right[:, columns], alpha=self.scale)
            out[part.within(box)].copy_(values.float())


def adapter_tensors(adapter: Adapter) -> dict[str, Stored]:
    """An adapter's tensors, from PEFT's file or from a LoRA run's checkpoint."""
    if first_file(adapter.folder, ADAPTER_FILES) is None and has_manifest(adapter.folder):
        stored = open_source(adapter.folder, "flex").of_role("policy").tensors
        return {name: tensor for name, tensor in stored.items() if not is_moment(name)}
    stored = hf.read_tensors(adapter.folder, ADAPTER_FILES)
    stored = {name.removeprefix("base_model.model."): tensor for name, tensor in stored.items()}
    return {name: tensor for name, tensor in stored.items() if not _is_duplicate(name, adapter)}


def _is_duplicate(name: str, adapter: Adapter) -> bool:
    """With the embedding layers, as after a resize, PEFT also saves its wrappers' insides and a tied head's rows."""
    if (rows := _TOKEN_ROWS.fullmatch(name)) and adapter.config.get("trainable_token_indices"):
        return not adapter.trained_tokens(rows[1])
    return ".original_module." in name or ".modules_to_save." in name


def decoder_name(name: str, names: Names) -> str:
    """For one of an adapter's tensors."""
    module, part = re.split(r"(?=\.lora_|\.token_adapter\.trainable)|$", _WRAPPED.sub("", name), maxsplit=1)
    return names.ours(f"{module}.weight").removesuffix(".weight") + part if part else names.ours(module)


def with_adapter(
    base: Mapping[str, Stored], adapter: Adapter, spec: ModelSpec, own: Mapping[str, Tensor] | None = None
) -> dict[str, Stored]:
    """`own` are the adapter's tensors, if they aren't in its folder."""
    names = names_of(spec)
    stored = adapter_tensors(adapter) if own is None else {name: Stored.of(t) for name, t in own.items()}
    rows_before = base[names.embedding].shape[0] if names.embedding in base else adapter.vocab_size
    tensors = with_mean_rows(base, spec, range(rows_before, adapter.vocab_size), rows_before)

    def change(module: str, new: Stored, *, in_both: bool = False) -> None:
        """`in_both`: PEFT changes the very tensor that a tied pair shares."""
        name = names.ours(_WRAPPED.sub("", module))
        if name != SCORE and (name not in tensors or tensors[name].shape != new.shape):
            has = f"has it as {list(tensors[name].shape)}" if name in tensors else "has no such tensor"
            raise InputError(
                f"{adapter.folder}: the adapter has {name} as {list(new.shape)}, and its base {has}. "
                f"If the base is the right one: {MERGE}"
            )
        pair = (names.embedding, names.head)
        is_shared = in_both and name in pair and tensors.get(pair[0]) is tensors.get(pair[1])
        tensors.update(dict.fromkeys(pair if is_shared else (name,), new))

    def weight(module: str) -> Stored:
        if (name := names.ours(f"{module}.weight")) not in tensors:
            raise InputError(f"{adapter.folder}: the adapter changes {module}, which its base lacks.")
        return tensors[name]

    whole = [name for name in stored if not is_adapter(name) and not _TOKEN_ROWS.fullmatch(name)]
    for name in sorted(whole, key=adapter.has_copy_of):
        change(name, stored.pop(name), in_both=not adapter.has_copy_of(name))
    for match in filter(None, map(_TOKEN_ROWS.fullmatch, list(stored))):
        old, rows, tokens = weight(match[1]), stored[match[0]], adapter.trained_tokens(match[1])
        if rows.shape == (len(tokens), old.shape[1]) and max(tokens) < old.shape[0]:
            new = with_rows(old, tokens, stored.pop(match[0]).read)
            change(f"{match[1]}.weight", new, in_both=True)
    for match in filter(None, map(_FIRST_FACTOR.fullmatch, list(stored))):
        module, a = match[1], stored[match[0]]
        is_transposed = match[2] == "embedding_A" or names.is_transposed(names.ours(f"{module}.weight"))
        if b := stored.pop(f"{module}.lora_{_SECOND_FACTOR[match[2]]}", None):
            shape = (a.shape[1], b.shape[0]) if is_transposed else (b.shape[0], a.shape[1])
            merged = LowRank(
                weight(module), stored.pop(match[0]), b, adapter.scale(module, a.shape[0]), is_transposed
            )
            change(f"{module}.weight", Stored.whole(shape, torch.float32, merged))
    if stored:
        raise InputError(f"{adapter.folder}: the adapter's {min(stored)} doesn't fit its base. {MERGE}")
    return tensors
