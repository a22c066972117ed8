"""The checksums that vLLM's live weights must have.

vLLM gives a SHA-256 of each parameter on each rank. Its parameters are fused, padded and cut for tp, so the
same is done here to the trainer's tensors.
"""

import hashlib
import re
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from syncline.checkpoint.source import Source
from syncline.checkpoint.tensorfile import PIECE_NUMEL, as_bytes
from syncline.models.decoder import EMBEDDING
from syncline.models.families import FAMILIES
from syncline.models.sizes import expert_count
from syncline.models.spec import ModelSpec
from syncline.shards.box import Box, Shard, ShardSpec, split_evenly
from syncline.shards.planner import cut

_KEY = re.compile(r"dp(?P<dp>\d+):pp\d+:pcp\d+:tp(?P<tp>\d+):(?P<name>.+)")
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_EXPERT = re.compile(r"(?P<block>.+\.experts)\.\d+\.\w+\.weight")
_STACKED = re.compile(r"(?P<block>.+\.experts)\.routed_experts\.(?P<stack>w13|w2)_weight")
_VOCABULARY_MULTIPLE = 64
_NOTHING = hashlib.sha256().hexdigest()
_THREADS = 8


class _Parameter(NamedTuple):
    """One rank's bytes: these boxes one after the other, and then zeros."""

    parts: tuple[ShardSpec, ...]
    padding_numel: int = 0


@dataclass(frozen=True)
class Comparison:
    faults: list[str]  # each follows the server's name
    packed: int  # parameters that vLLM has emptied into a kernel's own layout, out of its checksums' reach


class Checksums:
    """Those of one version of the weights. Replicas share the work."""

    def __init__(self, weights: Source, spec: ModelSpec, tp_sizes: Collection[int]) -> None:
        """Does all the hashing for servers of these sizes, so that `compare` keeps none of them waiting."""
        self._weights, self._shapes = weights, weights.shapes
        self._model, self._head_dim = spec.config, spec.head_dim
        self._mixture, self._experts = FAMILIES[spec.config.model_type].mixture, expert_count(spec.config)
        self._parameter, self._digest = cache(self._find_parameter), cache(self._compute_digest)
        names = {each for name in self._shapes for each in _holders(name)}
        parameters = {
            self._parameter(name, tp, rank) for name in names for tp in tp_sizes for rank in range(tp)
        }
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._digest, filter(None, parameters)))

    def compare(self, found: Mapping[str, str], tp: int) -> Comparison:
        """`found` is all that a server's ranks gave. Each tp rank must have its part of every tensor."""
        faults, packed, comparable = [], 0, {}
        held: dict[tuple[str, int], set[str]] = {("0", rank): set() for rank in range(tp)}
        for key, digest in found.items():
            place = _KEY.fullmatch(key)
            if place and (own := self._parameter(place["name"], tp, rank := int(place["tp"]))):
                held.setdefault((place["dp"], rank), set()).update(part.name for part in own.parts)
                if digest == _NOTHING:
                    packed += 1
                else:
                    comparable[key] = own
            else:
                faults.append(f"has {key}, which the trainer doesn't")
        faults += [
            f"has no {name} on tp rank {rank}"
            for (_, rank), has in held.items()
            for name in sorted(self._shapes.keys() - has)
        ]
        faults += [
            f"holds other weights than the trainer in {key}"
            for key, own in comparable.items()
            if self._digest(own) != found[key]
        ]
        return Comparison(faults, packed)

    def _find_parameter(self, name: str, tp: int, rank: int) -> _Parameter | None:
        if stacked := _STACKED.fullmatch(name):
            return self._stack_of_experts(stacked["block"], stacked["stack"], tp, rank)
        name = f"{EMBEDDING}.weight" if name == "lm_head.weight" and name not in self._shapes else name
        *_, layer, _ = ["", *name.split(".")]
        if layer in ("embed_tokens", "lm_head") and name in self._shapes:
            size, width = self._shapes[name]
            padded = split_evenly(size + -size % _VOCABULARY_MULTIPLE, tp, rank)
            rows = range(min(padded.start, size), min(padded.stop, size))
            return _Parameter((self._part(name, 0, rows),), (len(padded) - len(rows)) * width)
        if name in self._shapes and layer in _FUSED:  # in the model's files too
            return _Parameter(tuple(self._parts_of_fused(name, layer, tp, rank)))
        sources = {name.replace(layer, each): each for each in _FUSED.get(layer, (layer,))}
        if not sources.keys() <= self._shapes.keys():
            return None
        return _Parameter(tuple(self._share(source, each, tp, rank) for source, each in sources.items()))

    def _stack_of_experts(self, block: str, stack: str, tp: int, rank: int) -> _Parameter | None:
        """Expert by expert: w13 has the rank's rows of gate and then of up, and w2 its columns of down."""
        gate, up, down = self._mixture.matrices if self._mixture else ("", "", "")
        matrices, dim = ((gate, up), 0) if stack == "w13" else ((down,), 1)
        names = [f"{block}.{expert}.{each}.weight" for expert in range(self._experts) for each in matrices]
        if not names or not all(name in self._shapes for name in names):
            return None
        span = split_evenly(self._shapes[names[0]][dim], tp, rank)
        return _Parameter(tuple(self._part(name, dim, span) for name in names))

    def _parts_of_fused(self, name: str, layer: str, tp: int, rank: int) -> Iterator[ShardSpec]:
        total, kv_rows = self._shapes[name][0], self._model.num_key_value_heads * self._head_dim
        sizes = (total - 2 * kv_rows, kv_rows, kv_rows) if layer == "qkv_proj" else (total // 2, total // 2)
        start = 0
        for each, size in zip(_FUSED[layer], sizes, strict=True):
            rows = self._rows(each, size, tp, rank)
            yield self._part(name, 0, range(start + rows.start, start + rows.stop))
            start += size

    def _share(self, name: str, layer: str, tp: int, rank: int) -> ShardSpec:
        shape = self._shapes[name]
        if any(layer in layers for layers in _FUSED.values()):
            return self._part(name, 0, self._rows(layer, shape[0], tp, rank))
        if layer in ("o_proj", "down_proj") and len(shape) == 2:
            return self._part(name, 1, split_evenly(shape[1], tp, rank))
        return ShardSpec.whole(name, shape)

    def _rows(self, layer: str, size: int, tp: int, rank: int) -> range:
        """With more ranks than KV heads, neighbours hold the same head."""
        parts = min(tp, self._model.num_key_value_heads) if layer in ("k_proj", "v_proj") else tp
        return split_evenly(size, parts, rank * parts // tp)

    def _part(self, name: str, dim: int, span: range) -> ShardSpec:
        return ShardSpec(name, self._shapes[name], Box.whole(self._shapes[name]).along(dim, span))

    def _compute_digest(self, parameter: _Parameter) -> str:
        digest, dtype = hashlib.sha256(), self._weights.tensors[parameter.parts[0].name].dtype
        for part in (part for part in parameter.parts if part.box.numel):
            for box in cut(part.box, PIECE_NUMEL):
                values = torch.empty(box.shape, dtype=dtype, device="cpu")
                self._weights.read_into([Shard(part._replace(box=box), values)])
                digest.update(as_bytes(values))
        digest.update(bytes(parameter.padding_numel * dtype.itemsize))
        return digest.hexdigest()


def _holders(name: str) -> list[str]:
    """vLLM's names for the parameters that hold one of the trainer's tensors, or its neighbours."""
    if expert := _EXPERT.fullmatch(name):
        return [f"{expert['block']}.routed_experts.{stack}_weight" for stack in ("w13", "w2")]
    layer = name.split(".")[-2]
    return [name.replace(layer, fused) for fused, parts in _FUSED.items() if layer in parts] or [name]
