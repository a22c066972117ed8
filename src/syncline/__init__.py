"""Post-training for language models. The names in `__all__` are the whole public API.

Importing this package imports neither torch nor pydantic: reward processes start through it.
"""

from __future__ import annotations

import time
from importlib import import_module
from typing import TYPE_CHECKING, Any

from syncline.errors import InputError, RunError, SynclineError

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping, Sequence
    from os import PathLike

    from syncline.algorithms.own_samples import Sample
    from syncline.config.schema import Config
    from syncline.recipes.flow import FlowContext
    from syncline.rewards.scorer import RewardEntry
    from syncline.run.callbacks import Event
    from syncline.run.sources import Datasets
    from syncline.runtime.runtime import Runtime
    from syncline.sandbox.client import run_python
    from syncline.sandbox.testing import run_tests

__all__ = [
    "Config",
    "Event",
    "FlowContext",
    "InputError",
    "RunError",
    "Runtime",
    "Sample",
    "SynclineError",
    "run_python",
    "run_tests",
    "train",
]
_IMPORTED_ON_USE = {
    "Config": "config.schema",
    "Event": "run.callbacks",
    "FlowContext": "recipes.flow",
    "Runtime": "runtime.runtime",
    "Sample": "algorithms.own_samples",
    "run_python": "sandbox.client",
    "run_tests": "sandbox.testing",
}


def train(
    config: str | PathLike[str] | Mapping[str, Any] | Config,
    rewards: Sequence[RewardEntry] | RewardEntry | None = None,
    dataset: Datasets | None = None,
    *,
    eval_dataset: Datasets | None = None,
    tools: Sequence[Callable[..., Any] | str] | None = None,
    environment_factory: Callable[[], Any] | str | None = None,
    agent: Callable[..., Any] | str | None = None,
    flow: Callable[[list[list[Sample]], FlowContext], None] | None = None,
    loss: Callable[..., Any] | None = None,
    callbacks: Sequence[Callable[[Event], object]] | Callable[[Event], object] | None = None,
) -> dict[str, Any]:
    """Trains as `syncline train` does, resuming if `output_dir` has a checkpoint.

    `rewards` takes the place of the config's, and may hold functions. `dataset` and `eval_dataset` take that of
    data.train and data.eval, and may be dicts by name. `tools`, `environment_factory` and `agent` take that of the
    same keys in `episodes`.
    `flow` makes each batch's steps under algorithm.name=flow, and `loss` takes the place of an offline
    algorithm's. `callbacks` see each step and evaluation, and may stop the run. See docs/extending.md.
    Returns the latest value of each metric, or an empty dict if the run was already finished.
    """
    started = time.monotonic()
    from syncline.config.load import load_config
    from syncline.config.machine import require_room
    from syncline.report.scrubbing import scrubbed

    with scrubbed():
        loaded = load_config(config, [] if loss is None else [f"algorithm.loss={_name_of(loss)!r}"])
        require_room(loaded)
        from syncline.recipes import commands

        entries: Any = loaded.rewards if rewards is None else rewards
        entries = entries if isinstance(entries, list | tuple) else [entries]
        return commands.train(
            loaded,
            entries,
            dataset,
            eval_dataset=eval_dataset,
            tools=tools,
            environment_factory=environment_factory,
            agent=agent,
            flow=flow,
            loss=loss,
            callbacks=callbacks,
            started=started,
        )


def _name_of(loss: Any) -> str:
    """For the run's config, which is then checked and stored as one that has a loss of its own."""
    from syncline.processes.user_code import function_name

    if not callable(loss):
        raise InputError(f"The loss is {loss!r:.60}. Give a function, or name one in algorithm.loss.")
    return f"{getattr(loss, '__module__', type(loss).__module__)}:{function_name(loss)}"


def __getattr__(name: str) -> Any:
    if name in _IMPORTED_ON_USE:
        return getattr(import_module(f"syncline.{_IMPORTED_ON_USE[name]}"), name)
    raise AttributeError(f"module 'syncline' has no attribute {name!r}")
