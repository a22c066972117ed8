"""However a run is stopped, it loses nothing that it had saved, and saves what it can."""

import errno
import multiprocessing
import os
import shutil
import signal
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

import syncline
from syncline import stopping
from syncline.checkpoint import flex
from syncline.checkpoint.verify import verify
from syncline.runtime.sampler import BuiltinSampler
from syncline.stopping import stop_requests, stop_signal
from tests import tiny
from tests.matrix import case
from tests.recipes.runs import (
    STEPS,
    Command,
    assert_same_run,
    checkpoint,
    evaluations,
    files_in,
    saved_steps,
    trap,
    wait_until,
)

ONLY_AT_THE_END = "checkpoint.every=auto"


def assert_resumes(project, config):
    syncline.train(config)
    assert_same_run(config, project.unbroken)
    assert not list(Path(config.output_dir).glob("checkpoints/.*"))


def test_ctrl_c_saves_at_the_end_of_the_step(project, tmp_path):
    config = project.config(tmp_path / "run", ONLY_AT_THE_END)
    with Command(config, hold_at=2) as command:
        assert command.stop(signal.SIGINT) == 128 + signal.SIGINT
        assert "saved at step 3" in command.output
        assert "Traceback" not in command.output
    assert saved_steps(config) == [3]
    assert_resumes(project, config)


PHASES = ["sampling", "scoring", "updating", "syncing", "evaluating", "saving"]
SIGNALS = [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1]
AHEAD = ["driver.mode=one_step_off", "sync.every=2"]


@pytest.mark.parametrize(
    ("phase", "number", "to_all", "overrides"),
    [
        *(
            case(phase, number, to_all, [], always=(i % 3, i % 2 == 0) == (j, not to_all))
            for i, phase in enumerate(PHASES)
            for j, number in enumerate(SIGNALS)
            for to_all in (False, True)
        ),
        *(case(phase, signal.SIGTERM, True, AHEAD, always=phase == "scoring") for phase in PHASES),
        *(case("updating", number, True, ["trainer.dp=2"], always=False) for number in SIGNALS),
    ],
)
def test_a_stop_in_any_phase_saves_and_resumes_to_the_undisturbed_run(
    project, tmp_path, phase, number, to_all, overrides
):
    """In scoring and evaluating, a signal to every process also kills a program that the reward waits for."""
    config = project.config(tmp_path / "run", *overrides, *[ONLY_AT_THE_END] * (phase != "saving"))
    with Command(config, hold_at=2, phase=phase) as command:
        assert command.stop(number, to_all) == 128 + number, command.output
        assert "Traceback" not in command.output
    assert saved_steps(config)[-1] == tiny.step_metrics(config)[-1]["step"] >= 2
    syncline.train(config)
    assert_same_run(config, project.unbroken_with(*overrides))


def test_a_stop_between_publishes_keeps_the_samplers_weights_for_any_layout(project, tmp_path):
    config = project.config(tmp_path / "run", "sync.every=4", ONLY_AT_THE_END)
    with Command(config, hold_at=1) as command:
        assert command.stop(signal.SIGTERM) == 128 + signal.SIGTERM
        assert "saved at step 2" in command.output
    assert saved_steps(config) == [2]
    shutil.copytree(tmp_path / "run", tmp_path / "other")
    unbroken = project.unbroken_with("sync.every=4")
    syncline.train(config)
    assert_same_run(config, unbroken)
    other = project.train(tmp_path / "other", "sync.every=4", "trainer.tp=2")
    assert tiny.sampled_tokens(other) == tiny.sampled_tokens(unbroken)
    for found, expected in zip(*(tiny.read_log(run, "samples") for run in (other, unbroken)), strict=True):
        assert found["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)


def test_a_stop_in_the_last_step_saves_before_the_closing_evaluation(project, tmp_path):
    config = project.config(tmp_path / "run", ONLY_AT_THE_END, "max_steps=2")
    with Command(config, hold_at=1, phase="updating") as command:
        assert command.stop(signal.SIGTERM, to_all=True) == 128 + signal.SIGTERM
    assert saved_steps(config) == [2]
    assert "eval/reward" in syncline.train(config)


def test_a_stop_does_not_wait_long_for_a_batch_and_a_run_gives_the_handlers_back(
    project, tmp_path, monkeypatch
):
    config, gate = project.config(tmp_path / "run", ONLY_AT_THE_END), tmp_path / "gate"

    def stop():
        wait_until(gate.with_suffix(".reached").exists)
        os.kill(os.getpid(), signal.SIGTERM)

    handlers = [signal.getsignal(number) for number in stopping.STOP_SIGNALS]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setenv("REWARD_TRAP", trap(2, gate))  # which never opens
        patch.setattr(stopping, "PATIENCE_S", 0.1)
        threading.Thread(target=stop, daemon=True).start()
        syncline.train(config)
    assert saved_steps(config) == [2]
    assert_resumes(project, config)
    assert [signal.getsignal(number) for number in stopping.STOP_SIGNALS] == handlers


def test_a_stop_does_not_wait_long_for_an_evaluations_sampling(project, tmp_path, monkeypatch):
    config, poll, polls = project.config(tmp_path / "run", ONLY_AT_THE_END), BuiltinSampler.poll, []

    def stopped_in_the_evaluation(sampler, request_ids, passes):
        """It follows step 2, and needs a poll for each token."""
        if (
            passes
            and Path(config.output_dir, "metrics.jsonl").exists()
            and len(tiny.step_metrics(config)) == 2
        ):
            signal.raise_signal(signal.SIGTERM)
            polls.append(passes := 1)
        return poll(sampler, request_ids, passes)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(BuiltinSampler, "poll", stopped_in_the_evaluation)
        patch.setattr(stopping, "PATIENCE_S", 0)
        syncline.train(config)
    assert len(polls) == 1 and [line["step"] for line in evaluations(config)] == [0]
    assert saved_steps(config) == [2]
    assert_resumes(project, config)


def test_a_reader_of_the_output_that_leaves_stops_the_run_with_a_save(project, tmp_path):
    """As in `syncline train run.yaml 2>&1 | head`."""
    config = project.config(tmp_path / "run", ONLY_AT_THE_END)
    reader, writer = multiprocessing.Pipe(duplex=False)
    with writer, Command(config, hold_at=1, pipe=writer, phase="updating") as command:
        reader.close()
        command.release()
        assert command.wait() == 128 + signal.SIGPIPE
    assert saved_steps(config) == [2]


def test_a_closed_terminal_saves(project, tmp_path):
    config = project.config(tmp_path / "run", ONLY_AT_THE_END)
    terminal, line = map(Connection, os.openpty())
    with line, Command(config, hold_at=1, pipe=line, phase="updating") as command:
        terminal.close()
        command.signal(signal.SIGHUP)
        command.release()
        assert command.wait() == 128 + signal.SIGHUP
    assert saved_steps(config) == [2]


def test_under_nohup_a_hangup_is_no_stop():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stop_requests():
            signal.raise_signal(signal.SIGHUP)
            assert stop_signal() is None
            signal.raise_signal(signal.SIGUSR1)
            assert stop_signal() == signal.SIGUSR1
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert stop_signal() is None


def test_a_run_whose_folder_is_deleted_and_reused_stops_and_writes_nothing_there(project, tmp_path):
    config = project.config(tmp_path / "run", ONLY_AT_THE_END)
    with Command(config, hold_at=1) as old:
        shutil.rmtree(config.output_dir)
        before = files_in(project.train(tmp_path / "run", "max_steps=1"))
        old.release()
        assert old.wait() == 1
        assert "was deleted or moved while this run was using it" in old.output
    assert files_in(config) == before


def test_ctrl_c_saves_though_it_also_ended_the_reader_of_the_output(project, tmp_path):
    """As in `syncline train run.yaml 2>&1 | tee log`."""
    config = project.config(tmp_path / "run", ONLY_AT_THE_END)
    reader, writer = multiprocessing.Pipe(duplex=False)
    with writer, Command(config, hold_at=1, pipe=writer, phase="updating") as command:
        reader.close()
        command.signal(signal.SIGINT)
        command.release()
        assert command.wait() == 128 + signal.SIGINT
    assert saved_steps(config) == [2]


def test_a_second_ctrl_c_stops_without_waiting_for_the_step(project, tmp_path):
    config = project.config(tmp_path / "run", "checkpoint.every=2")
    with Command(config, hold_at=3) as command:
        command.signal(signal.SIGINT)
        wait_until(lambda: "Stopping" in command.output and saved_steps(config))
        command.signal(signal.SIGINT)
        assert command.wait() == 128 + signal.SIGINT
    assert saved_steps(config) == [2]
    assert_resumes(project, config)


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
        (4, 200_000, "failed; earlier checkpoints are unharmed"),
        (STEPS, 100_000, "can't write the weights"),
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
