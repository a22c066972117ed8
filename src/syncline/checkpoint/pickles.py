"""Files that torch.save wrote, such as pytorch_model.bin. They are unpickled with `weights_only`, so run no code."""

import os
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

import torch
from torch import Tensor

from syncline.checkpoint.stored import Stored
from syncline.checkpoint.tensorfile import ArraySpec, DamageError, StoredArray, open_to_read, read_box
from syncline.errors import InputError
from syncline.shards.box import Box


def read_tensors(path: Path) -> dict[str, Stored]:
    """Tensors stay on disk, unless the file was zipped again, or is in the format from before torch 1.6."""
    with open_to_read(path) as file:
        try:
            device = "meta" if _is_as_torch_zips(file) else "cpu"
            file.seek(0)
            state = dict(torch.load(file, map_location=device, weights_only=True))
        except Exception as error:  # unpickling raises errors of many types
            if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
                raise InputError(
                    f"{path} holds Python objects, which could run code when read. If you trust it, load it "
                    "yourself and call save_pretrained."
                ) from error
            raise DamageError(
                f"{path}: truncated, or not a file of tensors that torch.save wrote."
            ) from error
    return {name: _stored(path, name, value) for name, value in state.items() if isinstance(value, Tensor)}


def _is_as_torch_zips(file: BinaryIO) -> bool:
    """torch works out where values lie from its own padding of each entry, a header field that it calls FB."""
    header = file.read(30)
    file.seek(int.from_bytes(header[26:28], "little"), os.SEEK_CUR)  # past the entry's name
    return header.startswith(b"PK") and file.read(2) == b"FB"


def _stored(path: Path, name: str, tensor: Tensor) -> Stored:
    if not tensor.is_meta:
        return Stored.of(tensor.detach())
    return Stored.whole(tuple(tensor.shape), tensor.dtype, reader_of(tensor, name, path))


def reader_of(meta: Tensor, name: str, path: Path, archive_offset: int = 0) -> Callable[[Box, Tensor], None]:
    """Reads boxes of a tensor from the file, given what torch.load made of it on the meta device."""
    start = archive_offset + cast(int, meta.untyped_storage()._checkpoint_offset)
    offset = start + int(meta.storage_offset()) * meta.itemsize
    array = StoredArray(path, offset, ArraySpec(name, meta.dtype, tuple(meta.shape)))
    return array.read if meta.is_contiguous() else partial(read_box, array.read_flat, meta.stride())
