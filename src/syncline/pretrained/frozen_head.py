"""Which tokens a model can't be taught to write while its final norm and its head stay as they are."""

import copy
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from syncline.checkpoint.stored import Stored
from syncline.checkpoint.tensorfile import PIECE_NUMEL
from syncline.models.skeleton import module_name
from syncline.models.spec import ModelSpec
from syncline.pretrained.names import names_of
from syncline.shards.box import Box
from syncline.shards.planner import cut

_ALIKE = 0.1  # of a row's norm. Untrained rows drift together: in SmolLM2, to within 2% of each other
_LIKELY = 0.9


def frozen_head(spec: ModelSpec, tensors: Mapping[str, Stored]) -> "FrozenHead | None":
    """None unless the logits are known to be one norm's output times one matrix."""
    model, names = spec.skeleton, names_of(spec)
    norms = [each for each in model.base_model.children() if type(each).__name__.endswith("RMSNorm")]
    head, is_plain = model.get_output_embeddings(), len(list(model.children())) == 2
    if len(norms) != 1 or not is_plain or type(head) is not nn.Linear or head.bias is not None:
        return None
    # Some norms scale by their weight and some by one more, so it is asked.
    norm, prefix = copy.deepcopy(norms[0]).to_empty(device="cpu").float(), module_name(model, norms[0])
    norm.load_state_dict({name: tensors[f"{prefix}.{name}"].read() for name in norm.state_dict()})
    with torch.no_grad():
        scale = norm(torch.full((1, 1, head.in_features), 1e3)).flatten()
    table = (names.embedding if spec.tied else names.head).removesuffix(".weight")
    stored = tensors[names.head if names.head in tensors else names.embedding]
    return FrozenHead(stored, scale, spec.token_rows.get(table, ()))


class FrozenHead:
    def __init__(self, head: Stored, scale: Tensor, trained: Collection[int]) -> None:
        """The rows of the `trained` tokens move, so they are never stuck, and hold no other back."""
        self._trained = trained
        # Before its scale, the norm gives a vector no longer than the root of its width.
        self._head, self._reach = head, scale * len(scale) ** 0.5

    def untrained(self, tokens: Collection[int], ends: Collection[int]) -> dict[int, float]:
        """The highest probability of each token that rows like its own keep from becoming likely.

        One of the `ends` is as good as another."""
        whole = Box.whole(self._head.shape)
        tokens = [token for token in tokens if token < whole.shape[0] and token not in self._trained]
        if not tokens:
            return {}
        rows = torch.cat([self._rows(whole.along(0, range(token, token + 1))) for token in tokens])
        own, end_ids = torch.tensor(tokens)[:, None], torch.tensor([*ends])
        boxes, odds = cut(whole, PIECE_NUMEL), torch.zeros(len(tokens))
        usual = self._rows(boxes[0]).norm(dim=1).median()  # untrained rows may also be noise around zero
        limits = _ALIKE * rows.norm(dim=1, keepdim=True).clamp(min=usual)
        for box in boxes:
            others, leads = torch.arange(box.start[0], box.stop[0]), torch.cdist(rows, self._rows(box))
            will_do = (own == others) | (torch.isin(own, end_ids) & torch.isin(others, end_ids))
            will_do |= torch.isin(others, torch.tensor([*self._trained], dtype=torch.long))
            odds += ((-leads).exp() * ((leads <= limits) & ~will_do)).sum(1)
        highest = (1 / (1 + odds)).tolist()
        return {token: each for token, each in zip(tokens, highest, strict=True) if each < _LIKELY}

    def _rows(self, box: Box) -> Tensor:
        """Scaled so that the distance between two is the most by which one's logit can lead the other's."""
        return self._head.read(box) * self._reach
