"""A user's loss for one sample, as a loss that the trainer can call."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from syncline.algorithms.own_samples import SampleBatch
from syncline.errors import InputError
from syncline.stopping import terminable_children


@dataclass(frozen=True)
class OwnLoss:
    function: Callable[..., Tensor]
    needs_entropy: bool

    @classmethod
    def of(cls, loss: Any) -> Self:
        try:
            signature = inspect.signature(loss.forward if isinstance(loss, torch.nn.Module) else loss)
        except (TypeError, ValueError):
            raise InputError(f"The loss is {loss!r:.60}. Give a function of (logprobs, sample).") from None
        return cls(loss, "entropies" in signature.parameters)

    def __call__(self, outputs: Tensor, batch: SampleBatch, entropies: Tensor | None = None) -> Tensor:
        # On the CPU, where the tensors that a sample carries are.
        lengths, firsts = batch.sample_counts.tolist(), np.flatnonzero(batch.opens_sample).tolist()
        columns: list[Sequence[Any]] = [outputs.cpu().split(lengths), [batch.samples[i] for i in firsts]]
        if entropies is not None:
            columns.append(entropies.cpu().split(lengths))
        total = outputs.new_zeros((), device="cpu")
        for _, run in groupby(range(len(firsts)), batch.bundles[firsts].__getitem__):
            indices = list(run)
            parts = [tuple(_copied(column[i]) for i in indices) for column in columns]
            # What it does to a sample is undone, or that would last only where the rank is the user's own process.
            with ExitStack() as undo:
                for sample in parts[1]:
                    undo.callback(setattr, sample, "__dict__", vars(sample))
                    sample.__dict__ = _copied(vars(sample))
                arguments = parts if batch.in_tuple[firsts[indices[0]]] else [part[0] for part in parts]
                total = total + self._call(*arguments).sum()
        return total.to(outputs.device)

    def _call(self, outputs: Any, item: Any, entropies: Any = None) -> Tensor:
        with terminable_children():
            loss = self.function(outputs, item, **({} if entropies is None else {"entropies": entropies}))
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise InputError(
                f"the loss gave {loss!r:.60}, which has no gradient. "
                "Return a tensor that is computed from its first argument."
            )
        return loss


def _copied(value: Any) -> Any:
    """Not `deepcopy`, which would visit every token, and refuses a tensor that has a history."""
    if type(value) is dict:
        return {key: _copied(each) for key, each in value.items()}
    if isinstance(value, Tensor):
        return value.clone()
    return value.copy() if isinstance(value, list | np.ndarray) else value
