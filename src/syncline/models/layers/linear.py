"""Linear layers and embeddings that hold one rank's slice, and add weight gradients in place."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from syncline.models.layers.placement import Placement, replicated
from syncline.models.layers.products import add_product, gradient_of, input_gradient, product
from syncline.models.layers.rounding import rounded
from syncline.models.layers.token_rows import TokenRows, own_rows
from syncline.parallel.mesh import Axis
from syncline.parallel.tensor import leave_split
from syncline.shards.files import TOKEN_ROWS


@contextmanager
def float32_gradient(weight: Tensor) -> Iterator[Tensor]:
    """A stand-in for `weight` whose gradient is summed in float32, then added to the weight's own. FSDP
    gathers weights in the compute dtype, where a sum of many terms would lose the small ones."""
    if weight.dtype == torch.float32:
        yield weight
        return
    stand_in = weight.new_empty((), dtype=torch.float32).expand(weight.shape)
    yield stand_in
    if stand_in.grad is not None:
        gradient_of(weight).add_(stand_in.grad)


class WeightGradients:
    """Runs the weight-gradient half of a backward pass: at once, or later if `deferred` is a list."""

    def __init__(self) -> None:
        self.deferred: list[Callable[[], None]] | None = None

    def submit(self, task: Callable[[], None]) -> None:
        if self.deferred is None:
            task()
        else:
            self.deferred.append(task)


@dataclass(frozen=True)
class SharedRows:
    """The rows of a layer that other tp ranks hold too (KV heads), each rank with a part of their gradient."""

    tp: Axis
    total: int  # such rows over all ranks
    spans: Sequence[tuple[slice, slice]]  # (among this rank's rows, among the `total`)

    def sum_over_owners(self, grad: Tensor) -> None:
        """In place. Every tp rank must call this, whether or not it shares a row."""
        pooled = grad.new_zeros((self.total, *grad.shape[1:]))
        for here, there in self.spans:
            pooled[there] = grad[here]
        self.tp.all_reduce(pooled)
        for here, there in self.spans:
            grad[here] = pooled[there]

    def track(self, vector: Tensor) -> Tensor:
        """`vector` itself, whose gradient will be summed over the rows' owners."""
        return _SumOverOwners.apply(vector, self)


class Linear(nn.Module):
    """A slice of output rows, or with `summed_over` a slice of input columns."""

    def __init__(
        self,
        shape: tuple[int, ...],
        has_bias: bool,
        dtype: torch.dtype,
        gradients: WeightGradients,
        summed_over: Axis | None = None,
        shared: SharedRows | None = None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, device="meta"))
        self.bias = nn.Parameter(torch.empty(shape[0], device="meta")) if has_bias else None
        self.dtype, self.gradients, self.summed_over, self.shared = dtype, gradients, summed_over, shared
        self.joined: Any = None  # the `Joined` that it is one of

    def forward(self, inputs: Tensor) -> Tensor:
        # transformers' layers see one packed sequence: [1, tokens, width]. Indexing it would copy its gradient.
        is_batch = inputs.ndim == 3
        rows = (inputs.squeeze(0) if is_batch else inputs).to(self.dtype)
        outputs = (
            self.joined.outputs_of(self, rows) if self.joined and self.joined.runs else self._alone(rows)
        )
        return outputs[None] if is_batch else outputs

    def _alone(self, rows: Tensor) -> Tensor:
        outputs = self.multiply(rows)
        if self.summed_over is not None:
            outputs = leave_split(outputs, self.summed_over)
        if self.bias is not None:
            bias = self.bias if self.shared is None else self.shared.track(self.bias)
            outputs = outputs + bias.to(self.dtype)
        return outputs

    def matrix(self) -> Tensor:
        """What `multiply` multiplies by."""
        return self.weight.to(self.dtype)

    def multiply(self, rows: Tensor) -> Tensor:
        """This rank's part of the outputs, before any sum over ranks and any bias."""
        if torch.is_grad_enabled():
            return _Product.apply(rows, self.weight, self)
        return product(rows, rounded(self.weight, self.dtype))

    def adapt(self, outputs: Tensor, start: int, rows: Tensor) -> None:
        """Adds what an adapter makes of `rows` to this layer's `outputs`, which begin at column `start`."""

    def add_gradient(self, weight: Tensor, grad: Tensor, inputs: Tensor) -> None:
        if self.shared is None:
            add_product(weight, grad, inputs)
        else:
            # Summed here, before FSDP scatters it: the head sits at another offset on each of its owners.
            update = (grad.T @ inputs).to(weight.dtype)
            self.shared.sum_over_owners(update)
            gradient_of(weight).add_(update)


class Embedding(nn.Module):
    """This rank's rows of a table of token vectors. It serves as the head's weight too."""

    def __init__(
        self, vocab_size: int, width: int, padding_id: int | None, tp: Axis, cap: float | None = None
    ) -> None:
        super().__init__()
        self.cap = cap  # as a head, it soft-caps the logits at this
        self.vocab_size, self.vocabulary = vocab_size, tp.share(vocab_size)
        self.padding_id, self.tp = padding_id, tp
        self.weight = nn.Parameter(torch.empty((len(self.vocabulary), width), device="meta"))

    def train_rows(self, name: str, token_ids: Sequence[int], is_owner: bool = True) -> Placement:
        """Those tokens get rows that train while the table is frozen. `name` is the table's module's."""
        self.token_adapter = TokenRows(token_ids, self.weight.shape[1], self.vocabulary)
        place = replicated(name + TOKEN_ROWS, self.token_adapter.trainable_tokens_delta, self.tp, True)
        return place if is_owner else replace(place, owned=place.owned.along(0, range(0)))

    def forward(self, token_ids: Tensor) -> Tensor:
        rows, held = locate(token_ids, self.vocabulary)
        # As in torch's own embedding, looking up the padding token doesn't train it.
        trained = held if self.padding_id is None else held & (token_ids != self.padding_id)
        if (own := own_rows(self)) is None:
            return leave_split(_Lookup.apply(self.weight, rows, held, trained), self.tp)
        among_own, is_own = own.locate(token_ids)
        vectors = _Lookup.apply(own.weight, among_own, held & is_own, trained & is_own)
        return leave_split(vectors + self.weight[rows] * (held & ~is_own)[:, None], self.tp)


def locate(token_ids: Tensor, vocabulary: range) -> tuple[Tensor, Tensor]:
    """Each token's row in a slice of the vocabulary (some row, if it's outside), and whether it's inside."""
    offsets = token_ids - vocabulary.start
    rows = offsets.clamp(0, len(vocabulary) - 1)
    return rows, rows == offsets


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, layer: Linear) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        ctx.weight, ctx.layer = weight, layer
        return product(inputs, rounded(weight, inputs.dtype)).contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        (inputs,) = ctx.saved_tensors
        if inputs is not None:
            ctx.layer.gradients.submit(partial(ctx.layer.add_gradient, ctx.weight, grad, inputs))
        inputs_grad = (
            input_gradient(grad, rounded(ctx.weight, grad.dtype)) if ctx.needs_input_grad[0] else None
        )
        return inputs_grad, None, None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor, held: Tensor, trained: Tensor) -> Tensor:
        ctx.weight, ctx.rows, ctx.trained = weight, rows, trained
        return weight[rows] * held[:, None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None, None]:
        with float32_gradient(ctx.weight) as weight:
            gradient_of(weight).index_add_(0, ctx.rows, grad.float() * ctx.trained[:, None])
        return None, None, None, None


class _SumOverOwners(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bias: Tensor, shared: SharedRows) -> Tensor:
        ctx.shared = shared
        return bias

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad = grad.clone()
        ctx.shared.sum_over_owners(grad)
        return grad, None
