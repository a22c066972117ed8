import pytest

from syncline.config.load import load_config
from syncline.report.diagnosis import Diagnosis

GAP, SHARE = "sampling/sampling_logp_difference/mean", "sampling/effective_sample_size"
HEALTHY = {
    "reward": 0.5,
    "reward_std": 0.5,
    "frac_reward_zero_std": 0.75,
    "completions/clipped_ratio": 0.6,
    "completions/max_length": 512,
    GAP: 0.03,
    SHARE: 0.9,
}
UNIFORM = {"reward": 0, "reward_std": 0, "frac_reward_zero_std": 1, GAP: 0, SHARE: 1}
CUT_OFF = {"completions/clipped_ratio": 0.95}


def warnings(changes, *overrides):
    """Each warning, with the step it came at, or "end"."""
    diagnosis, found = Diagnosis(load_config({"model": "a/b"}, overrides)), []
    for step, change in enumerate(changes, 1):
        for line in ({"step": step, **HEALTHY, **change}, {"step": step, "eval/reward": 0}):
            if diagnosis.note(line):
                found += [(step, warning) for warning in diagnosis.warnings()]
    return found + [("end", warning) for warning in diagnosis.warnings(has_ended=True)]


@pytest.mark.parametrize(
    "changes",
    [
        [{}] * 50,
        [{}] * 3 + [UNIFORM] * 19,  # the task is learnt
        ([UNIFORM] * 4 + [{}]) * 10,  # rewards are rare
        [CUT_OFF] * 3 + [{}] * 5,  # it learns to be brief
        [{GAP: 2.0}] * 4 + [{}] * 5,
        [UNIFORM | CUT_OFF],
        [{GAP: gap} for gap in (0.42, 0.57, 0.36, 0.3, 0.3, 0.06)],
    ],
)
def test_a_healthy_run_hears_nothing(changes):
    assert warnings(changes) == []


def test_ppo_learns_from_groups_of_one():
    assert warnings([{"frac_reward_zero_std": 1}] * 30, "algorithm={name: ppo, num_generations: 1}") == []


@pytest.mark.parametrize(
    ("changes", "overrides", "when", "words"),
    [
        ([UNIFORM] * 40, [], 5, "From step 1 to 5, every completion got the reward 0,"),
        ([UNIFORM] * 2, [], "end", "partial credit"),
        ([{}] * 3 + [UNIFORM] * 30, [], 23, "From step 4 to 23"),
        ([UNIFORM, UNIFORM | {"reward": 1}] * 4, [], 5, "the same reward as the rest of its group"),
        ([UNIFORM] * 40, ["algorithm.num_iterations=4"], 17, "From step 1 to 17"),
        ([UNIFORM] * 9, ["algorithm.name=ppo"], 5, "the reward 0,"),
        (
            [CUT_OFF | {"tools/call_frequency": 2, "completions/max_length": 40}] * 9,
            [],
            5,
            "the tools answer",
        ),
        ([CUT_OFF | {"tools/call_frequency": 0}] * 9, ["episodes.agent=a:b"], 5, "request's max_tokens"),
        (
            [{"episodes/failed": 12}] * 9,
            ["batch_size=2", "algorithm.num_generations=8"],
            5,
            "75% of episodes",
        ),
        ([CUT_OFF] * 9, [], 5, "95% of completions were cut off"),
        ([CUT_OFF] * 9, ["algorithm.mask_truncated_completions=true"], 5, "left out of the loss"),
        ([CUT_OFF | {"completions/max_length": 40}] * 9, [], 5, "data.max_length"),
        ([{GAP: 0.8}] * 9, ["driver.mode=async"], 5, "lower driver.max_staleness"),
        ([{GAP: 0.8}, UNIFORM] * 9, ["sync.every=4"], 9, "lower sync.every"),
        ([{GAP: 0.8}] * 9, [], 5, "syncline check"),
        ([{SHARE: 0.1}] * 9, ["algorithm.off_policy_correction=sequence_mask"], 5, "token_truncate"),
    ],
)
def test_a_run_that_cannot_learn_is_told_once(changes, overrides, when, words):
    [(step, warning)] = warnings(changes, *overrides)
    assert step == when and words in warning
