"""The RL loop, and the assembly of a run around it."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from syncline.checkpoint.store import CheckpointStore
from syncline.config.load import dump_config
from syncline.config.schema import Config
from syncline.data.stream import PromptStream
from syncline.driver.agreement import probe
from syncline.driver.budget import Budget
from syncline.driver.colocated import Driver
from syncline.driver.roles import start_workers
from syncline.driver.setup import Setup
from syncline.driver.worker import Worker
from syncline.errors import InputError, SynclineError
from syncline.recipes.evaluate import Evaluator
from syncline.recipes.export import is_exported, model_files
from syncline.recipes.grpo import Grpo
from syncline.recipes.inputs import Dataset, read_model, read_rows
from syncline.recipes.loading import load_weights, model_weights
from syncline.recipes.resume import RunState, Start, find_start
from syncline.recipes.run import Run
from syncline.recipes.signals import StopRequest
from syncline.report.folder import Record, RunFolder
from syncline.report.progress import Progress
from syncline.rewards.scorer import RewardEntry, Scorer


def loop(driver: Driver, algorithm: Grpo, run: Run) -> None:
    run.begin()
    for batch in driver.batches():
        outcome = algorithm.update(batch.groups, driver.budget)
        published = driver.commit(len(outcome.steps), outcome.idle_reason)
        run.finish_batch(batch, outcome, published)
    run.finish()


def train(config: Config, rewards: Sequence[RewardEntry], dataset: Dataset | None) -> dict[str, Any]:
    """Starts the run, or resumes it. Returns the latest value of each metric that this call logged."""
    if config.output_dir is None:
        raise InputError("output_dir is not set. Name a folder for the run, such as output_dir=runs/demo.")
    with ExitStack() as stack:
        scorer = stack.enter_context(Scorer(rewards))
        rows = read_rows(config, "train", scorer, dataset)
        eval_rows = read_rows(config, "eval", scorer) if config.data.eval else None
        inputs = read_model(config)
        setup, prompts = inputs.setup, inputs.prompts(rows)
        evaluator = None if eval_rows is None else Evaluator(inputs, inputs.prompts(eval_rows), scorer)

        folder = stack.enter_context(RunFolder(Path(config.output_dir).absolute()))
        store = CheckpointStore(folder.path / "checkpoints", config.checkpoint, model_files(inputs))
        start = find_start(setup, rows, store.newest())
        stream = PromptStream(prompts, shuffle=config.data.shuffle, seed=config.seed, epochs=_epochs(config))
        stream.restore(start.state.stream)
        budget = Budget(_total_steps(config, len(prompts)), start.state.step)
        progress = stack.enter_context(Progress())
        finished = not budget.left or stream.ended
        if start.resumes and finished and is_exported(inputs, folder.path / "final", budget.step):
            progress.say(
                f"{folder.path} is already finished, at step {budget.step}. Raise max_steps or epochs to go on."
            )
            return {}
        _refuse_overwrite(folder, start, finished)

        progress.say(_describe(setup, start, budget))
        workers = stack.enter_context(start_workers(setup))
        stack.enter_context(closing(store))  # before the workers end, since they may still be writing
        driver, algorithm = (
            Driver(workers, setup, stream, budget, inputs.tokenizer, scorer),
            Grpo(workers, setup),
        )
        load_weights(workers, "policy", start.weights)
        if start.optimizer is not None:
            workers.call(Worker.load_optimizer, start.optimizer, start.state.optimizer_steps)
        if config.algorithm.beta:
            load_weights(workers, "reference", [model_weights(setup.spec)])
        driver.version = start.state.version
        driver.publish()
        if config.sync.validate_:
            first = next(prompt for row in range(len(prompts)) if (prompt := prompts[row]) is not None)
            probe(algorithm.policy, driver.sampler, setup, first)

        state = _rewind(folder, start, finished)
        folder.write("config.yaml", [dump_config(config).encode()])
        stop_request = stack.enter_context(StopRequest())
        saved = state if start.resumes else None
        run = Run(inputs, workers, driver, folder, store, evaluator, progress, stop_request, state, saved)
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
    return math.ceil(epochs * rows / config.batch_size) * config.algorithm.steps_per_batch


def _refuse_overwrite(folder: RunFolder, start: Start, finished: bool) -> None:
    if start.resumes:
        return
    if (folder.path / "final").exists():
        raise InputError(
            f"output_dir: {folder.path} holds a finished model, and no checkpoint to resume it from. "
            "Choose another output_dir, or remove this one."
        )
    if finished:
        raise InputError(
            f"checkpoint.load_state=all starts at step {start.state.step}, which leaves nothing to do. "
            "Raise max_steps or epochs, or use load_state=weights."
        )


def _rewind(folder: RunFolder, start: Start, finished: bool) -> RunState:
    """Makes the logs end where the run starts, as those of a run that never stopped would."""
    state = start.state
    if state.evaluated_to_close and not finished:
        state = state.model_copy(update={"evaluated_step": None, "evaluated_to_close": False})

    def keep(record: Record) -> bool:
        if record["step"] == state.step and "eval/pass@1" in record:
            return state.evaluated_step == state.step
        return record["step"] <= state.step

    folder.rewind(lambda record: start.resumes and keep(record))
    return state


def _describe(setup: Setup, start: Start, budget: Budget) -> str:
    dtype = str(setup.dtype).removeprefix("torch.")
    text = f"GRPO on {setup.config.model.path}: {budget.total} steps, {setup.device_type}, {dtype}"
    if setup.ranks > 1:
        text += f", {setup.ranks} ranks (trainer {setup.trainer}, sampler {setup.sampler})"
    return text + (f"\nResuming from {start.weights[0].path}" if start.resumes else "")
