"""Where a run starts: from its newest checkpoint if it is the same run, or else from the beginning."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from syncline.checkpoint.source import Source
from syncline.cluster.group import WorkerGroup
from syncline.data.stream import Tokenised
from syncline.driver.driver import DriverState
from syncline.driver.setup import Setup
from syncline.driver.worker import Worker
from syncline.errors import InputError
from syncline.recipes.loading import load_reference, load_weights, require_trained, starting_weights
from syncline.report.folder import Record, RunFolder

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
    "rollout.max_",
    "rollout.temp",
    "rollout.top_",
    "rollout.stop",
)


class RunState(DriverState):
    """All of a run that isn't a tensor, as of the end of a batch. Checkpoints hold it as JSON."""

    step: int = 0
    optimizer_steps: int = 0
    evaluated_step: int | None = None
    evaluated_to_close: bool = False  # that evaluation was only made because the run ended
    evaluation_due: bool = False  # and not made, because it failed
    fingerprints: dict[str, str] = {}  # by config key
    config: dict[str, Any] = {}


@dataclass(frozen=True)
class Start:
    state: RunState
    weights: list[Source]
    optimizer: Source | None = None
    resumes: bool = False


def find_start(setup: Setup, data: Tokenised[Any], newest: Source | None) -> Start:
    config, rows = setup.config, data.rows
    template = repr(data.tokenizer.chat_template).encode()
    identity = {
        "fingerprints": {
            "model": setup.spec.fingerprint(),
            "model.chat_template": hashlib.sha256(template).hexdigest()[:16],
            "data.train": rows.fingerprint,
        },
        "config": config.model_dump(mode="json", by_alias=True),
    }
    if newest is not None:
        state = _state_of(newest)
        _check_same_run(state, state.model_copy(update=identity), newest)
        whole = require_trained(newest, setup.spec, config.optimizer.name)
        return Start(state.model_copy(update=identity), [whole], newest, resumes=True)
    weights = starting_weights(setup)
    if config.checkpoint.load_state == "weights":
        return Start(RunState.model_validate(identity), weights)
    state = _state_of(weights[-1]).model_copy(update={**identity, "evaluated_step": None})
    if rows.fingerprint != _state_of(weights[-1]).fingerprints.get("data.train"):
        state = state.model_copy(update={"pending": []})  # rows of other data
    return Start(state, weights, weights[-1])


def load_start(workers: WorkerGroup[Worker], setup: Setup, start: Start) -> None:
    load_weights(workers, "policy", start.weights)
    if start.optimizer is not None:
        workers.call(Worker.load_optimizer, start.optimizer, start.state.optimizer_steps)
    load_reference(workers, setup)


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
    for name in now.fingerprints:
        key = "model.path" if name == "model" else name
        if saved.fingerprints.get(name, now.fingerprints[name]) != now.fingerprints[name]:
            refused.append(changes.get(key, f"the contents of {name} have changed"))
    if refused and bool(before.get("data.chat")) != bool(after.get("data.chat")):
        refused.append(f"data.chat, which changes the rows, is now {after['data.chat']!r}")
    if refused:
        raise InputError(
            f"{source.path} belongs to another run:\n  " + "\n  ".join(refused) + "\n"
            "Undo that to resume it, or choose another output_dir. To start a new run from its weights, "
            f"also set checkpoint.load_from={source.path}."
        )
    for key, change in changes.items():
        if key.startswith(_STEERING) and key != "optimizer.offload":
            logger.warning("Resuming with a change: %s.", change)
        elif key == "checkpoint.load_from" and after[key] is not None:
            logger.warning(
                "%s, but a run that resumes ignores it. Choose another output_dir to use it.", change
            )


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and key not in ("columns", "lora"):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
