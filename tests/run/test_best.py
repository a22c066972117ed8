"""The best checkpoint and early stopping compare only figures that compare."""

import json
import shutil

import pytest

import syncline
from tests import tiny
from tests.recipes.runs import evaluations, saved_steps

KEYS = ("checkpoint={every: 100, keep: 1, keep_best: eval/x}", "optimizer.schedule=constant")
exhaustive = lambda *values: pytest.param(*values, marks=pytest.mark.exhaustive)  # noqa: E731


def by_step(completions, trainer_state, log_metric, **_):
    log_metric("x", [0, 9, 4, 5, 1, 0][trainer_state.global_step])
    return [len(text) for text in completions]


def train(project, folder, *overrides, reward=by_step, **given):
    config = project.config(folder, *KEYS, *overrides)
    syncline.train(config, rewards=[reward], **given)
    return config


@pytest.mark.parametrize(
    ("overrides", "given"),
    [
        (["eval.max_completion_length=2"], {}),
        exhaustive(["eval.num_generations=2"], {}),
        exhaustive([], {"eval_dataset": tiny.ROWS[:2]}),
        exhaustive([], {"reward": lambda **given: [-each for each in by_step(**given)]}),
    ],
)
def test_a_resume_that_measures_something_else_starts_the_comparison_again(
    project, tmp_path, capsys, overrides, given
):
    keys = ("eval.every=1", "eval.early_stopping=eval/x")
    train(project, tmp_path, *keys, "max_steps=1")
    config = train(project, tmp_path, *keys, "max_steps=5", *overrides, **given)
    assert [line.get("eval/setup_changes") for line in evaluations(config)] == [None, None, 1, 1, 1]
    assert saved_steps(config) == [1, 3, 4]
    out = capsys.readouterr().out
    assert "(its best was 5, at step 3)" in out and "step 3: eval/x is 5, the highest of the 3" in out
    assert "Evaluations before step 2 measured something else" in out


@pytest.mark.exhaustive
def test_rows_that_only_moved_are_no_change(project, tmp_path):
    train(project, tmp_path / "run", "max_steps=2")
    moved = shutil.copy(project.folder / "eval.jsonl", tmp_path / "moved.jsonl")
    config = train(project, tmp_path / "run", "max_steps=3", f"data.eval={moved}", "eval.every=1")
    assert "setup_changes" not in json.dumps(evaluations(config))


def test_an_evaluation_that_a_longer_run_takes_back_keeps_no_later_best_off_the_disk(
    project, tmp_path, capsys
):
    train(project, tmp_path, "max_steps=1")
    assert saved_steps(train(project, tmp_path, "max_steps=4")) == [1, 2, 4]
    assert f"It is in {tmp_path}/checkpoints/step-000002" in capsys.readouterr().out
