"""Which tokens a model can't be taught to write while its final norm and its head stay as they are."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from syncline.checkpoint.stored import Stored
from syncline.checkpoint.tensorfile import PIECE_NUMEL
from syncline.models.norm import counts_from_zero
from syncline.pretrained.names import EMBEDDINGS, HEAD
from syncline.shards.box import Box
from syncline.shards.planner import cut

_ALIKE = 0.1  # of a row's norm. Untrained rows drift together: in SmolLM2, to within 2% of each other
_LIKELY = 0.9


class FrozenHead:
    def __init__(self, config: Any, tensors: Mapping[str, Stored]) -> None:
        self._head = tensors[EMBEDDINGS if config.tie_word_embeddings else HEAD]
        scale = tensors["model.norm.weight"].read() + counts_from_zero(config.model_type)
        # Before its scale, the norm gives a vector no longer than the root of its width.
        self._reach = scale * len(scale) ** 0.5

    def untrained(self, tokens: Collection[int], ends: Collection[int]) -> dict[int, float]:
        """The highest probability of each token that rows like its own keep from becoming likely.

        One of the `ends` is as good as another."""
        whole = Box.whole(self._head.shape)
        if not (tokens := [token for token in tokens if token < whole.shape[0]]):
            return {}
        rows = torch.cat([self._rows(whole.along(0, range(token, token + 1))) for token in tokens])
        own, end_ids = torch.tensor(tokens)[:, None], torch.tensor([*ends])
        boxes, odds = cut(whole, PIECE_NUMEL), torch.zeros(len(tokens))
        usual = self._rows(boxes[0]).norm(dim=1).median()  # untrained rows may also be noise around zero
        limits = _ALIKE * rows.norm(dim=1, keepdim=True).clamp(min=usual)
        for box in boxes:
            others, leads = torch.arange(box.start[0], box.stop[0]), torch.cdist(rows, self._rows(box))
            will_do = (own == others) | (torch.isin(own, end_ids) & torch.isin(others, end_ids))
            odds += ((-leads).exp() * ((leads <= limits) & ~will_do)).sum(1)
        highest = (1 / (1 + odds)).tolist()
        return {token: each for token, each in zip(tokens, highest, strict=True) if each < _LIKELY}

    def _rows(self, box: Box) -> Tensor:
        """Scaled so that the distance between two is the most by which one's logit can lead the other's."""
        return self._head.read(box) * self._reach
