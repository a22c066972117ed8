"""Context parallelism: the cp ranks share out a pass's tokens, and attention gathers all of their keys and values."""

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from syncline.parallel.device import upload
from syncline.parallel.mesh import Axis

_CHUNKS_PER_RANK = 4
# torch 2.13 renamed these.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def deal(positions: np.ndarray, ranks: int) -> list[np.ndarray]:
    """Each rank's tokens, in order. A token's attention costs about its position, so the chunks are dealt from the
    dearest to the cheapest, back and forth over the ranks."""
    chunks = np.array_split(np.arange(len(positions)), ranks * _CHUNKS_PER_RANK)
    chunks.sort(key=lambda chunk: -(positions[chunk] + 1).sum())
    turn = 2 * ranks
    return [np.sort(np.concatenate(chunks[i::turn] + chunks[turn - 1 - i :: turn])) for i in range(ranks)]


class TokenSplit:
    """Which cp rank has each token. Its rows are its share of the first `context` tokens, which are a prefix that ran
    apart and was dealt then, and its share of the others: its `queries`.

    Where there are fewer tokens than ranks, a rank with none repeats the first, so that it joins every collective.
    """

    def __init__(self, positions: np.ndarray, context: int, cp: Axis) -> None:
        self.cp = cp
        if cp.size == 1:
            self.queries = np.arange(context, len(positions))
            return
        self._owners, self._rows = np.empty((2, len(positions)), dtype=np.int64)
        self._counts = [0] * cp.size
        for start, stop in [(0, context)] * bool(context) + [(context, len(positions))]:
            for rank, share in enumerate(deal(positions[start:stop], cp.size)):
                self._owners[start + share] = rank
                self._rows[start + share] = self._counts[rank] + np.arange(len(share))
                self._counts[rank] += max(1, len(share))
                if rank == cp.index:
                    self.queries = start + (share if len(share) else np.zeros(1, dtype=np.int64))
        self._places: Tensor | None = None

    def owns(self, tokens: np.ndarray) -> np.ndarray:
        return self._owners[tokens] == self.cp.index if self.cp.size > 1 else np.ones(len(tokens), dtype=bool)

    def rows(self, tokens: np.ndarray) -> np.ndarray:
        """Each token's, on the rank that owns it."""
        return self._rows[tokens]

    def gather(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """[this rank's rows, heads, width] -> [all tokens, heads, width]. Every cp rank must call this."""
        if self.cp.size == 1:
            return key, value
        own = key.new_zeros((max(self._counts), 2, *key.shape[1:]))
        own[: len(key), 0], own[: len(key), 1] = key, value
        everyone = own.new_empty((self.cp.size * len(own), *own.shape[1:]))
        _all_gather(everyone, own, self.cp.group)
        key, value = everyone.index_select(0, self._places_on(key.device)).unbind(1)
        return key, value

    def scatter(self, key_grad: Tensor, value_grad: Tensor) -> tuple[Tensor, Tensor]:
        """The backward pass of `gather`, summed over the ranks in float32."""
        if self.cp.size == 1:
            return key_grad, value_grad
        own = key_grad.new_empty((max(self._counts), 2, *key_grad.shape[1:]), dtype=torch.float32)
        everyone = own.new_zeros((self.cp.size * len(own), *own.shape[1:]))
        places = self._places_on(own.device)
        everyone[places, 0], everyone[places, 1] = key_grad.float(), value_grad.float()
        _reduce_scatter(own, everyone, group=self.cp.group)
        key_grad, value_grad = own[: self._counts[self.cp.index]].unbind(1)
        return key_grad, value_grad

    def _places_on(self, device: torch.device) -> Tensor:
        """Of each token, among all ranks' rows when those are padded to the same count."""
        if self._places is None:
            self._places = upload(self._owners * max(self._counts) + self._rows, device)
        return self._places
