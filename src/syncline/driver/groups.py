"""From prompts to groups of completions, for training and for evaluation alike."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from syncline.config.schema import Config
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.episodes.episode import EpisodeSettings
from syncline.episodes.runner import EpisodeRequest, EpisodeRunner
from syncline.rewards.reasoning import open_reasoning
from syncline.samples import Completion, Group, Prompt
from syncline.sampling import Request, Sampler, Sampling, generate, noise_key

_MARK_TOKENS = 32  # enough for any reasoning mark, a character a token


def training_sampling(config: Config) -> Sampling:
    rollout = config.rollout
    return Sampling(rollout.temperature, rollout.top_k, rollout.top_p, rollout.stop)


def request_for(prompt: Prompt, coordinates: tuple[int | str, ...], sampling: Sampling) -> Request:
    """The sample's noise follows from its `coordinates` alone, and not from where or when it is sampled."""
    return Request(prompt.token_ids, prompt.max_new_tokens, noise_key(*coordinates), sampling)


def make_group(draw: int, prompt: Prompt, completions: list[Completion], detokenizer: Detokenizer) -> Group:
    if completions[0].episode:
        prompt, completions = _split_off_prompt(prompt, completions)
    texts = detokenizer.texts(prompt.token_ids, [_shown_ids(each, detokenizer) for each in completions])
    for completion, text in zip(completions, texts, strict=True):
        completion.text = text
        if completion.sampled is not None:
            completion.last_turn = _last_turn(
                prompt, completion.token_ids.tolist(), completion.sampled, detokenizer
            )
    if not completions[0].episode:
        ends_in_turn = isinstance(prompt.content, str) or prompt.continues
        mark = _open_mark(prompt.token_ids, detokenizer, ends_in_turn=ends_in_turn)
        for completion in completions:
            completion.last_turn = mark + completion.text if mark else None
            if not ends_in_turn and detokenizer.has_parser:
                completion.message = detokenizer.message(prompt.token_ids, completion.token_ids.tolist())
    return Group(draw, prompt, completions)


def _open_mark(before: list[int], detokenizer: Detokenizer, *, ends_in_turn: bool) -> str:
    text = detokenizer.text([], before if ends_in_turn else before[-_MARK_TOKENS:])
    return open_reasoning(text, ends_in_turn=ends_in_turn)


def _last_turn(prompt: Prompt, token_ids: list[int], sampled: np.ndarray, detokenizer: Detokenizer) -> str:
    *earlier, start = sampled[np.diff(sampled, prepend=-2) > 1].tolist()  # where each turn begins
    before = prompt.token_ids + token_ids[:start]
    mark = _open_mark(before, detokenizer, ends_in_turn=prompt.continues and not earlier)
    return mark + detokenizer.text(before, token_ids[start : sampled[-1] + 1])


def _shown_ids(completion: Completion, detokenizer: Detokenizer) -> list[int]:
    """As in verl, an episode's text has the tools' results, and none of the template's special tokens."""
    token_ids, sampled = completion.token_ids, completion.sampled
    if sampled is None:
        return token_ids.tolist()
    is_hidden = np.isin(token_ids, [*detokenizer.special_token_ids])
    is_hidden[sampled] = np.isin(token_ids[sampled], [*detokenizer.end_token_ids])
    return token_ids[~is_hidden].tolist()


def _split_off_prompt(prompt: Prompt, episodes: list[Completion]) -> tuple[Prompt, list[Completion]]:
    """Where an environment gave a group's episodes different prompts, each keeps its own part, as unsampled."""
    sampled = [np.asarray(each.sampled) for each in episodes]
    size = min(indices[0] for indices in sampled)
    heads = np.stack([each.token_ids[:size] for each in episodes])
    size = np.flatnonzero((heads != heads[0]).any(0)).min(initial=size)
    completions = [
        replace(
            each,
            token_ids=each.token_ids[size:],
            logprobs=each.logprobs[size:],
            entropies=each.entropies[size:],
            versions=each.versions[size:],
            sampled=indices - size,
        )
        for each, indices in zip(episodes, sampled, strict=True)
    ]
    return replace(prompt, token_ids=heads[0, :size].tolist()), completions


def sample_groups(
    sampler: Sampler,
    detokenizer: Detokenizer,
    draws: Sequence[tuple[int, Prompt]],
    size: int,
    sampling: Sampling,
    stream: tuple[int | str, ...],
    episodes: EpisodeSettings | None = None,
) -> list[Group]:
    """`size` completions for each (draw, prompt), or with `episodes` as many episodes."""
    samples = [(prompt, (*stream, draw, index), sampling) for draw, prompt in draws for index in range(size)]
    if episodes is None:
        completions = generate(sampler, [request_for(*each) for each in samples])
    else:
        with closing(EpisodeRunner(episodes, sampler, overlaps=False)) as runner:
            completions = generate(runner, [EpisodeRequest(*each) for each in samples])
    return [
        make_group(draw, prompt, completions[index * size : (index + 1) * size], detokenizer)
        for index, (draw, prompt) in enumerate(draws)
    ]
