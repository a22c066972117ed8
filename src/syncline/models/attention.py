"""The attention function that transformers' layers call. It passes the work to the trainer or the sampler."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from syncline.parallel.device import upload
from syncline.parallel.tensor import HeadSplit

IMPLEMENTATION = "syncline"


class Attention(Protocol):
    """Computes attention for one forward pass, and knows which of its tokens attend to which."""

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        cap: float | None = None,
    ) -> Tensor:
        """query and the result are [KV heads, queries per KV head, tokens, head_dim]; key and value are
        [KV heads, tokens, head_dim]. With a window, a token sees that many positions, itself included.
        With a cap, scores are soft-capped."""


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, cap: float | None
) -> Tensor:
    """torch's `scaled_dot_product_attention` with an additive mask, and soft-capping, which its kernels lack."""
    if cap is None:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = torch.tanh((query @ key.mT).float() * (scale / cap)) * cap
    return (scores + mask).softmax(-1).to(value.dtype) @ value


def attend_masked(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, cap: float | None
) -> Tensor:
    """Shapes as in `Attention`, with mask [query tokens, key tokens]."""
    shape = (-1, query.shape[1], -1, -1)
    return attend(query, key[:, None].expand(shape), value[:, None].expand(shape), mask, scale, cap)


def _hand_over(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    attention: Attention,
    heads: HeadSplit,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = query.squeeze(0), key.squeeze(0), value.squeeze(0)
    if heads.evened:
        query = query[upload(heads.evened[0], query.device)]
    layer: Any = module.layer_idx
    outputs = attention(
        layer, query.unflatten(0, (len(key), -1)), key, value, scaling, sliding_window, softcap
    ).flatten(0, 1)
    if heads.evened:
        outputs = outputs[upload(heads.evened[1], query.device)]
    return outputs.transpose(0, 1)[None], None


AttentionInterface.register(IMPLEMENTATION, _hand_over)
