"""From offline examples to a packed batch and its loss: the algorithm's, or a user's in its place."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from syncline.algorithms.distill_loss import DistillLoss
from syncline.algorithms.dpo_loss import PairBatch, PairLoss
from syncline.algorithms.kto_loss import KtoLoss, LabelledBatch, estimate_kl
from syncline.algorithms.offline_losses import Forward, LikelihoodLoss, RankingBatch, RankingLoss
from syncline.algorithms.own_loss import OwnLoss
from syncline.algorithms.own_samples import Sample, as_earlier, pack_samples
from syncline.packed import PackedBatch
from syncline.pictures import as_images
from syncline.runtime.inputs import Inputs
from syncline.runtime.runtime import Runtime
from syncline.samples import OfflineExample, TokenSequence
from syncline.trainer.work import Loss


class Objective(NamedTuple):
    batch: PackedBatch
    loss: Loss
    divisor: float
    metrics: Callable[[np.ndarray], dict[str, float]]  # of the policy's outputs
    sources: list[str]  # of each sequence
    take: Callable[[np.ndarray], "Objective"]  # the same, for the sequences at these places


class _Answer(NamedTuple):
    """What a loss sees as one sample."""

    example: OfflineExample
    sequences: list[TokenSequence]
    is_chosen: bool = True


def prepare(
    runtime: Runtime, examples: Sequence[OfflineExample], own_loss: OwnLoss | None, forward: Forward
) -> Objective:
    """The examples are one step's, or all that are held out."""
    answers_of, bundle, build = OBJECTIVES[runtime.config.algorithm.name]
    answers = answers_of(examples)
    indices = np.arange(len(answers)).repeat([len(each.sequences) for each in answers])
    packed = PackedBatch.of(
        chain.from_iterable(each.sequences for each in answers), bundles=indices // bundle
    )
    packed.indices = indices
    has_reference = runtime.config.has_reference  # a user's loss may do without
    batch, loss = build(runtime.inputs, packed, answers, forward if has_reference else _zeros)

    own = None
    if own_loss is not None:
        samples = _samples(runtime, answers, batch, loss)
        items = samples if bundle == 1 else zip(samples[::2], samples[1::2], strict=True)
        own = pack_samples(items, runtime.inputs.spec.config.vocab_size, 1.0)

    def objective(batch: PackedBatch, own: PackedBatch | None) -> Objective:
        def metrics(outputs: np.ndarray) -> dict[str, float]:
            found = loss.metrics(outputs, batch).items()
            return {
                name: value
                for name, value in found
                if has_reference or not name.startswith(("rewards/", "kl"))
            }

        def take(chosen: np.ndarray) -> Objective:
            return objective(batch.take(chosen), own and own.take(chosen))

        sources = [answers[at].example.source for at in batch.indices]
        return Objective(own or batch, own_loss or loss, loss.divisor(batch), metrics, sources, take)

    return objective(batch, own)


def _zeros(batch: PackedBatch, model: str) -> np.ndarray:
    return np.zeros(len(batch.targets))


def _samples(runtime: Runtime, answers: Sequence[_Answer], batch: PackedBatch, loss: Any) -> list[Sample]:
    """As a user's loss gets them. docs/extending.md lists what they hold."""
    samples, config = [], runtime.config.algorithm
    for example, (*earlier, last), is_chosen in answers:
        columns = as_images(dict(example.row))
        sample = Sample(
            prompt=columns.pop("prompt", None) or "",
            columns=columns,
            source=example.source,
            prompt_ids=last.prompt_ids,
            completion_ids=last.completion_ids,
            sampled=last.scored,
            temperature=1.0,
            earlier=[*map(as_earlier, earlier)],
            pictures=last.pictures,
        )
        if isinstance(loss, RankingLoss):
            sample.data["margin"] = example.margin
        else:
            sample.completion = runtime.detokenizer.text(last.prompt_ids, last.completion_ids)
        if isinstance(loss, KtoLoss):
            sample.data |= {"label": is_chosen, "kl": loss.kl}
        samples.append(sample)
    if config.beta and isinstance(batch, PairBatch | LabelledBatch):
        parts = np.split(batch.ref_logprobs, batch.sample_counts.cumsum()[:-1])
        for sample, part in zip(samples, parts, strict=True):
            sample.data |= {"ref_logprobs": torch.tensor(part, dtype=torch.float32), "beta": config.beta}
    return samples


def _sequences(examples: Sequence[OfflineExample]) -> list[_Answer]:
    return [_Answer(each, [sequence]) for each in examples for sequence in each.sequences]


def _sides(examples: Sequence[OfflineExample]) -> list[_Answer]:
    return [_Answer(each, side, not at) for each in examples for at, side in enumerate(each.sides) if side]


def _unpaired(examples: Sequence[OfflineExample]) -> list[_Answer]:
    """Pairs' rejected sides come last, so that an answer's neighbour is of another row."""
    return sorted(_sides(examples), key=lambda each: not each.is_chosen and each.example.chosen_count > 0)


_Built = tuple[PackedBatch, Any]


def _sft(inputs: Inputs, packed: PackedBatch, answers: list[_Answer], forward: Forward) -> _Built:
    return packed, LikelihoodLoss()


def _distill(inputs: Inputs, packed: PackedBatch, answers: list[_Answer], forward: Forward) -> _Built:
    return packed, DistillLoss(inputs.config.algorithm.teacher_share)


def _dpo(inputs: Inputs, packed: PackedBatch, answers: list[_Answer], forward: Forward) -> _Built:
    loss = PairLoss(inputs.config.algorithm)
    return loss.prepare(PairBatch.against(forward(packed, "reference"), packed), forward), loss


def _kto(inputs: Inputs, packed: PackedBatch, answers: list[_Answer], forward: Forward) -> _Built:
    config, kl = inputs.config.algorithm, 0.0
    # A row alone, as a run's last may be, has no other prompt: its own log-ratio would pass for the KL.
    if config.loss_type == "kto" and any(each.example is not answers[0].example for each in answers):
        kl = estimate_kl([each.sequences[0] for each in answers], inputs.max_length, forward)
    reference, labels = forward(packed, "reference"), [answers[at].is_chosen for at in packed.indices]
    return LabelledBatch(**vars(packed), ref_logprobs=reference, labels=labels), KtoLoss(config, kl)


def _reward_model(inputs: Inputs, packed: PackedBatch, answers: list[_Answer], forward: Forward) -> _Built:
    loss = RankingLoss(inputs.config.algorithm.center_rewards_coefficient)
    return RankingBatch(**vars(packed), margins=[each.example.margin for each in answers]), loss


# How examples become samples, how many of those the loss needs together, and what gives the loss.
OBJECTIVES = {
    "sft": (_sequences, 1, _sft),
    "distill": (_sequences, 1, _distill),
    "dpo": (_sides, 2, _dpo),
    "kto": (_unpaired, 1, _kto),
    "reward_model": (_sides, 2, _reward_model),
}
