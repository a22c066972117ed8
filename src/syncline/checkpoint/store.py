"""The controller's half of a save, and the upkeep of `output_dir/checkpoints`.

A folder gets and loses a `step-*` name only by a rename, so that a kill at any moment leaves each one whole.
"""

import glob
import json
import logging
import math
import os
import shutil
import threading
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from syncline.checkpoint import flex
from syncline.checkpoint.best import Ranking
from syncline.checkpoint.commit import collect_parts, complete_folder
from syncline.checkpoint.folders import (
    DAMAGED,
    DELETING,
    LEFTOVER,
    REPLACED,
    SAVING,
    delete,
    finish_replacing,
    is_checkpoint,
    retire,
    step_folder,
    steps_in,
)
from syncline.checkpoint.manifest import (
    MANIFEST,
    has_manifest,
    hide_credentials,
    read_manifest,
    write_manifest,
)
from syncline.checkpoint.source import Source, open_source
from syncline.checkpoint.stored import Stored, is_moment, role_of
from syncline.checkpoint.tensorfile import DamageError
from syncline.checkpoint.writer import SaveJob, assign_writers
from syncline.config.checkpoint import CheckpointConfig
from syncline.config.duration import seconds
from syncline.errors import InputError, RunError
from syncline.files import fsync, remove
from syncline.shards.box import ShardSpec

logger = logging.getLogger(__name__)

AUTO_EVERY_S = 600.0
_IN_SIGHT_S = 300.0


class CheckpointStore:
    """Clears away what killed saves left, so make it only once the run's folder is locked."""

    def __init__(
        self,
        folder: Path,
        config: CheckpointConfig,
        model_files: Mapping[str, bytes],
        timeout_s: float = 120,
        spared: Collection[Path] = (),
        carried: Mapping[str, Stored] = {},
    ) -> None:
        """A checkpoint that is, or holds, one of the `spared` paths is never pruned. Each has `carried`."""
        self._carried = carried
        self._spared = [Path(os.path.realpath(path)) for path in spared]
        self.folder = Path(folder).absolute()  # ranks may have another working folder
        self._config, self._model_files, self._timeout_s = config, model_files, timeout_s
        self._last_step, self._last_time = 0, time.monotonic()
        self._last_metrics: Mapping[str, float] = {}
        self._pending: Future[None] | None = None
        self._has_saved = False
        self._damaged: dict[int, DamageError] = {}  # by step, until they are set aside
        self._on_trial: int | None = None  # the step that `newest` gave, until it is accepted or passed over
        self._longest_save_s = 0.0
        self.has_completed_a_save = False
        self._awaited, self._abandoned = threading.Event(), threading.Event()
        if "flex" not in config.save_formats:
            logger.warning("checkpoint.save_formats lacks flex, so this run can't be resumed.")
        self._clear_leftovers()
        self._ranking = Ranking(config.keep_best, {step: self._path(step) for step in self._steps()})

    def newest(self) -> Source | None:
        """The newest checkpoint that isn't known to be damaged, or None in a new run.

        Its tensors are checked by whoever loads them. Then `accept` it, or `pass_over` it and ask again."""
        reasons = []
        for step in reversed(steps_in(self.folder)):
            if step in self._damaged:
                reasons.append(str(self._damaged[step]))
                continue
            if not is_checkpoint(self._path(step)) and any(self._path(step).glob("*")):
                raise InputError(
                    f"output_dir: {self._path(step)} is not a checkpoint that a run wrote. Move it away, or "
                    "choose another output_dir."
                )
            try:
                manifest = read_manifest(self._path(step))
                flex.verify_all_but_tensors(self._path(step), manifest)
            except DamageError as error:
                self._damaged[step] = error
                reasons.append(str(error))
                continue
            if not manifest.tensors:
                reasons.append(f"{self._path(step)} has only hf weights, which checkpoint.load_from takes.")
                continue
            if self._damaged:
                faults = "\n".join(map(str, self._damaged.values()))
                logger.warning(
                    "%s is tried, since newer checkpoints are damaged:\n%s", self._path(step), faults
                )
            self._on_trial, self._last_step, self._last_metrics = step, step, manifest.metrics
            return open_source(self._path(step), "flex")
        if reasons:  # starting again from step 0 would overwrite the run's logs
            advice = f"To start again, remove {self.folder} or choose another output_dir."
            raise InputError("\n".join(["No checkpoint here can be resumed from:", *reasons, advice]))
        return None

    def accept(self, *, was_loaded: bool = True) -> None:
        """What `newest` gave is sound, so damaged ones go aside. If no rank has loaded it, it is checked here."""
        if self._on_trial is not None and not was_loaded:
            flex.verify(path := self._path(self._on_trial), read_manifest(path))
        for step in self._damaged:
            self._set_aside(step)
        self._damaged, self._on_trial = {}, None

    def pass_over(self, error: InputError) -> bool:
        """Whether `error` came of damage to what `newest` gave, which it then gives no more.

        The files that it names are read again here: one host's bad view of the disk mustn't cost a checkpoint."""
        if self._on_trial is None:
            return False
        path = self._path(self._on_trial)
        try:
            manifest = read_manifest(path)
            flex.verify(path, manifest, [name for name in manifest.files if f"{path / name}:" in str(error)])
        except DamageError as damage:
            self._damaged[self._on_trial], self._on_trial = damage, None
            return True
        return False

    def is_due(self, step: int, metrics: Mapping[str, float] | None = None) -> bool:
        """Whether `every` or `keep_best` wants a save now. Raises if the last save has failed."""
        if self._pending and self._pending.done():
            self.wait()
        if self._ranking.is_new_best(metrics or {}):
            return True
        return self._is_interval_over(step, time.monotonic() - self._last_time)

    def is_in_sight(self, step: int, total_steps: int, forced_in_s: float = math.inf) -> bool:
        """Whether a save will come before the last step: one that `every` wants, or one in `forced_in_s`.

        By the clock it looks as far ahead as it has waited, and at least far enough for a slow first step."""
        waited_s = time.monotonic() - self._last_time
        ahead_s = max(waited_s, _IN_SIGHT_S)
        if made := step - self._last_step:
            ahead_s = min(ahead_s, waited_s / made * (total_steps - 1 - step))
        return forced_in_s <= ahead_s or self._is_interval_over(total_steps - 1, waited_s + ahead_s)

    def _is_interval_over(self, step: int, waited_s: float) -> bool:
        every = self._config.every
        if isinstance(every, int):
            return step // every > self._last_step // every
        if every == "epoch":  # which only the run can tell
            return False
        return waited_s >= (AUTO_EVERY_S if every == "auto" else seconds(every))

    @property
    def longest_save_s(self) -> float:
        """From `begin` until it had its name. One under way counts as far as it has come."""
        is_saving = self._pending is not None and not self._pending.done()
        return max(self._longest_save_s, is_saving * (time.monotonic() - self._last_time))

    def shares(self, held: Sequence[Sequence[ShardSpec]]) -> list[list[ShardSpec]]:
        """What each rank writes of what it holds."""
        if "flex" not in self._config.save_formats:
            held = [
                [spec for spec in specs if not is_moment(spec.name) and role_of(spec.name) == "policy"]
                for specs in held
            ]
        return assign_writers(held)

    def begin(
        self,
        run_state: Mapping[str, Any],
        held: Sequence[Sequence[ShardSpec]],
        metrics: Mapping[str, float] | None = None,
        extra_files: Mapping[str, bytes] | None = None,
    ) -> list[SaveJob]:
        """Start saving `run_state["step"]`, once the last save has ended, and return each rank's job.

        `held` is what each rank's `ShardWriter.prepare` gave. `metrics` are this step's evaluation.
        """
        self.wait()
        step = run_state["step"]
        metrics = {**(self._last_metrics if step == self._last_step else {}), **(metrics or {})}
        fields = {
            "run_state": json.loads(json.dumps(run_state)),  # the caller's dict goes on changing
            "metrics": {name: float(value) for name, value in metrics.items() if math.isfinite(value)},
        }
        draft, shares = self._new_draft(step), self.shares(held)
        jobs = [SaveJob(draft, rank, specs, self._config.quantize) for rank, specs in enumerate(shares)]
        try:
            draft.mkdir(parents=True)
        except OSError as error:
            raise self._failure(step, error) from error
        self._ranking.add(step, metrics)
        self._last_step, self._last_metrics, self._last_time = step, metrics, time.monotonic()
        self._pending, self._awaited, self._abandoned = Future(), threading.Event(), threading.Event()
        files = {**self._model_files, **(extra_files or {})}
        threading.Thread(
            target=self._finish, args=(self._pending, step, jobs, fields, files), daemon=True
        ).start()
        return jobs

    def wait(self) -> None:
        """Return once the last save has its name and older ones are pruned, or raise its failure."""
        if self._pending:
            self._awaited.set()
            error = self._pending.exception()
            self._pending = None
            if error:
                raise error

    def close(self) -> None:
        """For a run that is failing: finish the last save if the ranks did their part, or else drop it."""
        self._abandoned.set()
        try:
            self.wait()
        except RunError as error:
            logger.warning("%s", error)

    def _finish(
        self,
        done: Future[None],
        step: int,
        jobs: Sequence[SaveJob],
        fields: dict[str, Any],
        files: Mapping[str, bytes],
    ) -> None:
        draft = jobs[0].folder
        try:
            shards = collect_parts(jobs, self._awaited, self._abandoned, self._timeout_s)
            manifest = complete_folder(draft, shards, self._config.save_formats, files, self._carried)
            write_manifest(draft, manifest.model_copy(update=fields))
            fsync(draft)
            self._name(draft, step)
            self.has_completed_a_save = True
            self._prune(step)
            self._hide_older_credentials(step)
            self._longest_save_s = self.longest_save_s
        except Exception as error:
            shutil.rmtree(draft, ignore_errors=True)
            self._ranking.keep_only(lambda at: self._path(at).exists())
            done.set_exception(self._failure(step, error))
        else:
            done.set_result(None)

    def _new_draft(self, step: int) -> Path:
        """A name of its own, in case a killed run's ranks are still writing."""
        return self.folder / f"{SAVING}{step:06}-{uuid.uuid4().hex[:8]}"

    def _failure(self, step: int, cause: Exception) -> RunError:
        error = RunError(f"Saving {self._path(step)} failed; earlier checkpoints are unharmed. {cause}")
        error.__cause__ = cause
        return error

    def _name(self, draft: Path, step: int) -> None:
        path = self._path(step)
        older = path.with_name(REPLACED + path.name)
        if path.exists():  # batches that make no step move the data position, but not the step
            path.rename(older)
        draft.rename(path)
        fsync(self.folder)
        fsync(self.folder.parent)
        if older.exists():
            retire(older, path)

    def _prune(self, newest: int) -> None:
        steps = [step for step in self._steps() if step <= newest]
        best = self._ranking.best_of(steps)
        for step in steps[: -self._config.keep]:
            real = os.path.realpath(self._path(step))
            if step not in best and not any(path.is_relative_to(real) for path in self._spared):
                delete(self._path(step))

    def _hide_older_credentials(self, newest: int) -> None:
        """Once, and only after a save, so that a resume which is refused changes nothing."""
        steps, self._has_saved = [] if self._has_saved else self._steps(), True
        for step in steps:
            if step == newest or (path := self._path(step)).is_symlink():
                continue
            try:
                hide_credentials(path, self._new_draft(step))
            except OSError as error:
                logger.warning("%s holds a credential, and can't be rewritten: %s", path / MANIFEST, error)

    def _set_aside(self, step: int) -> None:
        path = self._path(step)
        aside = path.with_name(DAMAGED + path.name)
        if aside.exists():
            aside = aside.with_name(f"{aside.name}-{uuid.uuid4().hex[:8]}")
        path.rename(aside)
        self._ranking.keep_only(lambda at: at != step)
        logger.warning("%s is damaged, and is now %s. An older one is used.", path, aside.name)

    def _clear_leftovers(self) -> None:
        for path in [path for path in self.folder.glob(f"{REPLACED}step-*") if is_checkpoint(path)]:
            original = finish_replacing(path.with_name(path.name.removeprefix(REPLACED)))
            if path.exists():
                retire(path, original)
        for path in [path for path in self.folder.glob(".*") if LEFTOVER.fullmatch(path.name)]:
            remove(path)

    def _steps(self) -> list[int]:
        """Pruning may leave a folder that holds only the user's files, and that is no checkpoint."""
        return [step for step in steps_in(self.folder) if is_checkpoint(self._path(step))]

    def _path(self, step: int) -> Path:
        return step_folder(self.folder, step)


class SingleCheckpoint(CheckpointStore):
    """One checkpoint at a path of the user's choosing, which each save replaces. Its neighbours are left alone."""

    def __init__(
        self,
        path: Path,
        config: CheckpointConfig,
        model_files: Mapping[str, bytes],
        carried: Mapping[str, Stored],
    ) -> None:
        self._only = finish_replacing(path)
        if any(path.glob("*")) and not (has_manifest(path) or any(path.glob(flex.PART_PATTERN))):
            raise InputError(
                f"path: {path} holds other files, and no checkpoint. Name a new or empty folder."
            )
        super().__init__(
            path.parent, config.model_copy(update={"keep_best": None}), model_files, carried=carried
        )

    def _path(self, step: int) -> Path:
        return self._only

    def _steps(self) -> list[int]:
        return []

    def _new_draft(self, step: int) -> Path:
        return self.folder / f"{SAVING}{self._only.name}-{uuid.uuid4().hex[:8]}"

    def _clear_leftovers(self) -> None:
        if (older := self._only.with_name(REPLACED + self._only.name)).exists():
            retire(older, self._only)
        for prefix in (f"{SAVING}{glob.escape(self._only.name)}-", DELETING):
            for path in self.folder.glob(prefix + "[0-9a-f]" * 8):
                shutil.rmtree(path, ignore_errors=True)
