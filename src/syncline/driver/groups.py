"""From prompts to groups of completions, for training and for evaluation alike."""

from collections.abc import Sequence
from typing import Any

from syncline.config.schema import Config
from syncline.driver.sampler import Sampler
from syncline.rollout.engine import Request
from syncline.rollout.sampling import Sampling, noise_key
from syncline.samples import Completion, Group, Prompt


def training_sampling(config: Config) -> Sampling:
    rollout = config.rollout
    return Sampling(rollout.temperature, rollout.top_k, rollout.top_p, rollout.stop)


def request_for(prompt: Prompt, *coordinates: int | str) -> Request:
    """The sample's noise follows from its `coordinates` alone, and not from where or when it is sampled."""
    return Request(prompt.token_ids, prompt.max_new_tokens, noise_key(*coordinates))


def make_group(draw: int, prompt: Prompt, completions: list[Completion], tokenizer: Any) -> Group:
    for completion in completions:
        completion.text = tokenizer.decode(completion.token_ids, skip_special_tokens=True)
    return Group(draw, prompt, completions)


def sample_groups(
    sampler: Sampler,
    tokenizer: Any,
    draws: Sequence[tuple[int, Prompt]],
    size: int,
    sampling: Sampling,
    stream: tuple[int | str, ...],
) -> list[Group]:
    """`size` completions for each (draw, prompt), in one call."""
    requests = [request_for(prompt, *stream, draw, index) for draw, prompt in draws for index in range(size)]
    completions = sampler.generate(requests, sampling)
    return [
        make_group(draw, prompt, completions[index * size : (index + 1) * size], tokenizer)
        for index, (draw, prompt) in enumerate(draws)
    ]
