"""Where a run starts: from its newest checkpoint if it is the same run, or else from the beginning."""

import hashlib
import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from syncline.checkpoint.source import Source
from syncline.checkpoint.stored import is_moment
from syncline.cluster.group import WorkerGroup
from syncline.data.stream import Tokenised
from syncline.driver.driver import DriverState
from syncline.driver.setup import Setup
from syncline.driver.worker import Worker
from syncline.errors import InputError
from syncline.recipes.loading import (
    load_weights,
    open_load_from,
    require_trained,
    role_weights,
    starting_weights,
)
from syncline.report.folder import Record, RunFolder
from syncline.trainer.optimizer import MOMENTS

logger = logging.getLogger(__name__)

# A change to these makes it another run. The model and the data count by content, so they may move.
_IDENTITY = (
    "algorithm.",
    "seed",
    "lora",
    "data.shuffle",
    "data.columns",
    "data.max_length",
    "optimizer.name",
)
# These may change, with a warning, since the run is then no longer the one it would have been.
_STEERING = (
    "optimizer.",
    "driver.",
    "sync.every",
    "batch_size",
    "dtype",
    "rewards",
    "episodes.tools",
    "episodes.environment_factory",
    "episodes.max_tool_calling_iterations",
    "rollout.engine",
    "rollout.max_",
    "rollout.temp",
    "rollout.top_",
    "rollout.stop",
)


class RunState(DriverState):
    """All of a run that isn't a tensor, as of the end of a batch. Checkpoints hold it as JSON."""

    step: int = 0
    optimizer_steps: int = 0
    role_steps: dict[str, int] = {}  # the optimizer steps of the other models that train
    evaluated_step: int | None = None
    evaluated_to_close: bool = False  # that evaluation was only made because the run ended
    evaluation_due: bool = False  # and not made, because it failed
    fingerprints: dict[str, str] = {}  # by config key
    config: dict[str, Any] = {}


@dataclass(frozen=True)
class Start:
    state: RunState
    weights: list[Source]  # the policy's
    others: Mapping[str, list[Source]]  # by role
    with_moments: Collection[str] = ()  # the roles whose last source has their optimizer's state
    resumes: bool = False


def find_start(setup: Setup, data: Tokenised[Any], newest: Source | None) -> Start:
    config, rows = setup.config, data.rows
    identity = {
        "fingerprints": _fingerprints(setup, data),
        "config": config.model_dump(mode="json", by_alias=True),
    }
    saved = newest or open_load_from(setup)
    if newest is not None:
        state = _state_of(newest)
        _check_same_run(state, state.model_copy(update=identity), newest)
        _check_same_roles(setup, newest)
        state = state.model_copy(update=identity)
        weights = [require_trained(newest.of_role("policy"), setup.spec, config.optimizer.name)]
    else:
        weights = starting_weights(setup)
        if config.checkpoint.load_state == "weights":
            return Start(RunState.model_validate(identity), weights, _others(setup, saved, False))
        state = _state_of(weights[-1]).model_copy(update={**identity, "evaluated_step": None})
        if rows.fingerprint != _state_of(weights[-1]).fingerprints.get("data.train"):
            state = state.model_copy(update={"pending": []})  # rows of other data
    assert saved is not None
    restored = [name for name in saved.roles if name in setup.trained_roles]
    steps = {name: state.role_steps.get(name, 0) * (name in restored) for name in setup.trained_roles[1:]}
    state = state.model_copy(update={"role_steps": steps})
    return Start(state, weights, _others(setup, saved, True), restored, resumes=newest is not None)


def _fingerprints(setup: Setup, data: Tokenised[Any]) -> dict[str, str]:
    template = repr(data.tokenizer.chat_template).encode()
    model = setup.spec.fingerprint()
    own = {f"{role.key}.model": role.spec.fingerprint() for role in setup.companions.values()}
    if (
        setup.config.algorithm.beta or setup.config.roles.reference
    ):  # with LoRA it may be no role, and naming one would change it
        own.setdefault("roles.reference.model", model)
    return {
        "model": model,
        "model.chat_template": hashlib.sha256(template).hexdigest()[:16],
        "data.train": data.rows.fingerprint,
        **own,
    }


def _others(setup: Setup, saved: Source | None, with_moments: bool) -> dict[str, list[Source]]:
    return {name: role_weights(setup, name, saved, with_moments) for name in setup.companions}


def load_start(workers: WorkerGroup[Worker], start: Start) -> None:
    steps = {"policy": start.state.optimizer_steps, **start.state.role_steps}
    for role, sources in {"policy": start.weights, **start.others}.items():
        load_weights(workers, role, sources)
        if role in start.with_moments:
            workers.call(Worker.load_optimizer, role, sources[-1], steps[role])


def refuse_overwrite(folder: RunFolder, start: Start, finished: bool) -> None:
    if start.resumes:
        return
    if (folder.path / "final").exists():
        raise InputError(
            f"output_dir: {folder.path} holds a finished model, and no checkpoint to resume it from. "
            "Choose another output_dir, or remove this one."
        )
    if finished:
        raise InputError(
            f"checkpoint.load_state=all starts at step {start.state.step}, which leaves nothing to do. "
            "Raise max_steps or epochs, or use load_state=weights."
        )


def rewind_logs(folder: RunFolder, start: Start, finished: bool) -> RunState:
    """Makes the logs end where the run starts, as those of a run that never stopped would."""
    state = start.state
    if state.evaluated_to_close and not finished:
        state = state.model_copy(update={"evaluated_step": None, "evaluated_to_close": False})

    def keep(record: Record) -> bool:
        if record["step"] == state.step and "eval/skipped_rows" in record:
            return state.evaluated_step == state.step
        return record["step"] <= state.step

    folder.rewind(lambda record: start.resumes and keep(record))
    return state


def _state_of(source: Source) -> RunState:
    if source.run_state is None:
        raise InputError(f"{source.path} holds no run state. Load it with checkpoint.load_state=weights.")
    try:
        return RunState.model_validate(source.run_state)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(
            f"{source.path}: its run state is not valid at {fault['loc']}: {fault['msg']}."
        ) from error


def _check_same_run(saved: RunState, now: RunState, source: Source) -> None:
    before, after = dict(_flatten({"lora": None} | saved.config)), dict(_flatten(now.config))
    # A key that the checkpoint lacks is newer than it, and new keys default to the old behaviour.
    changes = {
        key: f"{key} was {before[key]!r} and is now {after[key]!r}"
        for key in after
        if before.get(key, after[key]) != after[key]
    }
    refused = [change for key, change in changes.items() if key.startswith(_IDENTITY)]
    # A checkpoint from before `roles` had the policy's model as its reference.
    was = {"roles.reference.model": saved.fingerprints.get("model")} | saved.fingerprints
    differing = [name for name, value in now.fingerprints.items() if was.get(name) not in (None, value)]
    for name in differing:
        if "model" not in differing or not name.startswith("roles."):  # which follow `model` by default
            key = f"{name}.path" if name.endswith("model") else name
            refused.append(changes.get(key, f"the contents of {name} have changed"))
    if refused and bool(before.get("data.chat")) != bool(after.get("data.chat")):
        refused.append(f"data.chat, which changes the rows, is now {after['data.chat']!r}")
    if refused:
        raise _another_run(source, refused)
    for key, change in changes.items():
        steers = key.startswith(_STEERING) or (key.startswith("roles.") and ".optimizer" in key)
        if steers and not key.endswith("optimizer.offload"):
            logger.warning("Resuming with a change: %s.", change)
        elif key == "checkpoint.load_from" and after[key] is not None:
            logger.warning(
                "%s, but a run that resumes ignores it. Choose another output_dir to use it.", change
            )


def _check_same_roles(setup: Setup, source: Source) -> None:
    """A trained model that came or went would start afresh, or be lost with the next checkpoint."""
    refused = [
        f"it trained {name}, and this run doesn't" for name in source.roles if name not in setup.trained_roles
    ]
    for name in setup.trained_roles[1:]:
        role = setup.roles[name]
        assert role.optimizer is not None
        if name not in source.roles:
            refused.append(f"this run trains {name}, and it didn't")
        elif any(map(is_moment, source.of_role(name).tensors)) != bool(MOMENTS[role.optimizer.name]):
            refused.append(f"{role.key}.optimizer.name is now {role.optimizer.name!r}, and was not")
    if refused:
        raise _another_run(source, refused)


def _another_run(source: Source, differences: list[str]) -> InputError:
    return InputError(
        f"{source.path} belongs to another run:\n  " + "\n  ".join(differences) + "\n"
        "Undo that to resume it, or choose another output_dir. To start a new run from its weights, "
        f"also set checkpoint.load_from={source.path}."
    )


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and key not in ("columns", "lora"):
            yield from _flatten(value, f"{prefix}{key}.")
            if key == "optimizer" and prefix:  # a role's, which may also be null
                yield prefix + key, "set"
        else:
            yield prefix + key, value
