"""What is logged about groups of completions, under TRL's names."""

import math
import statistics
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from syncline.messages import text_of, with_image_parts
from syncline.samples import Completion, EpisodeRecord, Group, Messages, Prompt

UNFILTERED = "unfiltered/"


def bounded(value: float) -> float:
    """So that no sum or square of a file's figures can overflow."""
    return max(-1e100, min(value, 1e100))


def group_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """A figure that no completion has a value for is left out."""
    completions = [completion for group in groups for completion in group.completions]
    lengths = [sum(len(each.of_sampled(each.token_ids)) for each in c.sequences) for c in completions]
    sequences = [each for completion in completions for each in completion.sequences]
    metrics = _reward_metrics(groups)
    if episodes := [completion.episode for completion in completions if completion.episode]:
        metrics |= _episode_metrics(episodes) | {"episodes/mean_sequences": len(sequences) / len(episodes)}
    if entropies := [each.of_sampled(each.entropies) for each in sequences if len(each.entropies)]:
        metrics["entropy"] = float(np.concatenate(entropies).mean())
    return metrics | {
        "completions/mean_length": statistics.fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": statistics.fmean(c.finish_reason == "length" for c in completions),
    }


def unfiltered_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """Of a batch together with the groups that dynamic sampling dropped from it."""
    return {UNFILTERED + name: value for name, value in _reward_metrics(groups).items()}


def before_filter(record: Mapping[str, Any]) -> dict[str, Any]:
    """The line with those figures in place of the batch's own, which say little of how well the model does."""
    return {
        **record,
        **{k.removeprefix(UNFILTERED): v for k, v in record.items() if k.startswith(UNFILTERED)},
    }


def _reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    completions = [completion for group in groups for completion in group.completions]
    if not any(each.scores or each.reward is not None for each in completions):  # the run has no rewards
        return {}
    metrics = _mean_and_std([completion.reward for completion in completions], "reward", "reward_std")
    for name in dict.fromkeys(name for completion in completions for name in completion.scores):
        scores = [completion.scores.get(name) for completion in completions]
        metrics |= _mean_and_std(scores, f"rewards/{name}/mean", f"rewards/{name}/std")
    return metrics | {"frac_reward_zero_std": statistics.fmean([group.is_uniform for group in groups])}


def _episode_metrics(episodes: Sequence[EpisodeRecord]) -> dict[str, float]:
    calls = sum(episode.tool_calls for episode in episodes)
    turns = sum(episode.turns for episode in episodes)
    return {
        "tools/call_frequency": calls / len(episodes),
        "tools/failure_frequency": sum(episode.tool_failures for episode in episodes) / max(1, calls),
        "episodes/mean_turns": turns / len(episodes),
        "episodes/failed": sum(episode.fault is not None for episode in episodes),
    }


def _mean_and_std(values: Sequence[float | None], mean_name: str, std_name: str) -> dict[str, float]:
    known = [value for value in values if value is not None]
    if not known:
        return {}
    # Shifted, so that it is exactly 0 if all are equal.
    std = float(np.subtract(known, known[0]).std(ddof=1)) if len(known) > 1 else 0.0
    return {mean_name: statistics.fmean(known), std_name: std}


def pass_metrics(verdicts: Sequence[Sequence[float | None]]) -> dict[str, float]:
    """pass@k for k = 1, 2, 4, ... and a row's size, from each row's verdicts, and how many are missing."""
    size = len(verdicts[0])
    rows = [known for row in verdicts if (known := [each for each in row if each is not None])]
    ks = sorted({size, *(2**power for power in range(size.bit_length()))}) if rows else []
    passes = {f"pass@{k}": statistics.fmean(_best_of(min(k, len(row)), row) for row in rows) for k in ks}
    return passes | {"unscored": sum(each is None for row in verdicts for each in row)}


def _best_of(k: int, verdicts: list[float]) -> float:
    """The expected best of k of them. Where they are 0 or 1, that is `pass_at`."""
    return sum(
        (level - below) * pass_at(k, len(verdicts), sum(each >= level for each in verdicts))
        for below, level in pairwise(sorted({0.0, *verdicts}))
    )


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def prompt_text(prompt: Prompt) -> str:
    """Of a conversation, the last message."""
    content = prompt.content if isinstance(prompt.content, str) else prompt.content[-1].get("content")
    return text_of(content) if isinstance(content, list) else str(content)


def sample_records(step: int, group: Group, index: int, advantage: float) -> list[dict[str, Any]]:
    """One for each sequence of the group's completion at that index."""
    completion, number = group.completions[index], group.draw * len(group.completions) + index
    head = {
        "step": step,
        "source": group.source,
        "row": group.prompt.row,
        "group": group.draw,
        "episode": number,
    }
    tail: dict[str, Any] = {"reward": completion.reward, "scores": completion.scores, "advantage": advantage}
    if completion.episode and completion.episode.fault:
        tail["episode_error"] = completion.episode.fault
    records = [head | _sequence_fields(group.prompt, each) | tail for each in completion.sequences]
    extras = completion.extras.items()
    return [record | {key: value for key, value in extras if key not in record} for record in records]


def _sequence_fields(prompt: Prompt, sequence: Completion) -> dict[str, Any]:
    fields = {
        "prompt": prompt_text(prompt),
        "prompt_ids": sequence.after(prompt),
        "completion_ids": sequence.token_ids.tolist(),
        "completion": sequence.text,
        "finish_reason": sequence.finish_reason,
        "logprobs": sequence.logprobs.tolist(),
        "versions": sequence.versions.tolist(),
    }
    if pictures := sequence.shown(prompt):
        fields["pictures"] = [
            {"digest": each.picture.digest, "size": [*each.picture.size], "tokens": each.tokens}
            for each in pictures
        ]
    if sequence.episode and sequence.sampled is not None:
        fields["prompt_messages"] = _with_digests(sequence.episode.prompt)
        fields["messages"] = _with_digests(sequence.episode.messages)
        fields["tool_mask"] = np.bincount(sequence.sampled, minlength=len(sequence.token_ids)).tolist()
    return fields


def _with_digests(messages: Messages) -> Messages:
    return with_image_parts(messages, lambda part: part | {"image": part["image"].digest})
