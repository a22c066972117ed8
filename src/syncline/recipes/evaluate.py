"""Scoring the current weights on held-out rows."""

from dataclasses import replace

from syncline.config.schema import Config
from syncline.driver.groups import sample_groups
from syncline.recipes.distill import mean_divergence, sampled_metrics
from syncline.recipes.offline import held_out_metrics
from syncline.report.metrics import group_metrics, pass_metrics
from syncline.rewards.scorer import TrainerState, logged_metrics
from syncline.run.task import Task
from syncline.runtime.runtime import Runtime
from syncline.samples import Group, OfflineExample, Prompt, by_source, of_source
from syncline.sampling import Sampling


def evaluate(runtime: Runtime, task: Task, state: TrainerState) -> tuple[dict[str, float], list[Group]]:
    """The metrics, and in RL the groups that they are of."""
    metrics, groups = _sampled(runtime, task, state) if task.scorer else (_given(runtime, task), [])
    return {f"eval/{name}": value for name, value in metrics.items()}, groups


def _given(runtime: Runtime, task: Task) -> dict[str, float]:
    data = task.held_out
    assert data is not None
    examples = [example for row in range(len(data)) if (example := data[row]) is not None]
    sets = by_source(examples)
    if runtime.config.algorithm.name == "distill":
        rows = {name: [example.sequences for example in own] for name, own in sets.items()}
        metrics = mean_divergence(runtime, rows, 1.0, data.listed)
    else:
        metrics = held_out_metrics(runtime, examples, task.own_loss, data.listed)

    def counts(size: int, used: list[OfflineExample]) -> dict[str, float]:
        return {"skipped_rows": size - len(used), "split_rows": sum(example.is_split for example in used)}

    for name, part in zip(data.listed, data.parts, strict=False):
        metrics |= of_source(name, counts(len(part), sets[name]))
    return metrics | counts(len(data), examples)


def _with_room(runtime: Runtime, prompt: Prompt) -> Prompt:
    room = runtime.inputs.max_length - len(prompt.token_ids)
    return replace(prompt, max_new_tokens=min(runtime.config.eval_rollout.max_completion_length, room))


def _sampled(runtime: Runtime, task: Task, state: TrainerState) -> tuple[dict[str, float], list[Group]]:
    """Each row gets the same noise at every evaluation, so a change in the score is the weights' doing.
    No set's noise depends on the others."""
    config, prompts, scorer = runtime.config, task.held_out, task.scorer
    assert prompts is not None and scorer is not None
    own = config.eval_rollout
    sampling = Sampling(own.temperature, own.top_k, own.top_p, own.stop)
    draws = [
        (prompt.row, _with_room(runtime, prompt)) for at in range(len(prompts)) if (prompt := prompts[at])
    ]
    size, stream = config.eval.num_generations, (config.seed, "eval")
    groups = sample_groups(runtime, runtime.detokenizer, draws, size, sampling, stream, task.toolbox.episodes)
    scorer.score(groups, state)
    sets = by_source(groups)
    for name, its_groups in sets.items():
        verdicts = scorer.verdicts(its_groups, _wants_accuracy(config, name)) or []
        for group, row in zip(its_groups, verdicts, strict=False):
            group.verdicts = row
    metrics = _scores(groups, len(prompts))
    for name, part in zip(prompts.listed, prompts.parts, strict=False):
        metrics |= of_source(name, _scores(sets[name], len(part)))
    if config.algorithm.name == "distill":
        metrics |= sampled_metrics(runtime, groups, prompts.listed)
    return metrics, groups


def _scores(groups: list[Group], rows: int) -> dict[str, float]:
    """pass@k is of the sets that have a reward to tell."""
    verdicts = [group.verdicts for group in groups if group.verdicts]
    passes = pass_metrics(verdicts) if verdicts else {}
    return logged_metrics(groups) | group_metrics(groups) | passes | {"skipped_rows": rows - len(groups)}


def _wants_accuracy(config: Config, name: str) -> bool:
    """Whether the run is steered by the pass@k of that set, or of all."""
    watchers = filter(None, [config.checkpoint.keep_best, config.eval.early_stopping])
    return any(str(each.metric).startswith(("eval/pass@", f"eval/sources/{name}/pass@")) for each in watchers)
