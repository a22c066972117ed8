"""`train` and `eval`: each goes to the online or the offline recipe, as the algorithm needs."""

from collections.abc import Sequence
from typing import Any

from syncline.config.schema import Config
from syncline.episodes.host import Source
from syncline.episodes.toolbox import Toolbox
from syncline.errors import InputError
from syncline.recipes import offline, online
from syncline.recipes.evaluate import evaluate as evaluate_samples
from syncline.recipes.flow import Flow, require_flow
from syncline.recipes.inputs import Dataset
from syncline.report.trackers import require_trackers
from syncline.rewards.scorer import RewardEntry
from syncline.run.attempts import require_output_dir
from syncline.run.first_release import with_stored_switches
from syncline.run.provenance import recall
from syncline.run.results import for_evaluation


def train(
    config: Config,
    rewards: Sequence[RewardEntry],
    dataset: Dataset | None,
    *,
    tools: Sequence[Source] | Source | None = None,
    environment_factory: Source | None = None,
    flow: Flow | None = None,
) -> dict[str, Any]:
    """Starts the run, or resumes it. Returns the latest value of each metric that this call logged."""
    require_trackers(config.log)
    require_flow(config, flow)
    require_output_dir(config)
    if config.algorithm.is_online:
        written, config = config, with_stored_switches(config)
        rewards = config.rewards if rewards is written.rewards else rewards
        code = {
            "rewards": rewards,
            "episodes.tools": config.episodes.tools if tools is None else tools,
            "episodes.environment_factory": environment_factory or config.episodes.environment_factory,
            "flow": flow,
        }
        provenance = recall(config, code)
        with Toolbox(config, tools, environment_factory) as toolbox:
            return online.train(provenance, rewards, dataset, toolbox, flow)
    for name, given in {
        "rewards": rewards,
        "tools": tools,
        "environment_factory": environment_factory,
    }.items():
        if given:
            raise InputError(f"{name} has no effect with algorithm.name={config.algorithm.name}. Remove it.")
    return offline.train(recall(config, {}), dataset)


def evaluate(config: Config, shown_samples: int | None) -> dict[str, float]:
    config = for_evaluation(config)
    if config.algorithm.is_online:
        return evaluate_samples(config, config.rewards, 3 if shown_samples is None else shown_samples)
    if shown_samples:
        raise InputError(
            f"--show has no effect with {config.algorithm.name}, which samples nothing. Remove it."
        )
    return offline.evaluate(config)
