import importlib.util
import ipaddress
import logging
import os
import re
import signal
import sys
import threading
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist

from syncline.cluster.group import Rank
from syncline.errors import InputError, RunError, WorkerLost
from tests.cluster.sides import sum_of_ranks
from tests.groups import start_group


class Counter:
    def __init__(self, rank):
        self.rank, self.total = rank, 0

    def add(self, amount):
        self.total += amount
        return self.total


def start(size=3, factory=Counter):
    return start_group(factory, size, "cpu", preload=["pytest"])


def pids(group):
    return group.call(lambda _: os.getpid())


@pytest.mark.parametrize("size", [1, 3])
def test_workers_keep_their_state_and_answer_in_rank_order(size):
    with start(size) as group:
        assert group.call(lambda w: w.rank) == [Rank(i, size, torch.device("cpu")) for i in range(size)]
        group.call(Counter.add, 10)
        assert group.call_each(Counter.add, [(i,) for i in range(size)]) == [10, 11, 12][:size]
        with pytest.raises(ValueError, match="arguments for 2 ranks"):
            group.call_each(Counter.add, [(1,), (2,)])
    with pytest.raises(RunError, match="has ended"):
        group.call(Counter.add, 1)


def test_one_rank_is_this_process_and_pickles_nothing():
    lock = threading.Lock()
    with start(1) as group:
        assert group.call(lambda _, x: (os.getpid(), dist.is_initialized(), x), lock) == [
            (os.getpid(), False, lock)
        ]


def test_two_groups_have_a_process_group_each_from_one_server_and_only_on_loopback():
    with start(2) as two, start(3) as three:
        assert (two.call(sum_of_ranks), three.call(sum_of_ranks)) == ([3, 3], [6, 6, 6])
        workers = [psutil.Process(pid) for pid in pids(two) + pids(three)]
        [server] = {worker.parent().parent() for worker in workers}
        addresses = [c.laddr.ip for process in (*workers, server) for c in process.net_connections()]
        assert addresses and all(ipaddress.ip_address(address).is_loopback for address in addresses)
    assert not any(worker.is_running() for worker in workers)


def test_ranks_share_the_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    with start(3) as group:
        assert group.call(lambda _: torch.get_num_threads()) == [2, 2, 2]


def test_a_tensor_comes_back_by_value_without_the_rest_of_its_storage():
    with start(2) as group:
        views = group.call(lambda w: torch.arange(1000.0, requires_grad=True)[w.rank.index :: 500])
    assert [view.tolist() for view in views] == [[0, 500], [1, 501]]
    assert all(view.untyped_storage().nbytes() == 8 and not view.is_shared() for view in views)


def test_a_function_from_a_module_that_import_cannot_find_is_sent(tmp_path, monkeypatch):
    (tmp_path / "hidden.py").write_text("BASE = 5\ndef plus_rank(w):\n    return BASE + w.rank.index\n")
    spec = importlib.util.spec_from_file_location("hidden", tmp_path / "hidden.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "hidden", module)
    spec.loader.exec_module(module)
    with start(2) as group:
        assert group.call(module.plus_rank) == [5, 6]


def describe_surroundings(worker):
    print(f"hello from {worker.rank.index}", file=sys.stderr)
    return os.getcwd(), os.getenv("OLD"), os.getenv("NEW"), importlib.import_module("late").VALUE


def test_workers_get_the_callers_surroundings_of_now_and_not_the_servers(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("OLD", "1")
    start(2).close()
    (tmp_path / "late.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OLD")
    monkeypatch.setenv("NEW", "2")
    with start(2) as group:
        assert group.call(describe_surroundings) == [(str(tmp_path), None, "2", 7)] * 2
    assert "hello from 1" in capfd.readouterr().err


def log_some(worker):
    logging.getLogger("syncline").setLevel(logging.DEBUG)
    logging.getLogger("syncline.part").info("routine")
    logging.getLogger("syncline.part").warning("odd: %s on %d", threading.Lock().locked(), worker.rank.index)


def test_warnings_are_emitted_in_the_controller(caplog):
    with caplog.at_level(logging.DEBUG, "syncline"), start(2) as group:
        group.call(log_some)
    assert sorted(caplog.record_tuples) == [
        ("syncline.part", logging.WARNING, f"odd: False on {index}") for index in range(2)
    ]


def fail_while_peers_wait(worker, fail):
    if worker.rank.index == 1:
        fail()
    if worker.rank.index == 0:
        dist.recv(torch.zeros(1), 1)
    time.sleep(600)


def refuse():
    raise InputError("row 3 is empty.")


@pytest.mark.parametrize(
    ("fail", "kind", "message"),
    [
        (refuse, InputError, r"rank 1: row 3 is empty\.$"),
        (lambda: 1 / 0, RunError, r"(?s)rank 1 failed with ZeroDivisionError.*in fail_while_peers_wait"),
        (lambda: sys.exit(4), RunError, "rank 1 failed with SystemExit"),
        (lambda: os._exit(3), WorkerLost, "rank 1 exited with status 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), WorkerLost, "rank 1 was ended by signal 9"),
    ],
)
def test_the_first_real_error_is_raised_and_all_ranks_end(fail, kind, message):
    group = start()
    workers = [psutil.Process(pid) for pid in pids(group)]
    with pytest.raises(kind) as raised:
        group.call(fail_while_peers_wait, fail)
    assert raised.type is kind and re.match(message, str(raised.value))
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize("size", [1, 2])
def test_errors_in_the_factory_are_of_the_same_kind_in_every_home(size):
    with pytest.raises(InputError, match="row 3 is empty"):
        start(size, lambda rank: refuse())
    with pytest.raises(RunError, match=r"rank \d failed with KeyError"):
        start(size, lambda rank: {}["missing"])


def test_a_rank_that_died_between_calls_is_named():
    with start() as group:
        psutil.Process(pids(group)[2]).kill()
        with pytest.raises(WorkerLost, match="rank 2 was ended by signal 9"):
            group.call(sum_of_ranks)


def test_a_result_that_cannot_be_pickled_is_an_error():
    with start(2) as group, pytest.raises(RunError, match="cannot pickle"):
        group.call(lambda _: threading.Lock())


def test_a_module_that_cannot_be_preloaded_is_named():
    with pytest.raises(RunError, match="No module named 'not_installed'"):
        start_group(Counter, 2, "cpu", preload=["not_installed"])


def test_more_cuda_ranks_than_gpus_are_refused():
    gpus = torch.cuda.device_count()
    with pytest.raises(InputError, match=f"{gpus + 1} rank.* shows {gpus}"):
        start_group(Counter, gpus + 1, "cuda")


def test_workers_collect_their_garbage():
    def cycle_is_freed(_):
        cycle = Counter(None)
        cycle.itself = cycle
        watcher = weakref.ref(cycle)
        del cycle
        kept = [[] for _ in range(100_000)]  # enough to set off a collection
        return bool(kept) and watcher() is None

    with start(2) as group:
        assert group.call(cycle_is_freed) == [True, True]
