"""What happens around the RL loop: loading, logging, evaluating, saving and exporting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from syncline.checkpoint.store import CheckpointStore
from syncline.cluster.group import WorkerGroup
from syncline.driver.driver import Batch, Driver
from syncline.driver.placement import Placement
from syncline.driver.worker import Worker
from syncline.errors import RunError
from syncline.pipeline.timeline import write_timeline
from syncline.recipes.evaluate import Evaluator
from syncline.recipes.export import export_final
from syncline.recipes.grpo import Outcome
from syncline.recipes.inputs import Inputs
from syncline.recipes.lookahead import dump_lookahead
from syncline.recipes.resume import RunState
from syncline.recipes.signals import StopRequest
from syncline.report.folder import METRICS, SAMPLES, RunFolder
from syncline.report.metrics import group_metrics, sample_record
from syncline.report.progress import Progress
from syncline.samples import Group

_PHASES = ("time/sample", "time/score", "time/update", "time/sync")


@dataclass
class Run:
    inputs: Inputs
    placement: Placement
    driver: Driver
    folder: RunFolder
    store: CheckpointStore
    evaluator: Evaluator | None
    progress: Progress
    stop_request: StopRequest
    state: RunState  # as of the last batch's end
    saved: RunState | None  # what the newest checkpoint holds
    metrics: dict[str, Any] = field(default_factory=dict)  # the latest value of each

    _checked_step: int = 0  # when an evaluation was last considered

    @property
    def workers(self) -> WorkerGroup[Worker]:
        return self.placement.trainers

    def begin(self) -> None:
        self._checked_step = self.state.step
        if self.saved is None or self.state.evaluation_due:
            evaluation = self._evaluate()
            # is_due comes first: it refuses a keep_best metric that evaluations don't give.
            if self.store.is_due(self.state.step, evaluation) and self.saved is not None:
                self.save(evaluation, self.driver.finished_groups())
        self.progress.doing("training")

    def finish_batch(self, batch: Batch, outcome: Outcome, committed: Mapping[str, float]) -> None:
        """Logs the batch's steps, then evaluates, saves and stops if any of those is due."""
        self._log(batch, outcome, committed)
        driver = self.driver
        optimizer_steps = self.state.optimizer_steps + len(outcome.steps)
        self._note(step=driver.budget.step, optimizer_steps=optimizer_steps, **dict(driver.state()))
        # Between publishes the sampler's weights aren't the trainer's, so evaluations and saves wait for one.
        evaluation = {} if driver.unpublished else self._evaluate_if_due()
        if driver.is_done:
            return
        if self.stop_request.signal or (
            not driver.unpublished and self.store.is_due(self.state.step, evaluation)
        ):
            self.save(evaluation, driver.finished_groups())
        if self.stop_request.signal:
            self._wait_for_save()
            self.progress.say(f"Stopped and saved at step {self.state.step}. The same command resumes.")
            self.stop_request.stop()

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
            )
        self._wait_for_save()
        export_final(self.workers, self.inputs, self.folder.path / "final", self.state.step)
        self.progress.say(f"Done after {self.state.step} steps. The model is in {self.folder.path / 'final'}")

    def rescue(self) -> None:
        """After a failure that left the weights as the last batch did, keeps the steps made so far."""
        if not self.workers.closed and self.state.step > (self.saved.step if self.saved else 0):
            self.save({}, [])
            self._wait_for_save()
            self.progress.say(
                f"Saved step {self.state.step}. Once the fault is mended, the same command resumes."
            )

    def save(self, evaluation: Mapping[str, float], lookahead: Sequence[Group]) -> None:
        """Returns once the ranks have copied their state. The writing goes on in the background."""
        self.folder.flush()
        jobs = self.store.begin(
            self.state.model_dump(),
            self.workers.call(Worker.prepare_save),
            evaluation,
            dump_lookahead(lookahead),
        )
        self.workers.call_each(Worker.save, [(job,) for job in jobs])
        self.saved = self.state

    def _wait_for_save(self) -> None:
        self.workers.call(Worker.prepare_save)  # waits on the ranks, and notices at once if one has died
        self.store.wait()

    def _note(self, **changes: Any) -> None:
        self.state = self.state.model_copy(update=changes)

    def _evaluate_if_due(self) -> dict[str, float]:
        every, step = self.inputs.setup.config.eval.every, self.state.step
        due = every is not None and step // every > self._checked_step // every
        self._checked_step = step
        self._note(evaluation_due=due)
        return self._evaluate() if due else {}

    def _evaluate(self) -> dict[str, float]:
        if self.evaluator is None:
            return {}
        self.progress.doing("evaluating")
        evaluate = partial(self.evaluator.run, self.placement.sampler, self.driver.trainer_state)
        metrics, _ = self.driver.borrow_sampler(evaluate)
        self.folder.append(METRICS, [{"step": self.state.step, **metrics}])
        self.metrics |= metrics
        self._note(evaluated_step=self.state.step, evaluated_to_close=False, evaluation_due=False)
        self.progress.evaluation(f"held-out, step {self.state.step}", metrics)
        self.progress.doing("training")
        return metrics

    def _log(self, batch: Batch, outcome: Outcome, committed: Mapping[str, float]) -> None:
        """A batch's first step is charged with its sampling and scoring, and its last with the sync."""
        limit = self.inputs.setup.config.log.samples_per_step
        shared = batch.metrics | group_metrics(batch.groups)
        for step in outcome.steps:
            line = step.metrics | {name: value for name, value in shared.items() if name not in step.metrics}
            line |= committed
            if step is not outcome.steps[-1]:
                line |= {"sync/bytes": 0, "time/sync": 0.0}
            line["step_time"] = sum(line[phase] for phase in _PHASES)
            shared |= {"time/sample": 0.0, "time/score": 0.0}
            samples = step.samples if limit == "all" else step.samples[:limit]
            records = (
                sample_record(step.metrics["step"], s.group, s.completion, s.example.advantage)
                for s in samples
            )
            self.folder.append(SAMPLES, records)
            self.folder.append(METRICS, [line])
            self.metrics |= line
            self.progress.step(line, self.driver.budget.total)
            if any(step.events):
                write_timeline(self.folder.path / "timeline.json", step.events)
