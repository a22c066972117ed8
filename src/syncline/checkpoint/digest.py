"""Digests that tell one model's weights, or one file, from another."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import xxhash

from syncline.checkpoint.source import Source
from syncline.checkpoint.stored import is_moment
from syncline.checkpoint.tensorfile import as_bytes, open_to_read
from syncline.shards.box import Box
from syncline.shards.planner import cut

_PIECE_NUMEL = 1 << 19  # small, since a thread keeps the memory that it frees


def weights_digest(source: Source) -> str:
    """Hashes every name, shape and value, as float32. How they are spread over files makes no difference."""
    names = sorted(name for name in source.tensors if not is_moment(name))
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        return xxhash.xxh3_128_hexdigest(b"".join(pool.map(partial(_tensor_digest, source), names)))


def _tensor_digest(source: Source, name: str) -> bytes:
    stored = source.tensors[name]
    digest = xxhash.xxh3_128(f"{name} {list(stored.shape)}".encode())
    for box in cut(Box.whole(stored.shape), _PIECE_NUMEL):
        digest.update(as_bytes(stored.read(box)))
    return digest.digest()


def file_digest(path: Path) -> str:
    with open_to_read(path) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[call-overload]
