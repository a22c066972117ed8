"""A sampler's pass through a layer of Llama's form, in ten kernels and with little Python between them."""

from typing import Any

from torch import Tensor

from syncline.models.layers.attention import Attention
from syncline.models.layers.linear import Linear
from syncline.models.layers.mlp import SwiGlu, swiglu
from syncline.models.layers.norm import norm
from syncline.models.layers.products import product
from syncline.models.layers.rotary import rotate


class FusedLayer:
    """Stands in for the `forward` of transformers' `layer`. It overwrites the hidden states, and has no gradient, so
    it leaves a trainer's pass to the original."""

    def __init__(self, layer: Any, window: int | None) -> None:
        block, mlp = layer.self_attn, layer.mlp
        self._index, self._scale, self._width = block.layer_idx, block.scaling, block.head_dim
        self._window, self._rotates = (
            getattr(block, "sliding_window", window),
            getattr(block, "use_rope", True),
        )
        self._queries, self._kv = len(block.heads.queries), len(block.heads.kv)
        self._share = getattr(layer, "residual_multiplier", 1)
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [block.q_norm, block.k_norm] if hasattr(block, "q_norm") else []
        self._first_norm, self._second_norm, *self._head_norms = ((each.weight, each.eps) for each in norms)
        self._qkv, self._o_proj = block.q_proj.fused, block.o_proj
        self._mlp, self._original = mlp, layer.forward
        self._gate_up = mlp.gate_proj.fused if isinstance(mlp, SwiGlu) else None

    def __call__(self, hidden: Tensor, **arguments: Any) -> Tensor:
        if not arguments["attention"].caches:
            return self._original(hidden, **arguments)
        rows = hidden[0]
        self._add_attention(rows, arguments["position_embeddings"], arguments["attention"])
        normed = norm(rows, *self._second_norm)
        if self._gate_up is None:
            return hidden.add_(self._mlp(normed[None]), alpha=self._share)
        self._add(rows, self._mlp.down_proj, swiglu(*self._gate_up(normed).chunk(2, 1)))
        return hidden

    def _add_attention(self, hidden: Tensor, tables: tuple[Tensor, Tensor], attention: Attention) -> None:
        tokens, counts = hidden.shape[0], [self._queries, self._kv]
        heads = self._qkv(norm(hidden, *self._first_norm)).view(1, tokens, -1, self._width).transpose(1, 2)
        turned, value = heads.split_with_sizes([sum(counts), self._kv], 1)
        if self._head_norms:
            parts = zip(turned.transpose(1, 2).split_with_sizes(counts, 2), self._head_norms, strict=True)
            query, key = (rotate(norm(each, *own).transpose(1, 2), *tables, 1) for each, own in parts)
        else:
            query, key = (rotate(turned, *tables, 1) if self._rotates else turned).split_with_sizes(counts, 1)
        query = query.view(self._kv, -1, tokens, self._width)
        attended = attention(self._index, query, key[0], value[0], self._scale, self._window)
        self._add(hidden, self._o_proj, attended.permute(2, 0, 1, 3).reshape(tokens, -1))

    def _add(self, hidden: Tensor, last: Linear, inputs: Tensor) -> None:
        if type(last) is not Linear or last.summed_over is not None or last.bias is not None:
            hidden.add_(last(inputs), alpha=self._share)
        elif hidden.is_cuda:
            hidden.addmm_(inputs, last.weight.T, alpha=self._share)
        else:
            hidden.add_(product(inputs, last.weight), alpha=self._share)
