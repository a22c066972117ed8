"""The policy-gradient losses. Each returns a sum; the trainer divides once, by the whole step's weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from syncline.algorithms.entropy import TopEntropy
from syncline.algorithms.off_policy import Correction, pooled
from syncline.config.algorithm.common import PolicyLossType
from syncline.config.algorithm.policy import GrpoKeys
from syncline.config.schema import Config
from syncline.packed import PackedBatch, starts

_VESPO_LOG_BOUNDS = math.log(1e-8), 20.0
_MOST_LOG_RATIO = 60.0  # far past any clip or gate, whose slope of 0 times an infinite ratio would be NaN


@dataclass
class PolicyBatch(PackedBatch):
    advantages: np.ndarray
    sampler_logprobs: np.ndarray | None = None  # for the off-policy correction and mask
    old_logprobs: np.ndarray | None = None  # None: the weights haven't changed since the batch began
    ref_logprobs: np.ndarray | None = None
    # The targets of each one's whole episode, if its sequences may lie in several micro-batches.
    episode_lengths: np.ndarray | None = None
    entropy_mask: np.ndarray | None = None  # the targets that are among the step's `top_entropy`
    # Of the whole step, with the samples that have no gradient and so aren't here. Masked ones have no tokens.
    step_tokens: int = 1
    step_samples: int = 1
    top_entropy: TopEntropy | None = None
    adaptive_entropy_coef: float | None = None  # in place of the loss's own


class _Tokens(NamedTuple):
    """What an objective reads. The tensors are [tokens], as is the loss that it returns."""

    logprobs: Tensor
    log_ratio: Tensor  # to the old log-probs: the token's own, or its sample's
    advantages: Tensor
    weights: Tensor  # of the off-policy correction
    sample_counts: np.ndarray


def _clipped(tokens: _Tokens, loss: "PolicyLoss") -> Tensor:
    """PPO's. `delta` also bounds the ratio where the advantage is negative."""
    log_ratio, advantages = tokens.log_ratio, tokens.advantages
    is_unbounded = (advantages < 0) & (loss.keys.delta is None)
    ratio = torch.where(is_unbounded, log_ratio, log_ratio.clamp(max=_MOST_LOG_RATIO)).exp()
    clipped = ratio.clamp(1 - loss.epsilon_low, 1 + loss.epsilon_high)
    bounded = ratio.clamp(max=loss.keys.delta or math.inf)
    return -tokens.weights * torch.minimum(bounded * advantages, clipped * advantages)


def _cispo(tokens: _Tokens, loss: "PolicyLoss") -> Tensor:
    """The capped ratio is only a weight, so no token loses its gradient."""
    capped = tokens.log_ratio.detach().exp().clamp(max=loss.epsilon_high)
    return -tokens.weights * capped * tokens.advantages * tokens.logprobs


def _sapo(tokens: _Tokens, loss: "PolicyLoss") -> Tensor:
    """A smooth gate in place of the clip. Its slope is 1 at a ratio of 1."""
    keys = loss.keys
    temperature = torch.where(tokens.advantages > 0, keys.sapo_temperature_pos, keys.sapo_temperature_neg)
    gate = torch.sigmoid(temperature * tokens.log_ratio.clamp(max=_MOST_LOG_RATIO).expm1()) * 4 / temperature
    return -tokens.weights * gate * tokens.advantages


def _vespo(tokens: _Tokens, loss: "PolicyLoss") -> Tensor:
    return -_vespo_phi(tokens, loss.keys) * (tokens.weights > 0) * tokens.advantages * tokens.logprobs


def _vespo_phi(tokens: _Tokens, keys: GrpoKeys) -> Tensor:
    """w^k exp(lambda (1 - w)), where w is the product of a sample's ratios and of its weights that aren't 0."""
    terms = tokens.log_ratio.detach().clamp(-20, 20) + tokens.weights.log().clamp(*_VESPO_LOG_BOUNDS)
    log_w = pooled(terms * (tokens.weights > 0), tokens.sample_counts, torch.sum).clamp(*_VESPO_LOG_BOUNDS)
    k = torch.where(tokens.advantages >= 0, keys.vespo_k_pos, keys.vespo_k_neg)
    decay = torch.where(tokens.advantages >= 0, keys.vespo_lambda_pos, keys.vespo_lambda_neg).clamp(min=1e-4)
    return (k * log_w - decay * log_w.expm1()).exp()


class _LossType(NamedTuple):
    objective: Callable[[_Tokens, "PolicyLoss"], Tensor]
    # What the step's loss is the mean of: tokens' losses, samples' means or sums of them, or the losses of tokens
    # as if each sample were padded to the longest that it may be.
    mean_of: Literal["tokens", "sample_means", "sample_sums", "padded_tokens"]


LOSS_TYPES: dict[PolicyLossType, _LossType] = {
    "dapo": _LossType(_clipped, "tokens"),
    "bnpo": _LossType(_clipped, "tokens"),  # TRL's are those of a micro-batch
    "grpo": _LossType(_clipped, "sample_means"),
    "dr_grpo": _LossType(_clipped, "padded_tokens"),
    "luspo": _LossType(_clipped, "sample_sums"),
    "cispo": _LossType(_cispo, "tokens"),
    "sapo": _LossType(_sapo, "sample_means"),
    "vespo": _LossType(_vespo, "tokens"),
}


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
    loss_type: PolicyLossType = "dapo"
    entropy_coef: float = 0.0
    max_completion_length: int = 1
    keys: GrpoKeys = field(default_factory=GrpoKeys)  # for those that only some losses and masks read

    @classmethod
    def of(cls, config: Config, correction: Correction | None, **more: Any) -> Self:
        algorithm = config.algorithm
        return cls(
            algorithm.epsilon,
            algorithm.resolved_epsilon_high,
            correction=correction,
            entropy_coef=algorithm.entropy_coef,
            max_completion_length=config.rollout.max_completion_length,
            keys=algorithm,
            **more,
        )

    @property
    def needs_entropy(self) -> bool:
        return bool(self.entropy_coef) or self.keys.has_entropy_bonus

    @property
    def needs_sampler_logprobs(self) -> bool:
        return bool(self.correction or self.keys.off_policy_mask_threshold)

    @property
    def pools(self) -> bool:
        """Whether a token's loss depends on the rest of its sample, whose sequences must then be computed together."""
        is_weighted = self.loss_type == "vespo" or (self.correction and self.correction.per_sequence)
        return self.ratio != "token" or bool(is_weighted or self.keys.off_policy_mask_threshold)

    def divisor(self, batch: PolicyBatch) -> int:
        """What the step's summed loss is divided by."""
        mean_of = LOSS_TYPES[self.loss_type].mean_of
        if mean_of == "tokens":
            return max(1, batch.step_tokens)
        return batch.step_samples * (self.max_completion_length if mean_of == "padded_tokens" else 1)

    def token_mean(self, values: Tensor, batch: PolicyBatch, step_tokens: int | None = None) -> Tensor:
        """A term to add to the sum, which the `divisor` turns into the mean of `values` over the step's tokens."""
        return self.divisor(batch) / (step_tokens or batch.step_tokens) * values.sum()

    def __call__(self, logprobs: Tensor, batch: PolicyBatch, entropies: Tensor | None = None) -> Tensor:
        objective, mean_of = LOSS_TYPES[self.loss_type]
        old = logprobs.detach() if batch.old_logprobs is None else logprobs.new_tensor(batch.old_logprobs)
        losses = objective(self._tokens(logprobs, old, batch), self)
        if threshold := self.keys.off_policy_mask_threshold:
            gaps = logprobs.new_tensor(batch.sampler_logprobs) - logprobs.detach()
            is_far = pooled(gaps, batch.sample_counts, torch.mean) > threshold
            losses = losses.masked_fill(is_far & (logprobs.new_tensor(batch.advantages) < 0), 0.0)
        kept = 1.0 if batch.entropy_mask is None else logprobs.new_tensor(batch.entropy_mask)
        losses = losses * kept
        if self.beta:
            reference = logprobs.new_tensor(batch.ref_logprobs)
            log_ratio = logprobs - old if self.keys.use_bias_correction_kl else torch.zeros_like(old)
            losses = losses + self.beta * kl_estimate(logprobs, reference, log_ratio)
        if mean_of == "sample_means":
            own = batch.target_counts.repeat(batch.target_counts)
            lengths = own if batch.episode_lengths is None else batch.episode_lengths
            losses = losses * logprobs.new_tensor(1 / lengths)
        if entropies is None:
            return losses.sum()
        coef = self.entropy_coef if batch.adaptive_entropy_coef is None else batch.adaptive_entropy_coef
        kept_tokens = batch.top_entropy.tokens if batch.top_entropy else None
        return losses.sum() - coef * self.token_mean(entropies * kept, batch, kept_tokens)

    def _tokens(self, logprobs: Tensor, old_logprobs: Tensor, batch: PolicyBatch) -> _Tokens:
        log_ratio, weights, counts = logprobs - old_logprobs, torch.ones_like(logprobs), batch.sample_counts
        if self.correction:
            gaps = old_logprobs - logprobs.new_tensor(batch.sampler_logprobs)
            weights = self.correction.weights(gaps, counts)
        if self.ratio == "product":
            # The tokens share one loss, so a token's weight can only act on its part of the gradient.
            log_ratio = log_ratio.detach() + weights * (log_ratio - log_ratio.detach())
            weights = torch.ones_like(weights)
        if self.ratio != "token":
            log_ratio = pooled(log_ratio, counts, torch.sum if self.ratio == "product" else torch.mean)
        return _Tokens(logprobs, log_ratio, logprobs.new_tensor(batch.advantages), weights, counts)

    @np.errstate(all="ignore")
    def metrics(self, logprobs: np.ndarray, batch: PolicyBatch) -> dict[str, float]:
        """Of a whole step, from the log-probs that it computed. In numpy: torch's threads would spin afterwards."""
        old = logprobs if batch.old_logprobs is None else batch.old_logprobs
        log_ratio, firsts = logprobs - old, starts(batch.sample_counts)
        metrics = self._clip_metrics(log_ratio, batch)
        if self.loss_type == "vespo" and batch:
            phi = _vespo_phi(self._tokens(torch.tensor(logprobs), torch.tensor(old), batch), self.keys)
            metrics["vespo/phi_seq_mean"] = float(phi[firsts].mean())
        if threshold := self.keys.off_policy_mask_threshold:
            assert batch.sampler_logprobs is not None
            is_far = batch.sample_sums(batch.sampler_logprobs - logprobs) / batch.sample_counts > threshold
            masked = int((is_far & (batch.advantages[firsts] < 0)).sum())
            metrics["sampling/off_policy_masked_ratio"] = masked / batch.step_samples
        if batch.top_entropy:
            metrics["top_entropy"] = batch.top_entropy.mean
        if batch.ref_logprobs is not None:
            gap = batch.ref_logprobs - logprobs
            ratio = np.exp(log_ratio) if self.keys.use_bias_correction_kl else 1.0
            # Where the KL comes off the reward, it is the k1 estimate, from when the batch began.
            kl = (np.exp(gap) - gap - 1) * ratio if self.beta else -gap - log_ratio
            metrics["kl"] = float(kl.sum()) / max(1, batch.step_tokens)
        return metrics

    def _clip_metrics(self, log_ratio: np.ndarray, batch: PolicyBatch) -> dict[str, float]:
        """Shares of the step's tokens, or of its samples if each has one ratio."""
        counts, shares = batch.sample_counts, np.array(1 / max(1, batch.step_tokens))
        if self.ratio != "token":
            sums = batch.sample_sums(log_ratio)
            log_ratio = (sums if self.ratio == "product" else sums / counts).repeat(counts)
            shares = 1 / (batch.step_samples * counts.repeat(counts))
        ratio, is_better, is_worse = np.exp(log_ratio), batch.advantages > 0, batch.advantages < 0
        objective, clipped = LOSS_TYPES[self.loss_type].objective, {}
        if objective is _cispo:
            clipped["cispo_clip_ratio"] = is_better & (ratio > self.epsilon_high)
        elif objective is _clipped:
            clipped["clip_ratio/low_mean"] = low = is_worse & (ratio < 1 - self.epsilon_low)
            clipped["clip_ratio/high_mean"] = high = is_better & (ratio > 1 + self.epsilon_high)
            clipped["clip_ratio/region_mean"] = low | high
            if self.keys.delta:
                clipped["clip_ratio/delta_mean"] = is_worse & (ratio > self.keys.delta)
        return {name: float((shares * where).sum()) for name, where in clipped.items()}
