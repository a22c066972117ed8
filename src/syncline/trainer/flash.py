"""Tree attention that builds no mask: FlashAttention's kernels for 16-bit training on a GPU, and ours on a CPU.

The tokens that an example adds to the tree are one sequence of queries, and its whole path is that
sequence's keys. The kernels line a causal mask up with the last key, which is the mask that the tree needs.
A cp rank has pieces of those sequences, each with the path up to its own end.
"""

from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from syncline import kernels
from syncline.models.layers.attention import attend_masked
from syncline.parallel.context import TokenSplit
from syncline.parallel.device import upload
from syncline.parallel.mesh import Axis

# In packing order, each example's path, and how many of its tokens are new.
Runs = Sequence[tuple[np.ndarray, int]]
GATHERED_TOKENS = 2**16  # at a time on a GPU, over all cp ranks. A longer path goes alone


class _Scoring(NamedTuple):
    scale: float
    window: int | None
    cap: float | None


def fits(query: Tensor, cap: float | None) -> bool:
    width = query.shape[-1]
    if query.is_cpu:
        has_kernel = hasattr(kernels.find("paged", query.device, query.dtype), "attend_to_paths")
    else:
        has_kernel = (
            query.is_cuda
            and query.itemsize == 2
            and cap is None
            and width % 8 == 0
            and width <= (256 if torch.cuda.get_device_capability(query.device) in ((8, 0), (9, 0)) else 128)
            and torch.cuda.get_device_capability(query.device) >= (8, 0)
            and torch.backends.cuda.is_flash_attention_available()
        )
    return has_kernel and _agrees(query.device, query.dtype, width)


@cache
def _agrees(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """With plain torch, forward and backward, on a sequence and a branch of it."""
    runs = [(np.arange(40), 40), (np.r_[:25, 40:60], 20)]
    mask = torch.full((60, 60), -torch.inf, device=device, dtype=dtype).triu(1)
    mask[40:, 25:40] = -torch.inf
    *inputs, grad = (
        kernels.noise_like(torch.empty((2, *group, 60, width), device=device, dtype=dtype), seed)
        for seed, group in enumerate([[3], [], [], [3]])
    )

    def results(attend: Any, *more: Any) -> tuple[Tensor, ...]:
        # A layer that will be recomputed must not count these tensors among those that it saves.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
            outputs = attend(*(each.requires_grad_() for each in inputs), *more)
            return outputs, *torch.autograd.grad(outputs, inputs, grad)

    return kernels.agrees(
        "The trainer's attention kernel",
        lambda: results(
            Paths(runs, TokenSplit(np.arange(60), 0, Axis()), device).attend, width**-0.5, None, None, None
        ),
        partial(results, attend_masked, mask, width**-0.5, None, None),
    )


class Paths:
    def __init__(self, runs: Runs, split: TokenSplit, device: torch.device) -> None:
        self._split, cp = split, split.cp.size
        self._kernels = _kernels_for(_pieces(runs, split.queries) if cp > 1 else runs, cp, device)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """As `Attention`."""
        inputs = (each.transpose(0, 1) for each in (query.flatten(0, 1), key, value))
        sinks = None if sinks is None else sinks.flatten()
        outputs = _Attend.apply(*inputs, sinks, self._kernels, self._split, _Scoring(scale, window, cap))
        return outputs.transpose(0, 1).unflatten(0, query.shape[:2])


def _pieces(runs: Runs, queries: np.ndarray) -> Runs:
    """The runs of just these tokens."""
    stops = np.array([path[-1] + 1 for path, _ in runs])
    run_of = stops.searchsorted(queries, side="right")
    lasts = np.flatnonzero(np.append((np.diff(queries) > 1) | (np.diff(run_of) > 0), True))
    pieces = zip(
        run_of[lasts], stops[run_of[lasts]] - 1 - queries[lasts], np.diff(lasts, prepend=-1), strict=True
    )
    return [(runs[run][0][: -left or None], int(new)) for run, left, new in pieces]


def _kernels_for(runs: Runs, cp: int, device: torch.device) -> "_OnCpu | _OnGpu":
    return _OnCpu(runs) if device.type == "cpu" else _OnGpu(runs, cp, device)


class _Attend(torch.autograd.Function):
    """On [tokens, heads, head_dim]. No copy of a path is kept for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        paths: Any,
        split: TokenSplit,
        scoring: _Scoring,
    ) -> Tensor:
        outputs, log_totals = paths.forward(query, *split.gather(key, value), scoring)
        if sinks is not None:
            # With these outputs and totals, [heads, tokens], the backward kernel gives the gradient with sinks.
            outputs = (outputs * (log_totals - sinks[:, None]).sigmoid().T[..., None]).to(outputs.dtype)
            log_totals = torch.logaddexp(log_totals, sinks[:, None])
        ctx.save_for_backward(query, key, value, sinks, outputs, log_totals)
        ctx.paths, ctx.split, ctx.scoring = paths, split, scoring
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, outputs, log_totals = ctx.saved_tensors
        query_grad, *grads = ctx.paths.backward(
            grad.contiguous(), query, *ctx.split.gather(key, value), outputs, log_totals, ctx.scoring
        )
        sinks_grad = None
        if sinks is not None:
            sinks_grad = -((sinks[:, None] - log_totals).exp() * (grad.float() * outputs).sum(2).T).sum(1)
        return query_grad, *ctx.split.scatter(*grads), sinks_grad, None, None, None


class _OnCpu:
    """A path is a sequence's pages, of one token each."""

    def __init__(self, runs: Runs) -> None:
        self._kernel, tile = kernels.load("cpu.paged"), 32
        lengths, counts = np.array([(len(path), new) for path, new in runs]).T
        ends, last_tokens = lengths.cumsum(), counts.cumsum()
        left = last_tokens.repeat(counts) - np.arange(last_tokens[-1])  # of each token's run, with itself
        firsts = np.flatnonzero((counts.repeat(counts) - left) % tile == 0)
        tiles = np.stack([firsts, np.minimum(left[firsts], tile)], 1).ravel()
        parts: list[Any] = [[], lengths.repeat(counts) - left, (ends - lengths).repeat(counts), tiles]
        parts.append(np.concatenate([path for path, _ in runs]))
        self._batch = kernels.PagedBatch._make(
            [*(upload(each, torch.device("cpu")) for each in parts), 1, tile]
        )

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scoring: _Scoring) -> tuple[Tensor, Tensor]:
        return self._kernel.attend_to_paths(self._batch, query, key, value, *scoring)

    def backward(self, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, scoring = arguments
        return self._kernel.paths_backward(self._batch, *tensors, *scoring)


class _OnGpu:
    """FlashAttention takes each sequence's keys in one run, so paths that share tokens are gathered, some at a time."""

    def __init__(self, runs: Runs, cp: int, device: torch.device) -> None:
        gathers, cuts, tokens = cp > 1 or any(new < len(path) for path, new in runs), [0], 0
        for index, (path, _) in enumerate(runs if gathers else ()):
            if tokens and tokens + len(path) > GATHERED_TOKENS // cp:
                cuts, tokens = [*cuts, index], 0
            tokens += len(path)
        cuts.append(len(runs))
        self._parts = [_Sequences(runs[first:stop], gathers, device) for first, stop in pairwise(cuts)]
        self._sizes = [part.tokens for part in self._parts]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scoring: _Scoring) -> tuple[Tensor, Tensor]:
        parts = zip(self._parts, query.split(self._sizes), strict=True)
        outputs, log_totals = zip(
            *(part.forward(own, key, value, scoring) for part, own in parts), strict=True
        )
        return _joined(outputs, 0), _joined(log_totals, 1)

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        outputs: Tensor,
        log_totals: Tensor,
        scoring: _Scoring,
    ) -> tuple[Tensor, ...]:
        if self._parts[0].keys is None:
            return self._parts[0].backward(grad, query, outputs, log_totals.T, key, value, scoring)
        sums, query_grads = [each.new_zeros(each.shape, dtype=torch.float32) for each in (key, value)], []
        by_token = (each.split(self._sizes) for each in (grad, query, outputs, log_totals.T))
        for part, *own in zip(self._parts, *by_token, strict=True):
            query_grad, *gathered = part.backward(*own, key, value, scoring)
            query_grads.append(query_grad)
            for total, each in zip(sums, gathered, strict=True):
                total.index_add_(0, part.keys, each.float())
        return _joined(query_grads, 0), *sums


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


class _Sequences:
    """One call of FlashAttention, on these runs' queries and all keys."""

    def __init__(self, runs: Runs, gathers: bool, device: torch.device) -> None:
        counts = np.array([(0, 0), *((new, len(path)) for path, new in runs)])
        # Told that every sequence has one query, the kernel takes a short cut that has no backward pass.
        longest = max(2, int(counts[:, 0].max())), int(counts[:, 1].max())
        dropout, is_causal = 0.0, True
        self._arguments = (*upload(counts.cumsum(0).T.copy(), device).int(), *longest, dropout, is_causal)
        self.tokens = int(counts[:, 0].sum())
        self.keys = upload(np.concatenate([path for path, _ in runs]), device) if gathers else None
        self._random_state: list[Tensor] = []  # unused without dropout, but asked for

    def forward(self, query: Tensor, key: Tensor, value: Tensor, scoring: _Scoring) -> tuple[Tensor, Tensor]:
        outputs, log_totals, *self._random_state, _ = torch.ops.aten._flash_attention_forward(
            query, self._gather(key), self._gather(value), *self._arguments, False, **self._options(scoring)
        )
        return outputs, log_totals

    def backward(
        self,
        grad: Tensor,
        query: Tensor,
        outputs: Tensor,
        log_totals: Tensor,
        key: Tensor,
        value: Tensor,
        scoring: _Scoring,
    ) -> tuple[Tensor, ...]:
        """`log_totals` are [tokens, heads]. The keys' and values' gradients are of the gathered ones."""
        inputs = grad, query, self._gather(key), self._gather(value), outputs, log_totals.T.contiguous()
        return torch.ops.aten._flash_attention_backward(
            *inputs, *self._arguments, *self._random_state, **self._options(scoring)
        )

    def _options(self, scoring: _Scoring) -> dict[str, Any]:
        if scoring.window is None:
            return {"scale": scoring.scale}
        return {"scale": scoring.scale, "window_size_left": scoring.window - 1, "window_size_right": 0}

    def _gather(self, tensor: Tensor) -> Tensor:
        return tensor if self.keys is None else tensor.index_select(0, self.keys)
