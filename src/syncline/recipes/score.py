"""`syncline score`: the rewards, tried on the first rows with given or sampled completions."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

from syncline.config.limits import MOST_COMPLETIONS, require_product
from syncline.config.schema import Config
from syncline.data.mixture import Mixture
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
from syncline.runtime.loading import reward_weights, starting_weights
from syncline.runtime.runtime import Runtime
from syncline.samples import Completion, Group, Prompt

logger = logging.getLogger(__name__)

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
    """Loads the policy's weights only to sample."""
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
        inputs = read_model(
            config,
            task.reward_models,
            trains=False,
            planned_for=hardware,
            rows=rows,
            only_rewards=not trial.sampled,
        )
        draws = _first_rows(mixed(inputs, rows, task.toolbox), trial.rows)
        groups = [] if trial.sampled else _given(inputs, draws, trial)
        weights = starting_weights if trial.sampled else reward_weights
        with Runtime.open(inputs, weights(inputs)) if needs_weights else nullcontext() as runtime:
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


def _first_rows(data: Mixture[Prompt], count: int) -> list[tuple[int, Prompt]]:
    draws = []
    for part, span in zip(data.parts, data.spans, strict=True):
        if not (own := list(islice(((row, prompt) for row in span if (prompt := data[row])), count))):
            raise InputError(f"{part.rows.place(0)}: {part.why_skipped(0)}")
        draws += own
    return draws


def _sampled(runtime: Runtime, task: Task, draws: list[tuple[int, Prompt]], size: int) -> list[Group]:
    runtime.sync(0)
    sampling, stream = training_sampling(runtime.config), (runtime.config.seed, "sample")
    return sample_groups(runtime, runtime.detokenizer, draws, size, sampling, stream, task.toolbox.episodes)


def _given(inputs: Inputs, draws: list[tuple[int, Prompt]], trial: Trial) -> list[Group]:
    """Each source may have its answers in another column."""
    for column in trial.columns:
        if all(_text_in(prompt, column) is None for _, prompt in draws):
            found = ", ".join(sorted({f'"{name}"' for _, prompt in draws for name in prompt.columns}))
            raise InputError(f"--column {column}: these rows have no such column; found {found or 'none'}.")
    groups = []
    for draw, prompt in draws:
        own = [text for column in trial.columns if (text := _text_in(prompt, column)) is not None]
        if texts := own + trial.texts:
            groups.append(_as_written(inputs, draw, prompt, texts))
        else:
            logger.warning("%s is left out, as it has no %s.", prompt.place, " or ".join(trial.columns))
    return groups


def _as_written(inputs: Inputs, draw: int, prompt: Prompt, texts: list[str]) -> Group:
    """As if the model had written those texts, and then ended."""
    tokenizer, ends = inputs.tokenizer, inputs.end_token_ids
    end = [tokenizer.eos_token_id] if tokenizer.eos_token_id in ends else sorted(ends)[:1]
    encoded = tokenizer(texts, add_special_tokens=False)["input_ids"]
    completions = [Completion(ids + end, finish_reason="stop") for ids in encoded]
    group = make_group(draw, prompt, completions, Detokenizer(tokenizer, ends))
    # A tokenizer may add a space, or lack a character.
    for each, text in zip(completions, texts, strict=True):
        each.last_turn = each.last_turn and each.last_turn.removesuffix(each.text) + text
        each.text = text
    return group


def _text_in(prompt: Prompt, column: str) -> str | None:
    value: Any = prompt.columns
    for key in [column] if column in value else column.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        value = value[-1].get("content")
    if not isinstance(value, str | int | float | None):
        raise InputError(
            f"{prompt.place}: --column {column} is {shown(value)}. Name one with text or messages."
        )
    return None if value is None else str(value)
