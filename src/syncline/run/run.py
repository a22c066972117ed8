"""What happens between a recipe's batches: when the run evaluates, saves, stops and ends."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from syncline.checkpoint.folders import step_folder
from syncline.checkpoint.store import CheckpointStore
from syncline.config.checkpoint import SETUP_CHANGES
from syncline.config.schema import Config
from syncline.driver.base import Driver
from syncline.driver.batch import Batch
from syncline.errors import InputError, RunError, SynclineError
from syncline.run.cadence import Cadence
from syncline.run.callbacks import Callbacks
from syncline.run.early_stopping import Watched
from syncline.run.outputs import Outputs
from syncline.run.resume import RunState
from syncline.run.time_limit import TimeLimit
from syncline.runtime.runtime import Runtime
from syncline.runtime.saving import begin_save, finish_save, require_sound_weights, reserve_save, steps_of
from syncline.runtime.state import dump_state
from syncline.samples import Group
from syncline.stopping import OUT_OF_TIME, exit_as_asked, stop_signal

logger = logging.getLogger(__name__)


@dataclass
class Run:
    runtime: Runtime
    driver: Driver
    outputs: Outputs
    store: CheckpointStore
    limit: TimeLimit
    evaluate: Callable[[], tuple[dict[str, float], list[Group]]] | None
    eval_setup: str | None  # the digest of what that measures
    callbacks: Callbacks
    asked: RunState  # the run that the config describes
    state: RunState  # as of the end of the last batch that changed anything
    saved: RunState | None  # what the newest checkpoint holds
    metrics: dict[str, Any] = field(default_factory=dict)  # the latest value of each

    _has_epoch_to_save: bool = False
    _has_buffers: bool = False  # whether the ranks have those that a save copies to
    _save_stall_s: float = 0.0  # for which the last save held up the run
    _batch: Batch | None = None  # that the recipe has been given, until `state` takes it in

    @property
    def config(self) -> Config:
        return self.runtime.config

    def batches(self) -> Iterator[Any]:
        """A recipe's loop. Each batch's steps are logged, and the run evaluated, saved or stopped, before the next."""
        self._begin()
        self.limit.begin_batch()
        for batch in self.driver.batches():
            self._reserve()
            self._batch = batch
            if batch.can_train:
                yield batch
            self._finish_batch(batch)
            self.limit.begin_batch()
        self._finish()

    def _begin(self) -> None:
        self.outputs.monitor.begin(resumes=self.saved is not None)
        self._note(fault_position=None, **dict(self.driver.mark()))
        if not self.driver.budget.is_stopped:
            self._note(stopped_by=None)
        self._reserve()
        if self.saved is None or (self.state.evaluation_due and not self.driver.unpublished):
            evaluation = self._evaluate()
            self._heed(evaluation)
            # is_due comes first: it refuses a keep_best metric that evaluations don't give.
            if self.store.is_due(self.state.step, evaluation) and self.saved is not None:
                self._save(evaluation)
        self.outputs.progress.doing("training")

    def _reserve(self) -> None:
        """Only once a save is in sight that training will go on beside. The others make no copy."""
        config, state, total = self.config, self.state, self.driver.budget.total
        if self._has_buffers or state.step + 1 >= total:
            return
        ahead = state, total - 1 - state.step, config.batch_size / config.algorithm.steps_per_batch
        periods = config.checkpoint.every, config.eval.every if config.checkpoint.keep_best else None
        is_ahead = any(Cadence(every, self.driver.stream).is_ahead(*ahead) for every in periods)
        if is_ahead or self.store.is_in_sight(state.step, total, self.limit.wants_a_save_in_s):
            reserve_save(self.runtime.workers, self.store)
            self._has_buffers = True

    def _finish_batch(self, batch: Batch) -> None:
        """A batch with no step and no other effect isn't noted, so that a resume tries its rows again."""
        driver, evaluation = self.driver, {}
        batch.close()
        committed = driver.commit(len(batch.steps), batch.idle_reason, batch.is_fault, batch.trains_policy)
        policy = self.runtime.models["policy"]
        for line in self.outputs.log_steps(batch.logs(committed), driver.budget.total, policy):
            self.metrics |= line
            self.callbacks.tell("step", line)
        self.limit.end_batch(has_effect := bool(batch.steps) or batch.has_effect)
        self._time_save()
        if has_effect:
            graders = self.state.graders
            self._note_batch()
            for source, grader in self.state.graders.items() if self.config.data.pass_rate else ():
                if grader != graders.get(source):
                    of = f" in {driver.stream.listed[source]}" if driver.stream.listed else ""
                    self.outputs.progress.say(f'data.pass_rate goes by the reward "{grader}"{of}')
            # Between publishes the sampler's weights aren't the trainer's, so evaluations wait for one.
            may_evaluate = not (driver.unpublished or stop_signal() or self.callbacks.fault)
            if self.state.evaluation_due and may_evaluate:
                evaluation = self._evaluate()
            self._heed(evaluation)
        if driver.is_done:
            return
        # Saves wait too, since they would otherwise hold both sets of weights.
        may_save = has_effect and not driver.unpublished and not stop_signal()
        is_wanted = self._has_epoch_to_save or self.limit.wants_a_save_in_s < 0
        if may_save and (self.store.is_due(self.state.step, evaluation) or is_wanted):
            self._save(evaluation)
        if stop_signal():
            self.rescue(None, evaluation)
            exit_as_asked()

    def _heed(self, evaluation: Mapping[str, float]) -> None:
        """Ends the run, if early stopping or a callback asks for that. `evaluation` has just been made, or is empty."""
        rule, callbacks, budget = self.config.eval.early_stopping, self.callbacks, self.driver.budget
        if evaluation:
            self._note(watched=self.state.watched.after(rule, self.state.step, evaluation))
            callbacks.tell("evaluation", {"step": self.state.step, **evaluation})
        self._note(stopped_by=self.state.stopped_by or callbacks.stopped_by)
        self._raise_if_a_callback_did(evaluation)
        reason = self.state.watched.verdict(rule)
        if budget.left and (reason or self.state.stopped_by):
            budget.is_stopped = True
            reason = reason or f'the callback "{self.state.stopped_by}" asked for it'
            self.outputs.monitor.stop_early(self.state.step, reason)

    def _raise_if_a_callback_did(self, evaluation: Mapping[str, float]) -> None:
        if fault := self.callbacks.fault:
            self.rescue(RunError(f"A callback raised {fault!r}."), evaluation)
            raise fault

    def _finish(self) -> None:
        driver, outputs = self.driver, self.outputs
        if driver.budget.left:
            driver.budget.require_progress(self.config.algorithm.steps_per_batch)
        self._note(**dict(driver.mark()))  # the data may have ended on rows that made no batch
        if self.state.evaluated_step != self.state.step and self.evaluate is not None:
            if stop_signal():  # the job may be killed before the evaluation ends
                self._save({})
            evaluation = self._evaluate()
            self._note(evaluated_to_close=True)
            self.callbacks.tell("evaluation", {"step": self.state.step, **evaluation}, is_closing=True)
            self._raise_if_a_callback_did(evaluation)
        outputs.progress.doing("saving")
        if self.state != self.saved:
            self.state = self.state.adopting(self.asked)
            self._save({n: value for n, value in self.metrics.items() if n.startswith("eval/")}, is_last=True)
        finish_save(self.runtime.workers, self.store)
        outputs.export(self.runtime, self.state, step_folder(self.store.folder, self.state.step))

    def rescue(self, fault: SynclineError | None, evaluation: Mapping[str, float] | None = None) -> None:
        """On a stop, or after a `fault` that left the weights as the last batch did, keeps the work done so far."""
        folder, say, workers = self.outputs.folder, self.outputs.progress.say, self.runtime.workers
        if not folder.is_held:
            return None if fault else folder.require_held()
        if fault is None and stop_signal() == OUT_OF_TIME:
            say("Stopping before the time limit.")
        if isinstance(fault, InputError):
            self._note(fault_position=self.driver.stream.past_each_source())
        try:
            if self._is_worth_saving(fault) and self._is_between_batches():
                self._save(evaluation or {}, is_last=True)
                finish_save(workers, self.store)
                if fault:
                    say(f"Saved step {self.state.step}. Once the fault is mended, the same command resumes.")
        except SynclineError as failure:
            if fault is None:
                raise
            if str(failure) != str(fault):
                logger.warning("The steps since the last checkpoint could not be saved. %s", failure)
        if fault is None and self.saved is not None and not workers.trainers.closed:
            finish_save(workers, self.store)
            say(f"Stopped and saved at step {self.saved.step}. The same command resumes.")
        elif fault is None and self.state.step == 0:
            say("Stopped before the first step, with nothing to save.")

    def _is_worth_saving(self, fault: SynclineError | None) -> bool:
        if self.saved is None:
            return self.state.step > 0 or any(self.state.role_steps.values())
        return self.state != self.saved and (
            not isinstance(fault, RunError) or self.state.step > self.saved.step
        )

    def _is_between_batches(self) -> bool:
        is_changed = self.runtime.steps_done != self.state.step or bool(
            self._batch and self._batch.has_effect
        )
        return not is_changed and not self.runtime.workers.trainers.closed

    def _note_batch(self) -> None:
        before, config, stream = self.state, self.config, self.driver.stream
        self.state, self._batch = self.state.adopting(self.asked), None
        self._note(
            failed_batches=self.driver.budget.failed_batches,
            **steps_of(self.runtime.models),
            **dict(self.driver.mark()),
        )
        if Cadence(config.eval.every, stream).has_passed(before, self.state):
            self._note(evaluation_due=True)
        if config.checkpoint.every == "epoch" and Cadence("epoch", stream).has_passed(before, self.state):
            self._has_epoch_to_save = True

    def _save(self, evaluation: Mapping[str, float], is_last: bool = False) -> None:
        """Returns once the ranks have copied their state. The writing goes on in the background."""
        runtime, state, began = self.runtime, self.state, time.monotonic()
        kept = f"The checkpoint of step {self.saved.step} stays. " if self.saved else ""
        require_sound_weights(runtime.workers, runtime.models["policy"], kept)
        files = self.driver.files() | dump_state(runtime.state) | self.callbacks.files
        self.outputs.folder.flush()
        options = {"with_published": state.unpublished > 0, "is_awaited": is_last}
        begin_save(runtime.workers, self.store, state, files, evaluation, **options)
        self.saved, self._has_buffers, self._has_epoch_to_save = state, True, False
        self._save_stall_s = time.monotonic() - began
        self._time_save()

    def _time_save(self) -> None:
        self.limit.note_save(self._save_stall_s + self.store.longest_save_s)

    def _note(self, **changes: Any) -> None:
        self.state = self.state.model_copy(update=changes)

    def _note_eval_setup(self) -> None:
        if self.state.eval_setup not in (None, self.eval_setup):
            self._note(eval_setup_changes=self.state.eval_setup_changes + 1, watched=Watched())
            logger.warning(
                "The held-out rows, or how they are sampled or scored, have changed. So the best checkpoint and "
                "early stopping go by the evaluations from step %d on.",
                self.state.step,
            )
        self._note(eval_setup=self.eval_setup)

    def _evaluate(self) -> dict[str, float]:
        if self.evaluate is None:
            return {}
        self.outputs.progress.doing("evaluating")
        metrics, groups = self.driver.while_paused(self.evaluate)
        self._note_eval_setup()
        if changes := self.state.eval_setup_changes:
            metrics[SETUP_CHANGES] = changes
        self.outputs.log_evaluation(self.state.step, metrics, groups, self.config.log)
        self.metrics |= metrics
        self._note(evaluated_step=self.state.step, evaluated_to_close=False, evaluation_due=False)
        self.outputs.progress.doing("training")
        return metrics
