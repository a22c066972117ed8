"""Keeps what reward functions log apart from the run's own metrics, and from the fields of its samples.

A new metric or field of the run belongs in these lists. tests/rewards/test_names.py holds them to the manual.
"""

from collections.abc import Container

# Whatever the algorithm, so that a name means one thing in every run. An evaluation's are these under eval/.
_OWN_METRICS = frozenset(
    """accuracy aux_loss divergence dropped_stale dropped_uniform entropy epoch frac_reward_zero_std grad_norm kl
    learning_rate loss margin max_reward mean_reward min_reward off_policy_consumed pairs partial_ratio
    passed_over_rows reward reward_std scored_tokens skipped_rows split_rows step step_time trainer_idle_ratio unscored
    version_span_mean cispo_clip_ratio entropy_coef policy_entropy top_entropy""".split()  # noqa: SIM905
)
_OWN_PREFIXES = (
    *("clip_ratio/", "completions/", "critic/", "episodes/", "eval/", "experts/", "flow/", "logged/"),
    *("logps/", "pass@", "pipeline/", "sampling/", "sources/", "sync/", "time/", "tools/", "unfiltered/"),
    "vespo/",
    "_",  # W&B's own, such as _step
)
_OWN_OF_A_REWARD = ("mean", "std", "failed", "truncated")  # rewards/NAME/...
_OWN_OF_A_ROLE = ("loss", "grad_norm")  # ROLE/..., and a flow names its roles freely
_OWN_FIELDS = frozenset(
    """advantage completion completion_ids episode episode_error finish_reason group logprobs messages pictures
    prompt prompt_ids prompt_messages reward row scores source step tool_mask versions""".split()  # noqa: SIM905
)


def is_own_metric(name: str) -> bool:
    first, *rest = name.split("/")
    if first == "rewards" and rest:
        return len(rest) == 1 or rest[-1] in _OWN_OF_A_REWARD
    is_of_a_role = len(rest) == 1 and rest[0] in _OWN_OF_A_ROLE
    return is_of_a_role or name in _OWN_METRICS or name.startswith(_OWN_PREFIXES)


def metric_name(reward: str, given: str) -> str:
    return f"logged/{reward}/{given.removeprefix(f'rewards/{reward}/')}" if is_own_metric(given) else given


def field_name(reward: str, given: str, taken: Container[str]) -> str:
    """`taken` has what the sample's other functions have attached."""
    while given in _OWN_FIELDS or given in taken:
        given = f"{reward}/{given}"
    return given
