"""Whole runs on Ray, inside network namespaces that lead nowhere else."""

# ruff: noqa: F811

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
import torch

import syncline
from syncline.errors import RunError
from tests import tiny
from tests.driver import faults
from tests.hosts import Controller, TwoHosts, lone_host, two_hosts  # noqa: F401

APART = ["driver.mode=disaggregated", "trainer.dp=2", "rollout.tp=2"]
ON_RAY = ["cluster.backend=ray", f"cluster.address={TwoHosts.address}", "cluster.timeout_s=5"]


@pytest.fixture(scope="module")
def controller(two_hosts):
    with closing(Controller(two_hosts.head)) as controller:
        yield controller


def assert_same_as_local(run_config, config, *layout):
    local = run_config("local", *layout)
    syncline.train(local)
    assert tiny.sampled_tokens(config) == tiny.sampled_tokens(local)
    torch.testing.assert_close(tiny.final_weights(config), tiny.final_weights(local), rtol=0, atol=0)


def assert_all_end(seen):
    ranks = [psutil.Process(pid) for pid, _ in seen["trainer"] | seen["sampler"] if psutil.pid_exists(pid)]
    assert not psutil.wait_procs(ranks, timeout=30)[1]


@pytest.mark.exhaustive
def test_a_private_cluster_gives_the_run_of_local_processes(run_config, lone_host):
    config = run_config("ray", "trainer.tp=2", "cluster.backend=ray")
    with closing(Controller(lone_host)) as controller:
        seen = controller.run(faults.train, config)
    assert "error" not in seen
    assert_same_as_local(run_config, config, "trainer.tp=2")
    assert_all_end(seen)


def test_two_hosts_give_the_run_of_local_processes_though_the_sampler_is_killed(run_config, controller):
    config = run_config("ray", *APART, *ON_RAY)
    seen = controller.run(faults.train, config, "sampler killed in a sync")
    assert "error" not in seen
    trainer_hosts, sampler_hosts = ({host for _, host in seen[side]} for side in ("trainer", "sampler"))
    assert len(trainer_hosts) == len(sampler_hosts) == 1 and trainer_hosts != sampler_hosts
    assert (len(seen["trainer"]), len(seen["sampler"])) == (2, 4)
    assert_same_as_local(run_config, config, *APART)
    assert_all_end(seen)


def test_a_cut_link_ends_in_a_named_error_and_the_same_run_resumes(
    run_config, controller, two_hosts, tmp_path
):
    config, gate = run_config("ray", *APART, *ON_RAY, "cluster.max_restarts=0"), tmp_path / "gate"
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(controller.run, faults.train, config, None, 1, str(gate))
        while not (run.done() or gate.with_suffix(".reached").exists()):
            time.sleep(0.05)
        with two_hosts.cut("tensors"):
            gate.touch()
            seen = run.result()
    assert type(seen["error"]) is RunError and "rank" in str(seen["error"])
    assert_all_end(seen)
    resumed = run_config("ray", *APART)
    syncline.train(resumed)
    assert_same_as_local(run_config, resumed, *APART)
