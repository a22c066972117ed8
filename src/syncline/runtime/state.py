"""A runtime's `state` as a file in a checkpoint's folder. It is JSON, so that reading it runs no code."""

import base64
import json
from collections import deque
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from syncline.algorithms.own_samples import Sample
from syncline.errors import InputError
from syncline.pictures import Picture, PictureError, as_images
from syncline.placeholders import Shown
from syncline.replay import Replay, dump_kept, dump_piece, read_kept, read_piece
from syncline.samples import Drawn
from syncline.shards.box import dtype_name

NAME = "flow.json"


def dump_state(state: dict[str, Any], name: str = NAME) -> dict[str, bytes]:
    return {name: json.dumps(_encode(state, "state", set())).encode()} if state else {}


def read_state(folder: Path, name: str = NAME) -> dict[str, Any]:
    """Empty if the checkpoint has none."""
    if not (folder / name).exists():
        return {}
    try:
        return json.loads((folder / name).read_bytes(), object_hook=partial(_decode, {}))
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{folder / name}: not a saved state ({error!r}).") from error


def _encode(value: Any, place: str, stored: set[Picture]) -> Any:
    """Every JSON object is {kind: contents}. Types must match exactly, or a resume would change them.

    A picture has its file where it first comes, after which it is among the `stored`.
    """
    kind, encode = type(value), partial(_encode, stored=stored)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple, deque):
        items = [encode(item, f"{place}[{index}]") for index, item in enumerate(value)]
        return (
            items if kind is list else {"tuple": items} if kind is tuple else {"deque": [items, value.maxlen]}
        )
    if kind is dict:
        pairs = [[encode(k, f"a key of {place}"), encode(v, f"{place}[{k!r}]")] for k, v in value.items()]
        return {"dict": pairs}
    if kind is torch.Tensor and not value.is_complex():
        return {"tensor": [dtype_name(value.dtype), value.shape, value.flatten().tolist()]}
    if kind is Sample:
        names = [field.name for field in fields(Sample)]
        return {"sample": [[name, encode(getattr(value, name), f"{place}.{name}")] for name in names]}
    if kind is Drawn:
        return {"drawn": [value.architecture, encode(value.sequences, place)]}
    if kind is Replay:
        return {"replay": [dump_kept(value.kept), [*map(dump_piece, value.experts)]]}
    if kind is Shown:
        return {"shown": encode([*value], place)}
    if kind is Picture:
        file = None if value in stored else base64.b64encode(value.data).decode()
        stored.add(value)
        return {"picture": [value.digest, file]}
    if isinstance(value, Image) and value.mode == "RGB":
        try:
            return {"image": encode(getattr(value, "undecoded", None) or Picture.of(value), place)}
        except PictureError as error:
            raise InputError(f"{place} {error}") from None
    raise InputError(
        f"{place} is of type {kind.__module__}.{kind.__name__}, which a checkpoint can't hold. Use Python's "
        "numbers, text, None, lists, tuples, deques and dicts, tensors, samples and PIL images in RGB."
    )


def _decode(pictures: dict[str, Picture], tagged: dict[str, Any]) -> Any:
    ((kind, contents),) = tagged.items()
    if kind != "picture":
        return _BUILDERS[kind](contents)
    digest, file = contents
    if file is not None:
        pictures[digest] = Picture.of(base64.b64decode(file))
    return pictures[digest]


_BUILDERS: dict[str, Any] = {
    "tuple": tuple,
    "deque": lambda parts: deque(*parts),
    "dict": dict,
    "tensor": lambda parts: torch.tensor(parts[2], dtype=getattr(torch, parts[0])).view(parts[1]),
    "sample": lambda pairs: Sample(**dict(pairs)),
    "shown": lambda parts: Shown(*parts),
    "image": as_images,
    "drawn": lambda parts: Drawn(*parts),
    "replay": lambda parts: Replay(read_kept(parts[0]), tuple(read_piece(*each) for each in parts[1])),
}
