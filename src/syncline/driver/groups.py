"""From prompts to groups of completions, for training and for evaluation alike."""

from collections.abc import Sequence
from typing import Any

from syncline.driver.roles import Sampler
from syncline.rollout.engine import Request
from syncline.rollout.sampling import Sampling, noise_key
from syncline.samples import Group, Prompt


def sample_groups(
    sampler: Sampler,
    tokenizer: Any,
    draws: Sequence[tuple[int, Prompt]],
    size: int,
    sampling: Sampling,
    stream: tuple[int | str, ...],
) -> list[Group]:
    """`size` completions for each (draw, prompt). Their noise follows from `stream`, the draw and their index."""
    requests = [
        Request(prompt.token_ids, prompt.max_new_tokens, noise_key(*stream, draw, index))
        for draw, prompt in draws
        for index in range(size)
    ]
    completions = sampler.generate(requests, sampling)
    for completion in completions:
        completion.text = tokenizer.decode(completion.token_ids, skip_special_tokens=True)
    return [
        Group(draw, prompt, completions[i * size : (i + 1) * size]) for i, (draw, prompt) in enumerate(draws)
    ]
