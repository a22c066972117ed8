"""Scoring the current weights on held-out rows."""

from dataclasses import replace

from syncline.driver.groups import sample_groups
from syncline.recipes.distill import mean_divergence, sampled_metrics
from syncline.recipes.offline import held_out_metrics
from syncline.report.metrics import group_metrics, pass_metrics
from syncline.rewards.scorer import TrainerState, logged_metrics
from syncline.run.task import Task
from syncline.runtime.runtime import Runtime
from syncline.samples import Group, Prompt
from syncline.sampling import Sampling


def evaluate(runtime: Runtime, task: Task, state: TrainerState) -> tuple[dict[str, float], list[Group]]:
    """The metrics, and in RL the groups that they are of."""
    metrics, groups = _sampled(runtime, task, state) if task.scorer else (_given(runtime, task), [])
    return {f"eval/{name}": value for name, value in metrics.items()}, groups


def _given(runtime: Runtime, task: Task) -> dict[str, float]:
    data = task.held_out
    assert data is not None
    examples = [example for row in range(len(data)) if (example := data[row]) is not None]
    if runtime.config.algorithm.name == "distill":
        metrics = mean_divergence(runtime, [example.sequences for example in examples], 1.0)
    else:
        metrics = held_out_metrics(runtime, examples, task.own_loss)
    return metrics | {
        "skipped_rows": len(data) - len(examples),
        "split_rows": sum(example.is_split for example in examples),
    }


def _with_room(runtime: Runtime, prompt: Prompt) -> Prompt:
    room = runtime.inputs.max_length - len(prompt.token_ids)
    return replace(prompt, max_new_tokens=min(runtime.config.eval_rollout.max_completion_length, room))


def _sampled(runtime: Runtime, task: Task, state: TrainerState) -> tuple[dict[str, float], list[Group]]:
    """Each row gets the same noise at every evaluation, so a change in the score is the weights' doing."""
    config, prompts, scorer = runtime.config, task.held_out, task.scorer
    assert prompts is not None and scorer is not None
    own = config.eval_rollout
    sampling = Sampling(own.temperature, own.top_k, own.top_p, own.stop)
    draws = [(row, _with_room(runtime, prompt)) for row in range(len(prompts)) if (prompt := prompts[row])]
    size, stream = config.eval.num_generations, (config.seed, "eval")
    groups = sample_groups(runtime, runtime.detokenizer, draws, size, sampling, stream, task.toolbox.episodes)
    scorer.score(groups, state)
    metrics, best = logged_metrics(groups) | group_metrics(groups), config.checkpoint.keep_best
    if verdicts := scorer.verdicts(groups, best is not None and best.metric.startswith("eval/pass@")):
        metrics |= pass_metrics(verdicts)
        for group, row in zip(groups, verdicts, strict=True):
            group.verdicts = row
    if config.algorithm.name == "distill":
        metrics |= sampled_metrics(runtime, groups)
    return metrics | {"skipped_rows": len(prompts) - len(draws)}, groups
