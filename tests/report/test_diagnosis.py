import random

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


def curves(count, **shapes):
    """Batches in which each reward, or the entropy, is a function of the step. All but the constant ones are noisy."""
    rng, batches = random.Random(0), []
    for step in range(count):
        batch, total = {"entropy": shapes.get("entropy", lambda _: 1.0)(step)}, 0
        for name in sorted(shapes.keys() - {"entropy"}):
            shape = shapes[name]
            value = min(1, shape(step) + rng.gauss(0, 0.03)) if callable(shape) else shape
            batch |= {f"rewards/{name}/mean": value, f"rewards/{name}/std": 0.3 * callable(shape)}
            total += value
        batches.append(batch | {"reward": total})
    return batches


def rising(step):
    return min(1, 0.1 + step / 10)


def flat(step):
    return 0.2


def falling(step):
    return 2 * 0.7**step


def choosy(batches):
    return [batch | {"passed_over_rows": step} for step, batch in enumerate(batches)]


@pytest.mark.parametrize(
    "changes",
    [
        curves(200, code=lambda step: 0.1 + step / 400, format=rising),
        curves(60, code=lambda step: 0.1 + max(0, step - 25) / 100, format=rising),  # the format comes first
        curves(40, code=flat, format=1, overlong_penalty=0),  # mastered before the run, and never incurred
        curves(40, exact_match=rising, entropy=falling),  # as in the quick start
        curves(40, exact_match=rising, judge=flat),
        curves(40, distance=lambda step: -20 * 0.7**step, entropy=falling),
        curves(40, code=lambda step: step / 60, entropy=falling),  # it is still learning
        curves(7, code=0, format=rising) + curves(30, code=rising, format=1),
        choosy(curves(40, code=flat, format=rising, entropy=falling)),  # what is learnt leaves the draw
    ],
)
def test_healthy_curves_get_no_warning(changes):
    assert warnings(changes) == []


def behind_a_filter(batch):
    kept = {"rewards/code/mean": 0.5, "rewards/code/std": 0.5, "frac_reward_zero_std": 0}
    return batch | kept | {f"unfiltered/{name}": value for name, value in batch.items() if name != "entropy"}


@pytest.mark.parametrize(
    ("changes", "when", "words"),
    [
        (
            curves(40, code=0, format=rising),
            10,
            '"code" gave every completion 0, so the model learns only from "format"',
        ),
        (curves(4, code=0, format=rising), "end", "partial credit"),
        (curves(2, right_length=0, other=rising), "end", '"right_length" gave every completion 0'),
        (curves(40, code=flat, format=rising, tags=rising), "end", '"format" and "tags": "code" went'),
        (curves(40, code=flat, has_code_block=rising), "end", '"has_code_block": "code" went'),
        (choosy(curves(40, code=lambda _: 0.01, format=rising)), "end", '"format": "code" went'),
        (curves(40, code=flat, format=0), 10, '"format" gave every completion 0'),
        (curves(40, code=1, length=flat), 10, "harder rows"),
        (curves(40, code=flat, format=rising), "end", 'learnt only the reward "format": "code" went'),
        (curves(300, code=flat, format=rising), 128, 'learnt only the reward "format"'),
        (curves(40, code=flat, entropy=falling), 13, "entropy has collapsed from 1.5"),
        ([*map(behind_a_filter, curves(40, code=flat, format=rising))], "end", '"code" went from 0.2'),
    ],
)
def test_each_reward_and_the_entropy_are_judged_by_themselves(changes, when, words):
    [(step, warning)] = warnings(changes)
    assert step == when and words in warning
