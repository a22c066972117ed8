"""A flow's samples, and its loss for one of them as a loss that the trainer can call."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from torch import Tensor

from syncline.errors import InputError
from syncline.samples import FinishReason, Messages, TokenSequence
from syncline.stopping import terminable_children


@dataclass(eq=False)
class Sample:
    """A scored completion. docs/extending.md describes each field."""

    prompt: str | Messages
    columns: dict[str, Any]
    prompt_ids: list[int]
    completion: str
    completion_ids: list[int]
    sampled: list[int] | None  # indices of the model's own tokens among a tool's; None: all
    finish_reason: FinishReason
    logprobs: Tensor  # the sampler's, of the model's own tokens
    reward: float | None
    scores: dict[str, float | None]
    advantage: Any = 0.0  # a number, or one for each token
    data: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class OwnExample(TokenSequence):
    sample: Sample
    in_tuple: bool


def own_examples(items: Sequence[Sample | tuple[Sample, ...]], vocab_size: int) -> list[OwnExample]:
    """The samples of a tuple share a bundle, so that one rank has them all at once."""
    examples = []
    for index, item in enumerate(items):
        in_tuple = isinstance(item, tuple)
        for sample in item if isinstance(item, tuple) else [item]:
            if not isinstance(sample, Sample):
                raise InputError(
                    f"flow: item {index} holds a {type(sample).__name__} where a Sample belongs. "
                    "Pass a flat list of samples, or of tuples of samples."
                )
            if fault := _token_fault(sample, vocab_size):
                raise InputError(f"flow: in item {index}, {fault}.")
            ids = sample.prompt_ids, sample.completion_ids
            examples.append(OwnExample(*ids, sample, in_tuple, scored=sample.sampled, bundle=index))
    return examples


def _token_fault(sample: Sample, vocab_size: int) -> str | None:
    """A model would read an id that it lacks as zeros, without a word."""
    for name in ("prompt_ids", "completion_ids"):
        token_ids = getattr(sample, name)
        if not _are_indices(token_ids, vocab_size) or not token_ids:
            return (
                f"{name} is {token_ids!r:.60}. Make it a list of one or more ints from 0 to {vocab_size - 1}"
            )
    length = len(sample.completion_ids)
    if sample.sampled is not None and not _are_indices(sample.sampled, length):
        return f"sampled is {sample.sampled!r:.60}. Make it None, or a list of ints from 0 to {length - 1}"
    return None


def _are_indices(values: Any, limit: int) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < limit for value in values)


@dataclass(frozen=True)
class OwnLoss:
    function: Callable[..., Tensor]

    @property
    def needs_entropy(self) -> bool:
        return "entropies" in inspect.signature(self.function).parameters

    def __call__(
        self, outputs: Tensor, examples: Sequence[OwnExample], entropies: Tensor | None = None
    ) -> Tensor:
        # On the CPU, where the tensors that a sample carries are.
        lengths = [len(example.scored_ids) for example in examples]
        columns: list[Sequence[Any]] = [outputs.cpu().split(lengths), [e.sample for e in examples]]
        if entropies is not None:
            columns.append(entropies.cpu().split(lengths))
        total = outputs.new_zeros((), device="cpu")
        for _, run in groupby(range(len(examples)), lambda index: examples[index].bundle):
            indices = list(run)
            arguments = [
                tuple(column[i] for i in indices) if examples[indices[0]].in_tuple else column[indices[0]]
                for column in columns
            ]
            total = total + self._call(*arguments).sum()
        return total.to(outputs.device)

    def _call(self, outputs: Any, item: Any, entropies: Any = None) -> Tensor:
        with terminable_children():
            loss = self.function(outputs, item, **({} if entropies is None else {"entropies": entropies}))
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            raise InputError(
                f"flow: the loss gave {loss!r:.60}, which has no gradient. "
                "Return a tensor that is computed from its first argument."
            )
        return loss
