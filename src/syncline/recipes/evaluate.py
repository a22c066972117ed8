"""Scoring the current weights on held-out rows."""

from syncline.driver.groups import sample_groups
from syncline.recipes.distill import given_metrics, sampled_metrics
from syncline.recipes.offline import held_out_metrics
from syncline.report.metrics import group_metrics, pass_metrics
from syncline.rewards.scorer import TrainerState, logged_metrics
from syncline.run.task import Task
from syncline.runtime.runtime import Runtime
from syncline.samples import Group
from syncline.sampling import Sampling


def evaluate(runtime: Runtime, task: Task, state: TrainerState) -> tuple[dict[str, float], list[Group]]:
    """The metrics, and in RL the groups that they are of."""
    assert task.held_out is not None
    distils = runtime.config.algorithm.name == "distill"
    if task.scorer:
        metrics, groups = _sampled(runtime, task, state)
        metrics |= sampled_metrics(runtime, groups) if distils else {}
    elif distils:
        metrics, groups = given_metrics(runtime, task.held_out), []
    else:
        metrics, groups = held_out_metrics(runtime, task.held_out, task.own_loss), []
    return {f"eval/{name}": value for name, value in metrics.items()}, groups


def _sampled(runtime: Runtime, task: Task, state: TrainerState) -> tuple[dict[str, float], list[Group]]:
    """Each row gets the same noise at every evaluation, so a change in the score is the weights' doing."""
    config, prompts, scorer = runtime.config, task.held_out, task.scorer
    assert prompts is not None and scorer is not None
    sampling = Sampling(
        config.eval.temperature, config.rollout.top_k, config.rollout.top_p, config.rollout.stop
    )
    draws = [(row, prompt) for row in range(len(prompts)) if (prompt := prompts[row]) is not None]
    size, stream = config.eval.num_generations, (config.seed, "eval")
    groups = sample_groups(runtime, runtime.detokenizer, draws, size, sampling, stream, task.toolbox.episodes)
    scorer.score(groups, state)
    metrics, best = logged_metrics(groups) | group_metrics(groups), config.checkpoint.keep_best
    if verdicts := scorer.verdicts(groups, best is not None and best.metric.startswith("eval/pass@")):
        metrics |= pass_metrics(verdicts)
    return metrics | {"skipped_rows": len(prompts) - len(draws)}, groups
