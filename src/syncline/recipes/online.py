"""The RL loop."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from syncline.config.schema import Config
from syncline.data.stream import PromptStream
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.driver.budget import Budget
from syncline.driver.driver import Batch, Driver
from syncline.driver.lookahead import read_lookahead
from syncline.driver.producer import RolloutProducer
from syncline.episodes.toolbox import Toolbox
from syncline.recipes.evaluate import Evaluator
from syncline.recipes.flow import Flow, OwnFlow, ending_its_processes
from syncline.recipes.grpo import Grpo
from syncline.recipes.inputs import Dataset, read_model, read_prompts, read_rows
from syncline.recipes.online_dpo import OnlineDpo
from syncline.recipes.ppo import Ppo
from syncline.recipes.reward_models import serve_reward_models, with_reward_models
from syncline.recipes.rloo import Rloo
from syncline.recipes.update import Algorithm, Outcome
from syncline.report.metrics import group_metrics, sample_record
from syncline.rewards.scorer import RewardEntry, Scorer
from syncline.run.attempts import run_training
from syncline.run.provenance import Provenance
from syncline.run.resume import Start
from syncline.run.run import Logged, Run, Training
from syncline.run.untrained import refuse_untrained_ends
from syncline.runtime.logprob_check import probe
from syncline.runtime.workers import Placement
from syncline.samples import Prompt
from syncline.topology.roles import require_every_id
from syncline.topology.topology import Setup

_ALGORITHMS: dict[str, type[Algorithm]] = {"grpo": Grpo, "rloo": Rloo, "ppo": Ppo, "online_dpo": OnlineDpo}
_PHASES = ("time/sample", "time/score", "time/update", "time/sync")


def loop(config: Config, driver: Driver, algorithm: Algorithm, run: Run) -> None:
    run.begin()
    for batch in driver.batches():
        outcome = algorithm.update(batch, driver.budget)
        committed = driver.commit(len(outcome.steps), outcome.idle_reason, outcome.is_fault)
        run.finish_batch(_logged(config, batch, outcome, committed), outcome.has_effect)
    run.finish()


def train(
    provenance: Provenance,
    rewards: Sequence[RewardEntry],
    dataset: Dataset | None,
    toolbox: Toolbox,
    flow: Flow | None = None,
) -> dict[str, Any]:
    config = provenance.pinned_config()
    with (
        ending_its_processes(flow) as flow,
        Scorer([*rewards, *toolbox.rewards], config.rollout.stop) as scorer,
    ):
        rows = read_rows(config, "train", scorer, dataset)
        eval_rows = read_rows(config, "eval", scorer) if config.data.eval else None
        provenance.note_rows(rows, eval_rows)
        scorer.models = provenance.pinned_rewards(scorer.models)
        inputs = with_reward_models(read_model(config, started=provenance.recorded.started), scorer)
        setup, prompts = inputs.setup, read_prompts(inputs, rows, toolbox)
        refuse_untrained_ends(inputs)
        if not provenance.recorded.first_release:  # a run under way can't be given another model
            require_every_id(setup.companions.values(), setup.spec)
        held_out = None if eval_rows is None else read_prompts(inputs, eval_rows, toolbox)
        evaluator = None if held_out is None else Evaluator(inputs, held_out, scorer, toolbox.stage)
        detokenizer = Detokenizer(inputs.tokenizer, setup.end_token_ids)

        def begin(
            stack: ExitStack, placement: Placement, stream: PromptStream[Prompt], budget: Budget, start: Start
        ) -> Training:
            serve_reward_models(placement.trainers, setup, scorer)
            feed = stack.enter_context(
                closing(RolloutProducer(config, placement.sampler, scorer, detokenizer, toolbox.stage))
            )
            driver = Driver(config, placement, feed, stream, budget)
            algorithm = _algorithm(placement, setup, flow, start)
            sampled = (
                read_lookahead(start.weights[0].path, prompts, start.mended_rows) if start.resumes else {}
            )
            check = partial(probe, algorithm.policy, placement.sampler, setup, prompts)
            driver.start(start.state, sampled, check if config.sync.validate_ else lambda: None)
            evaluate = None if evaluator is None else partial(_evaluate, evaluator, driver, placement)
            run = partial(loop, config, driver, algorithm)
            return Training(
                driver, algorithm.policy, evaluate, run, algorithm.files, lambda: algorithm.can_save
            )

        return run_training(inputs, prompts, provenance, begin)


def _algorithm(placement: Placement, setup: Setup, flow: Flow | None, start: Start) -> Algorithm:
    if flow is None:
        return _ALGORITHMS[setup.config.algorithm.name](placement.trainers, setup)
    continues = start.resumes or setup.config.checkpoint.load_state == "all"
    return OwnFlow(placement.trainers, setup, flow, start.weights[-1].path if continues else None)


def _evaluate(evaluator: Evaluator, driver: Driver, placement: Placement) -> dict[str, float]:
    return driver.borrow_sampler(partial(evaluator.run, placement.sampler, driver.trainer_state))[0]


def _logged(config: Config, batch: Batch, outcome: Outcome, committed: Mapping[str, float]) -> list[Logged]:
    """A batch's first step is charged with its sampling and scoring, and its last with the sync."""
    limit, shared, logged = config.log.samples_per_step, batch.metrics | group_metrics(batch.groups), []
    for step in outcome.steps:
        line = step.metrics | {name: value for name, value in shared.items() if name not in step.metrics}
        line |= committed
        if step is not outcome.steps[-1]:
            line |= {"sync/bytes": 0, "time/sync": 0.0}
        line["step_time"] = sum(line[phase] for phase in _PHASES)
        shared |= {"time/sample": 0.0, "time/score": 0.0}
        samples = step.trajectories if limit == "all" else step.trajectories[:limit]
        records = [sample_record(step.metrics["step"], s.group, s.completion, s.advantage) for s in samples]
        logged.append(Logged(line, records, step.events))
    return logged
