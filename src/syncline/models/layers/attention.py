"""The attention function that transformers' layers call. It passes the work to the trainer or the sampler."""

import inspect
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from syncline.parallel.device import upload
from syncline.parallel.tensor import HeadSplit

IMPLEMENTATION = "syncline"


class Attention(Protocol):
    """Computes attention for one forward pass, and knows which of its tokens attend to which."""

    @property
    def caches(self) -> bool:
        """Whether it keeps keys and values for later passes. Then `value` may be None: the keys serve as both."""

    def __call__(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Any,
        scale: float,
        window: int | None,
        cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """query and the result are [KV heads, queries per KV head, tokens, head_dim]; key and value are
        [KV heads, tokens, head_dim]. With a window, a token sees that many positions, itself included.
        With a cap, scores are soft-capped. `sinks`, [KV heads, queries per KV head], are one more score in
        each softmax, for a value of zero."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """torch's `scaled_dot_product_attention` with an additive mask, and what its kernels lack: soft-capping and
    sinks, whose shape must spread to [..., queries, 1]."""
    if cap is None and sinks is None:
        return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = (query @ key.mT).float()
    scores = (scores * scale if cap is None else torch.tanh(scores * (scale / cap)) * cap) + mask
    if sinks is None:
        return scores.softmax(-1).to(value.dtype) @ value
    scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., :-1].to(value.dtype) @ value


def attend_masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Shapes as in `Attention`, with mask [query tokens, key tokens]."""
    keys, values = (each[:, None].expand(-1, query.shape[1], -1, -1) for each in (key, value))
    return attend(query, keys, values, mask, scale, cap, None if sinks is None else sinks[:, :, None, None])


def _hand_over(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    attention: Attention,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    # These change nothing here. Any other argument is an error.
    dropout: float = 0.0,
    position_ids: Any = None,
    use_cache: Any = None,
    recurrence: Any = None,
    routing: Any = None,
) -> tuple[Tensor, None]:
    heads: HeadSplit = module.heads
    query, key, value = query.squeeze(0), key.squeeze(0), value.squeeze(0)

    def grouped(by_head: Tensor) -> Tensor:
        if heads.evened:
            by_head = by_head[upload(heads.evened[0], by_head.device)]
        return by_head.unflatten(0, (len(key), -1))

    # Rounded as a sampler holds them.
    sinks = None if s_aux is None else grouped(s_aux.to(query.dtype).float())
    outputs = attention(
        module.key_source, grouped(query), key, value, scaling, sliding_window, softcap, sinks
    ).flatten(0, 1)
    if heads.evened:
        outputs = outputs[upload(heads.evened[1], query.device)]
    return outputs.transpose(0, 1)[None], None


KNOWN_ARGUMENTS = frozenset(inspect.getfullargspec(_hand_over).kwonlyargs)
AttentionInterface.register(IMPLEMENTATION, _hand_over)
