"""The tensors that from_pretrained would give a model, still on disk."""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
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
from syncline.pretrained.adapters import adapter_tensors, with_adapter
from syncline.pretrained.names import EMBEDDINGS, HEAD, under_our_names
from syncline.shards.box import Box
from syncline.shards.planner import cut


def stored_tensors(spec: ModelSpec) -> dict[str, Stored]:
    """Under the decoder's names, and with adapters merged in. There may be more than the decoder has."""
    tensors = base_tensors(spec)
    for each in reversed(spec.chain):
        if each.adapter:
            with _explaining_damage(each):
                tensors = with_adapter(tensors, each.adapter, spec.config)
    return tensors


def base_tensors(spec: ModelSpec) -> dict[str, Stored]:
    """The same without any adapter."""
    with _explaining_damage(spec.chain[-1]):
        return under_our_names(spec, hf.read_tensors(spec.weights_folder))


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
    if not spec.config.tie_word_embeddings or not has_own_head(stored_tensors(spec)):
        return spec
    config = copy.deepcopy(spec.config)
    config.tie_word_embeddings = False
    return replace(spec, config=config)


def has_own_head(tensors: Mapping[str, Stored]) -> bool:
    embeddings, head = tensors.get(EMBEDDINGS), tensors.get(HEAD)
    if embeddings is None or head is None or embeddings is head:
        return False
    return embeddings.shape != head.shape or not all(
        torch.equal(embeddings.read(box), head.read(box)) for box in cut(Box.whole(head.shape), PIECE_NUMEL)
    )
