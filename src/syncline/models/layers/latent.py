"""DeepSeek's latent attention, in which all heads' keys and values come from one short vector a token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from syncline.models.layers.attention import Attention
from syncline.models.layers.rotary import rotate_both
from syncline.parallel.tensor import HeadSplit


class LatentAttention(nn.Module):
    """Each tp rank makes the latents whole, and expands them for its own heads."""

    def __init__(self, original: Any, heads: HeadSplit) -> None:
        super().__init__()
        self.q_proj, self.q_a_proj = original.q_proj, original.q_a_proj
        self.q_a_layernorm, self.q_b_proj = original.q_a_layernorm, original.q_b_proj
        self.kv_a_proj_with_mqa, self.kv_a_layernorm = original.kv_a_proj_with_mqa, original.kv_a_layernorm
        self.kv_b_proj, self.o_proj = original.kv_b_proj, original.o_proj
        self.layer_idx, self.scale, self.count = original.layer_idx, original.scaling, len(heads.queries)
        self.rank, self.plain_width = original.kv_lora_rank, original.qk_nope_head_dim
        self.interleaves = original.config.rope_interleave

    def forward(
        self, hidden_states: Tensor, position_embeddings: Any, attention: Attention, **_: Any
    ) -> tuple[Tensor, None]:
        if self.q_proj is not None:
            query = self.q_proj(hidden_states)
        else:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states)))
        latent, key_turned = self.kv_a_proj_with_mqa(hidden_states).tensor_split([self.rank], 2)
        query, turned = (
            query.unflatten(2, (self.count, -1)).transpose(1, 2).tensor_split([self.plain_width], 3)
        )
        pair = [turned, key_turned[None]]
        if self.interleaves:  # neighbouring features turn together
            pair = [torch.cat([each[..., 0::2], each[..., 1::2]], 3) for each in pair]
        turned, key_turned = (each.squeeze(0) for each in rotate_both(pair[0], pair[1], *position_embeddings))
        attend = self._attend_to_latents if attention.caches else self._attend_expanded
        outputs = attend(attention, query.squeeze(0), turned, self.kv_a_layernorm(latent), key_turned)
        return self.o_proj(outputs.transpose(0, 1).flatten(1)[None]), None

    def _attend_expanded(
        self, attention: Attention, query: Tensor, turned: Tensor, latent: Tensor, key_turned: Tensor
    ) -> Tensor:
        """All tensors are [heads, tokens, width], with one head in the last two."""
        expanded = self.kv_b_proj(latent).squeeze(0).unflatten(1, (self.count, -1)).transpose(0, 1)
        key, value = expanded.tensor_split([self.plain_width], 2)
        inputs = (
            torch.cat([query, turned], 2),
            torch.cat([key, key_turned.expand(self.count, -1, -1)], 2),
            value,
        )
        # The fused kernels want one width for all three.
        width = max(each.shape[2] for each in inputs)
        query, key, padded = (F.pad(t, (0, width - t.shape[2])) if t.shape[2] < width else t for t in inputs)
        outputs = attention(self.layer_idx, query[:, None], key, padded, self.scale, None)
        return outputs.squeeze(1)[..., : value.shape[2]]

    def _attend_to_latents(
        self, attention: Attention, query: Tensor, turned: Tensor, latent: Tensor, key_turned: Tensor
    ) -> Tensor:
        """The expansion moves to the queries and the results, so the cache holds only the latents."""
        to_keys, to_values = (
            self.kv_b_proj.matrix().unflatten(0, (self.count, -1)).tensor_split([self.plain_width], 1)
        )
        query, key = torch.cat([query @ to_keys, turned], 2), torch.cat([latent, key_turned], 2)
        return (
            attention(self.layer_idx, query[None], key, None, self.scale, None)[0, ..., : self.rank]
            @ to_values.mT
        )
