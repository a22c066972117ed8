"""The controller's half of a save, and the upkeep of `output_dir/checkpoints`.

A folder gets and loses a `step-*` name only by a rename, so that a kill at any moment leaves each one whole.
"""

import glob
import json
import logging
import math
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from syncline.checkpoint import flex
from syncline.checkpoint.commit import collect_parts, complete_folder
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
from syncline.errors import InputError, RunError, SynclineError
from syncline.files import fsync, remove
from syncline.shards.box import ShardSpec

logger = logging.getLogger(__name__)

AUTO_EVERY_S = 600.0
_IN_SIGHT_S = 300.0
SAVING, DELETING, REPLACED, DAMAGED = ".saving-", ".deleting-", ".replaced-", "damaged-"
_LEFTOVER = re.compile(rf"({re.escape(SAVING)}\d{{6,}}-|{re.escape(DELETING)})[0-9a-f]{{8}}")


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
        self._scores: dict[int, float] = {}  # by step; higher is better
        self._has_scored = self._has_warned = False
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
        self._read_scores()

    def newest(self) -> Source | None:
        """The newest checkpoint that isn't known to be damaged, or None in a new run.

        Its tensors are checked by whoever loads them. Then `accept` it, or `pass_over` it and ask again."""
        reasons = []
        for step in reversed(_steps(self.folder)):
            if step in self._damaged:
                reasons.append(str(self._damaged[step]))
                continue
            if not _is_checkpoint(self._path(step)) and any(self._path(step).glob("*")):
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
        score = self._score(metrics or {})
        if score is not None and score > max(self._scores.values(), default=-math.inf):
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
        if (score := self._score(metrics)) is not None:
            self._scores = {**self._scores, step: score}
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
            self._scores = {at: score for at, score in self._scores.items() if self._path(at).exists()}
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
            self._retire(older, path)

    def _retire(self, older: Path, newer: Path) -> None:
        """What the user had put in the checkpoint goes to the one that takes its place."""
        for name in _files_in(older)[1]:
            if not os.path.lexists(newer / name):
                (newer / name).parent.mkdir(parents=True, exist_ok=True)
                (older / name).rename(newer / name)
        self._delete(older)

    def _prune(self, newest: int) -> None:
        steps = [step for step in self._steps() if step <= newest]
        scored = [step for step in steps if step in self._scores]
        best = max(scored, key=self._scores.__getitem__, default=None)
        for step in steps[: -self._config.keep]:
            real = os.path.realpath(self._path(step))
            if step != best and not any(path.is_relative_to(real) for path in self._spared):
                self._delete(self._path(step))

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

    def _delete(self, path: Path) -> None:
        if path.is_symlink():
            return
        own, foreign = _files_in(path)
        if foreign:  # they stay where they are
            for name in own:
                (path / name).unlink()
            return
        doomed = path.rename(self.folder / f"{DELETING}{uuid.uuid4().hex[:8]}")
        fsync(self.folder)
        shutil.rmtree(doomed, ignore_errors=True)  # what stays is cleared by the next run

    def _set_aside(self, step: int) -> None:
        path = self._path(step)
        aside = path.with_name(DAMAGED + path.name)
        if aside.exists():
            aside = aside.with_name(f"{aside.name}-{uuid.uuid4().hex[:8]}")
        path.rename(aside)
        self._scores.pop(step, None)
        logger.warning("%s is damaged, and is now %s. An older one is used.", path, aside.name)

    def _clear_leftovers(self) -> None:
        for path in [path for path in self.folder.glob(f"{REPLACED}step-*") if _is_checkpoint(path)]:
            original = finish_replacing(path.with_name(path.name.removeprefix(REPLACED)))
            if path.exists():
                self._retire(path, original)
        for path in [path for path in self.folder.glob(".*") if _LEFTOVER.fullmatch(path.name)]:
            remove(path)

    def _read_scores(self) -> None:
        best = self._config.keep_best
        if best is None:
            return
        for step in self._steps():
            try:
                metrics = read_manifest(self._path(step)).metrics
            except SynclineError as error:
                logger.warning("checkpoint.keep_best passes over %s. %s", self._path(step).name, error)
                continue
            if best.metric in metrics and (score := self._score(metrics)) is not None:
                self._scores[step] = score

    def _score(self, metrics: Mapping[str, float]) -> float | None:
        best = self._config.keep_best
        evaluated = sorted(name for name in metrics if name.startswith("eval/"))
        if best is None or not evaluated:
            return None
        if best.metric not in metrics:
            fix = f"Use one of {', '.join(evaluated)}."
            if best.metric.startswith("eval/pass@") and "eval/pass@1" not in metrics:
                fix = f"No reward told right from wrong: give the one that does `accuracy: true`. {fix}"
                # That follows from the scores, which mustn't end a run that is under way.
                if self._has_scored:
                    if not self._has_warned:
                        logger.warning(
                            "checkpoint.keep_best passes over evaluations with no accuracy. %s", fix
                        )
                    self._has_warned = True
                    return None
            raise InputError(f"checkpoint.keep_best is {best.metric}. {fix}")
        self._has_scored = True
        value = metrics[best.metric]
        return (value if best.mode == "max" else -value) if math.isfinite(value) else None

    def _steps(self) -> list[int]:
        """Pruning may leave a folder that holds only the user's files, and that is no checkpoint."""
        return [step for step in _steps(self.folder) if _is_checkpoint(self._path(step))]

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
            self._retire(older, self._only)
        for prefix in (f"{SAVING}{glob.escape(self._only.name)}-", DELETING):
            for path in self.folder.glob(prefix + "[0-9a-f]" * 8):
                shutil.rmtree(path, ignore_errors=True)


def finish_replacing(path: str | os.PathLike[str]) -> Path:
    """Puts back the checkpoint at `path`, if a save was killed between its two renames. Gives the real path."""
    real = Path(os.path.realpath(os.path.expanduser(path)))
    if not real.exists() and (older := real.with_name(REPLACED + real.name)).exists():
        older.rename(real)
    return real


def step_folder(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06}"


def latest_run_state(folder: Path) -> dict[str, Any]:
    """Of the newest checkpoint whose manifest is sound, without a look at its tensors. Empty if there is none."""
    for step in reversed(_steps(folder)):
        with suppress(InputError):
            return read_manifest(step_folder(folder, step)).run_state or {}
    return {}


def _steps(folder: Path) -> list[int]:
    names = (re.fullmatch(r"step-(\d{6}|[1-9]\d{6,})", path.name) for path in folder.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def _is_checkpoint(path: Path) -> bool:
    """Whole or damaged."""
    return (path / MANIFEST).exists() or any(path.glob(flex.PART_PATTERN))


def _files_in(path: Path) -> tuple[list[str], list[str]]:
    """Those that the manifest lists, itself last, and the others. With no sound manifest, all are others."""
    found = {
        each.relative_to(path).as_posix()
        for each in path.rglob("*")
        if each.is_symlink() or not each.is_dir()
    }
    try:
        own = [name for name in (*read_manifest(path).files, MANIFEST) if name in found]
    except InputError:
        own = []
    return own, sorted(found.difference(own))
