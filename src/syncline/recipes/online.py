"""The RL loop, and the assembly of a run around it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from syncline.checkpoint.store import CheckpointStore
from syncline.cluster.start import Cluster, open_cluster
from syncline.config.load import dump_config
from syncline.config.schema import Config
from syncline.data.prompts import Prompts
from syncline.data.stream import PromptStream
from syncline.driver.agreement import probe
from syncline.driver.budget import Budget
from syncline.driver.driver import Driver
from syncline.driver.feed import Feed
from syncline.driver.placement import Placement, Restarts
from syncline.driver.setup import Setup
from syncline.errors import InputError, SynclineError, WorkerLost
from syncline.recipes.evaluate import Evaluator
from syncline.recipes.export import is_exported, model_files
from syncline.recipes.grpo import Grpo
from syncline.recipes.inputs import Dataset, Inputs, read_model, read_rows
from syncline.recipes.lookahead import read_lookahead
from syncline.recipes.resume import Start, find_start, load_start, refuse_overwrite, rewind_logs
from syncline.recipes.run import Run
from syncline.recipes.signals import StopRequest
from syncline.report.folder import RunFolder
from syncline.report.progress import Progress
from syncline.rewards.scorer import RewardEntry, Scorer


def loop(driver: Driver, algorithm: Grpo, run: Run) -> None:
    run.begin()
    for batch in driver.batches():
        outcome = algorithm.update(batch, driver.budget)
        committed = driver.commit(len(outcome.steps), outcome.idle_reason)
        run.finish_batch(batch, outcome, committed)
    run.finish()


@dataclass(frozen=True)
class _Fixtures:
    """What outlasts a restart of the workers."""

    inputs: Inputs
    prompts: Prompts
    scorer: Scorer
    evaluator: Evaluator | None
    folder: RunFolder
    cluster: Cluster
    restarts: Restarts
    progress: Progress


def train(config: Config, rewards: Sequence[RewardEntry], dataset: Dataset | None) -> dict[str, Any]:
    """Starts the run, or resumes it. Returns the latest value of each metric that this call logged."""
    if config.output_dir is None:
        raise InputError("output_dir is not set. Name a folder for the run, such as output_dir=runs/demo.")
    with ExitStack() as stack:
        scorer = stack.enter_context(Scorer(rewards))
        rows = read_rows(config, "train", scorer, dataset)
        eval_rows = read_rows(config, "eval", scorer) if config.data.eval else None
        inputs = read_model(config)
        fixtures = _Fixtures(
            inputs,
            inputs.prompts(rows),
            scorer,
            None if eval_rows is None else Evaluator(inputs, inputs.prompts(eval_rows), scorer),
            stack.enter_context(RunFolder(Path(config.output_dir).absolute())),
            stack.enter_context(open_cluster(config.cluster, inputs.setup.device_type, inputs.setup.ranks)),
            Restarts(config.cluster.max_restarts),
            stack.enter_context(Progress()),
        )
        while True:
            try:
                return _attempt(fixtures)
            except WorkerLost as loss:
                fixtures.restarts.spend(loss, "Starting again from the last checkpoint")


def _attempt(fixtures: _Fixtures) -> dict[str, Any]:
    inputs, prompts, folder, progress = fixtures.inputs, fixtures.prompts, fixtures.folder, fixtures.progress
    setup, config = inputs.setup, inputs.setup.config
    store = CheckpointStore(folder.path / "checkpoints", config.checkpoint, model_files(inputs))
    start = find_start(setup, prompts.rows, store.newest())
    stream = PromptStream(prompts, shuffle=config.data.shuffle, seed=config.seed, epochs=_epochs(config))
    stream.restore(start.state.stream)
    budget = Budget(_total_steps(config, len(prompts)), start.state.step)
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
        load_start(placement.trainers, setup, start)
        feed = stack.enter_context(
            closing(Feed(config, placement.sampler, fixtures.scorer, inputs.tokenizer))
        )
        driver, algorithm = Driver(config, placement, feed, stream, budget), Grpo(placement.trainers, setup)
        driver.start(start.state, read_lookahead(start.weights[0].path, prompts) if start.resumes else {})
        if config.sync.validate_:
            driver.borrow_sampler(lambda: probe(algorithm.policy, placement.sampler, setup, prompts))

        state = rewind_logs(folder, start, finished)
        folder.write("config.yaml", [dump_config(config).encode()])
        stop_request = stack.enter_context(StopRequest())
        saved = state if start.resumes else None
        run = Run(
            inputs, placement, driver, folder, store, fixtures.evaluator, progress, stop_request, state, saved
        )
        try:
            loop(driver, algorithm, run)
        except SynclineError:
            if algorithm.policy.steps_made == run.state.step - state.step:
                run.rescue()
            raise
        return run.metrics


def _epochs(config: Config) -> float | None:
    return config.epochs or (None if config.max_steps else 1)


def _total_steps(config: Config, rows: int) -> int:
    if (epochs := _epochs(config)) is None:
        return config.max_steps or 0
    return math.ceil(Fraction(str(epochs)) * rows / config.batch_size) * config.algorithm.steps_per_batch


def _describe(setup: Setup, start: Start, budget: Budget) -> str:
    dtype = str(setup.dtype).removeprefix("torch.")
    text = f"GRPO on {setup.config.model.path}: {budget.total} steps, {setup.device_type}, {dtype}"
    if setup.ranks > 1:
        text += f", {setup.config.driver.mode} on {setup.ranks} ranks"
        text += f" (trainer {setup.trainer}, sampler {setup.sampler})"
    return text + (f"\nResuming from {start.weights[0].path}" if start.resumes else "")
