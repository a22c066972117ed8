"""The controller's half of a save, and when one is due."""

import json
import logging
import math
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from syncline.checkpoint.best import Ranking
from syncline.checkpoint.commit import collect_parts, complete_folder
from syncline.checkpoint.manifest import write_manifest
from syncline.checkpoint.source import Source, open_source
from syncline.checkpoint.stored import Stored, is_moment, role_of
from syncline.checkpoint.upkeep import StepFolders
from syncline.checkpoint.writer import SaveJob, assign_writers
from syncline.config.checkpoint import CheckpointConfig
from syncline.config.duration import seconds
from syncline.errors import InputError, RunError
from syncline.files import fsync
from syncline.shards.box import ShardSpec

logger = logging.getLogger(__name__)

AUTO_EVERY_S = 600.0
_IN_SIGHT_S = 300.0


class CheckpointStore:
    """Clears away what killed saves left, so make it only once the run's folder is locked."""

    def __init__(
        self,
        folder: Path | StepFolders,
        config: CheckpointConfig,
        model_files: Mapping[str, bytes],
        timeout_s: float = 120,
        carried: Mapping[str, Stored] = {},
    ) -> None:
        """Each checkpoint has `carried`."""
        self._folders = folder if isinstance(folder, StepFolders) else StepFolders(folder)
        self.folder, self._carried = self._folders.folder, carried
        self._config, self._model_files, self._timeout_s = config, model_files, timeout_s
        self._last_step, self._last_time = 0, time.monotonic()
        self._last_metrics: Mapping[str, float] = {}
        self._pending: Future[None] | None = None
        self._longest_save_s = 0.0
        self.has_completed_a_save = False
        self._awaited, self._abandoned = threading.Event(), threading.Event()
        if "flex" not in config.save_formats:
            logger.warning("checkpoint.save_formats lacks flex, so this run can't be resumed.")
        self._folders.clear_leftovers()
        self._ranking = Ranking(
            config.keep_best, {step: self._folders.path(step) for step in self._folders.steps()}
        )

    def newest(self) -> Source | None:
        """As `StepFolders.newest`. The next save is due as if this one had just been made."""
        if (found := self._folders.newest()) is None:
            return None
        self._last_step, self._last_metrics = found[0], found[1].metrics
        return open_source(self._folders.path(self._last_step), "flex")

    def accept(self, *, was_loaded: bool = True) -> None:
        self._folders.accept(was_loaded=was_loaded)
        self._forget_missing()

    def pass_over(self, error: InputError) -> bool:
        return self._folders.pass_over(error)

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
        draft, shares = self._folders.new_draft(step), self.shares(held)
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
            self._folders.name(draft, step)
            self.has_completed_a_save = True
            self._folders.prune(step, self._config.keep, self._ranking.best_of)
            self._folders.hide_older_credentials(step)
            self._longest_save_s = self.longest_save_s
        except Exception as error:
            shutil.rmtree(draft, ignore_errors=True)
            self._forget_missing()
            done.set_exception(self._failure(step, error))
        else:
            done.set_result(None)

    def _forget_missing(self) -> None:
        self._ranking.keep_only(lambda step: self._folders.path(step).exists())

    def _failure(self, step: int, cause: Exception) -> RunError:
        error = RunError(
            f"Saving {self._folders.path(step)} failed; earlier checkpoints are unharmed. {cause}"
        )
        error.__cause__ = cause
        return error
