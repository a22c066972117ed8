"""DPO's losses, under TRL's names. What one needs of a step's other pairs is worked out before the step is split."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from syncline.algorithms.offline_losses import Forward, sample_sums
from syncline.config.algorithm.preference import SORTING_LOSSES, PairKeys
from syncline.packed import PackedBatch, spans

_TIE = 1e-4  # at the first step every margin is 0 but for rounding, which would pass for accuracy
_MOST_EXPONENT = 80.0  # float32 holds its exponential


class Pairs(NamedTuple):
    """What a loss reads. All are float64 [pairs]."""

    chosen: Tensor  # the log-ratio of policy to reference, after `ld_alpha`
    rejected: Tensor
    margin: Tensor  # chosen less rejected, after the f-divergence
    token_margin: Tensor  # the same, with each side divided by its length
    chosen_logprob: Tensor
    # The rest are of the whole step, and have no gradient.
    weight: Tensor  # WPO's, or 1
    sft_scale: Tensor  # the weights' sum, over the chosen sides' tokens
    reference_shift: Tensor  # the reference's margin here, less its margin of the rank that the policy's has
    chosen_rival: Tensor  # the rejected log-ratio that has the same rank as this chosen one
    rejected_rival: Tensor  # and the other way round


def _smoothed(logits: Tensor, flipped: float) -> Tensor:
    return -(1 - flipped) * logsigmoid(logits) - flipped * logsigmoid(-logits)


def _robust(p: Pairs, c: PairKeys) -> Tensor:
    logits, flipped = c.beta * p.margin, c.label_smoothing
    return (flipped * logsigmoid(-logits) - (1 - flipped) * logsigmoid(logits)) / (1 - 2 * flipped)


def _udpo(p: Pairs, c: PairKeys) -> Tensor:
    logits, odds = c.beta * p.margin, c.label_smoothing / (1 - c.label_smoothing)
    floor = logsigmoid(-logits) + (math.log(odds) if odds else -math.inf)
    return -(1 + odds**0.5) / (1 - odds**0.5) * torch.logaddexp(logsigmoid(logits), floor)


def _exo_pair(p: Pairs, c: PairKeys) -> Tensor:
    right, wrong = logsigmoid(c.beta * p.margin), logsigmoid(-c.beta * p.margin)
    flipped = c.label_smoothing
    return right.exp() * (right - math.log1p(-flipped)) + wrong.exp() * (wrong - math.log(flipped))


def _nca_pair(p: Pairs, c: PairKeys) -> Tensor:
    chosen, rejected = c.beta * p.chosen, c.beta * p.rejected
    return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2


def _discopop(p: Pairs, c: PairKeys) -> Tensor:
    logits = c.beta * p.margin
    gate = logits / c.discopop_tau  # one exponential, since exp(-logits) overflows where its share is 0
    return (logsigmoid(gate) - logits).exp() - logsigmoid(logits) * sigmoid(-gate)


def _aot_unpaired(p: Pairs, c: PairKeys) -> Tensor:
    """A term's two sides may be on different ranks, so each gives its own gradient, and the chosen one the value."""
    of_chosen = _smoothed(c.beta * (p.chosen - p.chosen_rival), c.label_smoothing)
    of_rejected = _smoothed(c.beta * (p.rejected_rival - p.rejected), c.label_smoothing)
    return of_chosen + of_rejected - of_rejected.detach()


PAIR_LOSSES: dict[str, Callable[[Pairs, PairKeys], Tensor]] = {
    "sigmoid": lambda p, c: -logsigmoid(c.beta * p.margin),
    "sigmoid_norm": lambda p, c: -logsigmoid(c.beta * p.token_margin),
    "hinge": lambda p, c: (1 - c.beta * p.margin).relu(),
    "ipo": lambda p, c: (p.token_margin - 0.5 / c.beta).square(),
    "exo_pair": _exo_pair,
    "nca_pair": _nca_pair,
    "robust": _robust,
    "bco_pair": lambda p, c: -logsigmoid(c.beta * p.chosen) - logsigmoid(-c.beta * p.rejected),
    "sppo_hard": lambda p, c: (p.chosen - 0.5 / c.beta).square() + (p.rejected + 0.5 / c.beta).square(),
    "aot": lambda p, c: _smoothed(c.beta * (p.margin + p.reference_shift), c.label_smoothing),
    "aot_unpaired": _aot_unpaired,
    "apo_zero": lambda p, c: sigmoid(-c.beta * p.chosen) + sigmoid(c.beta * p.rejected),
    "apo_down": lambda p, c: sigmoid(c.beta * p.chosen) + sigmoid(-c.beta * p.margin),
    "discopop": _discopop,
    "udpo": _udpo,
    "sft": lambda p, c: -p.chosen_logprob * p.sft_scale,
}


def _alpha_divergence(log_ratios: Tensor, alpha: float) -> Tensor:
    power = alpha - 1
    return (power * log_ratios).clamp(max=_MOST_EXPONENT).expm1() / power if power else log_ratios


# Each is the derivative of its f, at the ratio.
F_DIVERGENCES: dict[str, Callable[[Tensor, PairKeys], Tensor]] = {
    "reverse_kl": lambda log_ratios, c: log_ratios,
    "forward_kl": lambda log_ratios, c: _alpha_divergence(log_ratios, 0.0),
    "js_divergence": lambda log_ratios, c: math.log(2) + logsigmoid(log_ratios),
    "alpha_divergence": lambda log_ratios, c: _alpha_divergence(log_ratios, c.f_alpha_divergence_coef),
}


@dataclass
class PairBatch(PackedBatch):
    """Each bundle is a pair of samples: the chosen side, then the rejected one."""

    ref_logprobs: np.ndarray
    of_step: list[list[float]]  # for the sequence's pair, the fields of `Pairs` that `PairLoss.prepare` gives

    @classmethod
    def against(cls, ref_logprobs: np.ndarray, packed: PackedBatch) -> Self:
        return cls(**vars(packed), ref_logprobs=ref_logprobs, of_step=[[]] * len(packed))


@dataclass(frozen=True)
class PairLoss:
    config: PairKeys
    needs_entropy = False

    def prepare(self, batch: PairBatch, forward: Forward) -> PairBatch:
        """Takes all the pairs of one optimizer step. To sort them costs a pass of the policy, and to weigh them two."""
        if not batch:
            return batch
        lengths = batch.sample_counts.reshape(-1, 2)
        weights, ranked = np.ones(len(lengths)), np.zeros((3, len(lengths)))
        if self.config.use_weighting:
            # At half the temperature, a log-prob is twice as large, less the log of the sum of squared probabilities.
            sharp = forward(replace(batch, temperatures=batch.temperatures / 2), "policy")
            aligned = batch.sample_sums(sharp - forward(batch, "policy")).reshape(-1, 2)
            weights = np.exp((aligned / lengths).sum(1))
        if not set(self.config.loss_types).isdisjoint(SORTING_LOSSES):
            policy, reference = self._logprobs(torch.from_numpy(forward(batch, "policy")), batch)
            ranked = _by_rank(policy.numpy(), reference.numpy())
        sft_scales = np.full(len(lengths), weights.sum() / lengths[:, 0].sum())
        by_pair = np.stack([weights, sft_scales, *ranked], 1)
        return replace(batch, of_step=by_pair[(batch.opens_sample.cumsum() - 1) // 2].tolist())

    def __call__(self, logprobs: Tensor, batch: PairBatch, entropies: Tensor | None = None) -> Tensor:
        config, pairs = self.config, self._pairs(logprobs, batch)
        names = config.loss_types
        terms = [
            weight * PAIR_LOSSES[name](pairs, config) * (1 if name == "sft" else pairs.weight)
            for name, weight in zip(names, config.loss_weights or [1.0] * len(names), strict=True)
        ]
        return torch.stack(terms).sum()

    def divisor(self, batch: PairBatch) -> int:
        return max(1, len(batch.sample_indices) // 2)

    def metrics(self, logprobs: np.ndarray, batch: PairBatch) -> dict[str, float]:
        policy, reference = self._logprobs(torch.from_numpy(logprobs), batch)
        metrics: dict[str, float] = {}
        for name, sides in {"rewards": self.config.beta * (policy - reference), "logps": policy}.items():
            chosen, rejected = sides.unbind(1)
            margins = chosen - rejected
            figures = {
                "chosen": chosen,
                "rejected": rejected,
                "accuracies": margins > _TIE,
                "margins": margins,
            }
            metrics |= {f"{name}/{key}": values.double().mean().item() for key, values in figures.items()}
        return metrics

    def _pairs(self, logprobs: Tensor, batch: PairBatch) -> Pairs:
        policy, reference = self._logprobs(logprobs, batch)
        log_ratios = policy - reference
        scores = F_DIVERGENCES[self.config.f_divergence_type](log_ratios, self.config)
        by_token = scores / scores.new_tensor(batch.sample_counts).view(-1, 2).clamp(min=1)
        of_step = scores.new_tensor([batch.of_step[at] for at in np.flatnonzero(batch.opens_sample)[::2]])
        margin, token_margin = (sides[:, 0] - sides[:, 1] for sides in (scores, by_token))
        chosen, rejected = log_ratios.unbind(1)
        return Pairs(chosen, rejected, margin, token_margin, sample_sums(logprobs, batch)[::2], *of_step.T)

    def _logprobs(self, logprobs: Tensor, batch: PairBatch) -> tuple[Tensor, Tensor]:
        """Each side's sum, by the policy and by the reference: both [pairs, 2]."""
        policy = logprobs.double()
        reference = policy.new_tensor(batch.ref_logprobs)
        if self.config.ld_alpha is not None:
            lengths = batch.sample_counts
            shorter = lengths.reshape(-1, 2).min(1).repeat(2)
            is_shared = spans(np.zeros_like(lengths), lengths) < shorter.repeat(lengths)
            weights = policy.new_tensor(np.where(is_shared, 1.0, self.config.ld_alpha))
            policy, reference = policy * weights, reference * weights
        return sample_sums(policy, batch).view(-1, 2), sample_sums(reference, batch).view(-1, 2)


def _by_rank(policy: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """[pairs, 2] -> [3, pairs]: the last fields of `Pairs`."""

    def of_same_rank(values: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.sort(others)[values.argsort(kind="stable").argsort()]

    chosen, rejected = (policy - reference).T
    margins, ref_margins = (sides[:, 0] - sides[:, 1] for sides in (policy, reference))
    shifts = ref_margins - of_same_rank(margins, ref_margins)
    return np.stack([shifts, of_same_rank(chosen, rejected), of_same_rank(rejected, chosen)])
