"""What is logged about groups of completions, under TRL's names."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from syncline.samples import Completion, EpisodeRecord, Group, Prompt


def group_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """A figure that no completion has a value for is left out."""
    completions = [completion for group in groups for completion in group.completions]
    lengths = [len(completion.of_sampled(completion.token_ids)) for completion in completions]
    metrics = _mean_and_std([completion.reward for completion in completions], "reward", "reward_std")
    for name in dict.fromkeys(name for completion in completions for name in completion.scores):
        scores = [completion.scores.get(name) for completion in completions]
        metrics |= _mean_and_std(scores, f"rewards/{name}/mean", f"rewards/{name}/std")
    if episodes := [completion.episode for completion in completions if completion.episode]:
        metrics |= _episode_metrics(episodes)
    if entropies := [each.of_sampled(each.entropies) for each in completions if len(each.entropies)]:
        metrics["entropy"] = float(np.concatenate(entropies).mean())
    return metrics | {
        "frac_reward_zero_std": statistics.fmean([group.is_uniform for group in groups]),
        "completions/mean_length": statistics.fmean(lengths),
        "completions/min_length": min(lengths),
        "completions/max_length": max(lengths),
        "completions/clipped_ratio": statistics.fmean(c.finish_reason == "length" for c in completions),
    }


def _episode_metrics(episodes: Sequence[EpisodeRecord]) -> dict[str, float]:
    calls = sum(episode.tool_calls for episode in episodes)
    turns = sum(message["role"] == "assistant" for episode in episodes for message in episode.messages)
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
    return prompt.content if isinstance(prompt.content, str) else str(prompt.content[-1].get("content"))


def sample_record(step: int, group: Group, completion: Completion, advantage: float) -> dict[str, Any]:
    record = {
        "step": step,
        "row": group.prompt.row,
        "group": group.draw,
        "prompt": prompt_text(group.prompt),
        "prompt_ids": group.prompt.token_ids,
        "completion_ids": completion.token_ids.tolist(),
        "completion": completion.text,
        "finish_reason": completion.finish_reason,
        "logprobs": completion.logprobs.tolist(),
        "versions": completion.versions.tolist(),
        "reward": completion.reward,
        "advantage": advantage,
    }
    if completion.episode and completion.sampled is not None:
        record["messages"] = completion.episode.messages
        record["tool_mask"] = np.bincount(completion.sampled, minlength=len(completion.token_ids)).tolist()
    return record | {key: value for key, value in completion.extras.items() if key not in record}
