"""The assembly of a run around either loop: its folder, its workers, where it starts, and restarts."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from syncline.checkpoint.store import CheckpointStore
from syncline.cluster.start import Cluster, open_cluster
from syncline.config.load import dump_config
from syncline.config.schema import Config
from syncline.data.stream import PromptStream, Tokenised
from syncline.driver.budget import Budget
from syncline.driver.placement import Placement, Restarts
from syncline.driver.roles import Model
from syncline.driver.setup import Setup
from syncline.driver.worker import Worker
from syncline.errors import InputError, Stopped, SynclineError, WorkerLost
from syncline.recipes.export import checkpoint_files, is_exported
from syncline.recipes.inputs import Inputs
from syncline.recipes.resume import RunState, Start, find_start, load_start, refuse_overwrite, rewind_logs
from syncline.recipes.run import Evaluate, Pacer, Run
from syncline.report.folder import RunFolder
from syncline.report.monitor import Monitor
from syncline.report.progress import Progress
from syncline.stopping import exit_as_asked, stop_requests, stop_signal


@dataclass(frozen=True)
class Training:
    """A recipe's own parts, which last as long as the workers do."""

    driver: Pacer
    policy: Model
    evaluate: Evaluate | None
    loop: Callable[[Run], None]
    files: Callable[[], dict[str, bytes]] = dict  # for each checkpoint's folder
    can_save: Callable[[], bool] = lambda: True  # whether those are as the last batch left them


# Called whenever workers have been started and have loaded their weights. The stack closes with them.
Begin = Callable[[ExitStack, Placement, PromptStream[Any], Budget, Start], Training]


@dataclass(frozen=True)
class _Fixtures:
    """What outlasts a restart of the workers."""

    inputs: Inputs
    data: Tokenised[Any]
    folder: RunFolder
    cluster: Cluster
    restarts: Restarts
    progress: Progress
    monitor: Monitor


def require_output_dir(config: Config) -> Path:
    if config.output_dir is None:
        raise InputError("output_dir is not set. Name a folder for the run, such as output_dir=runs/demo.")
    return Path(config.output_dir).absolute()


def run_training(inputs: Inputs, data: Tokenised[Any], begin: Begin) -> dict[str, Any]:
    """Starts the run, or resumes it. Returns the latest value of each metric that this call logged."""
    setup, config = inputs.setup, inputs.setup.config
    with (
        RunFolder(require_output_dir(config)) as folder,
        open_cluster(config.cluster, setup.device_type, setup.ranks) as cluster,
        Progress() as progress,
        Monitor(folder.path, config, progress) as monitor,
    ):
        restarts = Restarts(config.cluster.max_restarts)
        fixtures = _Fixtures(inputs, data, folder, cluster, restarts, progress, monitor)
        while True:
            try:
                return _attempt(fixtures, begin)
            except WorkerLost as loss:
                fixtures.restarts.spend(loss, "Starting again from the last checkpoint")


def _attempt(fixtures: _Fixtures, begin: Begin) -> dict[str, Any]:
    inputs, data, folder, progress = fixtures.inputs, fixtures.data, fixtures.folder, fixtures.progress
    setup, config = inputs.setup, inputs.setup.config
    store = CheckpointStore(folder.path / "checkpoints", config.checkpoint, checkpoint_files(inputs))
    start = find_start(setup, data, store.newest())
    stream = PromptStream(data, shuffle=config.data.shuffle, seed=config.seed, epochs=_epochs(config))
    stream.restore(start.state.stream)
    budget = Budget(_total_steps(config, len(data), start.state), start.state.step)
    finished = not budget.left or (stream.ended and not start.state.pending)
    if start.resumes and finished and is_exported(inputs, folder.path / "final", budget.step):
        progress.say(
            f"{folder.path} is already finished, at step {budget.step}. Raise max_steps or epochs to go on."
        )
        return {}
    refuse_overwrite(folder, start, finished)
    progress.say(_describe(setup, start, budget))

    with ExitStack() as stack:
        placement = stack.enter_context(Placement(fixtures.cluster, setup, fixtures.restarts))
        stack.enter_context(closing(store))  # before the workers end, since they may still be writing
        fixtures.cluster.check_shared(placement.trainers, folder.path)
        folders = {f"{role.key}.model": role.spec.folder for role in setup.companions.values()}
        folders |= {f"rewards.{name}": each.folder for name, each in setup.classifiers.items()}
        for key, path in folders.items():
            fixtures.cluster.check_shared(placement.trainers, path, key, read_only=True)
        load_start(placement.trainers, start)
        training = begin(stack, placement, stream, budget, start)

        state = rewind_logs(folder, start, finished)
        folder.write("config.yaml", [dump_config(config).encode()])
        stack.enter_context(stop_requests())
        saved = state if start.resumes else None
        run = Run(
            inputs,
            placement.trainers,
            training.driver,
            folder,
            store,
            training.evaluate,
            progress,
            fixtures.monitor,
            state,
            saved,
            training.files,
        )
        try:
            training.loop(run)
        except SynclineError as error:
            between_batches = (
                training.policy.steps_made == run.state.step - state.step and training.can_save()
            )
            if between_batches and _others_unchanged(run):
                run.rescue()
            if stop_signal() and isinstance(error, WorkerLost | Stopped):  # a restart would forget the signal
                exit_as_asked()
            raise
        return run.metrics


def _others_unchanged(run: Run) -> bool:
    """Whether no model beside the policy has made a step since the last batch ended."""
    return not run.workers.closed and run.workers.call(Worker.role_steps)[0] == run.state.role_steps


def _epochs(config: Config) -> float | None:
    return config.epochs or (None if config.max_steps else 1)


def _total_steps(config: Config, rows: int, state: RunState) -> int:
    if (epochs := _epochs(config)) is None:
        return config.max_steps or 0
    draws, per_batch = math.ceil(Fraction(str(epochs)) * rows), config.algorithm.steps_per_batch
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
