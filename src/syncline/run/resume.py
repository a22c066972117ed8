"""Where a run starts: from its newest checkpoint if it is the same run, or else from the beginning."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

import numpy as np
import xxhash

from syncline.checkpoint.digest import weights_digest
from syncline.checkpoint.source import Source
from syncline.checkpoint.stored import PUBLISHED
from syncline.config.algorithm import ALGORITHMS
from syncline.config.secrets import redacted
from syncline.data.mixture import Mixture
from syncline.data.stream import PromptStream, source_sizes
from syncline.driver.base import DriverState
from syncline.errors import InputError
from syncline.report.folder import Record, RunFolder
from syncline.run.changes import TEXT_AFTER_SYSTEM, Changes, add_content_changes, config_changes
from syncline.run.early_stopping import Watched
from syncline.run.provenance import Provenance
from syncline.runtime.identity import changed_fingerprints, changed_roles, flattened, identify_models
from syncline.runtime.inputs import Inputs
from syncline.runtime.loading import Weights, open_load_from, resumed_weights, starting_weights
from syncline.runtime.saved_state import Identity, SavedState
from syncline.shards.box import dtype_name

ROWS = "rows.xxh3"  # in a checkpoint's folder: each row's digest
# What may explain other rows.
_ROW_KEYS = ("data.train", "data.revision", "data.eval", "data.encoding", "data.columns", "data.chat")


class RunState(SavedState, DriverState):
    """All of a run that isn't a tensor, as of the end of a batch. Checkpoints hold it as JSON."""

    stage_step: int = 0  # at which its data began, if it goes on from a run on other data
    failed_batches: int = 0
    evaluated_step: int | None = None
    evaluated_to_close: bool = False  # that evaluation was only made because the run ended
    evaluation_due: bool = False  # and not made, because it failed
    # If bad input stopped the run, a place in each source past what it had drawn.
    fault_position: list[int] | None = None
    eval_setup: str | None = None  # the `setup_digest` of the last evaluation
    eval_setup_changes: int = 0
    watched: Watched = Watched()  # by eval.early_stopping
    stopped_by: str | None = None  # the callback that ended the run

    def adopting(self, asked: "RunState") -> "RunState":
        """With the config and the code that were asked for, once they have made a step or ended the run."""
        assert self.identity is not None and asked.identity is not None
        identity = asked.identity.model_copy(update={"load_from": self.identity.load_from})
        return self.model_copy(update={"config": asked.config, "identity": identity})


@dataclass(frozen=True)
class Start:
    state: RunState
    weights: Weights
    resumed: Path | None = None  # the run's own checkpoint
    changes: Changes = field(default_factory=Changes)  # that a resume makes, none of them refused
    mended_rows: Collection[int] = ()


def asked_state(inputs: Inputs, rows: Mixture[Any], provenance: Provenance) -> RunState:
    """That of the run that the config describes, before its first step."""
    config, topology = inputs.config, inputs.topology
    resolved = {
        "dtype": dtype_name(topology.dtype),
        "rollout.dtype": dtype_name((topology.sampler or topology).dtype),
        "data.max_length": inputs.max_length,
        "driver.mode": config.driver.mode.replace("disaggregated", "colocated"),  # the same samples
        "the names in roles.extra": sorted(config.roles.extra),
        **_of_each_source(rows, config.stored()["data"]["train"]),
    }
    for role in topology.roles.values():
        if role.optimizer:
            resolved |= flattened(
                role.optimizer.model_dump(mode="json"), f"{role.key}.optimizer.".lstrip(".")
            )
    more = {
        "rows": rows_digest(rows),
        "code": provenance.code_digests,
        "resolved": resolved,
    }
    identity = identify_models(inputs).model_copy(update=more)
    return RunState(config=provenance.pinned_config().stored(), identity=identity, pins=provenance.pins)


def _of_each_source(rows: Mixture[Any], stored: Any) -> dict[str, Any]:
    """From the sources themselves, which a script may have given. Its functions count by their code."""
    found: dict[str, list[Any]] = {
        "the weight of each source": rows.weights or [],
        "rewards of each source": [each["rewards"] for each in stored] if isinstance(stored, list) else [],
        "data.system_prompt of each source": [each.system_prompt for each in rows.sources],
        "data.chat_template_kwargs of each source": [each.chat_template_kwargs for each in rows.sources],
        TEXT_AFTER_SYSTEM: rows.keep_text_after_system,
    }
    return {key: redacted(values) if any(values) else None for key, values in found.items()}


def rows_digest(rows: Mixture[Any], count: int | None = None) -> str:
    """Of all the rows or the first few, and of where each source ends among them."""
    digest = xxhash.xxh3_128(row_digests(rows)[: None if count is None else 8 * count])
    for end in accumulate(map(len, rows.parts[:-1])):
        if count is None or end < count:
            digest.update(b"%d," % end)
    return digest.hexdigest()


def row_digests(rows: Mixture[Any]) -> bytes:
    """A view, since the digests are memory-mapped."""
    return cast(bytes, rows.digests.astype("<u8", copy=False).view("u1").data)


def find_start(
    inputs: Inputs, rows: Mixture[Any], stream: PromptStream[Any], asked: RunState, newest: Source | None
) -> Start:
    assert asked.identity is not None
    if newest is None:
        return _new_run(inputs, rows, asked, asked.identity)
    saved, mended = RunState.of(newest), []
    was, changes = saved.identity, config_changes(saved.config, asked.config, saved.identity, asked.identity)
    if was is None:
        changed = changed_fingerprints(saved.fingerprints, inputs)
        for name in changed + ["data.train"] * (not _has_rows(saved, rows, asked.identity)):
            key = f"{name}.path" if name.endswith("model") else name
            changes.refused.append(changes.by_key.get(key, f"the contents of {name} have changed"))
    else:
        add_content_changes(changes, was, asked.identity)
        if was.rows != asked.identity.rows:
            mended = _check_rows(changes, saved, newest.path, rows, stream)
    started_from = was.load_from if was else None
    _check_load_from(changes, inputs, saved, newest, started_from)
    changes.refused += changed_roles(inputs.topology, newest)
    if changes.refused:
        raise _another_run(newest.path, changes.refused)
    # The settings and the code stay those that made the weights, until `adopting` takes the new ones.
    made_by = {"code": was.code if was else {}, "resolved": was.resolved if was else {}}
    identity = asked.identity.model_copy(update={**made_by, "load_from": started_from})
    state = saved.model_copy(update={"identity": identity, "pins": asked.pins})
    published = newest.of_role(PUBLISHED) if state.unpublished else None
    return Start(
        state, replace(resumed_weights(inputs, newest), published=published), newest.path, changes, mended
    )


def _new_run(inputs: Inputs, rows: Mixture[Any], asked: RunState, identity: Identity) -> Start:
    source, weights = open_load_from(inputs), starting_weights(inputs)
    identity = identity.model_copy(update={"load_from": None if source is None else weights_digest(source)})
    if weights.checkpoint is None:
        return Start(asked.model_copy(update={"identity": identity}), weights)
    saved = RunState.of(weights.checkpoint)
    changed = {
        "config": asked.config,
        "identity": identity,
        "pins": asked.pins,
        "role_steps": {name: weights.steps.get(name, 0) for name in inputs.topology.trained_roles[1:]},
        "version": saved.version + bool(saved.unpublished),  # the first sync is a publish
        "unpublished": 0,
        "failed_batches": 0,
        "evaluated_step": None,
        "fault_position": None,
        "eval_setup": None,
        "eval_setup_changes": 0,
        "watched": Watched(),
        "stopped_by": None,
    }
    if not (saved.stream["position"] and _reads_alike(saved, asked) and _has_rows(saved, rows, identity)):
        changed |= {"stream": asked.stream, "pending": [], "graders": {}, "stage_step": saved.step}
    return Start(saved.model_copy(update=changed), weights)


def _reads_alike(saved: RunState, asked: RunState) -> bool:
    """Whether both take the same of a row. SFT learns its answer, and every kind of RL only asks its prompt."""
    sections = [each.config.get("algorithm", {}) for each in (saved, asked)]
    kinds = {(each.get("name") if each.get("on_policy", True) else "sft") for each in sections}
    return len(kinds) == 1 or all(kind in ALGORITHMS and ALGORITHMS[kind].is_online for kind in kinds)


def restore_stream(stream: PromptStream[Any], start: Start) -> float:
    """Returns the most rows that it draws from its beginning, which is the same at every resume."""
    stream.restore(start.state.stream)
    stream.read_pass_rates()
    draws = max(1, stream.most_draws(0))  # with none, the run says that the data ran out
    if start.weights.checkpoint is not None and start.state.stream["position"]:
        stream.rates.read_checkpoint(start.weights.checkpoint.path, start.mended_rows)
    else:
        stream.require_some_in_range()
    return draws


def _has_rows(saved: RunState, rows: Mixture[Any], identity: Identity) -> bool:
    if saved.identity is None:
        return [saved.fingerprints.get("data.train")] == [
            each.rows.first_release_fingerprint() for each in rows.parts
        ]
    return saved.identity.rows == identity.rows


def rewind_logs(folder: RunFolder, start: Start, finished: bool) -> RunState:
    """Makes the logs end where the run starts, as those of a run that never stopped would."""
    state = start.state
    if state.evaluated_to_close and not finished:
        state = state.model_copy(update={"evaluated_step": None, "evaluated_to_close": False})

    def keep(record: Record) -> bool:
        if record["step"] == state.step and "eval/skipped_rows" in record:
            return state.evaluated_step == state.step
        return record["step"] <= state.step

    folder.rewind(lambda record: start.resumed is not None and keep(record))
    return state


def _another_run(checkpoint: Path, differences: list[str]) -> InputError:
    return InputError(
        f"{checkpoint} belongs to another run:\n  " + "\n  ".join(differences) + "\n"
        "Undo that to resume it, or choose another output_dir. To start a new run from its weights, "
        f"also set checkpoint.load_from={checkpoint}. With checkpoint.load_state=all, it keeps its step too."
    )


def _check_rows(
    changes: Changes, saved: RunState, checkpoint: Path, rows: Mixture[Any], stream: PromptStream[Any]
) -> list[int]:
    """The rows that differ. After bad input stopped the run, those that may be to blame can be mended."""
    causes = [text for key, text in changes.by_key.items() if key in _ROW_KEYS]
    if not (checkpoint / ROWS).exists():  # `convert` leaves it out
        changes.refused += [*causes, f"the rows of {rows.key} have changed"]
        return []
    before = np.fromfile(checkpoint / ROWS, "<u8")
    if resized := _resized(source_sizes(saved.stream) or [len(before)], rows):
        hint = "" if saved.fault_position is None else ". Mend a bad row in its place, and add or remove none"
        changes.refused += [*causes, resized + hint]
        return []
    differing = np.flatnonzero(before != rows.digests).tolist()
    mendable: set[int] = set()
    if saved.fault_position is not None:
        ahead = stream.rows_ahead(saved.stream, saved.fault_position)
        mendable = {*(pending.row for pending in saved.pending), *ahead}
    if fixed := [row for row in differing if row not in mendable]:
        changes.refused += [*causes, f"the rows of {rows.key} have changed: {_places(fixed, rows)}"]
    else:
        changes.steering["data.train"] = f"rows of {rows.key} have been mended: {_places(differing, rows)}"
    return differing


def _resized(sizes: list[int], rows: Mixture[Any]) -> str | None:
    if len(sizes) != len(rows.parts):
        return f"the number of sources in {rows.key} was {len(sizes)} and is now {len(rows.parts)}"
    pairs = zip(sizes, rows.parts, strict=True)
    return next(
        (f"{now.rows.key} had {was} rows and now has {len(now)}" for was, now in pairs if was != len(now)),
        None,
    )


def _places(indices: list[int], rows: Mixture[Any]) -> str:
    more = f" and {len(indices) - 1} more" if len(indices) > 1 else ""
    return rows.place(indices[0]) + more


def _check_load_from(
    changes: Changes, inputs: Inputs, saved: RunState, newest: Source, started_from: str | None
) -> None:
    """It only starts a new run, so a resume must not be taken for a start from somewhere else."""
    path = inputs.config.checkpoint.load_from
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
        source = open_load_from(inputs) if started_from and os.path.isdir(path) else None
        is_same = (
            Path(was).name == Path(path).name if source is None else weights_digest(source) == started_from
        )
        if is_same:
            return
    changes.refused += changed
