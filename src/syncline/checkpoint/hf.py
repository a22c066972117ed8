"""Reads a Hugging Face folder's weights: one file, or several with an index."""

from collections.abc import Sequence
from pathlib import Path

from syncline.checkpoint import pickles
from syncline.checkpoint.stored import Stored
from syncline.checkpoint.tensorfile import (
    DamageError,
    is_inside,
    open_to_read,
    read_header,
)
from syncline.errors import InputError
from syncline.shards.files import first_file, is_index, read_index, weight_files

_LFS_POINTER = b"version https://git-lfs"


def read_tensors(folder: Path, names: Sequence[str] = ()) -> dict[str, Stored]:
    """From the first of `names` that is there. By default, the file or index that from_pretrained takes."""
    names = names or weight_files(folder)
    if (first := first_file(folder, names)) is None:
        raise DamageError(f"{folder}: no weights here. It has no {' or '.join(names)}.")
    file_of = read_index(folder / first) if is_index(first) else {}
    tensors: dict[str, Stored] = {}
    for file in sorted(set(file_of.values())) or [first]:
        if not is_inside(file):
            raise InputError(
                f"{folder}: its weights are said to be in {file!r}, not a file inside this folder."
            )
        tensors |= _read_file(folder / file)
    # Tools that drop a tied head from its file often leave it in the index.
    for name in sorted(file_of.keys() - tensors.keys() - {"lm_head.weight"}):
        raise DamageError(f"{folder / file_of[name]}: it lacks {name}, which {first} places there.")
    return tensors


def _read_file(path: Path) -> dict[str, Stored]:
    with open_to_read(path) as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise DamageError(f"{path}: a Git LFS pointer, in place of the file that `git lfs pull` gets.")
    if path.suffix != ".safetensors" and start[8:9] != b"{":
        return pickles.read_tensors(path)
    return {a.spec.key: Stored.whole(a.spec.shape, a.spec.dtype, a.read) for a in read_header(path)}
