"""What an evaluation measures beside the weights, so that figures from before a change aren't compared."""

import json

import xxhash

from syncline.config.inputs import RewardConfig
from syncline.config.schema import Config
from syncline.run.code_digest import code_digest
from syncline.run.resume import RunState, Start, rows_digest
from syncline.run.task import Task


def setup_digest(config: Config, task: Task) -> str | None:
    """By content, so that files may move. None if the run doesn't evaluate."""
    if (rows := task.held_out) is None:
        return None
    sampling = config.eval_rollout
    cuts = (sampling.top_k, sampling.top_p) if sampling.temperature else ()
    sets = [
        (
            source.system_prompt,
            source.chat_template_kwargs,
            [_reward_digest(each) for each in source.rewards or ()],
            [reward.weight for reward in task.scorer.rewards_of(source.key)] if task.scorer else [],
        )
        for source in rows.sources
    ]
    lengths = (sampling.max_completion_length, sampling.stop, config.eval.num_generations)
    parts = [rows_digest(rows), sets, sampling.temperature, cuts, lengths]
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def _reward_digest(entry: object) -> str:
    with_args = {"name": entry.name, "args": entry.args} if isinstance(entry, RewardConfig) else entry
    return code_digest(with_args, runs_here=False)


def with_scoring_changes(state: RunState, start: Start) -> RunState:
    """The run's rewards, episodes and loss score the held-out rows too. To mend one after a fault is no change."""
    is_changed = any(
        key.startswith(("rewards", "episodes.", "algorithm.loss")) for key in start.changes.steering
    )
    if is_changed and state.eval_setup is not None and state.fault_position is None:
        return state.model_copy(update={"eval_setup": "unknown"})
    return state
