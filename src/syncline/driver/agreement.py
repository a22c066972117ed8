"""The second proof that the sampler holds the trainer's weights: the two give the same log-probs.

A checksum can't see a wrong list of shards or a stale copy of a weight, and this can.
"""

from collections.abc import Sequence

import numpy as np
import torch

from syncline.driver.roles import Model, Sampler
from syncline.driver.setup import Setup
from syncline.errors import RunError
from syncline.rollout.engine import Request
from syncline.rollout.sampling import Sampling, noise_key
from syncline.samples import Example, Prompt

# Both are far above rounding. In bfloat16 single tokens are noisy, so only the mean says anything.
_FLOAT32_MAX = 5e-3
_BFLOAT16_MEAN = 0.25
_PROBE_PROMPTS, _PROBE_TOKENS = 4, 4


def compare_logprobs(
    sampler: Sequence[Sequence[float]], trainer: Sequence[Sequence[float]], setup: Setup
) -> dict[str, float]:
    """Metrics of the difference. With `sync.validate`, raises if rounding can't explain it."""
    gaps = np.abs(
        [
            a - b
            for left, right in zip(sampler, trainer, strict=True)
            for a, b in zip(left, right, strict=True)
        ]
    )
    mean, largest = (float(gaps.mean()), float(gaps.max())) if len(gaps) else (0.0, 0.0)
    exact = setup.dtype == setup.sampler_dtype == torch.float32
    # A cold temperature magnifies rounding in the logits.
    gap = (largest / _FLOAT32_MAX if exact else mean / _BFLOAT16_MEAN) * min(
        1.0, setup.config.rollout.temperature
    )
    if setup.config.sync.validate_ and gap > 1:
        raise RunError(
            f"The sampler's log-probs differ from the trainer's by up to {largest:.3g} ({mean:.3g} on average) "
            "on the same weights, which is more than rounding. Run `syncline check` on this config, or set "
            "sync.validate=false to go on regardless."
        )
    return {"sampling/sampling_logp_difference/mean": mean, "sampling/sampling_logp_difference/max": largest}


def probe(policy: Model, sampler: Sampler, setup: Setup, prompt: Prompt) -> None:
    """Has every replica sample a few tokens, and the trainer score them."""
    temperature = setup.config.rollout.temperature
    count = _PROBE_PROMPTS * setup.sampler.dp
    requests = [
        Request(prompt.token_ids, min(_PROBE_TOKENS, prompt.max_new_tokens), noise_key("probe", index))
        for index in range(count)
    ]
    completions = sampler.generate(requests, Sampling(temperature))
    examples = [Example(prompt.token_ids, completion.token_ids) for completion in completions]
    compare_logprobs([c.logprobs for c in completions], policy.logprobs(examples, temperature), setup)
