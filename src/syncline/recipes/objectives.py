"""What sets SFT, DPO and reward models apart: their rows, their loss and their metrics."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from torch import Tensor

from syncline.algorithms.offline_losses import PairExample, PairLoss, likelihood_loss, pair_sums
from syncline.cluster.group import WorkerGroup
from syncline.data.offline_examples import Demonstrations, OfflineExamples, Preferences, Rankings
from syncline.runtime.model import Model
from syncline.runtime.worker import Worker
from syncline.samples import OfflineExample, TokenSequence
from syncline.topology.topology import Setup
from syncline.trainer.work import Loss

_TIE = 1e-4  # at DPO's first step every margin is 0 but for rounding, which would pass for accuracy


@dataclass(frozen=True)
class Prepared:
    examples: Sequence[TokenSequence]
    weight: int  # what their summed loss is divided by


class Objective(ABC):
    reader: type[OfflineExamples]
    loss: Loss

    def __init__(self, workers: WorkerGroup[Worker], setup: Setup) -> None:
        self.policy = Model(workers, setup, "policy")

    @abstractmethod
    def prepare(self, lessons: Sequence[OfflineExample]) -> Prepared: ...

    @abstractmethod
    def metrics(self, outputs: Tensor, examples: Sequence[Any]) -> dict[str, float]:
        """From the model's outputs for the examples, end to end. The names are TRL's."""


class Sft(Objective):
    reader = Demonstrations
    loss = staticmethod(likelihood_loss)

    def prepare(self, lessons: Sequence[OfflineExample]) -> Prepared:
        examples = [example for lesson in lessons for example in lesson.examples]
        return Prepared(examples, sum(len(example.scored_ids) for example in examples))

    def metrics(self, outputs: Tensor, examples: Sequence[TokenSequence]) -> dict[str, float]:
        return {"scored_tokens": len(outputs)}


class Dpo(Objective):
    reader = Preferences
    loss: PairLoss

    def __init__(self, workers: WorkerGroup[Worker], setup: Setup) -> None:
        super().__init__(workers, setup)
        self.reference, self.loss = Model(workers, setup, "reference"), PairLoss(setup.config.algorithm.beta)

    def prepare(self, lessons: Sequence[OfflineExample]) -> Prepared:
        logprobs = self.reference.logprobs(_paired(lessons, repeat(0.0)), 1.0)
        return Prepared(_paired(lessons, [sum(values) for values in logprobs]), len(lessons))

    def metrics(self, outputs: Tensor, examples: Sequence[PairExample]) -> dict[str, float]:
        return preference_metrics(self.loss, outputs, examples)


class RewardModel(Objective):
    reader = Rankings
    loss = PairLoss(1.0)

    def prepare(self, lessons: Sequence[OfflineExample]) -> Prepared:
        margins = [margin for lesson in lessons for margin in (lesson.margin, 0.0)]
        return Prepared(_paired(lessons, margins), len(lessons))

    def metrics(self, outputs: Tensor, examples: Sequence[PairExample]) -> dict[str, float]:
        chosen, rejected = outputs.view(-1, 2).unbind(1)
        return {
            "accuracy": (chosen > rejected).double().mean().item(),
            "margin": (chosen - rejected).mean().item(),
            "min_reward": outputs.min().item(),
            "mean_reward": outputs.mean().item(),
            "max_reward": outputs.max().item(),
        }


OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft, "dpo": Dpo, "reward_model": RewardModel}


def preference_metrics(loss: PairLoss, outputs: Tensor, examples: Sequence[PairExample]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name, pairs in (
        ("rewards", loss.rewards(outputs, examples)),
        ("logps", pair_sums(outputs, examples)),
    ):
        chosen, rejected = pairs.unbind(1)
        figures = {
            "chosen": chosen,
            "rejected": rejected,
            "accuracies": chosen - rejected > _TIE,
            "margins": chosen - rejected,
        }
        metrics |= {f"{name}/{key}": values.double().mean().item() for key, values in figures.items()}
    return metrics


def _paired(lessons: Sequence[OfflineExample], baselines: Iterable[float]) -> list[PairExample]:
    """`baselines` has one for each example."""
    each = iter(baselines)
    return [
        PairExample(
            example.prompt_ids,
            example.completion_ids,
            next(each),
            opens_side=index in (0, lesson.chosen_count),
            scored=example.scored,
            bundle=bundle,
        )
        for bundle, lesson in enumerate(lessons)
        for index, example in enumerate(lesson.examples)
    ]
