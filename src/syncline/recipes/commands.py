"""`train` and `eval`: read all that they need, so that a fault shows early, and only then start the ranks."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from syncline.config.schema import Config
from syncline.data.table import whole_key
from syncline.episodes.host import Source
from syncline.errors import InputError
from syncline.recipes.distill import distill_recipe
from syncline.recipes.evaluate import evaluate as evaluate_held_out
from syncline.recipes.flow import Flow, ending_its_processes, require_flow, run_flow
from syncline.recipes.grpo import grpo
from syncline.recipes.offline import offline
from syncline.recipes.online_dpo import online_dpo
from syncline.recipes.ppo import ppo
from syncline.recipes.rloo import rloo
from syncline.report.eval_samples import require_new_file, save_completions
from syncline.report.progress import Progress
from syncline.report.trackers import require_trackers
from syncline.rewards.scorer import RewardEntry, TrainerState
from syncline.run.attempts import Recipe, require_output_dir, run_recipe
from syncline.run.callbacks import Callback, checked_callbacks
from syncline.run.first_release import with_stored_switches, without_newer_defaults
from syncline.run.provenance import Provenance, recall, stored_run_state
from syncline.run.push import push_result, require_access
from syncline.run.results import for_evaluation
from syncline.run.sources import Datasets, own_rewards, read_sources, sources_of
from syncline.run.task import Task, mixed
from syncline.run.time_limit import TimeLimit
from syncline.run.untrained import refuse_untrained
from syncline.runtime.inputs import Inputs, read_model
from syncline.runtime.loading import starting_weights
from syncline.runtime.role_models import require_every_id
from syncline.runtime.runtime import Runtime

RECIPES: dict[str, Recipe] = {"grpo": grpo, "rloo": rloo, "ppo": ppo, "online_dpo": online_dpo}


def train(
    config: Config,
    rewards: Sequence[RewardEntry],
    dataset: Datasets | None,
    *,
    eval_dataset: Datasets | None = None,
    tools: Sequence[Source] | Source | None = None,
    environment_factory: Source | None = None,
    agent: Source | None = None,
    flow: Flow | None = None,
    loss: Source | None = None,
    callbacks: Sequence[Callback] | Callback | None = None,
    started: float | None = None,
) -> dict[str, Any]:
    """Starts the run, or resumes it. Returns the latest value of each metric that this call logged."""
    limit = TimeLimit(config.time_limit, started)
    require_trackers(config.log)
    require_flow(config, flow)
    folder, callbacks = require_output_dir(config), checked_callbacks(callbacks)
    if eval_dataset is None and config.data.eval is None:
        _refuse_evaluation_keys(config)
    name, state = config.algorithm.name, stored_run_state(config)
    given = {"rewards": rewards, "tools": tools, "environment_factory": environment_factory, "agent": agent}
    if not config.algorithm.is_online and (idle := [key for key, value in given.items() if value]):
        raise InputError(f"{idle[0]} has no effect with {config.algorithm.setting}. Remove it.")
    written = config
    config = without_newer_defaults(with_stored_switches(config, state), state)
    rewards = config.rewards if rewards is written.rewards else rewards
    code = {
        "rewards": rewards,
        **own_rewards(sources_of(config, "train", dataset)),
        "episodes.tools": config.episodes.tools if tools is None else tools,
        "episodes.environment_factory": environment_factory or config.episodes.environment_factory,
        "episodes.agent": agent or config.episodes.agent,
        "flow": flow,
        **(
            {"algorithm.loss": config.algorithm.loss if loss is None else loss}
            if config.algorithm.loss
            else {}
        ),
    }
    provenance = recall(config, code, state)
    with (
        Task(
            config,
            rewards,
            tools,
            environment_factory,
            agent,
            loss,
            dataset=dataset,
            eval_dataset=eval_dataset,
        ) as task,
        ending_its_processes(flow) as flow,
    ):
        recipe: Recipe = partial(offline, own_loss=task.own_loss)
        if task.scorer and name == "distill":
            recipe = distill_recipe(config, task.weighted_rewards, len(task.toolbox.rewards))
        elif task.scorer:
            recipe = RECIPES[name] if flow is None else partial(run_flow, flow)
        inputs = _read_inputs(provenance, task, dataset, eval_dataset, state)
        require_access(config.export, is_under_way=bool(state))
        metrics = run_recipe(recipe, evaluate_held_out, inputs, task, provenance, limit, callbacks)
    given_rows = {"data.train": dataset, "data.eval": eval_dataset}
    push_result(
        provenance.pinned_config(), folder, [key for key, rows in given_rows.items() if rows is not None]
    )
    return metrics


def _refuse_evaluation_keys(config: Config) -> None:
    """Not as the config is read, since a script may bring the rows."""
    keys = {
        "checkpoint": ["keep_best"],
        "eval": ["every", "top_p", "top_k", "max_completion_length"],
        "log": ["samples_per_eval"],
    }
    if idle := [f"{name}.{key}" for name, own in keys.items() for key in getattr(config, name).changed(*own)]:
        raise InputError(
            f"{idle[0]} has no effect without data.eval. Set data.eval, pass eval_dataset from Python, "
            f"or remove {idle[0]}."
        )


def _read_inputs(
    provenance: Provenance,
    task: Task,
    dataset: Datasets | None,
    eval_dataset: Datasets | None,
    state: dict[str, Any],
) -> Inputs:
    """Fills in the task's rows."""
    config = provenance.pinned_config()
    rows = read_sources(config, "train", task.scorer, dataset, eval_dataset=eval_dataset, state=state)
    evaluates = eval_dataset is not None or config.data.eval is not None
    eval_rows = read_sources(config, "eval", task.scorer, eval_dataset, state=state) if evaluates else []
    provenance.note_rows(*rows, *eval_rows)
    has_pictures = any(each.has_pictures for each in rows)
    may_see = has_pictures or task.toolbox.episodes is not None or config.algorithm.name == "flow"
    inputs = read_model(
        config,
        provenance.pinned_rewards(task.reward_models),
        started=provenance.recorded.started,
        rows=rows + eval_rows,
        is_text_only=not may_see and not any(each.has_pictures for each in eval_rows),
    )
    for role in () if may_see else inputs.topology.roles.values():
        if (tower := role.spec.source.tower) != "frozen":
            key = f"{role.key}.model.tower".removeprefix(".")
            raise InputError(
                f"{key}={tower} has no effect, as {whole_key(rows[0].key)} has no pictures. Remove it."
            )
    task.train = mixed(inputs, rows, task.toolbox)
    for part in () if state else task.train.parts:  # a run under way can't be mended
        refuse_untrained(inputs, part)
    if task.scorer and not provenance.recorded.first_release:  # a run under way can't be given another model
        require_every_id(inputs.topology.companions.values(), inputs.spec)
    task.held_out = mixed(inputs, eval_rows, task.toolbox) if eval_rows else None
    return inputs


def evaluate(config: Config, shown_samples: int | None, save: Path | None = None) -> dict[str, float]:
    config = for_evaluation(config)
    if (shown_samples or save) and not config.algorithm.is_online:
        raise InputError(
            f"--{'save' if save else 'show'} has no effect with {config.algorithm.setting}, which samples nothing. "
            "Remove it. To see what the model writes, use `syncline chat`."
        )
    if save:
        require_new_file(save)
    with Task(config, config.rewards) as task, Progress() as progress:
        rows = read_sources(config, "eval", task.scorer)
        inputs = read_model(config, task.reward_models, trains=False, rows=rows)
        task.held_out = mixed(inputs, rows, task.toolbox)
        with Runtime.open(inputs, starting_weights(inputs)) as runtime:
            task.use(runtime)
            if task.scorer:
                runtime.sync(0)
            progress.doing("evaluating")
            metrics, groups = evaluate_held_out(runtime, task, TrainerState(0, 0, 0.0))
        progress.samples(groups, 3 if shown_samples is None else shown_samples)
        progress.scored_rows(len(task.held_out), metrics)
    if save:
        save_completions(save, groups)
    return metrics
