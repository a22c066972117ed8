"""The assembly of a run around either loop: its folder, its workers, where it starts, and restarts."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from syncline.checkpoint.store import CheckpointStore
from syncline.cluster.start import Cluster, open_cluster
from syncline.config.document import to_yaml
from syncline.config.schema import Config
from syncline.config.secrets import redacted
from syncline.data.stream import PromptStream, Tokenised
from syncline.driver.budget import Budget
from syncline.errors import InputError, Stopped, SynclineError, WorkerLost
from syncline.recipes.inputs import Inputs
from syncline.report.example import example_text
from syncline.report.folder import EXAMPLE, RunFolder
from syncline.report.monitor import Monitor
from syncline.report.progress import Progress
from syncline.run.example import example_pieces
from syncline.run.export import describe_export, final_folder
from syncline.run.identity import ROWS, identify, row_digests
from syncline.run.ownership import Read, claim, files_to_read, refuse_foreign_files
from syncline.run.provenance import Provenance
from syncline.run.resume import RunState, Start, find_start, load_start, rewind_logs
from syncline.run.run import Run, Training
from syncline.runtime.export_files import checkpoint_files, model_files
from syncline.runtime.export_folder import Final, read_marker
from syncline.runtime.workers import Placement, Restarts
from syncline.stopping import exit_as_asked, stop_requests, stop_signal
from syncline.topology.topology import Setup

logger = logging.getLogger(__name__)

# Called whenever workers have been started and have loaded their weights. The stack closes with them.
Begin = Callable[[ExitStack, Placement, PromptStream[Any], Budget, Start], Training]


@dataclass(frozen=True)
class _Fixtures:
    """What outlasts a restart of the workers."""

    inputs: Inputs
    model_files: dict[str, bytes]  # read once, since the source may change or go while the run lasts
    final: Final
    data: Tokenised[Any]
    asked: RunState  # the run that the config describes, before its first step
    read: Read
    folder: RunFolder
    cluster: Cluster
    restarts: Restarts
    progress: Progress
    monitor: Monitor


def require_output_dir(config: Config) -> Path:
    if config.output_dir is None:
        raise InputError("output_dir is not set. Name a folder for the run, such as output_dir=runs/demo.")
    return Path(config.output_dir).absolute()


def run_training(
    inputs: Inputs, data: Tokenised[Any], provenance: Provenance, begin: Begin
) -> dict[str, Any]:
    """Starts the run, or resumes it. Returns the latest value of each metric that this call logged."""
    setup, config = inputs.setup, inputs.setup.config
    path, read = require_output_dir(config), [*files_to_read(config), *provenance.code_files]
    read += [*(("model", each.folder) for each in setup.spec.chain), *_other_models(setup)]
    refuse_foreign_files(path, config, read)
    files = model_files(inputs)
    final = final_folder(setup.spec, files, path)
    if not final.exists():  # otherwise, only if it comes to be replaced
        final.refuse_foreign_files(read)
    provenance.note_models(setup)
    asked = RunState(
        config=redacted(provenance.pinned_config().model_dump(mode="json", by_alias=True)),
        identity=identify(inputs, data.rows, provenance),
        pins=provenance.pins,
    )
    with (
        RunFolder(path) as folder,
        open_cluster(config.cluster, setup.device_type, setup.ranks) as cluster,
        Progress() as progress,
        Monitor(folder, config, progress) as monitor,
    ):
        restarts = Restarts(config.cluster.max_restarts)
        fixtures = _Fixtures(
            inputs, files, final, data, asked, read, folder, cluster, restarts, progress, monitor
        )
        while True:
            try:
                return _attempt(fixtures, begin)
            except WorkerLost as loss:
                folder.require_held()
                fixtures.restarts.spend(loss, "Starting again from the last checkpoint")
                # The models are read again, and their files may not be what they were.
                asked = asked.model_copy(update={"identity": identify(inputs, data.rows, provenance)})
                fixtures = replace(fixtures, asked=asked)


def _attempt(fixtures: _Fixtures, begin: Begin) -> dict[str, Any]:
    inputs, data, folder, progress = fixtures.inputs, fixtures.data, fixtures.folder, fixtures.progress
    setup, config = inputs.setup, inputs.setup.config
    files = checkpoint_files(inputs, fixtures.model_files) | {ROWS: row_digests(data.rows)}
    spared = [path for _, path in fixtures.read]
    store = CheckpointStore(folder.path / "checkpoints", config.checkpoint, files, spared=spared)
    stream = PromptStream(data, shuffle=config.data.shuffle, seed=config.seed, epochs=_epochs(config))
    start = find_start(inputs, stream, fixtures.asked, store.newest())
    stream.restore(start.state.stream)
    total = _total_steps(config, stream.end, start.state)
    budget = Budget(total, start.state.step, failed_batches=start.state.failed_batches)
    finished = not budget.left or (stream.ended and not start.state.pending)
    if finished:
        _refuse_if_unanswered(config, start, stream, fixtures.final)
    if _is_exported(fixtures, start, finished):
        progress.say(
            f"{folder.path} is already finished, at step {budget.step}. Raise max_steps or epochs to go on."
        )
        fixtures.monitor.catch_up()
        return {}
    spanned = ("max_steps", "epochs") * (config.optimizer.schedule != "constant")
    for change in [*start.changes.steering.values(), *filter(None, map(start.changes.by_key.get, spanned))]:
        logger.warning("Resuming with a change: %s.", change)
    progress.say(_describe(setup, start, budget))

    with ExitStack() as stack:
        placement = stack.enter_context(Placement(fixtures.cluster, setup, fixtures.restarts))
        stack.enter_context(closing(store))  # before the workers end, since they may still be writing
        fixtures.cluster.check_shared(placement.trainers, folder.path)
        for key, path in _other_models(setup):
            fixtures.cluster.check_shared(placement.trainers, path, key, read_only=True)
        load_start(placement.trainers, start)
        training = begin(stack, placement, stream, budget, start)

        claim(folder, config, to_yaml(fixtures.asked.config))
        folder.write(EXAMPLE, [example_text(example_pieces(data, config)).encode()])
        state = rewind_logs(folder, start, finished)
        stack.enter_context(stop_requests())
        saved = state if start.resumes else None
        run = Run(
            inputs,
            fixtures.model_files,
            placement.trainers,
            training,
            folder,
            store,
            progress,
            fixtures.monitor,
            fixtures.asked,
            state,
            saved,
        )
        try:
            training.loop(run)
        except SynclineError as error:
            # A restart would forget the signal, which may be what ended the worker.
            is_stop = stop_signal() is not None and isinstance(error, Stopped | WorkerLost)
            if is_stop and placement.trainers.closed:
                logger.warning("%s The steps since the last checkpoint could not be saved.", error)
            run.rescue(None if is_stop else error)
            if is_stop:
                exit_as_asked()
            raise
        return run.metrics


def _other_models(setup: Setup) -> Iterator[tuple[str, Path]]:
    """The folders of all but the policy, adapters' bases too, each with its config key."""
    for role in setup.companions.values():
        yield from ((f"{role.key}.model", each.folder) for each in role.spec.chain)
    for name, classifier in setup.classifiers.items():
        chain = classifier.decoder.chain if classifier.decoder else [classifier]
        yield from ((f"rewards.{name}", each.folder) for each in chain)


def _refuse_if_unanswered(config: Config, start: Start, stream: PromptStream[Any], final: Final) -> None:
    """With no step left to make, the checkpoint becomes the result, so it must be this config's."""
    state = start.state
    if not start.resumes:
        raise InputError(
            f"checkpoint.load_state=all starts at step {state.step}, which leaves nothing to do. "
            "Raise max_steps or epochs, or use load_state=weights."
        )
    path, epochs = start.weights[0].path, _epochs(config)
    if (config.max_steps or math.inf) < state.step or stream.end < state.stream["position"]:
        asked = f"max_steps={config.max_steps}" if config.max_steps else f"epochs={epochs:g}"
        raise InputError(
            f"{asked}, but {path} is past that, at step {state.step} and epoch {stream.epoch:.4g}. To take it as "
            f"it is, set max_steps={state.step} epochs=null. For a shorter run, choose another output_dir."
        )
    # What failed in the closing evaluation may be mended.
    is_mending = state.fault_position is not None and read_marker(final.path).get("step") != state.step
    steering = start.changes.steering.items()
    if changes := [
        text for key, text in steering if not (is_mending and key.startswith(("rewards", "episodes.")))
    ]:
        raise InputError(
            f"{path} ends a run that was trained otherwise:\n  " + "\n  ".join(changes) + "\n"
            "Choose another output_dir, raise max_steps or epochs to go on with the change, or undo it."
        )


def _is_exported(fixtures: _Fixtures, start: Start, finished: bool) -> bool:
    """Whether `final/` is the result already. If not, refuses now what would be in the way of writing it."""
    final, state = fixtures.final, start.state
    if final.exists() and not start.resumes:
        raise InputError(
            f"output_dir: {fixtures.folder.path} holds a finished model, and no checkpoint to resume it from. "
            "Choose another output_dir, or remove this one."
        )
    if finished and final.holds(describe_export(fixtures.inputs, state.step, start.weights[0].path)):
        return True
    final.refuse_foreign_files(fixtures.read)
    return False


def _epochs(config: Config) -> float | None:
    return config.epochs or (None if config.max_steps else 1)


def _total_steps(config: Config, draws: float, state: RunState) -> int:
    if config.max_steps:
        return config.max_steps
    per_batch = config.algorithm.steps_per_batch
    # Before a resume, batches may have been smaller: the last of an epoch, or under another batch_size.
    left = draws - state.stream["position"] + len(state.pending)
    return max(
        math.ceil(draws / config.batch_size) * per_batch,
        state.step + math.ceil(left / config.batch_size) * per_batch,
    )


def _describe(setup: Setup, start: Start, budget: Budget) -> str:
    dtype = str(setup.dtype).removeprefix("torch.")
    name = setup.config.algorithm.title + (" with LoRA" if setup.config.lora else "")
    steps = f"{budget.total} step{'s' * (budget.total != 1)}"
    text = f"{name} on {setup.config.model.path}: {steps}, {setup.device_type}, {dtype}"
    if setup.uses_vllm:
        text += f", {setup.config.driver.mode} (trainer {setup.trainer}, {setup.sampler.dp} vLLM server(s))"
    elif setup.ranks > 1 and setup.samples:
        text += f", {setup.config.driver.mode} on {setup.ranks} ranks"
        text += f" (trainer {setup.trainer}, sampler {setup.sampler})"
    elif setup.ranks > 1:
        text += f", on {setup.ranks} ranks ({setup.trainer})"
    return text + (f"\nResuming from {start.weights[0].path}" if start.resumes else "")
