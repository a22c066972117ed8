"""The loop of SFT, DPO and reward models, which learn from rows as they are and start no sampler."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from syncline.config.schema import Config
from syncline.data.offline_examples import OfflineExamples
from syncline.data.rows import Rows
from syncline.data.stream import PromptStream
from syncline.driver.budget import Budget
from syncline.driver.driver import DriverState
from syncline.recipes.inputs import Dataset, Inputs, read_model, read_rows
from syncline.recipes.objectives import OBJECTIVES, Objective
from syncline.recipes.update import end_to_end, step_policy
from syncline.report.progress import Progress
from syncline.run.attempts import run_training
from syncline.run.provenance import Provenance
from syncline.run.resume import Start
from syncline.run.run import Logged, Run, Training
from syncline.run.untrained import refuse_untrained_tokens
from syncline.runtime.loading import load_reference, load_weights, starting_weights
from syncline.runtime.workers import Placement, placed
from syncline.samples import Group, OfflineExample
from syncline.stopping import raise_if_overdue

_NOT_FINITE = "the gradient was not finite. Lower the learning rate"


@dataclass(frozen=True)
class Batches:
    """An offline run's driver. With no sampler, nothing is ever in flight or unpublished."""

    stream: PromptStream[OfflineExample]
    budget: Budget
    size: int
    unpublished: int = 0

    def __iter__(self) -> Iterator[tuple[list[OfflineExample], float]]:
        """Each batch, and when the work on it began."""
        while not self.is_done:
            started = time.perf_counter()
            if draws := self.stream.take(self.size):
                yield [lesson for _, lesson in draws], started

    @property
    def is_done(self) -> bool:
        return not self.budget.left or self.stream.ended

    def mark(self) -> DriverState:
        return DriverState(stream=self.stream.state())

    def lookahead(self) -> list[Group]:
        return []


def loop(config: Config, batches: Batches, objective: Objective, run: Run) -> None:
    run.begin()
    for lessons, started in batches:
        steps = _update(config, objective, lessons, batches.budget)
        batches.budget.spend(len(steps), _NOT_FINITE)
        for step in steps:
            stream = batches.stream
            step.metrics.update(epoch=stream.epoch, skipped_rows=stream.skipped, split_rows=stream.split)
            step.metrics["step_time"] = time.perf_counter() - started
        run.finish_batch(steps)
    run.finish()


def _update(
    config: Config, objective: Objective, lessons: Sequence[OfflineExample], budget: Budget
) -> list[Logged]:
    """One optimizer step, or none if the gradient wasn't finite."""
    started = time.perf_counter()
    batch = objective.prepare(lessons)
    update, step = step_policy(
        objective.policy, config, batch.examples, 1.0, objective.loss, batch.weight, budget
    )
    if step is None:
        return []
    metrics = step.metrics | objective.metrics(end_to_end(update.logprobs), batch.examples)
    return [Logged(metrics | {"time/update": time.perf_counter() - started}, [], step.events)]


def held_out_metrics(objective: Objective, data: OfflineExamples, batch_size: int) -> dict[str, float]:
    """Worked out over all the rows at once, so that they don't depend on the batch size."""
    lessons = [lesson for row in range(len(data)) if (lesson := data[row]) is not None]
    batches, rows = [], []
    for start in range(0, len(lessons), batch_size):
        raise_if_overdue()
        batches.append(objective.prepare(lessons[start : start + batch_size]))
        rows += objective.policy.logprobs(batches[-1].examples, 1.0)
    outputs = end_to_end(rows)
    examples = [example for batch in batches for example in batch.examples]
    metrics = {
        "loss": objective.loss(outputs, examples).item() / sum(batch.weight for batch in batches),
        **objective.metrics(outputs, examples),
        "skipped_rows": len(data) - len(lessons),
        "split_rows": sum(lesson.is_split for lesson in lessons),
    }
    return {f"eval/{name}": value for name, value in metrics.items()}


def read_lessons(inputs: Inputs, rows: Rows) -> OfflineExamples:
    setup = inputs.setup
    inputs.suggest_chat(rows)
    reader = OBJECTIVES[setup.config.algorithm.name].reader
    lessons = reader(
        rows, inputs.tokenizer, inputs.max_length, setup.end_token_ids, setup.spec.config.vocab_size
    )
    if setup.config.data.max_length is None:
        lessons.check_most_fit()
    return lessons


def train(provenance: Provenance, dataset: Dataset | None) -> dict[str, Any]:
    config = provenance.pinned_config()
    rows = read_rows(config, "train", None, dataset)
    eval_rows = read_rows(config, "eval", None) if config.data.eval else None
    provenance.note_rows(rows, eval_rows)
    inputs = read_model(config, started=provenance.recorded.started)
    lessons = read_lessons(inputs, rows)
    refuse_untrained_tokens(inputs, lessons)
    held_out = None if eval_rows is None else read_lessons(inputs, eval_rows)

    def begin(
        stack: ExitStack,
        placement: Placement,
        stream: PromptStream[OfflineExample],
        budget: Budget,
        start: Start,
    ) -> Training:
        objective = OBJECTIVES[config.algorithm.name](placement.trainers, inputs.setup)
        batches = Batches(stream, budget, config.batch_size)
        evaluate = (
            None if held_out is None else partial(held_out_metrics, objective, held_out, config.batch_size)
        )
        return Training(batches, objective.policy, evaluate, partial(loop, config, batches, objective))

    return run_training(inputs, lessons, provenance, begin)


def evaluate(config: Config) -> dict[str, float]:
    rows = read_rows(config, "eval", None)
    inputs = read_model(config, trains=False)
    setup, lessons, sources = inputs.setup, read_lessons(inputs, rows), starting_weights(inputs.setup)
    with Progress() as progress, placed(setup) as placement:
        load_weights(placement.trainers, "policy", sources)
        load_reference(placement.trainers, setup)
        progress.doing("evaluating")
        objective = OBJECTIVES[config.algorithm.name](placement.trainers, setup)
        metrics = held_out_metrics(objective, lessons, config.batch_size)
        progress.scored_rows(len(lessons), metrics)
    return metrics
