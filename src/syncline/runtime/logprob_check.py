"""The second proof that the sampler holds the trainer's weights: the two give the same log-probs.

A checksum can't see a wrong list of shards or a stale copy of a weight, and this can.
"""

from collections.abc import Sequence

import numpy as np

from syncline.errors import RunError
from syncline.models.paths import routes_tokens
from syncline.packed import PackedBatch, joined
from syncline.runtime.model import Model
from syncline.samples import Prompt
from syncline.sampling import Request, Sampler, Sampling, generate, noise_key
from syncline.topology.topology import Topology

# Both are far above rounding. In bfloat16 single tokens are noisy, so only the mean says anything.
_FLOAT32_MAX = 5e-3
_BFLOAT16_MEAN = 0.25
_PROBE_PROMPTS, _PROBE_TOKENS = 4, 4


class LogprobCheck:
    """Does nothing without `sync.validate`."""

    def __init__(self, topology: Topology) -> None:
        sampler = topology.sampler
        self._is_on = sampler is not None and sampler.sync.validate_
        self._replicas = sampler.layout.dp if sampler else 0
        self._limit = _FLOAT32_MAX if topology.is_exact else _BFLOAT16_MEAN
        # A near-tie in a router can send one token to another expert, so there too only the mean says anything.
        self._by_mean = not topology.is_exact or routes_tokens(topology.spec)

    def require(self, gaps: np.ndarray, temperature: float) -> None:
        """`gaps` are between log-probs from the same weights. Raises if rounding can't explain them."""
        mean, largest = mean_and_largest(gaps)
        # A cold temperature magnifies rounding in the logits. NaN passes: it makes the gradient NaN too, and that
        # step is then skipped with its own message.
        if self._is_on and (mean if self._by_mean else largest) * min(1.0, temperature) > self._limit:
            raise RunError(
                f"The sampler's log-probs differ from the trainer's by up to {largest:.3g} ({mean:.3g} on average) "
                "on the same weights, which is more than rounding. Run `syncline check` on this config, or set "
                "sync.validate=false to go on regardless."
            )

    def probe(self, policy: Model, sampler: Sampler, prompts: Sequence[Prompt], temperature: float) -> None:
        """Has every replica sample a few tokens, and the trainer score them. It takes the first prompt that has
        pictures, as only those try the tower, or else the first."""
        if not self._is_on:
            return
        prompt = max(prompts, key=lambda each: bool(each.pictures))
        length, sampling = min(_PROBE_TOKENS, prompt.max_new_tokens), Sampling(temperature)
        keys = [noise_key("probe", index) for index in range(_PROBE_PROMPTS * self._replicas)]
        requests = [
            Request(prompt.token_ids, length, key, sampling, pictures=prompt.pictures) for key in keys
        ]
        completions = generate(sampler, requests)
        batch = PackedBatch.of(
            [(prompt.token_ids, each.token_ids, None, prompt.pictures) for each in completions], temperature
        )
        self.require(policy.forward(batch) - joined([each.logprobs for each in completions]), temperature)


def mean_and_largest(gaps: np.ndarray) -> tuple[float, float]:
    return (float(np.abs(gaps).mean()), float(np.abs(gaps).max())) if len(gaps) else (0.0, 0.0)
