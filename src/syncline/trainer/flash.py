"""Tree attention through FlashAttention's kernels, for 16-bit training on a GPU.

The tokens that an example adds to the tree are one sequence of queries, and its whole path is that
sequence's keys. The kernels line a causal mask up with the last key, which is the mask that the tree needs.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncline.parallel.device import upload


def fits(query: Tensor, cap: float | None) -> bool:
    width = query.shape[-1]
    return (
        query.is_cuda
        and query.itemsize == 2
        and cap is None
        and width % 8 == 0
        and width <= (256 if torch.cuda.get_device_capability(query.device) in ((8, 0), (9, 0)) else 128)
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and torch.backends.cuda.is_flash_attention_available()
    )


class Paths:
    """`runs` has, in packing order, each example's path through the tree and how many of its tokens are new."""

    def __init__(self, runs: Sequence[tuple[np.ndarray, int]], device: torch.device) -> None:
        counts = np.array([(0, 0), *((new, len(path)) for path, new in runs)])
        self._query_ends, self._key_ends = upload(counts.cumsum(0).T.copy(), device).int()
        # Told that every sequence has one query, the kernel takes a short cut that has no backward pass.
        self._longest = max(2, int(counts[:, 0].max())), int(counts[:, 1].max())
        shares = bool((counts[:, 0] < counts[:, 1]).any())
        self.keys = upload(np.concatenate([path for path, _ in runs]), device) if shares else None

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Shapes as in `Attention`."""
        options: dict[str, Any] = {"scale": scale}
        if window is not None:
            options |= {"window_size_left": window - 1, "window_size_right": 0}
        inputs = (each.transpose(0, 1) for each in (query.flatten(0, 1), key, value))
        outputs = _Flash.apply(*inputs, None if sinks is None else sinks.flatten(), self, options)
        return outputs.transpose(0, 1).unflatten(0, query.shape[:2])

    def gather(self, tensor: Tensor) -> Tensor:
        return tensor if self.keys is None else tensor.index_select(0, self.keys)

    def scatter(self, grad: Tensor, like: Tensor) -> Tensor:
        if self.keys is None:
            return grad
        return (
            grad.new_zeros(like.shape, dtype=torch.float32)
            .index_add_(0, self.keys, grad.float())
            .to(grad.dtype)
        )

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self._query_ends, self._key_ends, *self._longest, 0.0, True  # no dropout; causal


class _Flash(torch.autograd.Function):
    """On [tokens, heads, head_dim]. The backward pass gathers the paths again, so no copy of a prompt is kept."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        paths: Paths,
        options: dict[str, Any],
    ) -> Tensor:
        outputs, log_totals, *random_state, _ = torch.ops.aten._flash_attention_forward(
            query, paths.gather(key), paths.gather(value), *paths.arguments, False, **options
        )
        if sinks is not None:
            # With these outputs and totals, [heads, tokens], the backward kernel gives the gradient with sinks.
            outputs = (outputs * (log_totals - sinks[:, None]).sigmoid().T[..., None]).to(outputs.dtype)
            log_totals = torch.logaddexp(log_totals, sinks[:, None])
        ctx.save_for_backward(query, key, value, sinks, outputs, log_totals, *random_state)
        ctx.paths, ctx.options = paths, options
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, sinks, outputs, log_totals, *random_state), paths = ctx.saved_tensors, ctx.paths
        query_grad, key_grad, value_grad = torch.ops.aten._flash_attention_backward(
            grad.contiguous(),
            query,
            paths.gather(key),
            paths.gather(value),
            outputs,
            log_totals,
            *paths.arguments,
            *random_state,
            **ctx.options,
        )
        sinks_grad = None
        if sinks is not None:
            sinks_grad = -((sinks[:, None] - log_totals).exp() * (grad.float() * outputs).sum(2).T).sum(1)
        return (
            query_grad,
            paths.scatter(key_grad, key),
            paths.scatter(value_grad, value),
            sinks_grad,
            None,
            None,
        )
