"""Notices from a run's metrics that it can't learn, and says what to change."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from statistics import mean  # exact, so that no value in a file can overflow it

from syncline.config.schema import Config
from syncline.report.folder import Record
from syncline.report.metrics import before_filter
from syncline.report.trends import Trends

_GAP, _EFFECTIVE_SHARE = "sampling/sampling_logp_difference/mean", "sampling/effective_sample_size"

# One odd batch says nothing. Uniform groups are also how success looks, so later on they must last longer.
_BATCHES, _LATE_UNIFORM_BATCHES = 5, 20
_CUT_OFF_SHARE, _FAILED_SHARE = 0.9, 0.5
_LARGEST_GAP = 0.5  # per token; an async run that learns fast comes near it for a batch or two
_LEAST_EFFECTIVE_SHARE = 0.3

Batches = Sequence[Record]  # each one's first step


class Diagnosis:
    """Reads a run's metrics step by step, and gives each warning at most once."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._recent: deque[Record] = deque(maxlen=_LATE_UNIFORM_BATCHES)
        self._steps, self._trends = 0, Trends(config)
        self._checks: list[Callable[[Config, Batches, int], str | None]] = [
            _failing,
            _uniform,
            _cut_off,
            _drifting,
        ]

    def note(self, record: Record) -> bool:
        """Takes any line of metrics.jsonl. Returns whether it began a batch of samples."""
        if "completions/max_length" not in record:
            return False
        self._steps += 1
        if (self._steps - 1) % self._config.algorithm.steps_per_batch:
            return False
        self._recent.append(record)
        self._trends.note(before_filter(record))
        return True

    def warnings(self, has_ended: bool = False) -> Iterator[str]:
        """A run too short for the usual evidence is judged at its end, if it had two batches."""
        needed = min(_BATCHES, max(2, len(self._recent))) if has_ended else _BATCHES
        if len(self._recent) < needed:
            return
        for check in list(self._checks):
            if warning := check(self._config, list(self._recent), needed):
                self._checks.remove(check)
                yield warning
        yield from self._trends.warnings(has_ended)


def _failing(config: Config, batches: Batches, needed: int) -> str | None:
    batches, size = batches[-needed:], config.batch_size * config.algorithm.num_generations
    if (share := mean(batch.get("episodes/failed") or 0 for batch in batches) / size) < _FAILED_SHARE:
        return None
    return (
        f"{_span(batches)}, {share:.0%} of episodes failed, and got the failure score whatever the model wrote. "
        "Read episode_error in samples.jsonl. Mend the agent or the environment, or if it is only slow, raise "
        "episodes.timeout_s."
    )


def _uniform(config: Config, batches: Batches, needed: int) -> str | None:
    """Looks at all of `batches`, which at first is the whole run."""
    drawn = list(map(before_filter, batches))
    rewards = {batch.get("reward") for batch in drawn}
    reward = rewards.pop() if len(rewards) == 1 and not any(b.get("reward_std") for b in drawn) else None
    # PPO compares with its critic, so also across groups.
    if not config.algorithm.needs_rewards or (config.algorithm.name == "ppo" and reward is None):
        return None
    if any(batch.get("frac_reward_zero_std") != 1 for batch in batches):
        return None
    same = "the same reward as the rest of its group" if reward is None else f"the reward {reward:g}"
    return (
        f"{_span(batches)}, every completion got {same}, so there is nothing to learn from. Read some in "
        "samples.jsonl. If they are wrong, give partial credit, use easier rows or raise "
        "algorithm.num_generations. If they are right, use harder rows. If they are all alike, raise "
        "rollout.temperature. If the scores are wrong, check the reward function."
    )


def _cut_off(config: Config, batches: Batches, needed: int) -> str | None:
    batches = batches[-needed:]
    shares = [batch.get("completions/clipped_ratio") or 0 for batch in batches]
    masked = config.algorithm.mask_truncated_completions
    is_harmless = config.algorithm.name == "distill" and not masked and "reward" not in batches[-1]
    if mean(shares) < _CUT_OFF_SHARE or is_harmless:
        return None
    limit = config.rollout.max_completion_length
    # The lengths of episodes count only the model's tokens.
    if any("tools/call_frequency" in batch for batch in batches):
        advice = f"Raise rollout.max_completion_length from {limit}, or have the tools answer more briefly"
        if not (config.episodes.tools or config.episodes.environment_factory):  # it may come from Python
            advice += (
                ". An agent's last reply is also cut by its request's max_tokens, and by data.max_length"
            )
    elif max(batch.get("completions/max_length") or limit for batch in batches) < limit:
        advice = "The prompts leave too little room: raise data.max_length, or shorten them"
    else:
        advice = f"Raise rollout.max_completion_length from {limit}, or ask for shorter answers"
    effect = "they are left out of the loss" if masked else "the rewards judge unfinished text"
    return (
        f"{_span(batches)}, {mean(shares):.0%} of completions were cut off, so {effect}. {advice}. "
        "If the model never ends its answers, set rollout.stop or check the chat template."
    )


def _drifting(config: Config, batches: Batches, needed: int) -> str | None:
    batches = [batch for batch in batches if batch.get(_GAP)][-needed:]  # with no gradient there is no gap
    if len(batches) < needed:
        return None
    gaps, shares = [b[_GAP] for b in batches], [b.get(_EFFECTIVE_SHARE) for b in batches]
    if min(gaps) > _LARGEST_GAP:
        evidence = f"their log-probs differed by {mean(gaps):.2g} a token"
    elif all(share is not None and share < _LEAST_EFFECTIVE_SHARE for share in shares):
        effective = mean(share or 0 for share in shares)
        evidence = f"importance weights left {effective:.0%} of the tokens in effect"
    else:
        return None
    remedies = []
    if config.algorithm.off_policy_correction.startswith("sequence"):
        remedies.append("use algorithm.off_policy_correction=token_truncate")
    if config.sync.every > 1:
        remedies.append("lower sync.every")
    if config.driver.staleness_bound:
        is_async = config.driver.mode == "async"
        remedies.append("lower driver.max_staleness" if is_async else "use driver.mode=disaggregated")
    if config.sync.every > 1 or config.driver.staleness_bound:
        remedies.append("lower optimizer.learning_rate")
    else:
        remedies += ["run `syncline check` on this config", "try dtype=float32"]
    return (
        f"{_span(batches)}, the sampler and the trainer drifted apart: {evidence}, so the samples say little "
        f"about the model being trained. To mend it, {', or '.join(remedies)}."
    )


def _span(batches: Batches) -> str:
    return f"From step {batches[0]['step']} to {batches[-1]['step']}"
