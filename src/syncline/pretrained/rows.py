"""The tensors that have a row for each token, with some rows added or replaced as they are read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from syncline.checkpoint.stored import Stored
from syncline.checkpoint.tensorfile import PIECE_NUMEL
from syncline.models.spec import ModelSpec
from syncline.shards.box import Box
from syncline.shards.planner import cut


@dataclass(frozen=True)
class _WithRows:
    base: Stored
    tokens: Sequence[int]
    rows: Callable[[], Tensor]  # one for each of `tokens`

    def __call__(self, box: Box, out: Tensor) -> None:
        self.base.read_into(box, out)
        top, bottom = box.start[0], box.stop[0]
        if held := [index for index, token in enumerate(self.tokens) if top <= token < bottom]:
            rows, columns = self.rows(), tuple(map(slice, box.start[1:], box.stop[1:]))
            for index in held:
                out[self.tokens[index] - top].copy_(rows[index][columns])


@dataclass
class _Mean:
    base: Stored
    old_rows: int
    count: int

    def __call__(self) -> Tensor:
        return self._row.expand(self.count, *self._row.shape)

    @cached_property
    def _row(self) -> Tensor:
        # In float64, so that the rounded result doesn't depend on the order of the sum.
        whole, total = Box.whole(self.base.shape), torch.zeros(self.base.shape[1:], dtype=torch.float64)
        for box in cut(whole.along(0, range(self.old_rows)), PIECE_NUMEL):
            total[box.within(whole)[1:]] += self.base.read(box, torch.float64).sum(0)
        return (total / self.old_rows).float()


def with_rows(base: Stored, tokens: Sequence[int], rows: Callable[[], Tensor]) -> Stored:
    """Every row beyond the end of `base` must be among them."""
    shape = (max(base.shape[0], max(tokens) + 1), *base.shape[1:])
    return Stored.whole(shape, torch.float32, _WithRows(base, tokens, rows))


def with_mean_rows(
    tensors: Mapping[str, Stored], spec: ModelSpec, tokens: Sequence[int], old_rows: int
) -> dict[str, Stored]:
    """Tied tensors stay one. One that is too short to be the model's stays as it is, to be refused."""
    tables = {name: tensors[name] for name in spec.token_tensors if name in tensors} if tokens else {}
    changed = {
        id(each): with_rows(each, tokens, _Mean(each, old_rows, len(tokens)))
        for each in tables.values()
        if each.shape[0] >= old_rows and {*range(each.shape[0], max(tokens))} <= {*tokens}
    }
    return {**tensors, **{name: changed.get(id(each), each) for name, each in tables.items()}}
