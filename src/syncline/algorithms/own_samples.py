"""The samples that a user's code sees: made from completions, checked, and packed for the trainer."""

import math
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncline.errors import InputError
from syncline.packed import PackedBatch
from syncline.pictures import PictureError, as_images
from syncline.placeholders import Pictures, Shown, reached
from syncline.samples import Completion, Drawn, FinishReason, Messages, Prompt, TokenSequence


@dataclass(eq=False, kw_only=True)
class Sample:
    """A prompt and a completion. docs/extending.md describes each field."""

    prompt: str | Messages = ""
    columns: dict[str, Any] = field(default_factory=dict)
    source: str = ""  # the name of its row's source, or held-out set
    prompt_ids: list[int]
    completion: str = ""
    completion_ids: list[int]
    sampled: list[int] | None = None  # indices of the model's own tokens among a tool's; None: all
    temperature: float | None = None  # None: rollout.temperature
    finish_reason: FinishReason = "stop"
    logprobs: Tensor | None = None  # the sampler's, of the model's own tokens
    reward: float | None = None
    scores: dict[str, float | None] = field(default_factory=dict)
    advantage: Any = 0.0  # a number, or one for each token
    data: dict[str, Any] = field(default_factory=dict)
    # An agent's other sequences, as (prompt_ids, completion_ids, sampled), and fourth any pictures. Their tokens count
    # as the sample's first.
    earlier: list[tuple[Any, ...]] = field(default_factory=list)
    replay: Drawn | None = field(default=None, repr=False)  # the sampler's kept tokens and experts
    pictures: Pictures = ()  # those whose placeholders are among its ids, in order


Item = Sample | tuple[Sample, ...]


def make_sample(prompt: Prompt, completion: Completion, temperature: float, architecture: str) -> Sample:
    """A copy, since the user may change it and a row's prompt is used again."""
    *earlier, (prompt_ids, completion_ids, sampled, pictures) = [
        TokenSequence(
            list(each.after(prompt)),
            each.token_ids.tolist(),
            None if each.sampled is None else each.sampled.tolist(),
            each.shown(prompt),
        )
        for each in completion.sequences
    ]
    return Sample(
        prompt=deepcopy(as_images(prompt.content)),
        columns=deepcopy(as_images(prompt.columns)),
        source=prompt.source,
        prompt_ids=prompt_ids,
        completion=completion.text,
        completion_ids=completion_ids,
        sampled=sampled,
        temperature=temperature,
        finish_reason=completion.finish_reason,
        logprobs=torch.tensor(completion.sampled_logprobs, dtype=torch.float32),
        reward=completion.reward,
        scores=dict(completion.scores),
        earlier=[*map(as_earlier, earlier)],
        pictures=pictures,
        replay=Drawn.of(architecture, prompt, completion),
    )


def model_inputs(sample: Sample) -> tuple[Any, ...]:
    """A copy of all that a model reads of a sample."""
    parts = [None if part is None else list(part) for each in _sequences(sample) for part in each]
    return *parts, sample.temperature, sample.replay


def as_earlier(sequence: TokenSequence) -> tuple[Any, ...]:
    return sequence[: 4 if sequence.pictures else 3]


def _sequences(sample: Sample) -> list[TokenSequence]:
    last = TokenSequence(sample.prompt_ids, sample.completion_ids, sample.sampled, sample.pictures)
    return [*(TokenSequence(*each) for each in sample.earlier), last]


@dataclass
class SampleBatch(PackedBatch):
    samples: list[Sample]  # of each sequence
    in_tuple: list[bool]


def pack_samples(
    items: Iterable[Item], vocab_size: int, temperature: float, architecture: str = ""
) -> SampleBatch:
    """The samples of a tuple share a bundle, so that one rank has them all at once. Only those that a model of this
    `architecture` drew are replayed."""
    if not isinstance(items, Iterable):
        raise InputError(f"Got one {type(items).__name__} where a list of samples belongs. Put it in a list.")
    sequences, samples, bundles, in_tuple, counts = [], [], [], [], []
    replays: list[Any] = []
    for index, item in enumerate(items):
        for sample in item if isinstance(item, tuple) else [item]:
            if not isinstance(sample, Sample):
                raise InputError(
                    f"Item {index} holds a {type(sample).__name__} where a Sample belongs. "
                    "Pass a flat list of samples, or of tuples of samples."
                )
            if fault := _fault(sample, vocab_size):
                raise InputError(f"In item {index}, {fault}.")
            # An agent that never called the model has no completion. A last token is only predicted, so any will do.
            own = [each._replace(completion_ids=each.completion_ids or [0]) for each in _sequences(sample)]
            sequences += own
            drawn = sample.replay
            replays += (
                drawn.replays(own) if drawn and drawn.architecture == architecture else [None] * len(own)
            )
            samples += [sample] * len(own)
            bundles += [index] * len(own)
            in_tuple += [isinstance(item, tuple)] * len(own)
            counts.append(len(own))
    # A greedy sample's log-probs are those at temperature 1.
    temperatures = [temperature if each.temperature is None else each.temperature or 1.0 for each in samples]
    batch = SampleBatch.of(sequences, temperatures, bundles, replays, samples=samples, in_tuple=in_tuple)
    batch.indices = np.arange(len(counts)).repeat(np.array(counts, np.int64))
    return batch


def _fault(sample: Sample, vocab_size: int) -> str | None:
    """A model would read an id that it lacks as zeros, without a word."""
    earlier, temperature = sample.earlier, sample.temperature
    if not isinstance(earlier, list) or not all(
        isinstance(s, tuple | list) and len(s) in (3, 4) for s in earlier
    ):
        return f"earlier is {earlier!r:.60}. Make it a list of (prompt_ids, completion_ids, sampled)"
    for prompt_ids, completion_ids, sampled, pictures in _sequences(sample):
        for name, ids in {"prompt_ids": prompt_ids, "completion_ids": completion_ids}.items():
            may_be_empty = name == "completion_ids" and isinstance(sampled, list)
            if not _are_indices(ids, vocab_size) or not (ids or may_be_empty):
                return f"{name} is {ids!r:.60}. Make it a list of one or more ints from 0 to {vocab_size - 1}"
        if sampled is not None and not _are_indices(sampled, length := len(completion_ids)):
            return f"sampled is {sampled!r:.60}. Make it None, or a list of ints from 0 to {length - 1}"
        if not isinstance(pictures, tuple | list) or not all(isinstance(each, Shown) for each in pictures):
            return f"pictures is {pictures!r:.60}. Take it from a sample that has them"
        try:
            reached(prompt_ids + completion_ids, pictures)
        except PictureError as error:
            return f"the sample {error}. Keep each picture's tokens whole"
    if temperature is not None and not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
        return f"temperature is {temperature!r:.60}. Make it None, or a number of 0 or more"
    if not isinstance(sample.replay, Drawn | None):
        return f"replay is {sample.replay!r:.60}. Leave it as it was sampled, or make it None"
    return None


def _are_indices(values: Any, limit: int) -> bool:
    are_ints = isinstance(values, list) and set(map(type, values)) <= {int}
    return are_ints and min(values, default=0) >= 0 and max(values, default=-1) < limit
