"""The clipped policy-gradient loss. It returns a sum; the trainer divides once, by the whole step's weight."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from syncline.algorithms.off_policy import Correction, pooled
from syncline.config.schema import Config
from syncline.packed import PackedBatch


@dataclass
class PolicyBatch(PackedBatch):
    advantages: np.ndarray
    sampler_logprobs: np.ndarray | None = None  # for the off-policy correction
    old_logprobs: np.ndarray | None = None  # None: the weights haven't changed since the batch began
    ref_logprobs: np.ndarray | None = None
    # The targets of each one's whole episode, if its sequences may lie in several micro-batches.
    episode_lengths: np.ndarray | None = None
    # Of the whole step, with the samples that have no gradient and so aren't here. Masked ones have no tokens.
    step_tokens: int = 1
    step_samples: int = 1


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
    beta: float = 0.0  # of the KL as a part of the loss
    correction: Correction | None = None
    # What is clipped: each token's ratio, their geometric mean (GSPO), or their product (RLOO).
    ratio: Literal["token", "sequence", "product"] = "token"
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    entropy_coef: float = 0.0
    max_completion_length: int = 1

    @classmethod
    def of(cls, config: Config, correction: Correction | None, **more: Any) -> Self:
        algorithm = config.algorithm
        return cls(
            algorithm.epsilon,
            algorithm.epsilon if algorithm.epsilon_high is None else algorithm.epsilon_high,
            correction=correction,
            entropy_coef=algorithm.entropy_coef,
            max_completion_length=config.rollout.max_completion_length,
            **more,
        )

    @property
    def needs_entropy(self) -> bool:
        return bool(self.entropy_coef)

    @property
    def pools(self) -> bool:
        """Whether a token's loss depends on the rest of its sample, whose sequences must then be computed together."""
        return self.ratio != "token" or bool(self.correction and self.correction.per_sequence)

    def divisor(self, batch: PolicyBatch) -> int:
        """What the step's summed loss is divided by."""
        if self.loss_type == "dapo":
            return max(1, batch.step_tokens)
        return batch.step_samples * (self.max_completion_length if self.loss_type == "dr_grpo" else 1)

    def __call__(self, logprobs: Tensor, batch: PolicyBatch, entropies: Tensor | None = None) -> Tensor:
        old = logprobs.detach() if batch.old_logprobs is None else logprobs.new_tensor(batch.old_logprobs)
        log_ratio = logprobs - old
        losses = self._clipped(log_ratio, (logprobs - log_ratio).detach(), batch)
        if self.beta:
            losses = losses + self.beta * kl_estimate(
                logprobs, logprobs.new_tensor(batch.ref_logprobs), log_ratio
            )
        if self.loss_type == "grpo":
            own = batch.target_counts.repeat(batch.target_counts)
            lengths = own if batch.episode_lengths is None else batch.episode_lengths
            losses = losses * logprobs.new_tensor(1 / lengths)
        if entropies is None:
            return losses.sum()
        # The bonus is a mean over tokens, whatever the rest is divided by.
        return losses.sum() - self.entropy_coef * self.divisor(batch) / batch.step_tokens * entropies.sum()

    def _clipped(self, log_ratio: Tensor, old_logprobs: Tensor, batch: PolicyBatch) -> Tensor:
        weights: Tensor | float = 1.0
        if self.correction:
            gaps = old_logprobs - log_ratio.new_tensor(batch.sampler_logprobs)
            weights = self.correction.weights(gaps, batch.sample_counts)
        if self.ratio == "product":
            # The tokens share one loss, so a token's weight can only act on its part of the gradient.
            log_ratio, weights = log_ratio.detach() + weights * (log_ratio - log_ratio.detach()), 1.0
        if self.ratio != "token":
            log_ratio = pooled(
                log_ratio, batch.sample_counts, torch.sum if self.ratio == "product" else torch.mean
            )
        advantages = log_ratio.new_tensor(batch.advantages)
        return clipped_objective(log_ratio, advantages, self.epsilon_low, self.epsilon_high) * weights

    @np.errstate(all="ignore")
    def metrics(self, logprobs: np.ndarray, batch: PolicyBatch) -> dict[str, float]:
        """Of a whole step, from the log-probs that it computed. In numpy: torch's threads would spin afterwards."""
        tokens, counts = max(1, batch.step_tokens), batch.sample_counts
        log_ratio = logprobs - (logprobs if batch.old_logprobs is None else batch.old_logprobs)
        clipped, shares = log_ratio, np.array(1 / tokens)
        if self.ratio != "token":
            clipped = (batch.sample_sums(log_ratio) / (1 if self.ratio == "product" else counts)).repeat(
                counts
            )
            shares = 1 / (batch.step_samples * counts.repeat(counts))
        ratio = np.exp(clipped)
        low = float((shares * ((ratio < 1 - self.epsilon_low) & (batch.advantages < 0))).sum())
        high = float((shares * ((ratio > 1 + self.epsilon_high) & (batch.advantages > 0))).sum())
        metrics = {
            "clip_ratio/low_mean": low,
            "clip_ratio/high_mean": high,
            "clip_ratio/region_mean": low + high,
        }
        if batch.ref_logprobs is not None:
            gap = batch.ref_logprobs - logprobs
            # Where the KL comes off the reward, it is the k1 estimate, from when the batch began.
            kl = (np.exp(gap) - gap - 1) * np.exp(log_ratio) if self.beta else -gap - log_ratio
            metrics["kl"] = float(kl.sum()) / tokens
        return metrics
