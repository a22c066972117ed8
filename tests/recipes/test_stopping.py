"""However a run is stopped, it loses nothing that it had saved, and saves what it can."""

import errno
import multiprocessing
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

import syncline
from syncline.checkpoint import flex
from syncline.checkpoint.convert import verify
from tests import tiny
from tests.recipes.runs import STEPS, Command, assert_same_run, checkpoint, saved_steps, trap, wait_until

ONLY_AT_THE_END = "checkpoint.every=auto"


def assert_resumes(project, config):
    syncline.train(config)
    assert_same_run(config, project.unbroken)
    assert not list(Path(config.output_dir).glob("checkpoints/.*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_saves_at_the_end_of_the_step(project, tmp_path, number):
    config = project.config(tmp_path / "run", ONLY_AT_THE_END)
    with Command(config, hold_at=2) as command:
        command.signal(number)
        wait_until(lambda: "Stopping" in command.output)
        command.release()
        assert command.wait() == 128 + number
        assert "saved at step 3" in command.output
        assert "Traceback" not in command.output
    assert saved_steps(config) == [3]
    assert_resumes(project, config)


def test_sigterm_to_every_process_of_the_job_changes_no_sample(project, tmp_path):
    """As Slurm and systemd send it: to the ranks and the reward's process too."""
    config = project.config(tmp_path / "run", ONLY_AT_THE_END, "trainer.dp=2")
    with Command(config, hold_at=2) as command:
        controller = psutil.Process(command.process.pid)
        for process in (controller, *controller.children(recursive=True)):
            process.terminate()
        wait_until(lambda: "Stopping" in command.output)
        command.release()
        assert command.wait() == 128 + signal.SIGTERM
    assert saved_steps(config) == [3]
    found, expected = (tiny.read_log(run, "samples") for run in (config, project.unbroken))
    assert [s["reward"] for s in found] == [s["reward"] for s in expected if s["step"] <= 3]


def test_ctrl_c_saves_though_it_also_ended_the_reader_of_the_output(project, tmp_path):
    """As in `syncline train run.yaml 2>&1 | tee log`."""
    config = project.config(tmp_path / "run", ONLY_AT_THE_END)
    reader, writer = multiprocessing.Pipe(duplex=False)
    with writer, Command(config, hold_at=2, pipe=writer) as command:
        reader.close()
        command.signal(signal.SIGINT)
        command.release()
        assert command.wait() == 128 + signal.SIGINT
    assert saved_steps(config) == [3]


def test_a_second_ctrl_c_stops_without_waiting_for_the_step(project, tmp_path):
    config = project.config(tmp_path / "run", "checkpoint.every=2")
    with Command(config, hold_at=3) as command:
        command.signal(signal.SIGINT)
        wait_until(lambda: "Stopping" in command.output and saved_steps(config))
        command.signal(signal.SIGINT)
        assert command.wait() == 128 + signal.SIGINT
    assert saved_steps(config) == [2]
    assert_resumes(project, config)


def test_training_gives_the_signal_handlers_back(project, tmp_path):
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    project.train(tmp_path / "run", "max_steps=1")
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == before


@pytest.mark.parametrize(
    ("moment", "delay_s"),
    [
        ("metrics.jsonl", 0),
        ("checkpoints/.saving-000002*", 0),
        ("checkpoints/step-000004", 0.02),
        (".final*", 0),
    ],
)
def test_kill_9_resumes_to_the_identical_result(project, tmp_path, moment, delay_s):
    config = project.config(tmp_path / "run", "checkpoint.keep=1")
    with Command(config) as command:
        wait_until(lambda: any(Path(config.output_dir).glob(moment)) or not command.process.is_alive())
        time.sleep(delay_s)
    assert command.process.exitcode in (-signal.SIGKILL, 0), command.output
    assert_resumes(project, config)


def test_two_runs_cannot_share_an_output_dir(project, tmp_path):
    config = project.config(tmp_path / "run")
    with Command(config, hold_at=2) as first:
        with pytest.raises(syncline.InputError, match="another run is using"):
            syncline.train(config)
        first.release()
        assert first.wait() == 0
    assert_same_run(config, project.unbroken)


@pytest.mark.parametrize(("steps_done", "evaluating"), [(3, False), (4, True), (STEPS, True)])
def test_a_reward_that_fails_loses_no_step(project, tmp_path, monkeypatch, steps_done, evaluating):
    config = project.config(tmp_path / "run", ONLY_AT_THE_END)
    with monkeypatch.context() as patch:
        patch.setenv("REWARD_TRAP", trap(steps_done, evaluating=evaluating))
        with pytest.raises(syncline.InputError, match="the judge is down"):
            syncline.train(config)
    assert saved_steps(config) == [steps_done]
    assert_resumes(project, config)


@pytest.mark.parametrize(
    ("step", "max_file_bytes", "message"),
    [
        (2, 500_000, "failed; earlier checkpoints are unharmed"),
        (STEPS, 200_000, "can't write the weights"),
        (4, 20_000, "samples.jsonl"),
    ],
    ids=["checkpoint", "final", "logs"],
)
def test_a_full_disk_is_loud_and_harms_nothing(project, tmp_path, step, max_file_bytes, message):
    config = project.stopped_at(step, tmp_path / "run")
    for earlier in range(1, step):
        shutil.rmtree(checkpoint(config, earlier))
    with Command(config, max_file_bytes=max_file_bytes) as command:
        assert command.wait() == 1
        assert "Traceback" not in command.output
        assert "File too large" in command.output
        assert message in command.output
    assert not list(Path(config.output_dir).glob("*final*"))
    assert saved_steps(config) == [step]
    verify(checkpoint(config, step))
    assert_resumes(project, config)


def test_a_save_that_fails_once_stops_the_run_and_loses_no_step(project, tmp_path, monkeypatch):
    write_part = flex.write_part

    def full_at_step_2(path, *arguments):
        if "saving-000002" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_part(path, *arguments)

    monkeypatch.setattr(flex, "write_part", full_at_step_2)
    config = project.config(tmp_path / "run")
    with pytest.raises(syncline.RunError, match="step-000002 failed.*No space left"):
        syncline.train(config)
    monkeypatch.undo()
    assert saved_steps(config) == [1, 3]
    assert_resumes(project, config)
