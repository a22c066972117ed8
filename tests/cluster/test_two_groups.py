import gc
import ipaddress
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from syncline.cluster.group import call_together
from syncline.cluster.local import LocalCluster
from syncline.cluster.start import open_cluster
from syncline.config.cluster import ClusterConfig
from syncline.errors import InputError, RunError, WorkerLost
from tests.cluster.sides import (
    Side,
    alive,
    connect,
    processes,
    publish,
    sampler_side,
    sum_of_ranks,
    trainer_side,
)


@pytest.fixture
def cluster():
    with LocalCluster("cpu", 5, timeout_s=0.3) as cluster:
        yield cluster


def start_trainer(cluster):
    return cluster.start(trainer_side, range(3), [__name__], name="trainer")


def start_sampler(cluster):
    return cluster.start(sampler_side, range(3, 5), [__name__], name="sampler")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def test_weights_cross_a_bridge_on_loopback_and_closing_the_cluster_ends_all(cluster):
    trainer, sampler = start_trainer(cluster), start_sampler(cluster)
    connect(cluster, trainer, sampler)
    assert publish(trainer, sampler, 0) and publish(trainer, sampler, 1)
    assert call_together((trainer, sum_of_ranks, ()), (sampler, sum_of_ranks, ())) == [[6] * 3, [3] * 2]
    ranks = processes(trainer) + processes(sampler)
    addresses = [connection.laddr.ip for rank in ranks for connection in rank.net_connections()]
    assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)
    cluster.close()
    assert not any(map(alive, ranks))


@pytest.mark.parametrize("moment", ["arriving", "planning", "moving", "validating"])
@pytest.mark.parametrize(("fault", "words"), [(die, "was ended by signal 9"), (freeze, "has been stopped")])
def test_the_trainer_outlives_a_lost_sampler_and_syncs_with_the_next(cluster, moment, fault, words):
    trainer, sampler = start_trainer(cluster), start_sampler(cluster)
    ranks = processes(sampler)
    sampler.call(Side.arm, moment, fault)
    with pytest.raises(WorkerLost, match=rf"^sampler rank 0 {words}.* during Side\.(connect|publish)\.$"):
        connect(cluster, trainer, sampler)
        publish(trainer, sampler, 0)
    assert not any(map(alive, ranks))
    assert trainer.call(sum_of_ranks) == [6] * 3
    sampler = start_sampler(cluster)
    connect(cluster, trainer, sampler)
    assert publish(trainer, sampler, 1)


@pytest.mark.parametrize(("moment", "fault"), [("arriving", die), ("moving", die), ("validating", freeze)])
def test_a_lost_trainer_rank_leaves_nobody_waiting(cluster, moment, fault):
    trainer, sampler = start_trainer(cluster), start_sampler(cluster)
    trainer.call(Side.arm, moment, fault)
    with pytest.raises(WorkerLost, match="^trainer rank 0"):
        connect(cluster, trainer, sampler)
        publish(trainer, sampler, 0)
    assert trainer.closed and sampler.closed


def refuse():
    raise InputError("row 3 is empty.")


@pytest.mark.parametrize(("fault", "kind"), [(refuse, InputError), (lambda: 1 / 0, RunError)])
def test_an_error_in_code_is_not_taken_for_the_loss_that_it_causes(cluster, fault, kind):
    trainer, sampler = start_trainer(cluster), start_sampler(cluster)
    trainer.call(Side.arm, "planning", fault)
    with pytest.raises(kind, match="^trainer rank 0") as raised:
        connect(cluster, trainer, sampler)
    assert raised.type is kind


def test_validation_works_over_a_bridge(cluster):
    trainer, sampler = start_trainer(cluster), start_sampler(cluster)
    connect(cluster, trainer, sampler)

    def spoil_after_the_move(side):
        move = side.sync._transfer.run
        side.sync._transfer.run = lambda *args: (move(*args), side.shard.tensor[7, 7].add_(side.rank.index))[
            0
        ]

    sampler.call(spoil_after_the_move)
    with pytest.raises(RunError, match="^sampler rank 1: Weight sync: .* differs") as raised:
        publish(trainer, sampler, 0)
    assert raised.type is RunError


def test_close_from_another_thread_ends_a_call(cluster, tmp_path):
    sampler = start_sampler(cluster)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(sampler.call, lambda _: ((tmp_path / "began").touch(), time.sleep(600)))
        while not (tmp_path / "began").exists():
            time.sleep(0.01)
        sampler.close()
        assert type(call.exception(60)) is RunError


def test_a_rank_that_is_stopped_cannot_block_a_large_call(cluster):
    sampler = start_sampler(cluster)
    processes(sampler)[1].suspend()
    with pytest.raises(WorkerLost, match=r"sampler rank 1 has been stopped for 0.3 s \(cluster.timeout_s\)"):
        sampler.call(lambda _, data: len(data), bytes(2**24))


def hold_the_interpreter(worker):
    import ctypes

    if worker.rank.index == 0:
        ctypes.PyDLL(None).usleep(1_500_000)
    return sum_of_ranks(worker)


def test_a_call_that_outlasts_the_deadline_on_live_ranks_is_left_alone(cluster):
    assert start_sampler(cluster).call(hold_the_interpreter) == [3, 3]


def test_seats_hold_one_group_at_a_time_and_threads_go_by_the_whole_run(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    with open_cluster(ClusterConfig(), "cpu", 3) as cluster:
        lone = cluster.start(trainer_side, range(2, 3))
        [(index, threads, pid)] = lone.call(lambda w: (w.rank.index, torch.get_num_threads(), os.getpid()))
        assert (index, threads) == (0, 2) and pid != os.getpid()
        for seats, together in [(range(1, 3), 1), (range(3, 4), 1), (range(0), 1), (range(1), 2)]:
            with pytest.raises(ValueError):
                cluster.start(trainer_side, seats, together=together)


def test_restarts_leave_no_threads_or_files_open(cluster):
    trainer = start_trainer(cluster)
    watched = [psutil.Process(), *processes(trainer)]

    def files_held(process):
        """The least of several looks, as a watcher opens a file for a moment to see how its rank is doing."""
        counts = []
        for _ in range(10):
            counts.append(process.num_fds())
            time.sleep(0.01)
        return min(counts)

    def held_after_a_restart():
        with start_sampler(cluster) as sampler:
            connect(cluster, trainer, sampler)
            assert publish(trainer, sampler, 0)
            time.sleep(0.5)  # for the last group's watchers to wake up and leave
            return list(map(files_held, watched)), threading.active_count()

    gc.collect()  # or the files that earlier tests dropped could close between two counts
    assert held_after_a_restart() == held_after_a_restart() == held_after_a_restart()
