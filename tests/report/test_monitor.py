"""Whole runs: their reports, their warnings and what their trackers receive."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import syncline
from syncline.report import trackers
from syncline.report.folder import RunFolder
from syncline.report.monitor import Monitor
from syncline.report.progress import Progress
from tests import tiny
from tests.command import syncline as command
from tests.report.pages import Page
from tests.report.wandb_mock import private_environment, wandb_records


def page_of(config):
    return Page(Path(config.output_dir, "report.html"))


def logged(config, name):
    return [
        (line["step"], pytest.approx(line[name])) for line in tiny.read_log(config, "metrics") if name in line
    ]


def test_a_run_that_cannot_learn_says_so_in_the_terminal_and_the_report(run_config):
    config = run_config(
        "run", "rewards=[{name: regex, args: {pattern: never}}]", "rollout.max_completion_length=1"
    )
    ended, page = command("train", config), page_of(config)
    assert ended.status == 0 and "report.html" in ended.out
    for words in ("every completion got the reward 0", "Raise rollout.max_completion_length from 1"):
        assert ended.err.count(words) == 1 and words in page.text
    assert page.curves("reward") == [{1: 0, 2: 0, 3: 0}]
    assert tiny.ROWS[tiny.read_log(config, "samples")[-1]["row"]]["prompt"][-1]["content"] in page.texts


def test_a_failed_run_has_a_report_and_its_error_cannot_steer_the_terminal(run_config, tmp_path):
    (tmp_path / "judge.py").write_text(
        "def judge(completions, trainer_state, **_):\n"
        "    if trainer_state.global_step == 2:\n"
        "        raise ValueError('no number in \\x1b[2J<b>')\n"
        "    return list(range(len(completions)))\n"
    )
    config = run_config("run", f"rewards=[{tmp_path}/judge.py:judge]")
    ended, page = command("train", config), page_of(config)
    assert ended.status == 2 and r"\x1b[2J<b>" in ended.err and "\x1b" not in ended.err
    assert page.curves("reward") == [{1: 1.5, 2: 1.5}]
    assert "The run failed" in page.text and r"\x1b[2J<b>" in page.text


def test_a_stopped_run_has_a_report(run_config, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("syncline.report.progress.Progress.step", stop)
    with pytest.raises(KeyboardInterrupt):
        syncline.train(config := run_config("run"))
    assert "was stopped" in page_of(config).text and "Steps 1 of 3" in page_of(config).text


def fail(*_):
    raise ConnectionError("it is down")


def break_wandb(monkeypatch, fault):
    methods = dict.fromkeys(["__init__", "log", "close"], lambda *_: None) | {fault: fail}
    monkeypatch.setitem(trackers.TRACKERS, "wandb", type("Broken", (), methods))


@pytest.mark.parametrize("fault", ["__init__", "log", "close"])
def test_a_tracker_that_fails_is_dropped_with_one_warning(run_config, monkeypatch, caplog, fault):
    break_wandb(monkeypatch, fault)
    config = run_config("run", "log.to=wandb")
    with RunFolder(Path(config.output_dir)) as folder, Monitor(folder, config, Progress()) as monitor:
        folder.flush()
        monitor.begin(resumes=False)
        for step in (1, 2):
            monitor.log({"step": step})
    assert caplog.text.count("wandb failed") == 1


def test_neither_a_tracker_nor_the_report_can_end_a_run(run_config, monkeypatch, caplog):
    break_wandb(monkeypatch, "log")
    monkeypatch.setattr("syncline.recipes.commands.require_trackers", lambda _: None)
    config = run_config("run", "log.to=wandb", "max_steps=2")
    monkeypatch.setattr("syncline.report.page.replace_file", fail)
    assert syncline.train(config)["step"] == 2
    assert caplog.text.count("wandb failed") == caplog.text.count("No report was written") == 1


def test_a_missing_package_is_refused_before_anything_starts(run_config, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    config = run_config("run", "log.to=[tensorboard]", "model=/nowhere")
    ended = command("train", config)
    assert ended.status == 2 and "pip install tensorboard" in ended.err
    assert not Path(config.output_dir).exists()


def resumed(run_config, tmp_path):
    """To step 3, then on from step 2, as after a kill, to step 5."""
    common = (
        "log.to=[tensorboard, wandb]",
        "checkpoint.every=1",
        f"data.eval={tmp_path}/train.jsonl",
        "eval.every=2",
    )
    syncline.train(first := run_config("run", *common))
    for folder in ("final", "checkpoints/step-000003"):
        shutil.rmtree(Path(first.output_dir, folder))
    syncline.train(config := run_config("run", *common, "max_steps=5"))
    return config


def test_after_a_resume_tensorboard_has_the_log_s_curves_and_wandb_each_step_once(
    run_config, tmp_path, monkeypatch
):
    for name, value in private_environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    wandb = pytest.importorskip("wandb")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    try:
        config = resumed(run_config, tmp_path)
    finally:
        wandb.teardown()

    reader = events.EventAccumulator(f"{config.output_dir}/tensorboard", purge_orphaned_data=False).Reload()
    assert [step for step, _ in logged(config, "eval/reward")] == [0, 2, 4, 5]
    for name in ("loss", "reward", "eval/reward"):
        assert [(event.step, event.value) for event in reader.Scalars(name)] == logged(config, name)

    files = sorted(
        Path(config.output_dir).glob("wandb/offline-run-*/*.wandb"), key=lambda f: f.stat().st_mtime
    )
    assert len(files) == 2 and files[0].name == files[1].name
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for file in files
        for record in wandb_records(file)
    ]
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == logged(config, "loss")
    assert [row["step"] for row in rows if "eval/reward" in row] == [0, 2, 3, 4, 5]
