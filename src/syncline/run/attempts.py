"""The one function around every recipe: it locks the folder, finds where to start, opens the runtime, and does
that again if workers are lost."""

import gc
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from syncline.checkpoint.store import CheckpointStore
from syncline.checkpoint.upkeep import StepFolders
from syncline.cluster.start import Cluster, open_cluster
from syncline.config.document import to_yaml
from syncline.config.schema import Config
from syncline.data.stream import PromptStream
from syncline.driver.budget import Budget
from syncline.errors import InputError, Stopped, SynclineError, WorkerLost
from syncline.report.example import example_text
from syncline.report.folder import EXAMPLE, THUMBNAILS, RunFolder
from syncline.report.monitor import Monitor
from syncline.report.progress import Progress
from syncline.report.thumbnails import thumbnail_records
from syncline.rewards.scorer import TrainerState
from syncline.run.callbacks import Callback, Callbacks
from syncline.run.driving import start_driver
from syncline.run.eval_setup import setup_digest, with_scoring_changes
from syncline.run.example import example_pictures, example_pieces
from syncline.run.length import early_end, epochs_of, refuse_if_unanswered, total_steps
from syncline.run.outputs import Outputs
from syncline.run.ownership import claim, files_to_read, refuse_foreign_files
from syncline.run.provenance import Provenance
from syncline.run.results import describe_export
from syncline.run.resume import (
    ROWS,
    RunState,
    Start,
    asked_state,
    find_start,
    restore_stream,
    rewind_logs,
    row_digests,
)
from syncline.run.run import Run
from syncline.run.task import Task
from syncline.run.time_limit import TimeLimit
from syncline.runtime.export import export_folder
from syncline.runtime.export_files import checkpoint_files, model_files, read_form
from syncline.runtime.export_folder import ExportFolder, Read
from syncline.runtime.inputs import Inputs
from syncline.runtime.runtime import Runtime
from syncline.runtime.workers import Restarts
from syncline.shards.box import dtype_name
from syncline.stopping import exit_as_asked, stop_requests, stop_signal

logger = logging.getLogger(__name__)

Recipe = Callable[[Runtime, Run], None]
Evaluate = Callable[[Runtime, Task, TrainerState], tuple[dict[str, float], Any]]


def require_output_dir(config: Config) -> Path:
    if config.output_dir is None:
        raise InputError("output_dir is not set. Name a folder for the run, such as output_dir=runs/demo.")
    return Path(config.output_dir).absolute()


def run_recipe(
    recipe: Recipe,
    evaluate: Evaluate,
    inputs: Inputs,
    task: Task,
    provenance: Provenance,
    limit: TimeLimit,
    callbacks: Sequence[Callback],
) -> dict[str, Any]:
    """Starts the run, or resumes it. Returns the latest value of each metric that this call logged."""
    config, topology, path = inputs.config, inputs.topology, require_output_dir(inputs.config)
    read = [*files_to_read(config), *provenance.code_files, *inputs.model_folders()]
    refuse_foreign_files(path, config, read)
    files = model_files(inputs)
    final = export_folder(inputs.spec, files, path / "final")
    if not final.exists():  # otherwise, only if it comes to be replaced
        final.refuse_foreign_files(read)
    provenance.note_models(topology)
    asked = asked_state(inputs, task.train, provenance)
    with (
        RunFolder(path) as folder,
        open_cluster(config.cluster, topology.device_type, topology.ranks) as cluster,
        Progress() as progress,
        Monitor(folder, config, progress) as monitor,
    ):
        outputs = Outputs(folder, progress, monitor, files, read_form(inputs, folder.path))
        restarts = Restarts(config.cluster.max_restarts)
        attempts = _Attempts(
            recipe, evaluate, inputs, task, outputs, final, read, cluster, restarts, limit, callbacks
        )
        while True:
            try:
                return attempts.attempt(asked)
            except WorkerLost as loss:
                folder.require_held()
                if limit.rules_out_a_restart:
                    logger.warning("%s No time is left to start again. The same command resumes.", loss)
                    raise SystemExit(os.EX_TEMPFAIL) from loss
                restarts.spend(loss, "Starting again from the last checkpoint")
                # The models are read again, and their files may not be what they were.
                asked = asked_state(inputs, task.train, provenance)


@dataclass(frozen=True)
class _Attempts:
    """All that outlasts a restart of the workers."""

    recipe: Recipe
    evaluate: Evaluate
    inputs: Inputs
    task: Task
    outputs: Outputs
    final: ExportFolder
    read: Read
    cluster: Cluster
    restarts: Restarts
    limit: TimeLimit
    callbacks: Sequence[Callback]

    def attempt(self, asked: RunState) -> dict[str, Any]:
        """`asked` is the run that the config describes, before its first step."""
        inputs, config, data, outputs = self.inputs, self.inputs.config, self.task.train, self.outputs
        files = checkpoint_files(inputs, outputs.model_files, outputs.form) | {ROWS: row_digests(data)}
        folders = StepFolders(outputs.folder.path / "checkpoints", [path for _, path in self.read])
        store = CheckpointStore(folders, config.checkpoint, files, carried=outputs.form.carried)
        while True:
            try:
                return self._from_newest(store, asked)
            except InputError as error:  # the ranks have ended, with whatever they had loaded
                if not store.pass_over(error):
                    raise

    def _from_newest(self, store: CheckpointStore, asked: RunState) -> dict[str, Any]:
        inputs, config, data, outputs = self.inputs, self.inputs.config, self.task.train, self.outputs
        folder = outputs.folder
        stream = PromptStream(
            data,
            shuffle=config.data.shuffle,
            seed=config.seed,
            epochs=epochs_of(config),
            pass_rate=config.data.pass_rate,
        )
        start = find_start(inputs, data, stream, asked, store.newest())
        draws = restore_stream(stream, start)
        total = total_steps(config, draws, stream, start.state)
        cause, way_on = early_end(config, start, self.callbacks) or ("", "raise max_steps or epochs")
        budget = Budget(
            total, start.state.step, failed_batches=start.state.failed_batches, is_stopped=bool(cause)
        )
        finished = not budget.left or (stream.ended and not start.state.pending)
        if finished:
            refuse_if_unanswered(config, start, stream, self.final, way_on)
        if self._is_exported(start, finished):
            store.accept(was_loaded=False)
            outputs.progress.say(
                f"{folder.path} is already finished, at step {budget.step}{cause}. {way_on.capitalize()} to go on."
            )
            outputs.monitor.catch_up()
            return {}
        spanned = ("max_steps", "epochs") * bool(config.optimizer.spanning_setting)
        for change in [
            *start.changes.steering.values(),
            *filter(None, map(start.changes.by_key.get, spanned)),
        ]:
            logger.warning("Resuming with a change: %s.", change)
        outputs.progress.say(_describe(inputs, start, budget))

        with ExitStack() as stack:
            runtime = stack.enter_context(
                Runtime.open(inputs, start.weights, self.cluster, self.restarts, folder.path)
            )
            store.accept()
            stack.push(lambda _, ending, __: self.limit.end_attempt(store.has_completed_a_save, ending))
            stack.enter_context(closing(store))  # before the workers end, since they may still be writing
            runtime.total_steps = total
            driver = start_driver(stack, runtime, self.task, stream, budget, start)
            claim(folder, config, to_yaml(asked.config))
            folder.write(EXAMPLE, [example_text(example_pieces(data, config)).encode()])
            state = rewind_logs(folder, start, finished)
            if not start.resumed and (pictures := example_pictures(data)):
                folder.append(THUMBNAILS, thumbnail_records(0, pictures))
            stack.enter_context(stop_requests())
            stack.enter_context(self.limit)
            if not gc.get_freeze_count():  # or every few steps, a collection would go through all of torch
                gc.freeze()
                stack.callback(gc.unfreeze)
            evaluate = self.task.held_out and (
                lambda: self.evaluate(runtime, self.task, driver.trainer_state)
            )
            saved = state if start.resumed else None
            state = with_scoring_changes(state, start)
            callbacks = Callbacks(self.callbacks, start.resumed)
            return self._run(
                Run(
                    runtime,
                    driver,
                    outputs,
                    store,
                    self.limit,
                    evaluate or None,
                    setup_digest(config, self.task),
                    callbacks,
                    asked,
                    state,
                    saved,
                )
            )

    def _run(self, run: Run) -> dict[str, Any]:
        try:
            self.recipe(run.runtime, run)
        except SynclineError as error:
            # A restart would forget the signal, which may be what ended the worker.
            is_stop = stop_signal() is not None and isinstance(error, Stopped | WorkerLost)
            if is_stop and run.runtime.workers.trainers.closed:
                logger.warning("%s The steps since the last checkpoint could not be saved.", error)
            run.rescue(None if is_stop else error)
            if is_stop:
                exit_as_asked()
            raise
        return run.metrics

    def _is_exported(self, start: Start, finished: bool) -> bool:
        """Whether `final/` is the result already. If not, refuses now what would be in the way of writing it."""
        if self.final.exists() and not start.resumed:
            raise InputError(
                f"output_dir: {self.outputs.folder.path} holds a finished model, and no checkpoint to resume it "
                "from. Choose another output_dir, or remove this one."
            )
        if (
            finished
            and start.resumed
            and self.final.holds(describe_export(self.inputs, start.state.step, start.resumed))
        ):
            return True
        self.final.refuse_foreign_files(self.read)
        return False


def _describe(inputs: Inputs, start: Start, budget: Budget) -> str:
    config, topology = inputs.config, inputs.topology
    name = config.algorithm.title + (" with LoRA" if config.lora else "")
    steps = f"{budget.total} step{'s' * (budget.total != 1)}"
    text = f"{name} on {config.model.path}: {steps}, {topology.device_type}, {dtype_name(topology.dtype)}"
    trainer, sampler = topology.roles["policy"].layout, topology.sampler
    if sampler and sampler.is_vllm:
        text += f", {config.driver.mode} (trainer {trainer}, {sampler.layout.dp} vLLM server(s))"
    elif topology.ranks > 1 and sampler:
        text += (
            f", {config.driver.mode} on {topology.ranks} ranks (trainer {trainer}, sampler {sampler.layout})"
        )
    elif topology.ranks > 1:
        text += f", on {topology.ranks} ranks ({trainer})"
    return text + (f"\nResuming from {start.resumed}" if start.resumed else "")
