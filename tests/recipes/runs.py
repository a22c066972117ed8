"""One run that uses every part of the saved state, and ways to stop it and to compare it with itself."""

import gc
import json
import multiprocessing
import os
import pkgutil
import resource
import shutil
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil
import torch

import syncline
from syncline.checkpoint.source import open_source
from syncline.config.load import load_config
from syncline.shards.box import Box, Shard, ShardSpec
from tests import tiny
from tests.configs import dump_config

STEPS = 6
DEADLINE_S = 120
METHODS = {  # by the phase of a step that they begin
    "sampling": "syncline.runtime.sampler.BuiltinSampler.poll",
    "updating": "syncline.runtime.model.Model.optim_step",
    "syncing": "syncline.runtime.runtime.Runtime.sync",
    "saving": "syncline.checkpoint.store.CheckpointStore.begin",
}
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        __name__,
        "pyarrow",
        "syncline.cli.main",
        "syncline.recipes.commands",
        "transformers.models.llama.modeling_llama",
        "transformers.models.auto.tokenization_auto",
    ]
)


class Project:
    def __init__(self, model, folder):
        self.folder = folder
        held_out = [{**row, "answer": "held out"} for row in tiny.ROWS[:3]]
        for name, rows in (("train", tiny.ROWS), ("eval", held_out)):
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.base = {
            "model": str(model),
            "max_steps": STEPS,
            "batch_size": 3,
            "device": "cpu",
            "data": {"train": str(folder / "train.jsonl"), "eval": str(folder / "eval.jsonl")},
            "rewards": [f"{Path(__file__).with_name('trapped_reward.py')}:letters"],
            "algorithm": {"num_generations": 4, "beta": 0.05},
            # A large eps, or Adam would turn the rounding in a gradient near zero into a full-size update.
            "optimizer": {"learning_rate": 3e-3, "eps": 1e-5, "schedule": "cosine", "weight_decay": 0.1},
            "rollout": {"max_completion_length": 4},
            "checkpoint": {"every": 1, "keep": STEPS},
            "eval": {"every": 2, "temperature": 1.0},
            "log": {"samples_per_step": "all"},
        }

    def config(self, output_dir, *overrides):
        return load_config({**self.base, "output_dir": str(output_dir)}, overrides)

    def train(self, output_dir, *overrides):
        config = self.config(output_dir, *overrides)
        syncline.train(config)
        return config

    @property
    def unbroken(self):
        return self.unbroken_with()

    @cache  # noqa: B019 (there is one project)
    def unbroken_with(self, *overrides):
        return self.train(self.folder / "-".join(["unbroken", *overrides]), *overrides)

    def checkpoint(self, step):
        return checkpoint(self.unbroken, step)

    def stopped_at(self, step, output_dir, *overrides):
        """A copy of the unbroken run whose last checkpoint is `step`'s, while its logs go on to the end."""
        later = [self.checkpoint(each).name for each in range(step + 1, STEPS + 1)]
        shutil.copytree(self.unbroken.output_dir, output_dir, ignore=shutil.ignore_patterns("final", *later))
        return self.config(output_dir, *overrides)


def keys(text):
    return [f"algorithm.{key}" for key in text.split()]


def column(config, name):
    return [line[name] for line in tiny.step_metrics(config)]


def train(config, **arguments):
    syncline.train(config, **arguments)
    return config


def checkpoint(config, step):
    return Path(config.output_dir, "checkpoints", f"step-{step:06}")


def saved_steps(config):
    return sorted(int(path.name[5:]) for path in Path(config.output_dir).glob("checkpoints/step-*"))


def read_tensors(folder):
    source = open_source(folder)
    tensors = {name: torch.full(shape, torch.nan) for name, shape in source.shapes.items()}
    source.read_into([Shard(ShardSpec(n, tuple(t.shape), Box.whole(t.shape)), t) for n, t in tensors.items()])
    return tensors


def files_in(config):
    return {path: path.read_bytes() for path in Path(config.output_dir).rglob("*") if path.is_file()}


def evaluations(config):
    return [line for line in tiny.read_log(config, "metrics") if "loss" not in line]


def held_out_samples(config):
    return [path.read_text() for path in Path(config.output_dir).glob("eval_samples.jsonl")]


def assert_same_bits(found, expected):
    assert expected
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_same_run(found, expected):
    def order(config):
        return [(line["step"], "loss" in line) for line in tiny.read_log(config, "metrics")]

    assert order(found) == order(expected)
    assert tiny.step_metrics(found) == tiny.step_metrics(expected)
    assert evaluations(found) == evaluations(expected)
    assert tiny.read_log(found, "samples") == tiny.read_log(expected, "samples")
    assert held_out_samples(found) == held_out_samples(expected)
    assert_same_bits(tiny.final_weights(found), tiny.final_weights(expected))


def trap(steps_done, gate=None, evaluating=False):
    """For $REWARD_TRAP. The reward raises, or with `gate` waits until that file exists."""
    answer = "held out" if evaluating else "a"
    return json.dumps({"steps_done": steps_done, "answer": answer, "gate": gate and str(gate)})


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.003)


class Command:
    """`syncline train` as a job of its own, forked from a process that has already imported torch."""

    def __init__(self, config, hold_at=None, max_file_bytes=None, pipe=None, phase="scoring"):
        """With `hold_at`, returns once the job is waiting for `release`, in that `phase` after so many steps."""
        stem = Path(config.output_dir)
        self._log, self._gate = stem.with_suffix(".log"), stem.with_suffix(".gate")
        stem.with_suffix(".yaml").write_text(dump_config(config))
        environment, hold = {}, None
        if phase in METHODS:
            hold = (METHODS[phase], hold_at)
        elif hold_at is not None:
            environment = {"REWARD_TRAP": trap(hold_at, self._gate, evaluating=phase == "evaluating")}
        arguments = (stem, environment, max_file_bytes, pipe, torch.get_num_threads(), hold)
        self.process = _FORKS.Process(target=_train, args=arguments)
        self.process.start()
        if hold_at is not None:
            wait_until(lambda: self._gate.with_suffix(".reached").exists() or not self.process.is_alive())
            assert self.process.is_alive(), self.output

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.join()

    @property
    def output(self):
        return self._log.read_text()

    def signal(self, number):
        """To the whole process group, as a terminal sends it."""
        os.killpg(self.process.pid, number)

    def signal_every_process(self, number):
        """As Slurm and systemd send it."""
        controller = psutil.Process(self.process.pid)
        for process in (controller, *controller.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def stop(self, number, to_all=False):
        """Signals the job where it is held, lets it go on, and returns its exit status."""
        (self.signal_every_process if to_all else self.signal)(number)
        wait_until(lambda: "Stopping" in self.output)
        self.release()
        return self.wait()

    def release(self):
        self._gate.touch()

    def wait(self):
        self.process.join(DEADLINE_S)
        return self.process.exitcode


def _hold(method, steps_done, stem):
    owner, _, name = method.rpartition(".")
    owner, log = pkgutil.resolve_name(owner), stem / "metrics.jsonl"
    original = getattr(owner, name)

    def held(*arguments):
        if log.exists() and log.read_text().count('"loss"') >= steps_done:
            stem.with_suffix(".reached").touch()
            wait_until(stem.with_suffix(".gate").exists)
        return original(*arguments)

    setattr(owner, name, held)


def _train(stem, environment, max_file_bytes, pipe, threads, hold):
    from syncline.cli.main import main

    gc.freeze()  # or a collection would copy every page of what the fork server imported
    if hold:
        _hold(*hold, stem)
    os.setsid()
    os.environ.update(environment)
    torch.set_num_threads(threads)
    with stem.with_suffix(".log").open("w") as log:
        for descriptor in (1, 2):
            os.dup2((pipe or log).fileno(), descriptor)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    sys.argv = ["syncline", "train", str(stem.with_suffix(".yaml"))]
    main()
