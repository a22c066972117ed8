import gc
import json
import os
import signal
from contextlib import suppress

import psutil
import pytest

from tests import tiny

# Tests run side by side on tiny tensors, where a second thread only spins.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["RAY_ADDRESS"] = "none"  # or a plan with cluster.address=auto would ask any Ray on this machine
# With more ranks than cores, it's quicker if a rank that wakes doesn't push another off its core.
with suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# A background job may start with these ignored, and would pass that on to the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

pytest.register_assert_rewrite("tests.recipes.runs")


def pytest_xdist_auto_num_workers():
    """One more than the cores, as tests of deadlines and signals leave theirs idle."""
    return psutil.cpu_count() + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares the garbage collector from going through torch, transformers and TRL again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no core is idle while the last one ends."""
    longest = "ray stopping gradients experts conformance resume mock modes docs_commands launch".split()  # noqa: SIM905
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in longest)


def _saved_once(save, usual, tmp_path_factory):
    made = {}

    def make(family=usual, **changes):
        if (key := repr((family, changes))) not in made:
            made[key] = save(tmp_path_factory.mktemp(family), family, **changes)
        return made[key]

    return make


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(family, **config) -> the folder of a small random model."""
    return _saved_once(tiny.save_model, "llama", tmp_path_factory)


@pytest.fixture(scope="session")
def project(tiny_model, tmp_path_factory):
    from tests.recipes.runs import Project

    return Project(tiny_model(num_hidden_layers=1), tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def two_layers(tiny_model, tmp_path_factory):
    from tests.recipes.runs import Project

    return Project(tiny_model(num_hidden_layers=2), tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="module")
def reused_ranks():
    from tests.reuse import reusing_ranks

    with reusing_ranks():
        yield


@pytest.fixture
def no_report(monkeypatch):
    """For tests that never look at report.html, which takes a sixth of a tiny run's time."""
    monkeypatch.setattr("syncline.report.monitor.write_report", lambda *arguments: None)


@pytest.fixture
def new_ranks(monkeypatch):
    from syncline.cluster.process import RankProcess

    monkeypatch.setattr("syncline.cluster.local.RankProcess", RankProcess)


@pytest.fixture
def run_config(tiny_model, tmp_path):
    """run_config(name, *overrides) -> the config of a short SGD run that logs every sample."""
    from syncline.config.load import load_config

    (tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.ROWS))
    base = {
        "model": str(tiny_model()),
        "max_steps": 3,
        "batch_size": 3,
        "device": "cpu",
        "data": {"train": str(tmp_path / "train.jsonl")},
        "rewards": [f"{tiny.REWARDS}:letters"],
        "algorithm": {"num_generations": 4},
        "optimizer": {"name": "sgd", "learning_rate": 0.1, "max_grad_norm": None},
        "rollout": {"max_completion_length": 12},
        "log": {"samples_per_step": "all"},
    }
    return lambda name, *overrides: load_config({**base, "output_dir": str(tmp_path / name)}, overrides)


@pytest.fixture
def quick_config(run_config, tiny_model):
    """`run_config` at half the cost, for tests of what goes on around the model."""
    smaller = [f"model={tiny_model(num_hidden_layers=1)}", "rollout.max_completion_length=5"]
    return lambda name, *overrides: run_config(name, *smaller, *overrides)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub on loopback, which `datasets` and `huggingface_hub` take for the real one."""
    from tests.data.hub import serving

    monkeypatch.chdir(tmp_path)
    with serving(tmp_path) as hub:
        yield hub


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """vision_model(family, **text config) -> the folder of a small random vision model, with its processor."""
    from tests import vision

    return _saved_once(vision.save_model, "idefics3", tmp_path_factory)
