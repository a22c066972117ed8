"""A runtime's `state` as a file in a checkpoint's folder. It is JSON, so that reading it runs no code."""

import json
from collections import deque
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from syncline.algorithms.own_loss import Sample
from syncline.errors import InputError
from syncline.replay import Replay, dump_kept, dump_piece, read_kept, read_piece
from syncline.samples import Drawn
from syncline.shards.box import dtype_name

NAME = "flow.json"


def dump_state(state: dict[str, Any]) -> dict[str, bytes]:
    return {NAME: json.dumps(_encode(state, "state")).encode()} if state else {}


def read_state(folder: Path) -> dict[str, Any]:
    """Empty if the checkpoint has none."""
    if not (folder / NAME).exists():
        return {}
    try:
        return json.loads((folder / NAME).read_bytes(), object_hook=_decode)
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{folder / NAME}: not a saved state ({error!r}).") from error


def _encode(value: Any, place: str) -> Any:
    """Every JSON object is {kind: contents}. Types must match exactly, or a resume would change them."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple, deque):
        items = [_encode(item, f"{place}[{index}]") for index, item in enumerate(value)]
        return (
            items if kind is list else {"tuple": items} if kind is tuple else {"deque": [items, value.maxlen]}
        )
    if kind is dict:
        pairs = [[_encode(k, f"a key of {place}"), _encode(v, f"{place}[{k!r}]")] for k, v in value.items()]
        return {"dict": pairs}
    if kind is torch.Tensor and not value.is_complex():
        return {"tensor": [dtype_name(value.dtype), value.shape, value.flatten().tolist()]}
    if kind is Sample:
        names = [field.name for field in fields(Sample)]
        return {"sample": [[name, _encode(getattr(value, name), f"{place}.{name}")] for name in names]}
    if kind is Drawn:
        return {"drawn": [value.architecture, _encode(value.sequences, place)]}
    if kind is Replay:
        return {"replay": [dump_kept(value.kept), [*map(dump_piece, value.experts)]]}
    raise InputError(
        f"{place} is of type {kind.__module__}.{kind.__name__}, which a checkpoint can't hold. Use Python's "
        "numbers, text, None, lists, tuples, deques and dicts, tensors and samples."
    )


def _decode(tagged: dict[str, Any]) -> Any:
    ((kind, contents),) = tagged.items()
    return _BUILDERS[kind](contents)


_BUILDERS: dict[str, Any] = {
    "tuple": tuple,
    "deque": lambda parts: deque(*parts),
    "dict": dict,
    "tensor": lambda parts: torch.tensor(parts[2], dtype=getattr(torch, parts[0])).view(parts[1]),
    "sample": lambda pairs: Sample(**dict(pairs)),
    "drawn": lambda parts: Drawn(*parts),
    "replay": lambda parts: Replay(read_kept(parts[0]), tuple(read_piece(*each) for each in parts[1])),
}
