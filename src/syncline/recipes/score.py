"""`syncline score`: the rewards, tried on the first rows with given or sampled completions."""

from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

from syncline.config.limits import MOST_COMPLETIONS, require_product
from syncline.config.schema import Config
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.driver.groups import make_group, sample_groups, training_sampling
from syncline.errors import InputError
from syncline.processes.values import shown
from syncline.rewards.scorer import Fault, TrainerState
from syncline.run.results import for_evaluation
from syncline.run.sources import read_sources
from syncline.run.task import Task, mixed
from syncline.runtime.hardware import find_hardware
from syncline.runtime.inputs import Inputs, read_model
from syncline.runtime.loading import starting_weights
from syncline.runtime.runtime import Runtime
from syncline.samples import Completion, Group, Prompt

_ROWS_READ = 1000  # at least, of each source: some may be skipped, and some may lack a column


@dataclass(frozen=True)
class Trial:
    """What to score."""

    split: str
    rows: int  # of each source
    sampled: int  # completions for each row; 0 if they are given
    texts: list[str]
    columns: list[str]  # that hold a completion


@dataclass(frozen=True)
class Scored:
    groups: list[Group]
    weights: dict[str, float]  # by reward
    faults: list[Fault]


def score(config: Config, trial: Trial) -> Scored:
    """Loads weights only to sample, or for a reward model."""
    if not config.algorithm.is_online:
        raise InputError(f"A config with {config.algorithm.setting} has no rewards. Give one for RL.")
    try:
        require_product({"--rows": trial.rows, "--n": trial.sampled}, MOST_COMPLETIONS, "completions")
    except ValueError as error:
        raise InputError(str(error)) from None
    config = for_evaluation(config)
    with Task(config, config.rewards) as task:
        scorer = task.scorer
        assert scorer is not None
        _require_scorable(task, trial)
        scorer.faults, needs_weights = [], bool(trial.sampled or task.reward_models)
        rows = read_sources(config, trial.split, scorer, first=max(trial.rows, _ROWS_READ), state={})
        hardware = None if needs_weights else find_hardware(config, needs_device=False)
        inputs = read_model(config, task.reward_models, trains=False, planned_for=hardware, rows=rows)
        data, draws = mixed(inputs, rows, task.toolbox), list[tuple[int, Prompt]]()
        for span in data.spans:
            draws += islice(((row, prompt) for row in span if (prompt := data[row])), trial.rows)
        if not draws:
            raise InputError(f"{data.place(0)}: {data.parts[0].why_skipped(0)}")
        groups = [] if trial.sampled else [_given(inputs, *draw, trial) for draw in draws]
        with Runtime.open(inputs, starting_weights(inputs)) if needs_weights else nullcontext() as runtime:
            if runtime is not None:
                task.use(runtime)
                groups = groups or _sampled(runtime, task, draws, trial.sampled)
            scorer.score(groups, TrainerState(0, config.max_steps or 1, 0.0))
        return Scored(groups, scorer.weights, scorer.faults)


def _require_scorable(task: Task, trial: Trial) -> None:
    if not (task.scorer and task.scorer.names):
        raise InputError("rewards is empty. Name at least one, such as `rewards: [exact_match]`.")
    if not trial.sampled and task.toolbox.rewards:
        raise InputError(
            "An agent or an environment scores only the episodes that it runs. "
            "Leave out --completion and --column, and the model is sampled."
        )


def _sampled(runtime: Runtime, task: Task, draws: list[tuple[int, Prompt]], size: int) -> list[Group]:
    runtime.sync(0)
    sampling, stream = training_sampling(runtime.config), (runtime.config.seed, "sample")
    return sample_groups(runtime, runtime.detokenizer, draws, size, sampling, stream, task.toolbox.episodes)


def _given(inputs: Inputs, draw: int, prompt: Prompt, trial: Trial) -> Group:
    """As if the model had written those texts, and then ended."""
    texts = [*(_text_in(prompt, column) for column in trial.columns), *trial.texts]
    tokenizer, ends = inputs.tokenizer, inputs.end_token_ids
    end = [tokenizer.eos_token_id] if tokenizer.eos_token_id in ends else sorted(ends)[:1]
    encoded = tokenizer(texts, add_special_tokens=False)["input_ids"]
    completions = [Completion(ids + end, finish_reason="stop") for ids in encoded]
    group = make_group(draw, prompt, completions, Detokenizer(tokenizer, ends))
    for each, text in zip(
        completions, texts, strict=True
    ):  # a tokenizer may add a space, or lack a character
        each.last_turn = each.last_turn and each.last_turn.removesuffix(each.text) + text
        each.text = text
    return group


def _text_in(prompt: Prompt, column: str) -> str:
    value: Any = prompt.columns
    for key in [column] if column in value else column.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        value = value[-1].get("content")
    if not isinstance(value, str | int | float):
        found = ", ".join(f'"{name}"' for name in prompt.columns) or "no column but the prompt"
        what = f"is missing; found {found}" if value is None else f"is {shown(value)}"
        raise InputError(f"{prompt.place}: --column {column} {what}. Name one with text or messages.")
    return str(value)
