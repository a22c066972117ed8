"""W&B's own client, against a server that keeps what it is sent."""

import json
from contextlib import suppress
from pathlib import Path

import pytest

import syncline
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.report.trackers import TensorBoard, WeightsAndBiases
from tests import tiny
from tests.report.wandb_mock import serving

CONFIG = load_config({"model": "a/b"})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("wandb")) as server:
        yield server


def attempt(folder, steps, resumes, scale=1):
    """As a run feeds a tracker: every line, from the first. Returns the W&B run's id."""
    folder.mkdir(exist_ok=True)
    tracker = WeightsAndBiases(folder, CONFIG, resumes)
    for step in range(1, steps + 1):
        tracker.log({"step": step, "loss": scale * step})
        tracker.log({"step": step, "eval/loss": -step})
    with suppress(TimeoutError):
        tracker.close(False)
    return json.loads((folder / "wandb.json").read_text())["id"]


@pytest.mark.parametrize("status", [400, 503])
def test_what_wandb_missed_while_it_was_down_is_sent_later_and_once(
    server, tmp_path, monkeypatch, capfd, status
):
    run = attempt(tmp_path, 1, resumes=False)
    with monkeypatch.context() as down:
        down.setattr(server, "status", status)
        down.setenv("WANDB_FINISH_TIMEOUT", "0.5")
        attempt(tmp_path, 3, resumes=True)
    assert server.rows(run, "loss") == [(1, 1)]
    attempt(tmp_path, 1, resumes=True)  # with nothing new
    assert attempt(tmp_path, 4, resumes=True) == run
    assert server.rows(run, "loss") == [(1, 1), (2, 2), (3, 3), (4, 4)]
    assert server.rows(run, "eval/loss") == [(1, -1), (2, -2), (3, -3), (4, -4)]
    assert len(server.history[run]) == 8 and "Tried to log" not in capfd.readouterr().err


def test_a_run_that_finished_while_wandb_was_down_is_sent_by_the_same_command(
    server, run_config, monkeypatch
):
    config = run_config("run", "max_steps=2", "log.to=wandb")
    with monkeypatch.context() as down:
        down.setattr(WeightsAndBiases, "log", lambda *_: 1 / 0)
        syncline.train(config)
    assert syncline.train(config) == {}
    run = json.loads(Path(config.output_dir, "wandb.json").read_text())["id"]
    assert server.rows(run, "reward") == [
        (line["step"], line["reward"]) for line in tiny.step_metrics(config)
    ]


def test_wandb_run_id_is_honoured_and_two_runs_mix_only_if_asked(server, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    assert attempt(tmp_path / "a", 1, resumes=False) == attempt(tmp_path / "a", 2, resumes=True) == "mine"
    other = attempt(tmp_path / "b", 1, resumes=False, scale=10)
    assert attempt(tmp_path / "b", 3, resumes=True, scale=10) == other
    assert "is another run's" in caplog.text and server.rows(other, "loss") == [(1, 10), (2, 20), (3, 30)]
    assert server.rows("mine", "loss") == [(1, 1), (2, 2)]
    monkeypatch.setenv("WANDB_RUN_ID", other)
    monkeypatch.setenv("WANDB_RESUME", "allow")
    attempt(tmp_path / "c", 1, resumes=False, scale=100)
    assert server.rows(other, "loss")[2:] == [(3, 30), (1, 100)]


def test_a_first_release_run_goes_on_where_it_was(server, tmp_path):
    server.history["old"] = [{"_step": 0, "step": 1, "loss": 1}, {"_step": 1, "step": 2, "loss": 2}]
    (tmp_path / "wandb.json").write_text('{"id": "old", "sent": {"train": 2}}')
    attempt(tmp_path, 3, resumes=True)
    assert server.rows("old", "loss") == [(1, 1), (2, 2), (3, 3)]


def test_trackers_leave_the_user_s_files_alone(tmp_path):
    pytest.importorskip("tensorboard")
    (tmp_path / "tensorboard").mkdir()
    own = [tmp_path / "wandb.json", tmp_path / "tensorboard/events.out.tfevents.copy.syncline"]
    for path in own:
        path.write_text('{"id": "mine"}')
    TensorBoard(tmp_path, CONFIG, False).close(False)
    with pytest.raises(InputError, match="wandb.json is not a file that syncline wrote"):
        WeightsAndBiases(tmp_path, CONFIG, False)
    assert [path.read_text() for path in own] == ['{"id": "mine"}'] * 2
