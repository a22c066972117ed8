"""`train` and `eval`: each goes to the online or the offline recipe, as the algorithm needs."""

from collections.abc import Sequence
from typing import Any

from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.recipes import offline, online
from syncline.recipes.evaluate import evaluate as evaluate_samples
from syncline.recipes.inputs import Dataset
from syncline.rewards.scorer import RewardEntry


def train(config: Config, rewards: Sequence[RewardEntry], dataset: Dataset | None) -> dict[str, Any]:
    """Starts the run, or resumes it. Returns the latest value of each metric that this call logged."""
    if config.algorithm.is_online:
        return online.train(config, rewards, dataset)
    if rewards:
        raise InputError(f"rewards has no effect with algorithm.name={config.algorithm.name}. Remove it.")
    return offline.train(config, dataset)


def evaluate(config: Config, shown_samples: int | None) -> dict[str, float]:
    if config.algorithm.is_online:
        return evaluate_samples(config, config.rewards, 3 if shown_samples is None else shown_samples)
    if shown_samples:
        raise InputError(
            f"--show has no effect with {config.algorithm.name}, which samples nothing. Remove it."
        )
    return offline.evaluate(config)
