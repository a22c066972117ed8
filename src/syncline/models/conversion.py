"""What from_pretrained makes of a file's tensors, found by running its conversions on their shapes alone."""

import copy
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from syncline.errors import InputError
from syncline.shards.assembly import Assembly, Part, Shapes
from syncline.shards.box import Box


class Conversion:
    """For one of transformers' models, which needs no weights."""

    def __init__(self, model: Any) -> None:
        self.model, self.tensors = model, model.state_dict(keep_vars=True)
        transforms = get_model_conversion_mapping(model)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._converter_of = {key: each for each in self._converters for key in each.source_patterns}
        self._roots = {_root(name) for name in self.tensors}

    def rename(self, name: str) -> str:
        """The model's name for a stored tensor that it takes as it is, or would if it had a place for it."""
        prefix = self.model.base_model_prefix
        new, _ = rename_source_key(name, self._renamings, [], prefix, self.tensors)
        if new not in self.tensors and name in self.tensors:
            return name
        spellings = (new, f"{prefix}.{new}", new.removeprefix(f"{prefix}."))
        return next((each for each in spellings if self.has_part(each)), new)

    def has_part(self, name: str) -> bool:
        """Whether the model has the part, such as its layers or a tower, that a tensor of that name would be in."""
        return _root(name) in self._roots

    def ignores(self, name: str) -> bool:
        """Whether from_pretrained expects files to have this tensor, and leaves it unread."""
        return any(re.search(key, name) for key in self.model._keys_to_ignore_on_load_unexpected or ())

    def convert(self, shapes: Shapes, wanted: Collection[str]) -> tuple[dict[str, Assembly], list[str]]:
        """Those of the model's `wanted` tensors that stored ones give, and the stored ones that are left."""
        found, left, pending = dict[str, Assembly](), [], dict[str, Any]()
        prefix = self.model.base_model_prefix
        for name in sorted(shapes, key=dot_natural_key):
            new, pattern = rename_source_key(name, self._renamings, self._converters, prefix, self.tensors)
            if new not in self.tensors and name in self.tensors:
                new, pattern = name, None
            stored = Assembly.copy_of(name, shapes[name])
            if new not in wanted:
                left.append(name)
            elif pattern is None:
                found.setdefault(new, stored)
            else:
                if new not in pending:
                    pending[new] = copy.deepcopy(self._converter_of[pattern])
                pending[new].add_tensor(new, name, pattern, _Traced(*stored))
        for name, converter in pending.items():
            found |= self._run(name, converter)
        return found, left

    def _run(self, name: str, converter: Any) -> dict[str, Assembly]:
        try:
            made = converter.convert(name, model=self.model, config=self.model.config)
            made = {key: each[0] if isinstance(each, list) else each for key, each in made.items()}
            return {key: Assembly(each.shape, each.parts) for key, each in made.items()}
        except ValueError as error:
            raise InputError(f"its tensors don't make up {name}: {error}") from error
        except (AttributeError, TypeError, KeyError) as error:
            steps = ", ".join(type(each).__name__ for each in converter.operations)
            raise InputError(
                f"transformers makes {name} from its files by {steps}, which can't be done a part at a time. "
                "Use another model."
            ) from error


def _root(name: str) -> str:
    return ".".join(name.split(".")[:2])


@dataclass
class _Traced:
    """Stands in for a tensor in a conversion, and records where each of its boxes comes from."""

    shape: tuple[int, ...]
    parts: list[Part]

    def contiguous(self) -> "_Traced":
        return self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _TRACED[function](*args, **kwargs or {})


def _with_dims(tensor: _Traced, dims: Sequence[int | None]) -> _Traced:
    """Its dimensions in that order. None adds one that is 1 wide."""

    def pick(values: Sequence[Any], added: int | None) -> tuple[Any, ...]:
        return tuple(added if dim is None else values[dim] for dim in dims)

    parts = [
        part._replace(box=Box(pick(part.box.start, 0), pick(part.box.stop, 1)), axes=pick(part.axes, None))
        for part in tensor.parts
    ]
    return _Traced(pick(tensor.shape, 1), parts)


def _shifted(parts: Sequence[Part], dim: int, by: int) -> list[Part]:
    return [
        part._replace(box=part.box.along(dim, range(part.box.start[dim] + by, part.box.stop[dim] + by)))
        for part in parts
    ]


def _cat(tensors: Sequence[_Traced], dim: int = 0) -> _Traced:
    dim %= len(tensors[0].shape)
    if len({each.shape[:dim] + each.shape[dim + 1 :] for each in tensors}) > 1:
        raise ValueError(
            f"one is missing, or has the wrong shape: {sorted({each.shape for each in tensors})}"
        )
    *offsets, size = accumulate((each.shape[dim] for each in tensors), initial=0)
    parts = [
        part for each, at in zip(tensors, offsets, strict=True) for part in _shifted(each.parts, dim, at)
    ]
    return _Traced(Box.whole(tensors[0].shape).along(dim, range(size)).shape, parts)


def _stack(tensors: Sequence[_Traced], dim: int = 0) -> _Traced:
    dims: list[int | None] = list(range(len(tensors[0].shape)))
    dims.insert(dim % (len(dims) + 1), None)
    return _cat([_with_dims(each, dims) for each in tensors], dim)


def _split(tensor: _Traced, sizes: Sequence[int], dim: int = 0) -> list[_Traced]:
    dim %= len(tensor.shape)
    if sum(sizes) != tensor.shape[dim]:
        raise ValueError(f"{list(tensor.shape)} is the wrong shape")
    whole, assembly = Box.whole(tensor.shape), Assembly(tensor.shape, tensor.parts)
    boxes = [
        whole.along(dim, range(end - size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)
    ]
    return [_Traced(box.shape, _shifted(assembly.clip(box), dim, -box.start[dim])) for box in boxes]


def _chunk(tensor: _Traced, chunks: int, dim: int = 0) -> list[_Traced]:
    return _split(tensor, [tensor.shape[dim] // chunks] * chunks, dim)


def _transpose(tensor: _Traced, dim0: int, dim1: int) -> _Traced:
    dims = list(range(len(tensor.shape)))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return _with_dims(tensor, dims)


_TRACED: dict[Any, Callable[..., Any]] = {
    torch.cat: _cat,
    torch.stack: _stack,
    torch.split: _split,
    torch.chunk: _chunk,
    torch.transpose: _transpose,
}
