import errno
import json
import logging
import multiprocessing
import os
import resource
import shutil
import signal
import threading
import time
from itertools import count

import psutil
import pytest

from syncline.checkpoint import flex, store
from syncline.checkpoint.source import open_source
from syncline.checkpoint.verify import verify
from syncline.errors import InputError, RunError
from tests.checkpoint.states import Run, assert_same, flip, lay_out, load, make_state, weights_of


def test_each_save_holds_its_own_step_on_a_slow_disk(tmp_path, monkeypatch):
    disk, write_part = threading.Semaphore(0), flex.write_part
    monkeypatch.setattr(flex, "write_part", lambda *args: disk.acquire(timeout=60) and write_part(*args))
    run, state, rows = Run(tmp_path, {"dp": 2}, keep=3), make_state(1), [1]
    for step in (1, 2, 3):
        run.start(step, state, rows=rows)  # returns though nothing can be written yet
        assert f"step-{step:06}" not in run.names()
        for name, tensor in make_state(step + 1).items():
            state[name].copy_(tensor)
        rows.append(step + 1)
        disk.release(2)
    run.store.wait()
    for step in (1, 2, 3):
        source = open_source(tmp_path / f"step-{step:06}")
        assert_same(load(source), make_state(step))
        assert source.run_state["rows"] == [1, 2, 3][:step]


def test_a_save_that_fails_halfway_is_loud_and_harms_no_earlier_one(tmp_path, monkeypatch):
    run = Run(tmp_path, {"dp": 2}, keep=1)
    run.save(1, make_state(1))
    write_part = flex.write_part

    def full_disk(path, *args):
        if path.name == flex.part_name(0):
            return write_part(path, *args)
        run.writers[0].wait()
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(flex, "write_part", full_disk)
    run.start(2, make_state(2))
    with pytest.raises(RunError, match="step-000002 failed.*Rank 1.*No space left"):
        for _ in range(6000):
            run.store.is_due(3)
            time.sleep(0.01)
    with pytest.raises(RunError, match="No space left"):
        run.writers[1].wait()
    assert run.names() == ["step-000001"]
    assert_same(load(Run(tmp_path).store.newest()), make_state(1))


def test_a_rank_that_never_writes_is_named_and_hangs_nothing(tmp_path, caplog):
    run = Run(tmp_path, {"dp": 2}, timeout_s=0.2)
    run.start(1, make_state(), silent=[1])
    run.writers[0].wait()
    with pytest.raises(RunError, match="Waited 0.2 s for rank-00001.safetensors"):
        run.store.wait()
    run.start(2, make_state(), silent=[1])
    run.writers[0].wait()
    run.store.close()
    assert "ended before rank-00001.safetensors" in caplog.text
    assert run.names() == []


def test_close_finishes_a_save_whose_ranks_are_done(tmp_path):
    run = Run(tmp_path)
    run.start(1, make_state())
    run.writers[0].wait()
    run.store.close()
    assert run.names() == ["step-000001"]


@pytest.mark.parametrize(("metric", "best"), [("eval/reward", 2), ("eval/loss", 3)])
def test_pruning_keeps_the_newest_and_the_best_across_restarts(tmp_path, metric, best):
    for step, value in enumerate([0.5, 0.9, 0.1, float("nan"), 0.4, 0.6], 1):
        run = Run(tmp_path, keep=2, keep_best=metric)
        run.save(step, make_state(), {metric: value})
        run.save(step, make_state())  # saving a step again doesn't lose its evaluation
    assert run.names() == [f"step-{step:06}" for step in (best, 5, 6)]


def test_a_save_is_due_by_steps_time_or_a_new_best(tmp_path, monkeypatch):
    run = Run(tmp_path, every=4, keep_best="eval/reward")
    run.save(5, make_state(), {"eval/reward": 0.5})
    assert [run.store.is_due(step) for step in (5, 7, 8, 9)] == [False, False, True, True]
    assert [run.store.is_due(6, {"eval/reward": value}) for value in (0.5, 0.6)] == [False, True]
    with pytest.raises(InputError, match="Use one of eval/loss"):
        run.store.is_due(6, {"eval/loss": 1.0})
    by_time = Run(tmp_path).store
    assert not by_time.is_due(1000)
    monkeypatch.setattr(store, "AUTO_EVERY_S", 0)
    assert by_time.is_due(1000)


def test_a_save_is_in_sight_only_if_it_comes_before_the_end(tmp_path, monkeypatch):
    assert [Run(tmp_path, every=4).store.is_in_sight(0, total) for total in (4, 5)] == [False, True]
    by_time, start = Run(tmp_path).store, time.monotonic()
    for minutes, total, expected in [(4, 1000, False), (6, 1000, True), (6, 12, False)]:
        monkeypatch.setattr(store.time, "monotonic", lambda: start + 60 * minutes)  # noqa: B023
        assert by_time.is_in_sight(10, total) == expected


def test_a_save_by_the_clock_is_in_sight_before_a_first_step_that_may_outlast_it(tmp_path):
    assert [Run(tmp_path, every=every).store.is_in_sight(0, 9) for every in ("5m", "auto")] == [True, False]
    assert [Run(tmp_path).store.is_in_sight(0, 9, forced_in_s) for forced_in_s in (200, 400)] == [True, False]


def test_a_first_save_touches_no_new_memory_once_it_is_reserved(tmp_path):
    run, state = Run(tmp_path), make_state(shapes={"w": (4096, 1024)})
    (writer,), (shards,) = run.writers, lay_out(state)
    writer.reserve(run.store.shares([writer.prepare(shards)])[0], shards)
    writer.wait()
    buffers = [*writer._buffers.values()]
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    run.start(1, state)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < 600  # of 12,288 pages
    assert [*map(id, writer._buffers.values())] == [*map(id, buffers)]
    run.store.wait()
    assert_same(load(run.store.newest()), state)


def test_a_damaged_newest_checkpoint_is_named_and_kept_aside(tmp_path, caplog):
    run = Run(tmp_path, {"dp": 2})
    run.save(1, make_state(1))
    for _ in range(2):  # the second time, the name for a damaged step 2 is taken
        flip(run.save(2, make_state(2)) / "rank-00001.safetensors", -1)
        resuming = Run(tmp_path).store
        with pytest.raises(InputError) as caught:
            load(resuming.newest())
        assert resuming.pass_over(caught.value)
        assert_same(load(resuming.newest()), make_state(1))
        assert "step-000002" in run.names()
        resuming.accept()
    assert "step-000002/rank-00001.safetensors" in caplog.text
    assert [name[:19] for name in run.names()] == ["damaged-step-000002"] * 2 + ["step-000001"]


def test_a_sound_checkpoint_is_not_passed_over_for_what_one_rank_saw(tmp_path):
    run = Run(tmp_path)
    folder = run.save(1, make_state())
    run.store.newest()
    assert not run.store.pass_over(InputError(f"rank 1: {folder / flex.part_name(0)}: the file is missing."))


def bytes_read(function, *args):
    """By the kernel's count."""
    before = psutil.Process().io_counters().read_chars
    function(*args)
    return psutil.Process().io_counters().read_chars - before


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_on_a_resume_a_rank_reads_its_share_and_the_controller_no_tensor(tmp_path, ranks):
    state, run = make_state(shapes={"w": (2048, 1024)}), Run(tmp_path, {"dp": 4}, save_formats="both")
    run.save(1, state)
    source, size = run.store.newest(), 3 * 2048 * 1024 * 4
    assert bytes_read(run.store.newest) < size / 200
    for shards in lay_out(state, dp=ranks):
        assert bytes_read(source.read_into, shards) == pytest.approx(size / ranks, rel=0.01)


def test_with_every_checkpoint_damaged_the_run_does_not_start_again(tmp_path):
    run = Run(tmp_path, {"dp": 2})
    assert run.store.newest() is None
    (run.save(1, make_state()) / "rank-00001.safetensors").unlink()
    with pytest.raises(InputError, match="rank-00001.safetensors: the file is missing"):
        run.store.newest()
    assert run.names() == ["step-000001"]


def test_a_newer_format_version_is_refused_and_left_in_place(tmp_path):
    run = Run(tmp_path)
    run.save(1, make_state())
    path = run.save(2, make_state()) / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 7}))
    with pytest.raises(InputError, match="version 7 is newer"):
        run.store.newest()
    assert run.names() == ["step-000001", "step-000002"]


def test_hf_alone_holds_weights_and_cannot_be_resumed(tmp_path, caplog):
    run = Run(tmp_path, {"tp": 2}, save_formats="hf")
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    folder = run.save(1, make_state())
    assert not list(folder.glob("rank-*"))
    assert_same(load(open_source(folder)), weights_of(make_state()))
    with pytest.raises(InputError, match="only hf weights"):
        run.store.newest()


def test_a_moved_folder_resumes(tmp_path):
    Run(tmp_path / "a").save(1, make_state())
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert_same(load(Run(tmp_path / "b").store.newest()), make_state())


def save_until_killed(folder, step, fatal_call):
    calls = count()

    def deadly(function):
        def call(*args, **kwargs):
            if next(calls) == fatal_call:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    run = Run(folder, keep=1)
    for name in ("fsync", "rename", "replace", "unlink", "rmdir", "mkdir"):
        setattr(os, name, deadly(getattr(os, name)))
    run.save(step, make_state(2), seed=2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("step", [1, 2], ids=["the same step again", "a new step"])
def test_a_kill_before_any_disk_operation_leaves_every_step_whole(tmp_path, step):
    original = Run(tmp_path / "original").save(1, make_state(1), seed=1).parent
    seeds = []
    for fatal_call in count():
        folder = shutil.copytree(original, tmp_path / str(fatal_call))
        child = multiprocessing.get_context("fork").Process(
            target=save_until_killed, args=(folder, step, fatal_call), daemon=True
        )
        child.start()
        child.join(60)
        for path in folder.glob("step-*"):
            verify(path)
        run = Run(folder)
        source = run.store.newest()
        seeds.append(source.run_state["seed"])
        assert_same(load(source), make_state(seeds[-1]))
        assert all(name.startswith("step-") for name in run.names())
        if child.exitcode == 0:
            break
        assert child.exitcode == -signal.SIGKILL
    assert seeds == sorted(seeds)
    assert min(seeds.count(1), seeds.count(2)) > 5  # killed both while writing and while pruning
