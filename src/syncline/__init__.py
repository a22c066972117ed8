"""Post-training for language models. The names in `__all__` are the whole public API.

Importing this package imports neither torch nor pydantic: reward processes start through it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from syncline.errors import InputError, RunError, SynclineError

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from os import PathLike

    from syncline.config.schema import Config
    from syncline.rewards.scorer import RewardEntry

__all__ = ["Config", "InputError", "RunError", "SynclineError", "train"]


def train(
    config: str | PathLike[str] | Mapping[str, Any] | Config,
    rewards: Sequence[RewardEntry] | RewardEntry | None = None,
    dataset: Iterable[Mapping[str, Any]] | None = None,
    *,
    tools: Sequence[Callable[..., Any] | str] | None = None,
    environment_factory: Callable[[], Any] | str | None = None,
) -> dict[str, Any]:
    """Trains as `syncline train` does, resuming if `output_dir` has a checkpoint.

    `rewards` takes the place of the config's, and may hold functions. `dataset` takes the place of
    data.train, and `tools` and `environment_factory` that of the same keys in `episodes`.
    Returns the latest value of each metric, or an empty dict if the run was already finished.
    """
    from syncline.config.load import load_config

    loaded = load_config(config)
    from syncline.recipes import commands

    entries: Any = loaded.rewards if rewards is None else rewards
    entries = entries if isinstance(entries, list | tuple) else [entries]
    return commands.train(loaded, entries, dataset, tools=tools, environment_factory=environment_factory)


def __getattr__(name: str) -> Any:
    if name == "Config":
        from syncline.config.schema import Config

        return Config
    raise AttributeError(f"module 'syncline' has no attribute {name!r}")
