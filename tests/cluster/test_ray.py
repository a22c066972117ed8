"""The functions without `test_` run in a controller on one of the hosts."""

# ruff: noqa: F811

import ipaddress
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch

import syncline
from syncline.cluster.group import call_together
from syncline.cluster.start import open_cluster
from syncline.config.cluster import ClusterConfig
from syncline.errors import InputError, RunError, WorkerLost
from syncline.recipes.check import check
from syncline.recipes.plan import make_plan
from syncline.runtime.hardware import find_hardware
from syncline.runtime.workers import Workers
from syncline.stopping import STOP_SIGNALS
from tests import stock, tiny
from tests.cluster.sides import (
    Side,
    alive,
    connect,
    processes,
    publish,
    sampler_side,
    sum_of_ranks,
    survivors,
    trainer_side,
)
from tests.driver import faults
from tests.hosts import GPUS, Controller, TwoHosts, linked_hosts, lone_host, two_hosts  # noqa: F401
from tests.runtime.loops import loop

APART = ["driver.mode=disaggregated", "trainer.dp=2"]  # the trainer fills one host
ON_RAY = ["cluster.backend=ray", f"cluster.address={TwoHosts.address}", "cluster.timeout_s=5"]


def on_ray(address, ranks, device="cpu"):
    return open_cluster(ClusterConfig(backend="ray", address=address, timeout_s=5), device, ranks)


def test_a_missing_ray_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(InputError, match=r"pip install '.\[ray\]'"):
        on_ray(None, 1)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"address": "auto"}, "no effect"),
        ({"backend": "ray", "wait_s": 5}, "no effect"),
        ({"backend": "ray", "address": "ray://head:10001"}, "ray job submit"),
    ],
)
def test_an_address_that_cannot_work_is_refused(keys, words):
    with pytest.raises(ValueError, match=words):
        ClusterConfig(**keys)


def run_privately():
    noted = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: noted.append(number))
    with on_ray(None, 1) as cluster:
        group = cluster.start(trainer_side, range(1))
        assert group.call(lambda w: (sum_of_ranks(w), Path.home())) == [(1, Path.home())]
        [server] = psutil.Process().children()
        family = server.children(recursive=True)
        assert processes(group)[0] in family
        [raylet] = [process for process in family if process.name() == "raylet"]
        switches = raylet.environ()
        assert switches["RAY_USAGE_STATS_ENABLED"] == switches["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert (
            Path(switches["HOME"], "ray_bootstrap_config.yaml").exists()
            and Path(switches["HOME"]) != Path.home()
        )
        for connection in psutil.net_connections():
            address = ipaddress.ip_address(connection.laddr.ip)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, connection
        signal_all([psutil.Process(), server, *family])
        group.close()  # a group that starts afterwards needs all of Ray's daemons
        group = cluster.start(trainer_side, range(1))
        signal_all(family := server.children(recursive=True))
        assert group.call(sum_of_ranks) == [1]
        with pytest.raises(RunError, match="^rank 0 failed with ZeroDivisionError") as raised:
            group.call(lambda _: 1 / 0)
        assert raised.type is RunError
    assert not list(filter(alive, family))
    signal_all([psutil.Process()])
    assert sorted(noted) == sorted(STOP_SIGNALS * 2)


def signal_all(family):
    for process in family:
        for number in STOP_SIGNALS:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def leave_a_stopped_rank():
    cluster = sys.modules["__main__"].cluster = on_ray(None, 1)
    processes(cluster.start(trainer_side, range(1)))[0].suspend()


def test_a_private_cluster_stays_on_loopback_and_goes_with_its_run_or_its_controller(lone_host, monkeypatch):
    monkeypatch.delitem(lone_host.environment, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")  # the product must set it
    with closing(Controller(lone_host)) as controller:
        controller.run(run_privately)
        controller.run(leave_a_stopped_rank)
        family = lone_host.processes()
    assert len(family) > 5 and not survivors(family)


@pytest.fixture(scope="module")
def controller(two_hosts):
    with closing(Controller(two_hosts.head)) as controller:
        yield controller


def ask_for_too_much(hosts):
    with pytest.raises(InputError, match="room for 4 of 5 ranks.* 2 CPU; 2 CPU. Add room for 1 more"):
        on_ray(hosts.address, 5)
    with pytest.raises(InputError, match="room for 2 of 3 ranks. Each needs 1 CPU and 1 GPU"):
        on_ray(hosts.address, 3, "cuda")
    with on_ray(hosts.address, 3) as cluster, pytest.raises(InputError, match="3 at a time on one host"):
        cluster.start(trainer_side, range(3), together=3)
    with socket.socket() as deaf, pytest.raises(InputError, match="could not join a Ray cluster"):
        deaf.bind(("127.0.0.1", 0))
        on_ray(f"127.0.0.1:{deaf.getsockname()[1]}", 1)


def test_a_cluster_that_is_too_small_or_absent_is_refused(two_hosts, controller):
    controller.run(ask_for_too_much, two_hosts)


def plan_from_the_head(config):
    topology = make_plan(config).topology
    return topology.device_type, topology.dtype, torch.cuda.is_available()


def test_a_cluster_whose_workers_claim_gpus_that_the_head_lacks_is_planned_for_gpus(quick_config, controller):
    config = quick_config("run", *ON_RAY, "device=auto")
    assert controller.run(plan_from_the_head, config) == ("cuda", torch.bfloat16, False)


def hardware_with_pretended_gpus(config):
    from syncline.cluster import ray_hosts

    def look(gpus):
        cards = [SimpleNamespace(total_memory=size) for size in (48 * 10**9, 24 * 10**9)]
        cuda = {"is_available": lambda: True, "device_count": lambda: 2}
        with (
            patch.multiple("torch.cuda", **cuda, get_device_properties=cards.__getitem__),
            patch("psutil.virtual_memory", lambda: SimpleNamespace(total=10**9)),
        ):
            return ray_hosts._look(gpus)

    with patch.object(ray_hosts, "_look", look):
        found = find_hardware(config, needs_device=True)
    return found.gpu_bytes, found.host_bytes, found.is_assumed


def test_the_memory_that_a_run_counts_on_is_the_workers(quick_config, controller):
    config = quick_config("run", *ON_RAY, "device=cuda")
    assert controller.run(hardware_with_pretended_gpus, config) == (24 * 10**9, 10**9, False)


def train_on_claimed_gpus(config):
    with pytest.raises(InputError, match="Ray counts GPUs on host 10.77.0.2, but torch finds none"):
        syncline.train(config)


@pytest.mark.exhaustive
def test_gpus_that_torch_cannot_use_are_refused_and_not_replaced_by_cpus(quick_config, controller):
    controller.run(train_on_claimed_gpus, quick_config("run", *ON_RAY, "device=auto"))


def take_gpus(hosts):
    import ray

    from syncline.cluster.ray_hosts import own_gpu

    def seen():
        return own_gpu(), os.environ["CUDA_VISIBLE_DEVICES"] in GPUS.split(",")

    with on_ray(hosts.address, 2, "cuda") as cluster:
        as_usual = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "0"}}
        assert ray.get(ray.remote(num_gpus=1, runtime_env=as_usual)(seen).remote()) == (0, True)
        return sorted(str(seat.device) for seat in cluster._take(range(2), (), 2))


def test_each_rank_takes_the_gpu_that_ray_gave_it_though_it_sees_them_all(two_hosts, controller):
    assert controller.run(take_gpus, two_hosts) == ["cuda:0", "cuda:1"]


def check_without_local_ranks(config):
    with patch("syncline.cluster.start.LocalCluster", None):
        return [finding.passed for finding in check(config, None)]


@pytest.mark.exhaustive
def test_check_runs_its_one_process_on_the_cluster_too(quick_config, controller):
    assert set(controller.run(check_without_local_ranks, quick_config("run", *ON_RAY))) == {True}


def grow_on_demand(hosts, config, patient):
    import ray

    def autoscale():
        while not any(each["state"] == "PENDING" for each in ray.util.placement_group_table().values()):
            time.sleep(0.1)
        hosts.start_other()

    with pytest.raises(InputError, match="no host of the Ray cluster has a GPU.*cluster.wait_s"):
        find_hardware(config, needs_device=True)
    assert make_plan(config).topology.device_type == "cuda"
    with on_ray(hosts.address, 1), ThreadPoolExecutor(1) as pool:
        pool.submit(autoscale)
        assert hardware_with_pretended_gpus(patient)[0] == 24 * 10**9


@pytest.mark.exhaustive
def test_a_run_asks_an_autoscaler_for_its_first_gpu(quick_config):
    keys = [*ON_RAY, "device=cuda"]
    with linked_hosts() as hosts, closing(Controller(hosts.head)) as controller:
        hosts.start_head()
        configs = quick_config("run", *keys), quick_config("run", *keys, "cluster.wait_s=200")
        controller.run(grow_on_demand, hosts, *configs)


def test_a_plan_made_away_from_its_cluster_says_so(quick_config, caplog, monkeypatch):
    config = quick_config("run", "cluster.backend=ray", "cluster.address=auto", "device=cuda")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{deaf.getsockname()[1]}")
        hardware = find_hardware(config, needs_device=False)
    assert hardware.gpu_bytes and hardware.is_assumed and "can't be asked from here" in caplog.text


def host_of(_):
    return psutil.net_if_addrs()["control"][0].address


def lose_samplers(hosts, shared):
    with on_ray(hosts.address, 4) as cluster:
        trainer = cluster.start(trainer_side, range(2), together=2, name="trainer")

        def new_sampler(version):
            sampler = cluster.start(sampler_side, range(2, 3), name="sampler")
            connect(cluster, trainer, sampler)
            assert publish(trainer, sampler, version)
            return sampler, processes(sampler)

        sampler, ranks = new_sampler(0)
        [[first, second], [third]] = call_together((trainer, host_of, ()), (sampler, host_of, ()))
        assert first == second != third
        check_folders(cluster, sampler if third == "10.77.0.2" else trainer, shared, hosts.head.private)

        sampler.call(Side.arm, "moving", lambda: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(
            WorkerLost, match=f"^sampler rank 0 on {third} was ended by signal 9.*Side.publish"
        ):
            publish(trainer, sampler, 1)

        sampler, ranks = new_sampler(2)
        with hosts.cut("tensors"), pytest.raises(WorkerLost, match="^sampler rank 0 .* no link to 10.77.1"):
            publish(trainer, sampler, 3)
        assert not survivors(ranks)

        sampler, ranks = new_sampler(4)
        actor = ranks[0].parents()[2]
        actor.suspend()
        with pytest.raises(WorkerLost, match="^sampler rank 0 .* has not answered for 5 s"):
            sampler.call(lambda _: time.sleep(600))
        assert not survivors([*ranks, actor])
        assert trainer.call(sum_of_ranks) == [3, 3]


def check_folders(cluster, far_group, shared, private):
    cluster.check_shared(far_group, shared / "run")
    assert not list((shared / "run").iterdir())
    with pytest.raises(InputError, match="^output_dir=.* is not shared with host 10.77.0.2"):
        cluster.check_shared(far_group, private)
    for folder in (shared, private):
        (folder / "config.json").write_text("{}")
    cluster.check_shared(far_group, shared, "model", read_only=True)
    with pytest.raises(InputError, match="^model=.* is not shared"):
        cluster.check_shared(far_group, private, "model", read_only=True)


@pytest.mark.exhaustive  # the whole run below loses samplers on another host too
def test_a_trainer_on_one_host_outlives_samplers_on_the_other(two_hosts, controller, tmp_path):
    controller.run(lose_samplers, two_hosts, tmp_path)


def assert_ended_as_a_local_run(seen, config, local):
    syncline.train(local)
    assert tiny.sampled_tokens(config) == tiny.sampled_tokens(local)
    torch.testing.assert_close(tiny.final_weights(config), tiny.final_weights(local), rtol=0, atol=0)
    ranks = [psutil.Process(pid) for pid, _ in seen["trainer"] | seen["sampler"] if psutil.pid_exists(pid)]
    assert not survivors(ranks)


def train_through_a_kill_and_a_cut(config, hosts):
    """The link is mended once the run has noticed."""
    losses, replace = [], Workers.replace_sampler

    def fault(workers):
        if losses:
            link.enter_context(hosts.cut("tensors"))
        else:
            faults.FAULTS["sampler killed in a sync"](workers)

    def replace_sampler(workers, loss):
        losses.append(str(loss))
        link.close()
        replace(workers, loss)

    with ExitStack() as link, patch.object(Workers, "replace_sampler", replace_sampler):
        return faults.train(config, fault, times=2), losses


@pytest.mark.parametrize("sampler_tp", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_two_hosts_give_the_local_run_though_the_sampler_is_killed_and_then_cut_off(
    quick_config, two_hosts, controller, sampler_tp
):
    layout = [*APART, f"rollout.tp={sampler_tp}"]
    config = quick_config("ray", *layout, *ON_RAY)
    seen, (killed, cut_off) = controller.run(train_through_a_kill_and_a_cut, config, two_hosts)
    assert (
        "error" not in seen and "signal 9" in killed and "rank" in cut_off and "no link to 10.77.1" in cut_off
    )
    trainer_hosts, sampler_hosts = ({host for _, host in seen[side]} for side in ("trainer", "sampler"))
    assert len(trainer_hosts) == len(sampler_hosts) == 1 and trainer_hosts != sampler_hosts
    assert (len(seen["trainer"]), len(seen["sampler"])) == (2, 3 * sampler_tp)
    assert_ended_as_a_local_run(seen, config, quick_config("local", *layout))


def test_a_loop_of_ones_own_on_ray_is_the_local_one_and_resumes_locally(tiny_model, controller, tmp_path):
    model = tiny_model(num_hidden_layers=1)
    local = {
        "model": model,
        "device": "cpu",
        "optimizer": {"name": "sgd", "learning_rate": 0.1},
        "roles": {"critic": {}},
    }
    cluster = {"backend": "ray", "address": TwoHosts.address}
    first, _, _ = controller.run(loop, local | {"trainer": {"dp": 2}, "cluster": cluster}, 2, tmp_path)
    rest, state, weights = loop(local, 3, tmp_path / "resumed", tmp_path / "saved")
    drawn, expected_state, expected = loop(local, 3, tmp_path / "unbroken")
    assert (first + rest, state) == (drawn, expected_state)
    stock.assert_same_update(weights, expected, stock.weights(stock.load(model)) | {"values": 0})


def train_until_cut_off(config, hosts):
    with ExitStack() as link:
        return faults.train(config, lambda _: link.enter_context(hosts.cut("tensors")))


@pytest.mark.exhaustive  # tests/driver/test_recovery.py runs out of restarts too
def test_with_no_restart_left_a_cut_link_is_a_named_error_and_the_run_resumes(
    quick_config, two_hosts, controller
):
    config = quick_config("ray", *APART, *ON_RAY, "cluster.max_restarts=0")
    seen = controller.run(train_until_cut_off, config, two_hosts)
    assert type(seen["error"]) is RunError and "rank" in str(seen["error"])
    syncline.train(quick_config("ray", *APART))
    assert_ended_as_a_local_run(seen, config, quick_config("local", *APART))


@pytest.mark.exhaustive
def test_a_private_cluster_gives_the_run_of_local_processes(quick_config, lone_host):
    config = quick_config("ray", "trainer.tp=2", "cluster.backend=ray")
    with closing(Controller(lone_host)) as controller:
        seen = controller.run(faults.train, config)
    assert "error" not in seen
    assert_ended_as_a_local_run(seen, config, quick_config("local", "trainer.tp=2"))


def cut_off_a_host(hosts):
    with on_ray(hosts.address, 3) as cluster:
        group = cluster.start(trainer_side, range(3))
        assert group.call(sum_of_ranks) == [6] * 3
        ranks = processes(group)
        with hosts.cut("control"):
            with pytest.raises(
                WorkerLost, match=r"^rank \d on 10.77.0.2 has not answered .* during sum_of_ranks"
            ):
                group.call(sum_of_ranks)
            assert not survivors(ranks)


@pytest.mark.exhaustive
def test_ranks_that_are_cut_off_are_named_and_end(two_hosts, controller):
    controller.run(cut_off_a_host, two_hosts)


def start_and_stay(hosts):
    cluster = sys.modules["__main__"].cluster = on_ray(hosts.address, 1)
    [rank] = processes(cluster.start(trainer_side, range(1)))
    return [process.pid for process in (rank, *rank.parents()[:3])]


def test_a_killed_controller_leaves_nothing_on_an_existing_cluster(two_hosts, controller):
    family = list(map(psutil.Process, controller.run(start_and_stay, two_hosts)))
    controller.process.kill()
    assert not survivors(family)
