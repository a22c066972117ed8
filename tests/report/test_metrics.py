from itertools import combinations
from statistics import fmean

import pytest

from syncline.report.metrics import group_metrics, pass_metrics
from syncline.report.progress import Progress
from syncline.samples import Completion, Group, Prompt


def group(*rewards, text=""):
    completions = [
        Completion(
            [5] * n, [0.0] * n, [float(n)] * n, [0] * n, "stop" if n == 1 else "length", text, r, {"f": r}
        )
        for n, r in enumerate(rewards, 1)
    ]
    return Group(0, Prompt(0, "rows, line 1", "Hi", {}, [1], 9), completions)


def test_metrics_worked_by_hand():
    assert group_metrics([group(0, None, 2), group(1)]) == pytest.approx(
        {
            "reward": 1,
            "reward_std": 1,
            "rewards/f/mean": 1,
            "rewards/f/std": 1,
            "frac_reward_zero_std": 0.5,
            "entropy": 15 / 7,
            "completions/mean_length": 1.75,
            "completions/min_length": 1,
            "completions/max_length": 3,
            "completions/clipped_ratio": 0.5,
        }
    )


def test_unscored_completions_have_no_reward_and_are_left_out_of_the_accuracy():
    assert "reward" not in group_metrics([group(None, None)])
    assert pass_metrics([[None, None]]) == {"unscored": 2}
    assert pass_metrics([[1, None], [0, 1], [None, None]]) == {"pass@1": 0.75, "pass@2": 1, "unscored": 3}


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    rows = [(1, 0, 0.5, 1, 0, 0), (0, 0.25, 0, 0.5, 0, 0), (0, 0, 0, 0, 0, 1), (0,) * 6]
    expected = {
        f"pass@{k}": fmean(max(s) for row in rows for s in combinations(row, k)) for k in (1, 2, 4, 6)
    }
    assert pass_metrics(rows) == pytest.approx(expected | {"unscored": 0})


def test_a_models_text_is_shown_literally_and_cut_short(capsys):
    with Progress() as progress:
        progress.samples([group(1, text="[red]\x1b[2J" + "a" * 1000)], 1)
    shown = capsys.readouterr().out
    assert "[red]\\x1b[2J" in shown
    assert len(shown) < 500
