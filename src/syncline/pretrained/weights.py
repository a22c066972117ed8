"""The tensors that from_pretrained would give a model, still on disk."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
import xxhash

from syncline.checkpoint import hf
from syncline.checkpoint.digest import weights_digest
from syncline.checkpoint.manifest import has_manifest
from syncline.checkpoint.source import Source
from syncline.checkpoint.stored import Stored
from syncline.checkpoint.tensorfile import PIECE_NUMEL, DamageError
from syncline.errors import InputError
from syncline.models.hub import FETCH_AGAIN
from syncline.models.spec import ModelSpec
from syncline.models.variants import untied
from syncline.pretrained.adapters import adapter_tensors, with_adapter
from syncline.pretrained.dequantize import dequantized
from syncline.pretrained.names import Names, names_of
from syncline.pretrained.rows import with_mean_rows
from syncline.shards.box import Box
from syncline.shards.planner import cut


def stored_tensors(spec: ModelSpec) -> dict[str, Stored]:
    """Under the decoder's names, with adapters merged in and tokens added. There may be more than the decoder has."""
    return with_changes(names_of(spec).tensors(file_tensors(spec)), spec)


def with_changes(tensors: dict[str, Stored], spec: ModelSpec) -> dict[str, Stored]:
    """What its adapters and added tokens make of the files' tensors. Others stay the same objects."""
    for each in reversed(spec.chain):
        if each.adapter:
            with _explaining_damage(each):
                tensors = with_adapter(tensors, each.adapter, spec)
        if each.added:
            tensors = with_mean_rows(tensors, spec, each.added.new, each.added.old_rows)
    return tensors


def file_tensors(spec: ModelSpec) -> dict[str, Stored]:
    """Under the names that they have in the files, dequantised, and without any adapter."""
    with _explaining_damage(spec.chain[-1]):
        return dequantized(spec.weights_folder, hf.read_tensors(spec.weights_folder), spec.quantization)


def stored_digest(spec: ModelSpec, digest_of_folder: Callable[[Path], str]) -> str:
    """Hashes what is stored, and not a merge with adapters, which another machine may round differently."""
    stored_tensors(spec)  # which explains a damaged file
    digest = digest_of_folder(spec.weights_folder)
    for adapter in spec.adapters:
        values = weights_digest(Source(adapter.folder, "hf", adapter_tensors(adapter)))
        digest = xxhash.xxh3_128_hexdigest(json.dumps([digest, values, adapter.merge_settings]).encode())
    return digest


@contextmanager
def _explaining_damage(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        fix = FETCH_AGAIN
        if spec.commit is not None:
            fix = f"Fetch it again: hf download {spec.source.path} --revision {spec.commit} --force-download"
        elif has_manifest(spec.folder) and spec.adapter is None:
            fix = "It is a checkpoint: give it as checkpoint.load_from, or convert it to the hf format."
        raise InputError(f"{error} {fix}") from error


def with_head_as_stored(spec: ModelSpec) -> ModelSpec:
    """As in from_pretrained, a head with values of its own is not tied, whatever the config says."""
    if not spec.tied or not has_own_head(stored_tensors(spec), names_of(spec)):
        return spec
    return untied(spec)


def has_own_head(tensors: Mapping[str, Stored], names: Names) -> bool:
    embeddings, head = tensors.get(names.embedding), tensors.get(names.head)
    is_tied = any(names.embedding in group and names.head in group for group in names.tied)
    return is_tied and embeddings is not None and head is not None and not are_equal(embeddings, head)


def are_equal(one: Stored, other: Stored, dtype: torch.dtype = torch.float32) -> bool:
    boxes = cut(Box.whole(one.shape), PIECE_NUMEL)
    return one is other or (
        one.shape == other.shape and all(torch.equal(one.read(b, dtype), other.read(b, dtype)) for b in boxes)
    )
