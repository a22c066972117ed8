"""Blocks that carry something from token to token: short convolutions, and the gated DeltaNet."""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from syncline.models.layers.delta_rule import DeltaInputs
from syncline.models.layers.linear import SharedRows
from syncline.models.layers.norm import Norm
from syncline.parallel.device import upload
from syncline.parallel.tensor import HeadSplit


class Recurrence(Protocol):
    """Knows, for one forward pass, what comes before each of its tokens."""

    def windows(self, layer: int, inputs: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """For inputs [tokens, channels]: a tensor of rows, and an index [width, tokens] of each token's window in
        it, oldest first. Before a sequence's start the rows are zero."""

    def scan(self, layer: int, inputs: DeltaInputs) -> Tensor:
        """The gated delta rule's outputs, [tokens, heads, value width]."""


class Convolution(nn.Module):
    """This rank's channels of a causal, depthwise convolution."""

    def __init__(self, shape: tuple[int, ...], has_bias: bool, shared: SharedRows | None) -> None:
        super().__init__()
        self.weight, self.shared = nn.Parameter(torch.empty(shape, device="meta")), shared
        self.bias = nn.Parameter(torch.empty(shape[0], device="meta")) if has_bias else None

    def forward(self, inputs: Tensor, layer: int, recurrence: Recurrence) -> Tensor:
        def used(parameter: Tensor) -> Tensor:
            return (parameter if self.shared is None else self.shared.track(parameter)).to(inputs.dtype)

        taps = used(self.weight).squeeze(1).T.float().contiguous()
        outputs = _Convolve.apply(*recurrence.windows(layer, inputs, len(taps)), taps).to(inputs.dtype)
        return outputs if self.bias is None else outputs + used(self.bias)


class _Convolve(torch.autograd.Function):
    """In float32. Autograd would keep a copy of the rows for each tap."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, windows: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(rows, windows, taps)
        outputs = rows.index_select(0, windows[0]) * taps[0]
        for window, tap in zip(windows[1:], taps[1:], strict=True):
            outputs.addcmul_(rows.index_select(0, window), tap)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        rows, windows, taps = ctx.saved_tensors
        rows_grad, taps_grad = grad.new_zeros(rows.shape), None
        for window, tap in zip(windows, taps, strict=True):
            rows_grad.index_add_(0, window, grad * tap)
        if ctx.needs_input_grad[2]:
            taps_grad = torch.stack([(grad * rows.index_select(0, window)).sum(0) for window in windows])
        return rows_grad.to(rows.dtype), None, taps_grad


class ShortConvolution(nn.Module):
    """LFM2's: a convolution with a gate before it and one after."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.in_proj, self.conv, self.out_proj = original.in_proj, original.conv, original.out_proj
        self.layer_idx = original.layer_idx

    def forward(self, hidden_states: Tensor, recurrence: Recurrence, **_: Any) -> Tensor:
        before, after, inputs = self.in_proj(hidden_states.squeeze(0)).chunk(3, 1)
        return self.out_proj(after * self.conv(before * inputs, self.layer_idx, recurrence))[None]


class GatedDeltaNet(nn.Module):
    """This tp rank's value heads, and the key heads that serve them."""

    def __init__(self, original: Any, heads: HeadSplit) -> None:
        super().__init__()
        self.in_proj_qkv, self.in_proj_z = original.in_proj_qkv, original.in_proj_z
        self.in_proj_b, self.in_proj_a = original.in_proj_b, original.in_proj_a
        self.conv1d, self.A_log, self.dt_bias = original.conv1d, original.A_log, original.dt_bias
        self.norm, self.out_proj = Norm(original.norm, from_zero=False), original.out_proj
        self.layer_idx, self.activation = original.layer_idx, ACT2FN[original.activation]
        self.key_width, self.value_width = original.head_k_dim, original.head_v_dim
        self._key_heads = [head // heads.group_size - heads.kv.start for head in heads.queries]

    def forward(self, hidden_states: Tensor, recurrence: Recurrence, **_: Any) -> Tensor:
        hidden, count = hidden_states.squeeze(0), len(self._key_heads)
        mixed, gate = self.in_proj_qkv(hidden), self.in_proj_z(hidden)
        strength, step = self.in_proj_b(hidden).sigmoid(), self.in_proj_a(hidden)
        mixed = self.activation(self.conv1d(mixed, self.layer_idx, recurrence))
        both, value = mixed.tensor_split([-count * self.value_width], 1)
        both = both.unflatten(1, (2, -1, self.key_width))
        if both.shape[2] < count:
            both = both.index_select(2, upload(self._key_heads, both.device))
        # Rounded as a sampler holds them.
        rate, bias = (each.to(step.dtype).float() for each in (self.A_log, self.dt_bias))
        log_decay = -rate.exp() * F.softplus(step.float() + bias)
        query, key = both.unbind(1)
        inputs = DeltaInputs(query, key, value.unflatten(1, (count, -1)), log_decay, strength)
        outputs = self.norm(recurrence.scan(self.layer_idx, inputs))
        return self.out_proj(outputs.flatten(1) * F.silu(gate))[None]
