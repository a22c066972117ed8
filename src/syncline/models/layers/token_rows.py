"""With LoRA: the few rows of a frozen embedding or head that train. They take the place of the table's own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class OwnRows(NamedTuple):
    """As one pass uses them."""

    weight: Tensor  # [tokens, width]
    token_ids: Tensor  # [tokens], ascending
    held: slice  # those in this rank's slice of the vocabulary
    columns: Tensor  # [held] where they are in that slice

    def locate(self, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row (some row, if it has none), and whether it has one."""
        rows = torch.searchsorted(self.token_ids, token_ids.contiguous()).clamp(max=len(self.token_ids) - 1)
        return rows, self.token_ids[rows] == token_ids

    def put_logits(self, logits: Tensor, hidden: Tensor, bias: Tensor | None = None) -> Tensor:
        """In place. logits [..., local vocabulary] are the table's, of hidden [..., width]."""
        own = hidden.float() @ self.weight[self.held].to(hidden.dtype).float().T
        own = own if bias is None else own + bias[self.columns]
        return logits.index_copy_(-1, self.columns, own.to(logits.dtype))


class TokenRows(nn.Module):
    """Every tp rank has them all, and uses those in its `vocabulary`."""

    def __init__(self, token_ids: Sequence[int], width: int, vocabulary: range) -> None:
        super().__init__()
        self.trainable_tokens_delta = nn.Parameter(torch.empty((len(token_ids), width), device="meta"))
        self._token_ids, self._first, self.is_on = token_ids, vocabulary.start, True
        ends = (vocabulary.start, vocabulary.stop)
        self._held = slice(*(sum(token < end for token in token_ids) for end in ends))
        self._indexes: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def in_use(self) -> OwnRows:
        weight = self.trainable_tokens_delta  # PEFT's name, although they are no differences
        if weight.device not in self._indexes:
            with torch.inference_mode(False):  # a trainer may share them with the sampler
                token_ids = torch.tensor(self._token_ids, device=weight.device)
                self._indexes[weight.device] = token_ids, token_ids[self._held] - self._first
        token_ids, columns = self._indexes[weight.device]
        return OwnRows(weight, token_ids, self._held, columns)


def own_rows(table: nn.Module) -> OwnRows | None:
    """None if it has none, or adapters are off."""
    rows = getattr(table, "token_adapter", None)
    return rows.in_use() if rows is not None and rows.is_on else None
