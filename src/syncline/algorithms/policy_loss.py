"""The clipped policy-gradient loss. It returns a sum; the trainer divides once, by the whole step's weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from syncline.algorithms.off_policy import Correction
from syncline.samples import TokenSequence


@dataclass(frozen=True)
class PolicyExample(TokenSequence):
    """Its lists have an entry for each scored token."""

    advantage: float | list[float]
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
    # What is clipped: each token's ratio, their geometric mean (GSPO), or their product (RLOO).
    ratio: Literal["token", "sequence", "product"] = "token"
    entropy_weight: float = 0.0  # of each token's entropy in the sum

    @property
    def needs_entropy(self) -> bool:
        return bool(self.entropy_weight)

    def __call__(
        self, logprobs: Tensor, examples: Sequence[PolicyExample], entropies: Tensor | None = None
    ) -> Tensor:
        log_ratio = _log_ratio(logprobs, examples)
        losses = self._clipped(log_ratio, (logprobs - log_ratio).detach(), examples)
        if self.beta:
            losses = losses + self.beta * kl_estimate(logprobs, _ref_logprobs(logprobs, examples), log_ratio)
        total = (losses * per_token(logprobs, examples, [example.weight for example in examples])).sum()
        return total if entropies is None else total - self.entropy_weight * entropies.sum()

    def _clipped(self, log_ratio: Tensor, old_logprobs: Tensor, examples: Sequence[PolicyExample]) -> Tensor:
        weights: Tensor | float = self.importance_weights(old_logprobs, examples) if self.correction else 1.0
        if self.ratio == "product":
            # The tokens share one loss, so a token's weight can only act on its part of the gradient.
            log_ratio, weights = log_ratio.detach() + weights * (log_ratio - log_ratio.detach()), 1.0
        advantages = per_token(log_ratio, examples, [example.advantage for example in examples])
        pooled = self._pooled(log_ratio, examples)
        return clipped_objective(pooled, advantages, self.epsilon_low, self.epsilon_high) * weights

    def _pooled(self, log_ratio: Tensor, examples: Sequence[PolicyExample]) -> Tensor:
        """For each token, the log of the ratio that it is clipped by."""
        if self.ratio == "token" or not examples:
            return log_ratio
        pool = torch.sum if self.ratio == "product" else torch.mean
        return torch.cat([pool(part).expand(len(part)) for part in log_ratio.split(_lengths(examples))])

    def importance_weights(self, old_logprobs: Tensor, examples: Sequence[PolicyExample]) -> Tensor:
        assert self.correction is not None
        sampler = per_token(old_logprobs, examples, [example.sampler_logprobs for example in examples])
        return self.correction.weights(old_logprobs - sampler, _lengths(examples))

    def metrics(
        self, logprobs: Tensor, examples: Sequence[PolicyExample], tokens: int, samples: int
    ) -> dict[str, float]:
        """`tokens` and `samples` are the step's, with those that needed no forward pass."""
        log_ratio = _log_ratio(logprobs, examples)
        ratio = self._pooled(log_ratio, examples).exp()
        advantages = per_token(logprobs, examples, [example.advantage for example in examples])
        shares = per_token(
            logprobs,
            examples,
            [1 / (tokens if self.ratio == "token" else samples * length) for length in _lengths(examples)],
        )
        low = shares[(ratio < 1 - self.epsilon_low) & (advantages < 0)].sum().item()
        high = shares[(ratio > 1 + self.epsilon_high) & (advantages > 0)].sum().item()
        metrics = {
            "clip_ratio/low_mean": low,
            "clip_ratio/high_mean": high,
            "clip_ratio/region_mean": low + high,
        }
        if self.beta:
            total = kl_estimate(logprobs, _ref_logprobs(logprobs, examples), log_ratio).sum().item()
            metrics["kl"] = total / max(1, tokens)
        return metrics


def token_weight(loss_type: str, length: int) -> float:
    return 1 / length if loss_type == "grpo" else 1.0


def step_weight(loss_type: str, tokens: int, samples: int, max_completion_length: int) -> int:
    """What a step's summed loss is divided by. `tokens` leaves out masked samples; `samples` counts all."""
    return {"dapo": max(1, tokens), "grpo": samples, "dr_grpo": samples * max_completion_length}[loss_type]


def per_token(
    like: Tensor, examples: Sequence[TokenSequence], values: Sequence[float | list[float] | None]
) -> Tensor:
    """[tokens], from a list for each example, or from a number that all its tokens share."""
    flat: list[float | None] = []
    for value, length in zip(values, _lengths(examples), strict=True):
        flat += value if isinstance(value, list) else [value] * length
    return like.new_tensor(flat)


def _lengths(examples: Sequence[TokenSequence]) -> list[int]:
    return [len(example.scored_ids) for example in examples]


def _log_ratio(logprobs: Tensor, examples: Sequence[PolicyExample]) -> Tensor:
    if all(example.old_logprobs is None for example in examples):
        return logprobs - logprobs.detach()
    return logprobs - per_token(logprobs, examples, [example.old_logprobs for example in examples])


def _ref_logprobs(like: Tensor, examples: Sequence[PolicyExample]) -> Tensor:
    return per_token(like, examples, [example.ref_logprobs for example in examples])
