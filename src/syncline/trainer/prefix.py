"""A prefix that runs once for several micro-batches: what its pass leaves for theirs, and the gradients that come back.

The prefix goes forward before the first of them, and backward after the last. In between each reads its keys and
values, recurrent states and last hidden states, and adds to their gradients.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from syncline.models.decoder import Packed
from syncline.models.layers.delta_rule import DeltaInputs


class PrefixState:
    """Of one prefix on one pipeline stage."""

    def __init__(self) -> None:
        self.tensors: dict[Hashable, Tensor] = {}
        self.gradients: dict[Hashable, Tensor] = {}  # float32

    def writing(self, packed: Packed) -> Packed:
        """For the prefix's own pass."""
        writer = _Writer(self, packed)
        return replace(packed, attention=writer, recurrence=writer)

    def reading(self, packed: Packed) -> Packed:
        """For the pass of a `Tree` that leaves the prefix out."""
        reader = _Reader(self, packed)
        return replace(packed, attention=reader, recurrence=reader, with_prefix=reader.hidden)

    def keep_hidden(self, hidden: Tensor) -> Tensor:
        """The last stage's, for the head. Gives the tensor that the prefix's backward pass starts from."""
        return self.keep("hidden", hidden, hidden)

    def keep(self, name: Hashable, tensor: Tensor, carrier: Tensor) -> Tensor:
        """Gives `carrier` back. A backward pass through it also takes `tensor`'s summed gradient along."""
        # A layer may be recomputed, or reuse another's keys. And a view could keep a far larger tensor alive.
        if name not in self.tensors:
            is_view = tensor.untyped_storage().nbytes() > tensor.nbytes
            self.tensors[name] = tensor.detach().clone() if is_view else tensor.detach()
        return _Keep.apply(carrier, tensor, self, name)

    def take(self, name: Hashable, *like: Tensor) -> Tensor:
        """The kept tensor. It needs a gradient if any of the reader's own tensors `like` it does."""
        return _Take.apply(self, name, *like)


class _Writer:
    caches = False

    def __init__(self, state: PrefixState, packed: Packed) -> None:
        self._state, self._attention, self._recurrence = state, packed.attention, packed.recurrence

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, *args: Any, **more: Any
    ) -> Tensor:
        key = self._state.keep((layer, "key"), key, key)
        value = self._state.keep((layer, "value"), value, value)
        return self._attention(layer, query, key, value, *args, **more)

    def windows(self, layer: int, inputs: Tensor, width: int) -> tuple[Tensor, Tensor]:
        rows, windows = self._recurrence.windows(layer, inputs, width)
        return self._state.keep((layer, "tail"), rows[len(inputs) :], rows), windows

    def scan(self, layer: int, inputs: DeltaInputs) -> Tensor:
        recurrence: Any = self._recurrence
        outputs, last = recurrence.scan_from(inputs, None)
        return self._state.keep((layer, "state"), last, outputs)


class _Reader:
    caches = False

    def __init__(self, state: PrefixState, packed: Packed) -> None:
        self._state, self._attention = state, packed.attention
        self._recurrence: Any = packed.recurrence

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, *args: Any, **more: Any
    ) -> Tensor:
        key = torch.cat([self._state.take((layer, "key"), key), key], 1)
        value = torch.cat([self._state.take((layer, "value"), value), value], 1)
        return self._attention(layer, query, key, value, *args, **more)

    def windows(self, layer: int, inputs: Tensor, width: int) -> tuple[Tensor, Tensor]:
        return self._recurrence.windows_after(self._state.take((layer, "tail"), inputs), inputs)

    def scan(self, layer: int, inputs: DeltaInputs) -> Tensor:
        _query, *written = inputs  # a state doesn't depend on the queries
        return self._recurrence.scan_from(inputs, self._state.take((layer, "state"), *written))[0]

    def hidden(self, own: Tensor) -> Tensor:
        return torch.cat([self._state.take("hidden", own), own])


class _Keep(torch.autograd.Function):
    """Inside the layer, so that the gradient arrives while FSDP has its weights gathered."""

    @staticmethod
    def forward(ctx: Any, carrier: Tensor, tensor: Tensor, state: PrefixState, name: Hashable) -> Tensor:
        ctx.state, ctx.key = state, name
        return carrier

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        return grad, ctx.state.gradients.pop(ctx.key, None), None, None


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: PrefixState, name: Hashable, *like: Tensor) -> Tensor:
        ctx.state, ctx.key = state, name
        return state.tensors[name].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        gradients = ctx.state.gradients
        if ctx.key in gradients:
            gradients[ctx.key].add_(grad)
        else:
            gradients[ctx.key] = grad.to(torch.float32, copy=True)
        return (None,) * len(ctx.needs_input_grad)
