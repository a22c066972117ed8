"""examples/train.sbatch, run by stand-ins for Slurm on two hosts."""

import json
import shlex
import subprocess
import sys
import time

import pytest
import torch

import syncline
from tests import tiny
from tests.configs import dump_config
from tests.hosts import ROOT, linked_hosts

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
PYTHON = shlex.quote(sys.executable)
# These two note what they were given, and the second ends with the next of the statuses in a file.
RAY = f"""echo "$SLURMD_NODENAME $RAY_AUTH_TOKEN $*" >>"$WORK/ray.log"
exec {PYTHON} -Sc 'import socket, time; s = socket.create_server(("", 24711)); time.sleep(600)'"""
SYNCLINE = """printf '%s\\n' "$SLURM_JOB_END_TIME" "$RAY_AUTH_TOKEN" "$@" >"$WORK/train.log"
until [ "$(wc -l <"$WORK/ray.log")" = $((2 * $(wc -l <"$WORK/starts") + 2)) ] || [ $SLURM_JOB_NUM_NODES = 1 ]; do
    sleep 0.02
done
echo >>"$WORK/starts"
exit "$(sed -n "$(wc -l <"$WORK/starts")p" "$WORK/statuses")"
"""


@pytest.fixture(scope="module")
def hosts():
    with linked_hosts() as hosts:
        yield hosts


@pytest.fixture
def sbatch(hosts, tmp_path):
    def submit(*arguments, nodes=2, ray=RAY, syncline=SYNCLINE, statuses="", sets_end_time=True):
        stand_in = f"exec {PYTHON} {shlex.quote(str(ROOT / 'tests/cluster/slurm.py'))}"
        programs = {
            name: f'{stand_in} {name} "$@"' for name in ("sbatch", "srun", "scontrol", "scancel", "squeue")
        }
        for name, text in (programs | {"ray": ray, "syncline": syncline}).items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / name).chmod(0o700)
        for name, text in {"statuses": statuses.replace(" ", "\n"), "starts": "", "ray.log": ""}.items():
            (tmp_path / name).write_text(text)
        named = {HEAD: hosts.head, OTHER: hosts.other}
        settings = {
            "nodes": {name: host.command() for name, host in named.items()},
            "holders": {name: host._pid for name, host in named.items()},
            "sets_end_time": sets_end_time,
        }
        (tmp_path / "slurm.json").write_text(json.dumps(settings))
        environment = {key: value for key, value in hosts.head.environment.items() if key != "RAY_AUTH_TOKEN"}
        environment |= {"STAND_IN": str(tmp_path / "slurm.json"), "WORK": str(tmp_path)}
        environment |= {"PATH": f"{tmp_path}:{environment['PATH']}", "PYTHONPATH": f"{ROOT}/src:{ROOT}"}
        environment["RAY_TMPDIR"] = environment["TMPDIR"]
        command = ["sbatch", f"--nodes={nodes}", ROOT / "examples/train.sbatch", *arguments]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, env=environment, timeout=900, **output)

    return submit


def test_the_job_starts_ray_on_each_node_and_is_requeued_only_while_time_runs_out(sbatch, tmp_path):
    words = ["my config.yaml", "output_dir=$(runs)/*"]
    ended = sbatch(*words, statuses="75 2 0", sets_end_time=False)
    assert ended.returncode == 2, ended.stdout
    end, token, *command = (tmp_path / "train.log").read_text().splitlines()
    assert int(end) == pytest.approx(time.time() + 4 * 3600, abs=900)
    assert command == [
        "train",
        *words,
        "cluster.backend=ray",
        f"cluster.address={HEAD}:24711",
        "cluster.wait_s=600",
    ]
    first, _, head, other = (line.split() for line in (tmp_path / "ray.log").read_text().splitlines())
    assert head[:2] == [HEAD, token] and "--head" in head
    assert other[:2] == [OTHER, token] and f"--address={HEAD}:24711" in other
    assert len(token) == 64 and token != first[1] and token not in ended.stdout


def test_one_node_needs_no_ray(sbatch, tmp_path):
    assert sbatch("config.yaml", nodes=1, statuses="0").returncode == 0
    assert (tmp_path / "train.log").read_text().splitlines()[2:] == ["train", "config.yaml"]
    assert not (tmp_path / "ray.log").read_text()


def test_a_job_that_slurm_ends_keeps_ray_up_until_the_run_has_saved(sbatch, tmp_path):
    saving = f"""trap 'sleep 0.3; bash -c ": </dev/tcp/{HEAD}/24711" && echo saved; exit 75' TERM
until [ "$(wc -l <"$WORK/ray.log")" = 2 ]; do sleep 0.02; done
scancel 4711
sleep 20 &
wait"""
    ended = sbatch("config.yaml", syncline=saving)
    assert (ended.returncode, ended.stdout) == (75, "saved\n")  # once: it is not requeued


def test_a_head_that_fails_ends_the_job(sbatch):
    ended = sbatch("config.yaml", ray="exit 1")
    assert ended.returncode == 1 and "Ray's head didn't come up" in ended.stdout


@pytest.mark.exhaustive
def test_a_run_on_two_nodes_that_is_requeued_ends_as_an_unbroken_one(sbatch, quick_config, tmp_path):
    config, local = (quick_config(name, "trainer.dp=2", "max_steps=2") for name in ("job", "local"))
    (tmp_path / "job.yaml").write_text(dump_config(config))
    small = "--num-cpus=1 --object-store-memory=100000000"  # so that the run needs both nodes
    ended = sbatch(
        tmp_path / "job.yaml",
        "time_limit=1s",
        ray=f'exec {PYTHON} -m ray.scripts.scripts "$@" {small}',
        syncline=f'exec {PYTHON} -c "from syncline.cli.main import main; main()" "$@"',
    )
    assert ended.returncode == 0, ended.stdout
    assert "Stopped and saved at step 1" in ended.stdout and "Done at step 2" in ended.stdout
    syncline.train(local)
    assert tiny.sampled_tokens(config) == tiny.sampled_tokens(local)
    torch.testing.assert_close(tiny.final_weights(config), tiny.final_weights(local), rtol=0, atol=0)


@pytest.mark.exhaustive
def test_a_run_on_two_nodes_saves_when_slurm_ends_its_job(sbatch, quick_config, tmp_path):
    config = quick_config("job", "trainer.dp=2", "max_steps=10000")
    (tmp_path / "job.yaml").write_text(dump_config(config))
    metrics = shlex.quote(f"{config.output_dir}/metrics.jsonl")
    ended = sbatch(
        tmp_path / "job.yaml",
        ray=f'exec {PYTHON} -m ray.scripts.scripts "$@" --num-cpus=1 --object-store-memory=100000000',
        syncline=f"""(until [ -s {metrics} ]; do sleep 0.2; done; scancel 4711) &
exec {PYTHON} -c "from syncline.cli.main import main; main()" "$@" """,
    )
    assert ended.returncode == 143 and "Stopped and saved at step" in ended.stdout, ended.stdout
