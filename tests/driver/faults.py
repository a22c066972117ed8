"""Runs that lose a rank at a chosen moment. The functions here also run in a controller on another host."""

import os
import signal
import time
from unittest.mock import patch

import syncline
from syncline.parallel.transfer import Transfer
from syncline.rollout.engine import Engine
from syncline.runtime.model import Model
from syncline.trainer.trainer import Trainer


def _whereabouts(worker):
    return os.getpid(), os.readlink("/proc/self/ns/net")


def _doom(worker, owner, method, number, when):
    """The group's last rank signals itself when it next enters the method, `when` its arguments fit."""
    original = getattr(owner, method)

    def doomed(*args):
        if when is None or when(*args):
            os.kill(os.getpid(), number)
            time.sleep(3600)
        return original(*args)

    if worker.rank.index == worker.rank.world_size - 1:
        setattr(owner, method, doomed)


def _is_greedy(engine, new, *rest):
    return any(request.sampling.temperature == 0 for request in new.values())


def _in(side, method, number, when=None):
    def fault(workers):
        owner = {"run": Transfer, "optim_step": Trainer, "poll": Engine}[method]
        group = workers.trainers if side == "trainer" else workers.sampler.workers
        group.call(_doom, owner, method, number, when)

    return fault


FAULTS = {
    "trainer killed in a step": _in("trainer", "optim_step", signal.SIGKILL),
    "trainer killed in a sync": _in("trainer", "run", signal.SIGKILL),
    "trainer stopped": _in("trainer", "optim_step", signal.SIGSTOP),
    "sampler killed in a sync": _in("sampler", "run", signal.SIGKILL),
    "sampler killed sampling": _in("sampler", "poll", signal.SIGKILL),
    "sampler killed evaluating": _in("sampler", "poll", signal.SIGKILL, _is_greedy),
    "sampler stopped in a sync": _in("sampler", "run", signal.SIGSTOP),
}


def train(config, fault=None, times=1):
    """Plants the fault, a name or a function of the workers, after so many publishes, from that of version 1 on.

    Returns each side's ranks as (process id, network namespace), and the optimizer steps that were made.
    """
    seen, steps, planted = {"trainer": set(), "sampler": set()}, [], []
    publish, step = syncline.Runtime.sync, Model.optim_step

    def watched(runtime, version):
        moved, workers = publish(runtime, version), runtime.workers
        seen["trainer"].update(workers.trainers.call(_whereabouts))
        seen["sampler"].update(workers.sampler.workers.call(_whereabouts))
        if version >= 1 and len(planted) < times:
            planted.append(version)
            if fault:
                FAULTS.get(fault, fault)(workers)
        return moved

    def counted(*args):
        steps.append(step(*args))
        return steps[-1]

    with patch.object(syncline.Runtime, "sync", watched), patch.object(Model, "optim_step", counted):
        try:
            syncline.train(config)
        except syncline.SynclineError as error:
            seen["error"] = error
    return seen | {"steps": len(steps)}
