"""What happens around either loop: logging, evaluating, saving and exporting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from syncline.checkpoint.store import CheckpointStore
from syncline.cluster.group import WorkerGroup
from syncline.driver.budget import Budget
from syncline.driver.driver import DriverState
from syncline.driver.worker import Worker
from syncline.errors import RunError
from syncline.pipeline.timeline import Event, write_timeline
from syncline.recipes.export import export_final
from syncline.recipes.inputs import Inputs
from syncline.recipes.lookahead import dump_lookahead
from syncline.recipes.resume import RunState
from syncline.report.folder import METRICS, SAMPLES, Record, RunFolder
from syncline.report.monitor import Monitor
from syncline.report.progress import Progress
from syncline.samples import Group
from syncline.stopping import exit_as_asked, stop_signal

Evaluate = Callable[[], dict[str, float]]


class Pacer(Protocol):
    """What gives a loop its batches. `driver.Driver` says what each of these means."""

    @property
    def budget(self) -> Budget: ...

    @property
    def unpublished(self) -> int: ...

    @property
    def is_done(self) -> bool: ...

    def state(self) -> DriverState: ...

    def finished_groups(self) -> list[Group]: ...


@dataclass(frozen=True)
class Logged:
    """What one optimizer step leaves in the run's folder."""

    metrics: dict[str, Any]
    samples: Sequence[Record]
    events: list[list[Event]]


@dataclass
class Run:
    inputs: Inputs
    workers: WorkerGroup[Worker]
    driver: Pacer
    folder: RunFolder
    store: CheckpointStore
    evaluate: Evaluate | None
    progress: Progress
    monitor: Monitor
    state: RunState  # as of the last batch's end
    saved: RunState | None  # what the newest checkpoint holds
    files: Callable[[], dict[str, bytes]] = dict  # the recipe's own, for each checkpoint's folder
    metrics: dict[str, Any] = field(default_factory=dict)  # the latest value of each

    _checked_step: int = 0  # of the last evaluation, or of the start

    def begin(self) -> None:
        self.monitor.begin(resumes=self.saved is not None)
        self._checked_step = self.state.step
        if self.saved is None or self.state.evaluation_due:
            evaluation = self._evaluate()
            # is_due comes first: it refuses a keep_best metric that evaluations don't give.
            if self.store.is_due(self.state.step, evaluation) and self.saved is not None:
                self.save(evaluation, self.driver.finished_groups())
        self.progress.doing("training")

    def finish_batch(self, steps: Sequence[Logged]) -> None:
        """Logs the batch's steps, then evaluates, saves and stops if any of those is due."""
        for step in steps:
            self._log(step)
        driver = self.driver
        optimizer_steps = self.state.optimizer_steps + len(steps)
        self._note(step=driver.budget.step, optimizer_steps=optimizer_steps, **dict(driver.state()))
        if len(self.inputs.setup.trained_roles) > 1:
            self._note(role_steps=self.workers.call(Worker.role_steps)[0])
        # Between publishes the sampler's weights aren't the trainer's, so evaluations and saves wait for one.
        every = self.inputs.setup.config.eval.every
        self._note(
            evaluation_due=every is not None and self.state.step // every > self._checked_step // every
        )
        evaluation = self._evaluate() if self.state.evaluation_due and not driver.unpublished else {}
        if driver.is_done:
            return
        if stop_signal() or (not driver.unpublished and self.store.is_due(self.state.step, evaluation)):
            self.save(evaluation, driver.finished_groups())
        if stop_signal():
            self._wait_for_save()
            self.progress.say(f"Stopped and saved at step {self.state.step}. The same command resumes.")
            exit_as_asked()

    def finish(self) -> None:
        if self.state.step == 0:
            raise RunError(
                "The data ran out before any batch made an optimizer step. See the warnings above."
            )
        self._note(**dict(self.driver.state()))  # the data may have ended on rows that made no batch
        if self.state.evaluated_step != self.state.step and self._evaluate():
            self._note(evaluated_to_close=True)
        self.progress.doing("saving")
        if self.state != self.saved:
            self.save(
                {name: value for name, value in self.metrics.items() if name.startswith("eval/")},
                self.driver.finished_groups(),
                is_last=True,
            )
        self._wait_for_save()
        export_final(self.workers, self.inputs, self.folder.path / "final", self.state.step)
        self.progress.say(f"Done at step {self.state.step}. The model is in {self.folder.path / 'final'}")

    def rescue(self) -> None:
        """After a failure that left the weights as the last batch did, keeps the steps made so far."""
        if not self.workers.closed and self.state.step > (self.saved.step if self.saved else 0):
            self.save({}, [])
            self._wait_for_save()
            self.progress.say(
                f"Saved step {self.state.step}. Once the fault is mended, the same command resumes."
            )

    def save(
        self, evaluation: Mapping[str, float], lookahead: Sequence[Group], is_last: bool = False
    ) -> None:
        """Returns once the ranks have copied their state. The writing goes on in the background."""
        self.folder.flush()
        jobs = self.store.begin(
            self.state.model_dump(),
            self.workers.call(Worker.prepare_save),
            evaluation,
            dump_lookahead(lookahead) | self.files(),
        )
        self.workers.call_each(Worker.save, [(job, is_last) for job in jobs])
        self.saved = self.state

    def _wait_for_save(self) -> None:
        self.workers.call(Worker.prepare_save)  # waits on the ranks, and notices at once if one has died
        self.store.wait()

    def _note(self, **changes: Any) -> None:
        self.state = self.state.model_copy(update=changes)

    def _evaluate(self) -> dict[str, float]:
        if self.evaluate is None:
            return {}
        self.progress.doing("evaluating")
        metrics = self.evaluate()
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
        self.progress.step(step.metrics, self.driver.budget.total)
        self.monitor.log(step.metrics)
        if any(step.events):
            write_timeline(self.folder.path / "timeline.json", step.events)
