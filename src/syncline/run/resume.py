"""Where a run starts: from its newest checkpoint if it is the same run, or else from the beginning."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, ValidationError

from syncline.checkpoint.digest import weights_digest
from syncline.checkpoint.source import Source
from syncline.checkpoint.stored import PUBLISHED, is_moment
from syncline.cluster.group import WorkerGroup
from syncline.data.rows import Rows
from syncline.data.stream import PromptStream
from syncline.driver.driver import DriverState
from syncline.errors import InputError
from syncline.recipes.inputs import Inputs
from syncline.report.folder import Record, RunFolder
from syncline.run.changes import Changes, add_content_changes, config_changes
from syncline.run.first_release import add_fingerprint_changes
from syncline.run.identity import ROWS, Identity
from syncline.run.provenance import Pins
from syncline.runtime.loading import (
    load_weights,
    open_load_from,
    require_trained,
    role_weights,
    starting_weights,
)
from syncline.runtime.worker import Worker
from syncline.topology.topology import Setup
from syncline.trainer.optimizer import MOMENTS

# What may explain other rows.
_ROW_KEYS = ("data.train", "data.revision", "data.eval", "data.encoding", "data.columns", "data.chat")


class RunState(DriverState):
    """All of a run that isn't a tensor, as of the end of a batch. Checkpoints hold it as JSON."""

    step: int = 0
    optimizer_steps: int = 0
    role_steps: dict[str, int] = {}  # the optimizer steps of the other models that train
    failed_batches: int = 0
    evaluated_step: int | None = None
    evaluated_to_close: bool = False  # that evaluation was only made because the run ended
    evaluation_due: bool = False  # and not made, because it failed
    # If bad input stopped the run, a place in the data past what it had drawn.
    fault_position: int | None = None
    config: dict[str, Any] = {}
    identity: Identity | None = None
    pins: Pins | None = None
    # The first release's, in place of `identity`.
    fingerprints: dict[str, str] = Field(default={}, exclude=True)

    def adopting(self, asked: "RunState") -> "RunState":
        """With the config and the code that were asked for, once they have made a step or ended the run."""
        assert self.identity is not None and asked.identity is not None
        identity = asked.identity.model_copy(update={"load_from": self.identity.load_from})
        return self.model_copy(update={"config": asked.config, "identity": identity})


@dataclass(frozen=True)
class Start:
    state: RunState
    weights: list[Source]  # the policy's
    others: Mapping[str, list[Source]]  # by role
    with_moments: Collection[str] = ()  # the roles whose last source has their optimizer's state
    published: Source | None = None  # the sampler's weights, if they lag the policy's
    resumes: bool = False
    changes: Changes = field(default_factory=Changes)  # that a resume makes, none of them refused
    mended_rows: Collection[int] = ()


def find_start(inputs: Inputs, stream: PromptStream[Any], asked: RunState, newest: Source | None) -> Start:
    """`asked` is the state of the run that the config describes, before its first step."""
    assert asked.identity is not None
    if newest is None:
        return _new_run(inputs.setup, stream.prompts.rows, asked, asked.identity)
    setup, saved = inputs.setup, _state_of(newest)
    changes = config_changes(saved.config, asked.config, saved.identity, asked.identity)
    mended: list[int] = []
    if saved.identity is None:
        add_fingerprint_changes(changes, saved.fingerprints, inputs, stream.prompts.rows)
    else:
        add_content_changes(changes, saved.identity, asked.identity)
        if saved.identity.rows != asked.identity.rows:
            mended = _check_rows(changes, saved, newest.path, stream)
    started_from = saved.identity.load_from if saved.identity else None
    _check_load_from(changes, setup, saved, newest, started_from)
    _check_roles(changes, setup, newest)
    if changes.refused:
        raise _another_run(newest.path, changes.refused)
    # The settings and the code stay those that made the weights, until `adopting` takes the new ones.
    was = saved.identity
    made_by = {"code": was.code if was else {}, "resolved": was.resolved if was else {}}
    identity = asked.identity.model_copy(update={**made_by, "load_from": started_from})
    state = saved.model_copy(update={"identity": identity, "pins": asked.pins})
    return Start(
        state,
        [require_trained(newest.of_role("policy"), setup.spec, setup.config.optimizer.name)],
        _others(setup, newest, True),
        setup.trained_roles,
        newest.of_role(PUBLISHED) if state.unpublished else None,
        resumes=True,
        changes=changes,
        mended_rows=mended,
    )


def _new_run(setup: Setup, rows: Rows, asked: RunState, identity: Identity) -> Start:
    source, weights = open_load_from(setup), starting_weights(setup)
    identity = identity.model_copy(update={"load_from": None if source is None else weights_digest(source)})
    if source is None or setup.config.checkpoint.load_state == "weights":
        return Start(asked.model_copy(update={"identity": identity}), weights, _others(setup, source, False))
    saved = _state_of(source)
    restored = [name for name in source.roles if name in setup.trained_roles]
    changed = {
        "config": asked.config,
        "identity": identity,
        "pins": asked.pins,
        "role_steps": {n: saved.role_steps.get(n, 0) * (n in restored) for n in setup.trained_roles[1:]},
        "version": saved.version + bool(saved.unpublished),  # the first sync is a publish
        "unpublished": 0,
        "pending": saved.pending if saved.pending and _has_rows(saved, rows, identity) else [],
        "failed_batches": 0,
        "evaluated_step": None,
        "fault_position": None,
    }
    return Start(saved.model_copy(update=changed), weights, _others(setup, source, True), restored)


def _has_rows(saved: RunState, rows: Rows, identity: Identity) -> bool:
    if saved.identity is None:
        return saved.fingerprints.get("data.train") == rows.first_release_fingerprint()
    return saved.identity.rows == identity.rows


def _others(setup: Setup, saved: Source | None, with_moments: bool) -> dict[str, list[Source]]:
    return {name: role_weights(setup, name, saved, with_moments) for name in setup.companions}


def load_start(workers: WorkerGroup[Worker], start: Start) -> None:
    steps = {"policy": start.state.optimizer_steps, **start.state.role_steps}
    for role, sources in {"policy": start.weights, **start.others}.items():
        load_weights(workers, role, sources)
        if role in start.with_moments:
            workers.call(Worker.load_optimizer, role, sources[-1], steps[role])
    if start.published is not None:
        workers.call(Worker.load_published, start.published)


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


def _another_run(checkpoint: Path, differences: list[str]) -> InputError:
    return InputError(
        f"{checkpoint} belongs to another run:\n  " + "\n  ".join(differences) + "\n"
        "Undo that to resume it, or choose another output_dir. To start a new run from its weights, "
        f"also set checkpoint.load_from={checkpoint}. With checkpoint.load_state=all, it keeps its step too."
    )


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


def _check_rows(changes: Changes, saved: RunState, checkpoint: Path, stream: PromptStream[Any]) -> list[int]:
    """The rows that differ. After bad input stopped the run, those that may be to blame can be mended."""
    rows = stream.prompts.rows
    causes = [text for key, text in changes.by_key.items() if key in _ROW_KEYS]
    if not (checkpoint / ROWS).exists():  # `convert` leaves it out
        changes.refused += [*causes, f"the rows of {rows.key} have changed"]
        return []
    before = np.fromfile(checkpoint / ROWS, "<u8")
    if len(before) != len(rows):
        hint = "" if saved.fault_position is None else ". Mend a bad row in its place, and add or remove none"
        changes.refused += [*causes, f"{rows.key} had {len(before)} rows and now has {len(rows)}{hint}"]
        return []
    differing = np.flatnonzero(before != rows.digests).tolist()
    mendable: set[int] = set()
    if saved.fault_position is not None:
        ahead = range(saved.stream["position"], max(saved.fault_position, len(rows)))
        mendable = {*(pending.row for pending in saved.pending), *map(stream.row_at, ahead)}
    if fixed := [row for row in differing if row not in mendable]:
        changes.refused += [*causes, f"the rows of {rows.key} have changed: {_places(fixed, stream)}"]
    else:
        changes.steering["data.train"] = f"rows of {rows.key} have been mended: {_places(differing, stream)}"
    return differing


def _places(indices: list[int], stream: PromptStream[Any]) -> str:
    more = f" and {len(indices) - 1} more" if len(indices) > 1 else ""
    return stream.prompts.rows.place(indices[0]) + more


def _check_load_from(
    changes: Changes, setup: Setup, saved: RunState, newest: Source, started_from: str | None
) -> None:
    """It only starts a new run, so a resume must not be taken for a start from somewhere else."""
    path = setup.config.checkpoint.load_from
    keys = [f"checkpoint.{name}" for name in ("load_from", "load_state", "remap")]
    changed = [changes.by_key[key] for key in keys if key in changes.by_key]
    if path is None or not changed or os.path.realpath(path) == os.path.realpath(newest.path):
        return
    if Path(os.path.realpath(path)).parent == Path(os.path.realpath(newest.path)).parent:
        raise InputError(
            f"checkpoint.load_from={path} is an older checkpoint of the run in output_dir, which resumes from "
            f"{newest.path.name}. To go back to it, choose another output_dir and set checkpoint.load_state=all. "
            "To resume, remove checkpoint.load_from."
        )
    was = saved.config["checkpoint"]["load_from"]
    if was is not None and changed == [changes.by_key.get(keys[0])]:  # it may only have moved
        source = open_load_from(setup) if started_from and os.path.isdir(path) else None
        is_same = (
            Path(was).name == Path(path).name if source is None else weights_digest(source) == started_from
        )
        if is_same:
            return
    changes.refused += changed


def _check_roles(changes: Changes, setup: Setup, source: Source) -> None:
    """A trained model that came or went would start afresh, or be lost with the next checkpoint."""
    changes.refused += [
        f"it trained {name}, and this run doesn't"
        for name in source.roles
        if name not in (*setup.trained_roles, PUBLISHED)
    ]
    for name in setup.trained_roles[1:]:
        role = setup.roles[name]
        assert role.optimizer is not None
        if name not in source.roles:
            changes.refused.append(f"this run trains {name}, and it didn't")
        elif any(map(is_moment, source.of_role(name).tensors)) != bool(MOMENTS[role.optimizer.name]):
            changes.refused.append(f"{role.key}.optimizer.name is now {role.optimizer.name!r}, and was not")
