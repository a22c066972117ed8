"""What happens around either loop: logging, evaluating, saving and exporting."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from syncline.checkpoint.store import CheckpointStore, step_folder
from syncline.cluster.group import WorkerGroup
from syncline.data.stream import PromptStream
from syncline.driver.budget import Budget
from syncline.driver.driver import DriverState
from syncline.driver.lookahead import dump_lookahead
from syncline.errors import InputError, RunError, SynclineError
from syncline.pipeline.timeline import Event, write_timeline
from syncline.recipes.inputs import Inputs
from syncline.report.folder import METRICS, SAMPLES, TIMELINE, Record, RunFolder
from syncline.report.monitor import Monitor
from syncline.report.progress import Progress
from syncline.run.export import describe_export, export_final
from syncline.run.identity import require_same_base
from syncline.run.results import reference_of
from syncline.run.resume import RunState
from syncline.runtime.model import Model
from syncline.runtime.worker import Worker
from syncline.samples import Group, TokenSequence
from syncline.stopping import exit_as_asked, stop_signal

logger = logging.getLogger(__name__)

Evaluate = Callable[[], dict[str, float]]
_PROBE = TokenSequence([0, 1, 2], [3])


class Pacer(Protocol):
    """What gives a loop its batches. `driver.Driver` says what each of these means."""

    @property
    def budget(self) -> Budget: ...

    @property
    def unpublished(self) -> int: ...

    @property
    def is_done(self) -> bool: ...

    @property
    def stream(self) -> PromptStream[Any]: ...

    def mark(self) -> DriverState: ...

    def lookahead(self) -> list[Group]: ...


@dataclass(frozen=True)
class Training:
    """A recipe's own parts, which last as long as the workers do."""

    driver: Pacer
    policy: Model
    evaluate: Evaluate | None
    loop: Callable[["Run"], None]
    files: Callable[[], dict[str, bytes]] = dict  # for each checkpoint's folder
    can_save: Callable[[], bool] = lambda: True  # whether those are as the last batch left them


@dataclass(frozen=True)
class Logged:
    """What one optimizer step leaves in the run's folder."""

    metrics: dict[str, Any]
    samples: Sequence[Record]
    events: list[list[Event]]


@dataclass
class Run:
    inputs: Inputs
    model_files: Mapping[str, bytes]
    workers: WorkerGroup[Worker]
    training: Training
    folder: RunFolder
    store: CheckpointStore
    progress: Progress
    monitor: Monitor
    asked: RunState  # the run that the config describes
    state: RunState  # as of the end of the last batch that changed anything
    saved: RunState | None  # what the newest checkpoint holds
    metrics: dict[str, Any] = field(default_factory=dict)  # the latest value of each

    _checked_step: int = 0  # of the last evaluation, or of the start
    _steps_noted: int = 0  # of those that these workers have made

    def begin(self) -> None:
        self.monitor.begin(resumes=self.saved is not None)
        self._checked_step, driver = self.state.step, self.training.driver
        self._note(fault_position=None, **dict(driver.mark()))
        if self.saved is None or (self.state.evaluation_due and not driver.unpublished):
            evaluation = self._evaluate()
            # is_due comes first: it refuses a keep_best metric that evaluations don't give.
            if self.store.is_due(self.state.step, evaluation) and self.saved is not None:
                self._save(evaluation)
        self.progress.doing("training")

    def finish_batch(self, steps: Sequence[Logged], has_effect: bool = False) -> None:
        """Logs the batch's steps, then evaluates, saves and stops if any of those is due.

        A batch with no step and no other effect isn't noted, so that a resume tries its rows again.
        """
        driver, evaluation = self.training.driver, {}
        for step in steps:
            self._log(step)
        if steps or has_effect:
            self._note_batch(len(steps))
            # Between publishes the sampler's weights aren't the trainer's, so evaluations wait for one.
            if self.state.evaluation_due and not driver.unpublished and not stop_signal():
                evaluation = self._evaluate()
        if driver.is_done:
            return
        if stop_signal():
            self.rescue(None, evaluation)
            exit_as_asked()
        # Saves wait too, since they would otherwise hold both sets of weights.
        if (
            (steps or has_effect)
            and not driver.unpublished
            and self.store.is_due(self.state.step, evaluation)
        ):
            self._save(evaluation)

    def finish(self) -> None:
        driver, config = self.training.driver, self.inputs.setup.config
        if driver.budget.left:
            driver.budget.require_progress(config.algorithm.steps_per_batch)
        self._note(**dict(driver.mark()))  # the data may have ended on rows that made no batch
        if self.state.evaluated_step != self.state.step and self.training.evaluate is not None:
            if stop_signal():  # the job may be killed before the evaluation ends
                self._save({})
            self._evaluate()
            self._note(evaluated_to_close=True)
        self.progress.doing("saving")
        if self.state != self.saved:
            self.state = self.state.adopting(self.asked)
            self._save({n: value for n, value in self.metrics.items() if n.startswith("eval/")}, is_last=True)
        self._wait_for_save()
        self.folder.require_held()
        require_same_base(self.inputs.setup.spec, self.state.identity)
        checkpoint = step_folder(self.store.folder, self.state.step)
        description = describe_export(self.inputs, self.state.step, checkpoint)
        export_final(
            self.workers,
            self.inputs,
            self.model_files,
            self.folder,
            description | {"reference": reference_of(self.state.config)},
        )
        self.progress.say(f"Done at step {self.state.step}. The model is in {self.folder.path / 'final'}")

    def rescue(self, fault: SynclineError | None, evaluation: Mapping[str, float] | None = None) -> None:
        """On a stop, or after a `fault` that left the weights as the last batch did, keeps the work done so far."""
        if not self.folder.is_held:
            return None if fault else self.folder.require_held()
        if isinstance(fault, InputError):
            self._note(fault_position=self.training.driver.stream.state()["position"] + 1)
        try:
            if self._is_worth_saving(fault) and self._is_between_batches():
                self._save(evaluation or {})
                self._wait_for_save()
                if fault:
                    self.progress.say(
                        f"Saved step {self.state.step}. Once the fault is mended, the same command resumes."
                    )
        except SynclineError as failure:
            if fault is None:
                raise
            if str(failure) != str(fault):
                logger.warning("The steps since the last checkpoint could not be saved. %s", failure)
        if fault is None and self.saved is not None and not self.workers.closed:
            self._wait_for_save()
            self.progress.say(f"Stopped and saved at step {self.saved.step}. The same command resumes.")
        elif fault is None and self.state.step == 0:
            self.progress.say("Stopped before the first step, with nothing to save.")

    def _is_worth_saving(self, fault: SynclineError | None) -> bool:
        if self.saved is None:
            return self.state.step > 0 or any(self.state.role_steps.values())
        return self.state != self.saved and (
            not isinstance(fault, RunError) or self.state.step > self.saved.step
        )

    def _is_between_batches(self) -> bool:
        training = self.training
        if self.workers.closed or training.policy.steps_made != self._steps_noted or not training.can_save():
            return False
        counts = self.workers.call(Worker.role_steps)[0]
        return all(count == self.state.role_steps.get(role, 0) for role, count in counts.items())

    def _note_batch(self, steps: int) -> None:
        budget, every = self.training.driver.budget, self.inputs.setup.config.eval.every
        self._steps_noted += steps
        self.state = self.state.adopting(self.asked)
        is_due = every is not None and budget.step // every > self._checked_step // every
        self._note(
            step=budget.step,
            optimizer_steps=self.state.optimizer_steps + steps,
            failed_batches=budget.failed_batches,
            evaluation_due=self.state.evaluation_due or is_due,
            **dict(self.training.driver.mark()),
        )
        if len(self.inputs.setup.trained_roles) > 1:
            self._note(role_steps=self.workers.call(Worker.role_steps)[0])

    def _save(self, evaluation: Mapping[str, float], is_last: bool = False) -> None:
        """Returns once the ranks have copied their state. The writing goes on in the background."""
        self._require_sound_weights()
        files = dump_lookahead(self.training.driver.lookahead()) | self.training.files()
        self.folder.flush()
        held = self.workers.call(Worker.prepare_save, self.state.unpublished > 0)
        jobs = self.store.begin(self.state.model_dump(mode="json"), held, evaluation, files)
        self.workers.call_each(Worker.save, [(job, is_last) for job in jobs])
        self.saved = self.state

    def _require_sound_weights(self) -> None:
        """Or a sound checkpoint would be pruned for this one. Finite weights may still overflow when used."""
        if names := [name for names in self.workers.call(Worker.diverged) for name in names]:
            fault = f"{names[0]} has overflowed"
        elif not all(map(math.isfinite, self.training.policy.logprobs([_PROBE], 1.0)[0])):
            fault = "the model's outputs are not finite"
        else:
            return
        kept = f"The checkpoint of step {self.saved.step} stays. " if self.saved else ""
        raise RunError(
            f"Training has diverged: after step {self.state.step}, {fault}, so it is not saved. "
            f"{kept}Lower the learning rate."
        )

    def _wait_for_save(self) -> None:
        self.workers.call(Worker.prepare_save)  # waits on the ranks, and notices at once if one has died
        self.store.wait()

    def _note(self, **changes: Any) -> None:
        self.state = self.state.model_copy(update=changes)

    def _evaluate(self) -> dict[str, float]:
        if self.training.evaluate is None:
            return {}
        self.progress.doing("evaluating")
        metrics = self.training.evaluate()
        self.folder.append(METRICS, [line := {"step": self.state.step, **metrics}])
        self.monitor.log(line)
        self.metrics |= metrics
        self._checked_step = self.state.step
        self._note(evaluated_step=self.state.step, evaluated_to_close=False, evaluation_due=False)
        self.progress.evaluation(f"held-out, step {self.state.step}", metrics)
        self.progress.doing("training")
        return metrics

    def _log(self, step: Logged) -> None:
        self.folder.append(SAMPLES, step.samples)
        self.folder.append(METRICS, [step.metrics])
        self.metrics |= step.metrics
        self.progress.step(step.metrics, self.training.driver.budget.total)
        self.monitor.log(step.metrics)
        if any(step.events):
            write_timeline(self.folder.path / TIMELINE, step.events)
