"""From prompts to groups of completions, for training and for evaluation alike."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from syncline.config.schema import Config
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.episodes.runner import EpisodeRequest
from syncline.episodes.toolbox import Episodes, open_runner
from syncline.placeholders import Pictures, reached
from syncline.rewards.reasoning import open_reasoning
from syncline.samples import Completion, Group, Prompt
from syncline.sampling import Request, Sampler, Sampling, generate, noise_key

_MARK_TOKENS = 32  # enough for any reasoning mark, a character a token


def training_sampling(config: Config) -> Sampling:
    rollout = config.rollout
    return Sampling(rollout.temperature, rollout.top_k, rollout.top_p, rollout.stop)


def request_for(prompt: Prompt, coordinates: tuple[int | str, ...], sampling: Sampling) -> Request:
    """The sample's noise follows from its `coordinates` alone, and not from where or when it is sampled."""
    key = noise_key(*coordinates)
    return Request(prompt.token_ids, prompt.max_new_tokens, key, sampling, pictures=prompt.pictures)


def make_group(draw: int, prompt: Prompt, completions: list[Completion], detokenizer: Detokenizer) -> Group:
    if completions[0].episode:
        return _group_of_episodes(draw, prompt, completions, detokenizer)
    texts = detokenizer.texts(prompt.token_ids, [each.token_ids.tolist() for each in completions])
    ends_in_turn = isinstance(prompt.content, str) or prompt.continues
    mark = _open_mark(prompt.token_ids, detokenizer, ends_in_turn=ends_in_turn)
    for completion, text in zip(completions, texts, strict=True):
        completion.text, completion.last_turn = text, mark + text if mark else None
        if not ends_in_turn and detokenizer.has_parser:
            completion.message = detokenizer.message(prompt.token_ids, completion.token_ids.tolist())
    return Group(draw, prompt, completions)


def _group_of_episodes(
    draw: int, prompt: Prompt, episodes: list[Completion], detokenizer: Detokenizer
) -> Group:
    """If they all have one prompt, with the same pictures, it becomes the group's."""
    episodes = [replace(each, earlier=[*map(replace, each.earlier)]) for each in episodes]
    sequences = [sequence for each in episodes for sequence in each.sequences]
    for each in sequences:
        before = each.after(prompt)
        each.text = detokenizer.text(before, _shown_ids(each, each.shown(prompt), detokenizer))
        if each.last_turn is None and len(each.token_ids):
            each.last_turn = _last_turn(before, each, prompt.continues, detokenizer)
    pictures = reached(before, sequences[-1].shown(prompt))
    if all(
        each.after(prompt) == before and reached(before, each.shown(prompt)) == pictures for each in sequences
    ):
        for each in sequences:
            each.prompt_ids, each.pictures = (
                None,
                None if each.shown(prompt) == pictures else each.shown(prompt),
            )
        prompt = replace(prompt, token_ids=before, pictures=pictures)
    return Group(draw, prompt, episodes)


def _open_mark(before: list[int], detokenizer: Detokenizer, *, ends_in_turn: bool) -> str:
    text = detokenizer.text([], before if ends_in_turn else before[-_MARK_TOKENS:])
    return open_reasoning(text, ends_in_turn=ends_in_turn)


def _last_turn(prompt_ids: list[int], episode: Completion, continues: bool, detokenizer: Detokenizer) -> str:
    token_ids, sampled = episode.token_ids.tolist(), np.asarray(episode.sampled)
    *earlier, start = sampled[np.diff(sampled, prepend=-2) > 1].tolist()  # where each turn begins
    before = prompt_ids + token_ids[:start]
    mark = _open_mark(before, detokenizer, ends_in_turn=continues and not earlier)
    return mark + detokenizer.text(before, token_ids[start:])


def _shown_ids(episode: Completion, pictures: Pictures, detokenizer: Detokenizer) -> list[int]:
    """As in verl, an episode's text has the tools' results, and none of the template's special tokens."""
    token_ids, sampled = episode.token_ids, episode.sampled
    is_hidden = np.isin(token_ids, [*detokenizer.special_token_ids, *(each.token_id for each in pictures)])
    is_hidden[sampled] = np.isin(token_ids[sampled], [*detokenizer.end_token_ids])
    return token_ids[~is_hidden].tolist()


def sample_groups(
    sampler: Sampler,
    detokenizer: Detokenizer,
    draws: Sequence[tuple[int, Prompt]],
    size: int,
    sampling: Sampling,
    stream: tuple[int | str, ...],
    episodes: Episodes | None = None,
) -> list[Group]:
    """`size` completions for each (draw, prompt), or with `episodes` as many episodes."""
    samples = [(prompt, (*stream, draw, index), sampling) for draw, prompt in draws for index in range(size)]
    if episodes is None:
        completions = generate(sampler, [request_for(*each) for each in samples])
    else:
        with closing(open_runner(episodes, sampler, overlaps=False)) as runner:
            completions = generate(runner, [EpisodeRequest(*each) for each in samples])
    return [
        make_group(draw, prompt, completions[index * size : (index + 1) * size], detokenizer)
        for index, (draw, prompt) in enumerate(draws)
    ]
