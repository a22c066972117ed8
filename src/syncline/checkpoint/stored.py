"""What every format's reader gives: tensors on disk, as pieces that can be read box by box."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from syncline.shards.assembly import Assembly, Part
from syncline.shards.box import Box

MOMENTS = ("@exp_avg", "@exp_avg_sq")
# The role of the sampler's weights, where they lag the policy's. No config can name it.
PUBLISHED = "last-published"


class Piece(NamedTuple):
    box: Box  # in whole-tensor coordinates
    read: Callable[[Box, Tensor], None]  # fills the tensor with a box, counted from this piece's corner


class Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    pieces: list[Piece]

    @classmethod
    def whole(
        cls, shape: tuple[int, ...], dtype: torch.dtype, read: Callable[[Box, Tensor], None]
    ) -> "Stored":
        return cls(shape, dtype, [Piece(Box.whole(shape), read)])

    @classmethod
    def of(cls, values: Tensor) -> "Stored":
        """A tensor in memory."""
        return cls.whole(tuple(values.shape), values.dtype, partial(_read_values, values))

    def read(self, box: Box | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
        """A box of it, or all of it, as a new CPU tensor."""
        box = box or Box.whole(self.shape)
        values = torch.empty(box.shape, dtype=dtype, device="cpu")
        self.read_into(box, values)
        return values

    def read_into(self, box: Box, out: Tensor) -> None:
        for piece in self.pieces:
            if common := piece.box.intersect(box):
                piece.read(relative(common, piece.box), out[common.within(box)])


def assembled(assembly: Assembly, sources: Mapping[str, Stored]) -> Stored:
    first = sources[name := assembly.parts[0].source]
    if assembly == Assembly.copy_of(name, first.shape):
        return first
    pieces = [Piece(part.box, partial(_read_part, part, sources[part.source])) for part in assembly.parts]
    return Stored(assembly.shape, first.dtype, pieces)


def _read_part(part: Part, source: Stored, box: Box, out: Tensor) -> None:
    within = part._replace(box=Box.whole(part.box.shape))
    if clipped := within.clip(box):
        source.read_into(clipped.source_box, clipped.as_source(out))


def _read_values(values: Tensor, box: Box, out: Tensor) -> None:
    out.copy_(values[box.within(Box.whole(tuple(values.shape)))])


def relative(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    index = box.within(outer)
    return Box(tuple(span.start for span in index), tuple(span.stop for span in index))


def split_name(name: str) -> tuple[str, str]:
    """A tensor's name as its weight's name and its moment's suffix, which is empty for a weight."""
    weight, mark, moment = name.partition("@")
    return weight, mark + moment


def is_moment(name: str) -> bool:
    return "@" in name


def role_prefix(role: str) -> str:
    """What the names of a model's tensors start with, in a checkpoint that may hold several models."""
    return "" if role == "policy" else f"roles.{role}."


def of_role(tensors: Mapping[str, Stored], role: str) -> dict[str, Stored]:
    """One model's, under the names that it has for them."""
    return {name.removeprefix(role_prefix(role)): t for name, t in tensors.items() if role_of(name) == role}


def role_of(name: str) -> str:
    return name.split(".")[1] if name.startswith("roles.") else "policy"
