"""Remap rules. They move no data: each gives pieces new names and boxes, and a read is mapped back."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from syncline.checkpoint.stored import Piece, Stored, is_moment, relative, split_name
from syncline.config.checkpoint import WILDCARD, Cast, Keep, Merge, Rename, Rule, Split, Transpose, verb_of
from syncline.errors import InputError
from syncline.shards.box import Box

Tensors = Mapping[str, Stored]
Made = Iterator[tuple[str, Stored]]


def apply_rules(rules: Sequence[Rule], tensors: Tensors) -> dict[str, Stored]:
    """Each rule sees what the ones before it made. `keep` speaks of the model's names, so it comes last."""
    for index, rule in enumerate(rules):
        if not isinstance(rule, Keep):
            try:
                tensors = _apply(rule, tensors)
            except InputError as error:
                raise InputError(f"checkpoint.remap[{index}] ({verb_of(rule)}): {error}") from error
    kept = [rule.keep for rule in rules if isinstance(rule, Keep)]
    return {name: stored for name, stored in tensors.items() if not any(matches(p, name) for p in kept)}


def matches(pattern: str, name: str) -> bool:
    """A pattern that fits a weight fits its moments too."""
    return _compile(pattern).fullmatch(split_name(name)[0]) is not None


@cache
def _compile(pattern: str) -> re.Pattern[str]:
    groups = ["(.*)" if wildcard == "*" else r"([^.]+)" for wildcard in WILDCARD.findall(pattern)]
    texts = map(re.escape, WILDCARD.split(pattern))
    return re.compile("".join(text + group for text, group in zip(texts, [*groups, ""], strict=True)))


def _translate(name: str, pattern: str, to: str) -> str:
    """`to`, with each wildcard replaced by what it stood for where `pattern` matched `name`."""
    weight, moment = split_name(name)
    match = _compile(pattern).fullmatch(weight)
    assert match
    values: dict[str, list[str]] = {}
    for wildcard, value in zip(WILDCARD.findall(pattern), match.groups(), strict=True):
        values.setdefault(wildcard, []).append(value)
    return WILDCARD.sub(lambda wildcard: values[wildcard.group()].pop(0), to) + moment


def _apply(rule: Rule, tensors: Tensors) -> dict[str, Stored]:
    verb = str(verb_of(rule))
    patterns = rule.merge if isinstance(rule, Merge) else [getattr(rule, verb)]
    taken = {name: stored for name, stored in tensors.items() if any(matches(p, name) for p in patterns)}
    if not taken:
        raise InputError(
            f"no tensor matches {' or '.join(patterns)}. The names at this point are like "
            f"{', '.join(list(tensors)[:3])}; `syncline checkpoint inspect --tensors` lists the folder's."
        )
    result = {name: stored for name, stored in tensors.items() if name not in taken}
    for name, stored in _ACTIONS[verb](rule, taken):
        if name in result:
            raise InputError(f"two tensors would be called {name}. Drop or rename one first.")
        result[name] = stored
    return result


def _rename(rule: Rename, taken: Tensors) -> Made:
    for name, stored in taken.items():
        yield _translate(name, rule.rename, rule.to), stored


def _split(rule: Split, taken: Tensors) -> Made:
    sizes = rule.sizes or [1] * len(rule.to)
    for name, stored in taken.items():
        total = _length(name, stored, rule.dim)
        lengths = [total * size // sum(sizes) for size in sizes]
        if sum(lengths) != total:
            raise InputError(
                f"{name} has length {total} in dim {rule.dim}, which can't be shared as {sizes}."
            )
        for to, length, runs in zip(rule.to, lengths, _runs(name, lengths, rule.groups), strict=True):
            pieces = [p for part, fused in runs for p in _moved(stored, rule.dim, fused, part.start)]
            shape = Box.whole(stored.shape).along(rule.dim, range(length)).shape
            yield _translate(name, rule.split, to), Stored(shape, stored.dtype, pieces)


def _merge(rule: Merge, taken: Tensors) -> Made:
    parts_of = {
        _translate(name, pattern, rule.to): [_translate(name, pattern, other) for other in rule.merge]
        for name in taken
        for pattern in rule.merge
        if matches(pattern, name)
    }
    for to, names in parts_of.items():
        if missing := [name for name in names if name not in taken]:
            raise InputError(f"{to} also needs {', '.join(missing)}, which the source lacks.")
        parts = [taken[name] for name in names]
        lengths = [_length(name, taken[name], rule.dim) for name in names]
        kinds = {(Box.whole(p.shape).along(rule.dim, range(sum(lengths))).shape, p.dtype) for p in parts}
        if len(kinds) > 1:
            found = ", ".join(f"{name} is {taken[name].dtype} {list(taken[name].shape)}" for name in names)
            raise InputError(f"the parts must agree in dtype, and in every dim but {rule.dim}: {found}.")
        pieces = [
            piece
            for stored, runs in zip(parts, _runs(to, lengths, rule.groups), strict=True)
            for part, fused in runs
            for piece in _moved(stored, rule.dim, part, fused.start)
        ]
        yield to, Stored(*kinds.pop(), pieces)


def _runs(name: str, lengths: Sequence[int], groups: int) -> Iterator[list[tuple[range, range]]]:
    """For each part of a fused tensor, where each of its groups lies: in the part, and in the whole."""
    if any(length % groups for length in lengths):
        raise InputError(f"the parts of {name} have lengths {lengths}, which don't make {groups} groups.")
    offset, period = 0, sum(lengths) // groups
    for length in lengths:
        size = length // groups
        starts = [(group * size, offset + group * period) for group in range(groups)]
        yield [(range(part, part + size), range(fused, fused + size)) for part, fused in starts]
        offset += size


def _moved(stored: Stored, dim: int, span: range, to: int) -> Iterator[Piece]:
    """The pieces of `span` of dimension `dim`, shifted so that it starts at `to`."""
    window, shift = Box.whole(stored.shape).along(dim, span), to - span.start
    for piece in stored.pieces:
        if common := piece.box.intersect(window):
            skipped = relative(common, piece.box).start[dim]
            yield Piece(_shifted(common, dim, shift), partial(_read_shifted, piece, dim, skipped))


def _shifted(box: Box, dim: int, shift: int) -> Box:
    return box.along(dim, range(box.start[dim] + shift, box.stop[dim] + shift))


def _read_shifted(piece: Piece, dim: int, shift: int, box: Box, out: Tensor) -> None:
    piece.read(_shifted(box, dim, shift), out)


def _transpose(rule: Transpose, taken: Tensors) -> Made:
    a, b = rule.dims

    def swapped(box: Box) -> Box:
        return box.along(a, range(box.start[b], box.stop[b])).along(b, range(box.start[a], box.stop[a]))

    def read(piece: Piece, box: Box, out: Tensor) -> None:
        piece.read(swapped(box), out.transpose(a, b))

    for name, stored in taken.items():
        _length(name, stored, max(a, b))
        pieces = [Piece(swapped(piece.box), partial(read, piece)) for piece in stored.pieces]
        yield name, Stored(swapped(Box.whole(stored.shape)).shape, stored.dtype, pieces)


def _cast(rule: Cast, taken: Tensors) -> Made:
    dtype = getattr(torch, rule.to)

    def read(piece: Piece, box: Box, out: Tensor) -> None:
        rounded = torch.empty(box.shape, dtype=dtype, device="cpu")
        piece.read(box, rounded)
        out.copy_(rounded)

    for name, stored in taken.items():
        if dtype == torch.float16 and is_moment(name):
            yield name, stored  # a squared gradient underflows to 0 there, and Adam divides by it
        else:
            yield name, Stored(stored.shape, dtype, [Piece(p.box, partial(read, p)) for p in stored.pieces])


def _length(name: str, stored: Stored, dim: int) -> int:
    if dim >= len(stored.shape):
        raise InputError(f"{name} has shape {list(stored.shape)}, so no dim {dim}.")
    return stored.shape[dim]


_ACTIONS: dict[str, Callable[[Any, Tensors], Made]] = {
    "rename": _rename,
    "split": _split,
    "merge": _merge,
    "transpose": _transpose,
    "cast": _cast,
    "drop": lambda rule, taken: iter(()),
}
