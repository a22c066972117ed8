"""The second proof that the sampler holds the trainer's weights: the two give the same log-probs.

A checksum can't see a wrong list of shards or a stale copy of a weight, and this can.
"""

from collections.abc import Sequence

import numpy as np

from syncline.data.prompts import Prompts
from syncline.errors import RunError
from syncline.models.families import expert_layers
from syncline.runtime.model import Model
from syncline.samples import TokenSequence
from syncline.sampling import Request, Sampler, Sampling, generate, noise_key
from syncline.topology.topology import Setup

# Both are far above rounding. In bfloat16 single tokens are noisy, so only the mean says anything.
_FLOAT32_MAX = 5e-3
_BFLOAT16_MEAN = 0.25
_PROBE_PROMPTS, _PROBE_TOKENS = 4, 4


def logprob_gaps(
    sampler: Sequence[Sequence[float]], trainer: Sequence[Sequence[float]]
) -> tuple[float, float]:
    """The mean and the largest difference."""
    gaps = np.abs(
        [
            a - b
            for left, right in zip(sampler, trainer, strict=True)
            for a, b in zip(left, right, strict=True)
        ]
    )
    return (float(gaps.mean()), float(gaps.max())) if len(gaps) else (0.0, 0.0)


def require_agreement(
    sampler: Sequence[Sequence[float]], trainer: Sequence[Sequence[float]], setup: Setup
) -> None:
    """For log-probs from the same weights. With `sync.validate`, raises if rounding can't explain their gap."""
    mean, largest = logprob_gaps(sampler, trainer)
    # A near-tie in a router can send one token to another expert, so there too only the mean says anything.
    measured = mean if expert_layers(setup.spec.config) else largest
    # A cold temperature magnifies rounding in the logits.
    gap = (measured / _FLOAT32_MAX if setup.is_exact else mean / _BFLOAT16_MEAN) * min(
        1.0, setup.config.rollout.temperature
    )
    # NaN passes: it makes the gradient NaN too, and that step is then skipped with its own message.
    if setup.config.sync.validate_ and gap > 1:
        raise RunError(
            f"The sampler's log-probs differ from the trainer's by up to {largest:.3g} ({mean:.3g} on average) "
            "on the same weights, which is more than rounding. Run `syncline check` on this config, or set "
            "sync.validate=false to go on regardless."
        )


def probe(policy: Model, sampler: Sampler, setup: Setup, prompts: Prompts) -> None:
    """Has every replica sample a few tokens, and the trainer score them."""
    temperature = setup.config.rollout.temperature
    prompt = next(prompt for row in range(len(prompts)) if (prompt := prompts[row]) is not None)
    count = _PROBE_PROMPTS * setup.sampler.dp
    requests = [
        Request(
            prompt.token_ids,
            min(_PROBE_TOKENS, prompt.max_new_tokens),
            noise_key("probe", index),
            Sampling(temperature),
        )
        for index in range(count)
    ]
    completions = generate(sampler, requests)
    examples = [TokenSequence(prompt.token_ids, completion.token_ids) for completion in completions]
    require_agreement([c.logprobs for c in completions], policy.logprobs(examples, temperature), setup)
