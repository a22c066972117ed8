"""Feeds a run's metrics to its trackers, its warnings and its report. No fault in any of them ends the run."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from syncline.config.schema import Config
from syncline.report.diagnosis import Diagnosis
from syncline.report.folder import REPORT, Record, RunFolder
from syncline.report.history import read_metrics
from syncline.report.page import write_report
from syncline.report.progress import Progress
from syncline.report.trackers import TRACKERS, Tracker

logger = logging.getLogger(__name__)


class Monitor(AbstractContextManager["Monitor"]):
    def __init__(self, folder: RunFolder, config: Config, progress: Progress) -> None:
        self._folder, self._run_dir, self._config, self._progress = folder, folder.path, config, progress
        self._trackers: dict[str, Tracker] = {}
        self._diagnosis = Diagnosis(config)
        self._has_begun = False
        self._early_end: str | None = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """A run that was refused, or already finished, leaves the folder's report as it was."""
        is_due = self._has_begun or (error is None and not (self._run_dir / REPORT).exists())
        if is_due and self._folder.is_held:
            self._warn(has_ended=True)
            self._report(error)
        self._close_trackers(failed=isinstance(error, Exception))

    def begin(self, resumes: bool) -> None:
        """Starts the trackers, and replays metrics.jsonl to them. Call it after each rewind of the logs."""
        self._close_trackers(failed=True)
        self._has_begun, self._early_end, self._diagnosis = True, None, Diagnosis(self._config)
        for name in self._config.log.to:
            with self._dropped_on_fault(name):
                self._trackers[name] = TRACKERS[name](self._run_dir, self._config, resumes)
        for record in read_metrics(self._run_dir):
            self._track(record)
            self._diagnosis.note(record)

    def catch_up(self) -> None:
        """Sends W&B what it lacks of a finished run, which may have ended while W&B was down."""
        if "wandb" in self._config.log.to and os.environ.get("WANDB_MODE") not in ("offline", "disabled"):
            with self._dropped_on_fault("wandb"):
                self._trackers["wandb"] = TRACKERS["wandb"](self._run_dir, self._config, True)
                for record in read_metrics(self._run_dir):
                    self._track(record)

    def log(self, record: Record) -> None:
        self._track(record)
        if self._diagnosis.note(record):
            self._warn()

    def stop_early(self, step: int, reason: str) -> None:
        self._progress.say(f"Stopping early at step {step}: {reason}.")
        self._early_end = f"The run stopped early at step {step}: {reason}."

    def _warn(self, has_ended: bool = False) -> None:
        for warning in self._diagnosis.warnings(has_ended):
            logger.warning("%s", warning)

    def _report(self, error: BaseException | None) -> None:
        ending = self._early_end if error is None else "The run was stopped before its end."
        if isinstance(error, Exception):
            ending = f"The run failed: {str(error) or type(error).__name__}"
        path = self._run_dir / REPORT
        try:
            if (gist := write_report([self._run_dir], path, ending)) and error is None:
                self._progress.say(gist)
            self._progress.say(f"The report is {path}")
        except Exception as fault:
            logger.warning(
                "No report was written. To try again: syncline report %s\n%s", self._run_dir, fault
            )

    def _track(self, record: Record) -> None:
        for name, tracker in list(self._trackers.items()):
            with self._dropped_on_fault(name):
                tracker.log(record)

    def _close_trackers(self, failed: bool) -> None:
        for name in list(self._trackers):
            with self._dropped_on_fault(name):
                self._trackers.pop(name).close(failed)

    @contextmanager
    def _dropped_on_fault(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            logger.warning(
                "log.to: %s failed, and the run goes on without it. metrics.jsonl has every step. %s: %s",
                name,
                type(fault).__name__,
                fault,
            )
            if tracker := self._trackers.pop(name, None):
                with suppress(Exception):
                    tracker.close(False)
