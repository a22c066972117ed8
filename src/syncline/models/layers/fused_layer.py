"""A sampler's pass through a layer of Llama's form, in ten kernels and with little Python between them."""

from functools import partial
from typing import Any

from torch import Tensor

from syncline import kernels
from syncline.models.layers.attention import Attention
from syncline.models.layers.linear import Linear
from syncline.models.layers.mlp import SwiGlu, swiglu
from syncline.models.layers.norm import norm
from syncline.models.layers.products import FEW_ROWS, product
from syncline.models.layers.rotary import rotate

_verdicts: dict[Any, bool] = {}  # whether a kernel for a whole layer agrees with the steps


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
        self._qkv, self._o_proj = block.q_proj.joined, block.o_proj
        self._mlp, self._original = mlp, layer.forward
        self._gate_up = layer.mlp.gate_proj.joined if isinstance(mlp, SwiGlu) else None
        self._whole = self._whole_kernel(layer, norms)

    def __call__(self, hidden: Tensor, **arguments: Any) -> Tensor:
        if not arguments["attention"].caches:
            return self._original(hidden, **arguments)
        tables, attention = arguments["position_embeddings"], arguments["attention"]
        if self._whole and hidden.shape[1] <= FEW_ROWS and hasattr(attention, "batch"):
            if (kernel := type(self._whole).__call__) not in _verdicts:
                # The keys that this writes are written over at once.
                noise = kernels.noise_like(hidden, 0)
                both = (
                    partial(run, noise.clone(), tables, attention) for run in (self._at_once, self._in_steps)
                )
                _verdicts[kernel] = kernels.agrees("The kernel for a whole layer", *both)
            if _verdicts[kernel]:
                return self._at_once(hidden, tables, attention)
        return self._in_steps(hidden, tables, attention)

    def _whole_kernel(self, layer: Any, norms: list[Any]) -> Any:
        """A CPU's, for a layer with no adapter, no experts and no sum over ranks."""
        weight, linears = self._qkv.weight, [each for each in layer.modules() if isinstance(each, Linear)]
        if not weight.is_cpu or kernels.run_on(weight.device) or self._gate_up is None:
            return None
        is_bare = all(type(each) is Linear and not each.summed_over for each in linears)
        has_biases = any(each.bias is not None for each in linears if each not in self._qkv.members)
        if has_biases or not is_bare or not (module := kernels.find("decoding", weight.device, weight.dtype)):
            return None
        first, second, *of_heads = (each.weight for each in norms)
        weights = [first, weight, self._qkv.bias, *(of_heads or [None, None]), self._o_proj.weight, second]
        weights += self._gate_up.weight, self._mlp.down_proj.weight
        heads = self._queries, self._kv, self._width
        return module.Layer(weights, heads, self._window, norms[0].eps, self._scale, self._share)

    def _at_once(self, hidden: Tensor, tables: tuple[Tensor, Tensor], attention: Any) -> Tensor:
        hidden = hidden.contiguous()
        self._whole(
            hidden, tables if self._rotates else None, attention.batch, attention.addresses[self._index]
        )
        return hidden

    def _in_steps(self, hidden: Tensor, tables: tuple[Tensor, Tensor], attention: Attention) -> Tensor:
        rows = hidden[0]
        self._add_attention(rows, tables, attention)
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
