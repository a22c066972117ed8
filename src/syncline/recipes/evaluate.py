"""Scoring the sampler's weights on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from syncline.config.schema import Config
from syncline.data.prompts import Prompts
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.driver.groups import sample_groups
from syncline.episodes.episode import EpisodeSettings
from syncline.episodes.toolbox import Toolbox
from syncline.recipes.inputs import Inputs, read_model, read_prompts, read_rows
from syncline.recipes.reward_models import serve_reward_models, with_reward_models
from syncline.report.metrics import group_metrics, pass_metrics
from syncline.report.progress import Progress
from syncline.rewards.scorer import RewardEntry, Scorer, TrainerState, logged_metrics
from syncline.runtime.loading import load_weights, starting_weights
from syncline.runtime.workers import placed
from syncline.samples import Group
from syncline.sampling import Sampler, Sampling


@dataclass(frozen=True)
class Evaluator:
    inputs: Inputs
    prompts: Prompts
    scorer: Scorer
    stage: EpisodeSettings | None = None

    def run(self, sampler: Sampler, state: TrainerState) -> tuple[dict[str, float], list[Group]]:
        """Each row gets the same noise at every evaluation, so a change in the score is the weights' doing."""
        config = self.inputs.setup.config
        sampling = Sampling(
            config.eval.temperature, config.rollout.top_k, config.rollout.top_p, config.rollout.stop
        )
        draws = [
            (row, prompt) for row in range(len(self.prompts)) if (prompt := self.prompts[row]) is not None
        ]
        size, stream = config.eval.num_generations, (config.seed, "eval")
        detokenizer = Detokenizer(self.inputs.tokenizer, self.inputs.setup.end_token_ids)
        groups = sample_groups(sampler, detokenizer, draws, size, sampling, stream, self.stage)
        self.scorer.score(groups, state)
        metrics = logged_metrics(groups) | group_metrics(groups)
        best = config.checkpoint.keep_best
        if verdicts := self.scorer.verdicts(
            groups, best is not None and best.metric.startswith("eval/pass@")
        ):
            metrics |= pass_metrics(verdicts)
        metrics["skipped_rows"] = len(self.prompts) - len(draws)
        return {f"eval/{name}": value for name, value in metrics.items()}, groups


def evaluate(config: Config, rewards: Sequence[RewardEntry], shown_samples: int) -> dict[str, float]:
    with (
        Toolbox(config) as toolbox,
        Scorer([*rewards, *toolbox.rewards], config.rollout.stop) as scorer,
        Progress() as progress,
    ):
        rows = read_rows(config, "eval", scorer)
        inputs = with_reward_models(read_model(config, trains=False), scorer)
        evaluator = Evaluator(inputs, read_prompts(inputs, rows, toolbox), scorer, toolbox.stage)
        sources = starting_weights(inputs.setup)
        with placed(inputs.setup) as placement:
            load_weights(placement.trainers, "policy", sources)
            serve_reward_models(placement.trainers, inputs.setup, scorer)
            if inputs.setup.uses_vllm:  # which gets its weights from the trainer's ranks
                placement.publish(0)
            progress.doing("evaluating")
            metrics, groups = evaluator.run(placement.sampler, TrainerState(0, 0, 0.0))
        progress.samples(groups[:shown_samples])
        progress.scored_rows(len(evaluator.prompts), metrics)
    return metrics
