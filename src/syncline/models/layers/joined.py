"""Linear layers with one input (Q, K and V; gate and up), stored as one matrix and run as one product."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from syncline.models.layers.linear import Linear
from syncline.models.layers.products import add_product, input_gradient, product
from syncline.models.layers.rounding import rounded


class Joined:
    """All `members` have a bias, or none. They train as one only if that is wanted, and none has an adapter or rows
    that another rank holds too, and none is frozen while another trains."""

    def __init__(self, members: Sequence[Linear], device: torch.device, trains: bool) -> None:
        self.members, self._sizes = members, [len(member.weight) for member in members]
        self._trains = trains and all(type(each) is Linear and each.shared is None for each in members)
        self._trains &= len({each.weight.requires_grad for each in members}) == 1
        # One that trains among frozen ones keeps its master weight.
        dtype = reduce(torch.promote_types, (each.weight.dtype for each in members))
        self.weight = self._join("weight", device, dtype)
        self.bias = None if members[0].bias is None else self._join("bias", device, dtype)
        self._waiting: dict[Linear, Tensor] = {}
        for member in members:
            member.joined = self

    def _join(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(
            (sum(self._sizes), *getattr(self.members[0], name).shape[1:]), device=device, dtype=dtype
        )
        for member, rows in zip(self.members, whole.split(self._sizes), strict=True):
            setattr(member, name, nn.Parameter(rows, getattr(member, name).requires_grad))
        return whole

    @property
    def runs(self) -> bool:
        return self._trains or not torch.is_grad_enabled()

    def __call__(self, inputs: Tensor) -> Tensor:
        """All members' outputs, side by side."""
        if torch.is_grad_enabled():
            biases = [member.bias for member in self.members if member.bias is not None]
            return _JoinedProduct.apply(inputs, self, self.members[0].weight, *biases)
        outputs = self._multiply(inputs)
        for member, start in zip(self.members, accumulate(self._sizes, initial=0), strict=False):
            member.adapt(outputs, start, inputs)
        return outputs

    def outputs_of(self, member: Linear, inputs: Tensor) -> Tensor:
        """The first member's call computes for all, so members must be called in order."""
        if member is self.members[0]:
            *parts, last = self(inputs).split(self._sizes, dim=1)
            # Attention keeps its values for the backward pass, and a view would keep the others' memory too.
            parts.append(last.contiguous() if last.requires_grad else last)
            self._waiting.update(zip(self.members, parts, strict=True))
        return self._waiting.pop(member)

    def _multiply(self, inputs: Tensor) -> Tensor:
        weight, bias = (
            rounded(self.weight, inputs.dtype),
            None if self.bias is None else self.bias.to(inputs.dtype),
        )
        if inputs.is_cuda:
            return F.linear(inputs, weight, bias)
        return product(inputs, weight) if bias is None else product(inputs, weight).add_(bias)

    def _add_gradient(self, grad: Tensor, inputs: Tensor) -> None:
        """The members' gradients are views of one matrix, which lives only as long as they do."""
        whole, so_far = self.weight.detach(), self.members[0].weight.grad
        whole.grad = None if so_far is None else so_far._base
        add_product(whole, grad, inputs)
        if so_far is None and whole.grad is not None:
            for member, rows in zip(self.members, whole.grad.split(self._sizes), strict=True):
                member.weight.grad = rows


class _JoinedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, joined: Joined, first: Tensor, *biases: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if first.requires_grad else None)
        ctx.joined = joined
        return joined._multiply(inputs).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,), joined, wants_biases = ctx.saved_tensors, ctx.joined, ctx.needs_input_grad[3:]
        if inputs is not None:
            joined.members[0].gradients.submit(partial(joined._add_gradient, grad, inputs))
        inputs_grad = (
            input_gradient(grad, rounded(joined.weight, grad.dtype)) if ctx.needs_input_grad[0] else None
        )
        if not any(wants_biases):
            return inputs_grad, None, None, *(None for _ in wants_biases)
        return inputs_grad, None, None, *grad.sum(0, dtype=joined.weight.dtype).split(joined._sizes)
