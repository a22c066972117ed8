"""Starts the driver that gives a run its batches, from where its checkpoint left off."""

from contextlib import ExitStack
from typing import Any

from syncline.data.prompts import Prompts
from syncline.data.stream import PromptStream
from syncline.driver.base import Driver
from syncline.driver.budget import Budget
from syncline.driver.groups import training_sampling
from syncline.driver.lookahead import read_lookahead
from syncline.driver.producer import RolloutProducer
from syncline.driver.rollout import RolloutDriver
from syncline.run.resume import Start
from syncline.run.task import Task
from syncline.runtime.runtime import Runtime


def start_driver(
    stack: ExitStack, runtime: Runtime, task: Task, stream: PromptStream[Any], budget: Budget, start: Start
) -> Driver:
    config, prompts = runtime.config, task.train
    if task.scorer is None:
        return Driver(stream, budget, config.batch_size)
    task.use(runtime)
    topology = runtime.inputs.topology
    episodes, on_gpu = task.toolbox.episodes, topology.device_type == "cuda"
    scores_last = bool(topology.classifiers and topology.sampler and topology.sampler.sleeps)
    sampling = runtime.inputs.for_training(training_sampling(config))
    producer = RolloutProducer(
        config, runtime, task.scorer, runtime.detokenizer, episodes, on_gpu, scores_last, sampling
    )
    stack.callback(producer.close)
    driver = RolloutDriver(runtime, producer, stream, budget)
    # An episode holds what its code answered and scored, so other code plays it again.
    is_stale = any(key.startswith("episodes.") for key in start.changes.steering)
    stored = None if is_stale else start.resumed
    sampled = read_lookahead(stored, prompts, start.mended_rows) if stored else {}
    first = next(prompt for row in range(len(prompts)) if (prompt := prompts[row]) is not None)
    tried = [
        first,
        *(each for part in prompts.parts if isinstance(part, Prompts) for each in part.examples()),
    ]
    policy, temperature = runtime.models["policy"], config.rollout.temperature
    driver.start(
        start.state, sampled, lambda: runtime.logprob_check.probe(policy, runtime, tried, temperature)
    )
    return driver
