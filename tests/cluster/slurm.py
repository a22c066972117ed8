"""Stand-ins for Slurm's commands, as its manual describes them. Run it as `slurm.py COMMAND ...`.

$STAND_IN is a JSON file that gives each node's name with the command that enters it.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

JOB = "4711"
MOST_STARTS = 10


def sbatch(arguments):
    """Like `sbatch --wait`, it returns when the job has left the queue."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for option in ("job-name", "nodes", "ntasks-per-node", "gpus-per-node", "mem", "time", "open-mode"):
        parser.add_argument(f"--{option}")
    for option in ("exclusive", "requeue"):
        parser.add_argument(f"--{option}", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    command = parser.parse_args(arguments).command
    header = re.match(r"(#.*\n|\n)*", Path(command[0]).read_text())[0]  # Slurm reads no further
    options = parser.parse_args([*re.findall(r"^#SBATCH (\S+)$", header, re.MULTILINE), *arguments])
    nodes = list(SETTINGS["nodes"])[: int(options.nodes)]
    assert len(nodes) == int(options.nodes)
    hours, minutes, seconds = map(int, options.time.split(":"))
    for _ in range(MOST_STARTS):
        end = str(int(time.time()) + 3600 * hours + 60 * minutes + seconds)
        JOB_FILE.write_text(json.dumps({"nodes": nodes, "end": end, "may_requeue": options.requeue}))
        variables = {"SLURM_JOB_ID": JOB, "SLURM_JOB_NUM_NODES": options.nodes, "SLURMD_NODENAME": nodes[0]}
        variables |= {"SLURM_JOB_END_TIME": end} if SETTINGS["sets_end_time"] else {}
        script = subprocess.Popen(
            [*SETTINGS["nodes"][nodes[0]], "bash", *command],
            env=os.environ | variables,
            start_new_session=True,
        )
        JOB_FILE.with_name("script.pid").write_text(str(script.pid))
        status = script.wait()
        end_processes(nodes)
        if not json.loads(JOB_FILE.read_text()).get("is_requeued"):
            return status
    sys.exit("The job is requeued for ever.")


def end_processes(nodes):
    """All on the job's nodes, which are network namespaces of the test's own."""
    from tests.hosts import Host

    for node in nodes:
        Host(Path(), SETTINGS["holders"][node]).end_processes()


def srun(arguments):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for option in ("export", "cpu-bind", "nodes", "ntasks", "nodelist", "exclude"):
        parser.add_argument(f"--{option}")
    parser.add_argument("--overlap", action="store_true")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(arguments)
    nodes = json.loads(JOB_FILE.read_text())["nodes"]
    nodes = [node for node in nodes if options.nodelist in (None, node) and node != options.exclude]
    assert len(nodes) == int(options.nodes) == int(options.ntasks)
    tasks = [
        subprocess.Popen(
            [*SETTINGS["nodes"][node], *options.command], env=os.environ | {"SLURMD_NODENAME": node}
        )
        for node in nodes
    ]
    with JOB_FILE.with_name("tasks.pid").open("a") as pids:
        print(*(task.pid for task in tasks), file=pids)
    return max(task.wait() for task in tasks)


def scontrol(arguments):
    job = json.loads(JOB_FILE.read_text())
    assert arguments == ["requeue", JOB] and job["may_requeue"]
    JOB_FILE.write_text(json.dumps(job | {"is_requeued": True}))
    os.killpg(0, signal.SIGTERM)  # the script's session: a running job is ended first


def scancel(arguments):
    """Like a preemption, under proctrack/cgroup: SIGTERM for the script and each task, and none of their children."""
    assert arguments == [JOB]
    for path in JOB_FILE.parent.glob("*.pid"):
        for pid in path.read_text().split():
            os.kill(int(pid), signal.SIGTERM)


def squeue(arguments):
    assert arguments == ["--noheader", f"--jobs={JOB}", "--format=%e"]
    end = time.localtime(int(json.loads(JOB_FILE.read_text())["end"]))
    print(time.strftime(os.getenv("SLURM_TIME_FORMAT", "%Y-%m-%dT%H:%M:%S"), end))


if __name__ == "__main__":
    path = Path(os.environ["STAND_IN"])
    SETTINGS, JOB_FILE = json.loads(path.read_text()), path.with_name("job.json")
    commands = {each.__name__: each for each in (sbatch, srun, scontrol, scancel, squeue)}
    sys.exit(commands[sys.argv[1]](sys.argv[2:]))
