"""The clipped policy-gradient loss. It returns a sum; the trainer divides once, by the whole step's weight."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from syncline.algorithms.off_policy import Correction
from syncline.samples import Example


@dataclass(frozen=True)
class PolicyExample(Example):
    advantage: float
    weight: float = 1.0  # of each of its tokens
    old_logprobs: list[float] | None = None  # None: the weights haven't changed since the batch began
    ref_logprobs: list[float] | None = None
    sampler_logprobs: list[float] | None = None  # for the off-policy correction


def clipped_objective(log_ratio: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    """The loss per token, unreduced. All tensors are [tokens]."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def kl_estimate(logprobs: Tensor, ref_logprobs: Tensor, log_ratio: Tensor) -> Tensor:
    """Per token, the k3 estimate of KL(policy || reference). As in TRL it is weighted by the importance
    ratio, which makes its gradient that of the KL too."""
    gap = ref_logprobs - logprobs
    return (gap.exp() - gap - 1) * log_ratio.exp()


@dataclass(frozen=True)
class PolicyLoss:
    epsilon_low: float
    epsilon_high: float
    beta: float
    correction: Correction | None = None

    def __call__(self, logprobs: Tensor, examples: Sequence[PolicyExample]) -> Tensor:
        log_ratio = _log_ratio(logprobs, examples)
        advantages = _repeated(logprobs, examples, [example.advantage for example in examples])
        losses = clipped_objective(log_ratio, advantages, self.epsilon_low, self.epsilon_high)
        if self.correction:
            losses = losses * self.importance_weights((logprobs - log_ratio).detach(), examples)
        if self.beta:
            losses = losses + self.beta * kl_estimate(logprobs, _ref_logprobs(logprobs, examples), log_ratio)
        return (losses * _repeated(logprobs, examples, [example.weight for example in examples])).sum()

    def importance_weights(self, old_logprobs: Tensor, examples: Sequence[PolicyExample]) -> Tensor:
        assert self.correction is not None
        sampler = old_logprobs.new_tensor(
            [value for example in examples for value in example.sampler_logprobs or ()]
        )
        return self.correction.weights(
            old_logprobs - sampler, [len(example.completion_ids) for example in examples]
        )

    def token_sums(self, logprobs: Tensor, examples: Sequence[PolicyExample]) -> dict[str, float]:
        """Metrics, summed over tokens."""
        log_ratio = _log_ratio(logprobs, examples)
        advantages = _repeated(logprobs, examples, [example.advantage for example in examples])
        low = int(((log_ratio.exp() < 1 - self.epsilon_low) & (advantages < 0)).sum())
        high = int(((log_ratio.exp() > 1 + self.epsilon_high) & (advantages > 0)).sum())
        sums: dict[str, float] = {
            "clip_ratio/low_mean": low,
            "clip_ratio/high_mean": high,
            "clip_ratio/region_mean": low + high,
        }
        if self.beta:
            sums["kl"] = kl_estimate(logprobs, _ref_logprobs(logprobs, examples), log_ratio).sum().item()
        return sums


def token_weight(loss_type: str, length: int) -> float:
    return 1 / length if loss_type == "grpo" else 1.0


def step_weight(loss_type: str, tokens: int, samples: int, max_completion_length: int) -> int:
    """What a step's summed loss is divided by. `tokens` leaves out masked samples; `samples` counts all."""
    return {"dapo": max(1, tokens), "grpo": samples, "dr_grpo": samples * max_completion_length}[loss_type]


def _log_ratio(logprobs: Tensor, examples: Sequence[PolicyExample]) -> Tensor:
    if all(example.old_logprobs is None for example in examples):
        return logprobs - logprobs.detach()
    return logprobs - logprobs.new_tensor(
        [value for example in examples for value in example.old_logprobs or ()]
    )


def _ref_logprobs(like: Tensor, examples: Sequence[PolicyExample]) -> Tensor:
    return like.new_tensor([value for example in examples for value in example.ref_logprobs or ()])


def _repeated(like: Tensor, examples: Sequence[PolicyExample], values: Sequence[float]) -> Tensor:
    return like.new_tensor(
        [value for example, value in zip(examples, values, strict=True) for _ in example.completion_ids]
    )
