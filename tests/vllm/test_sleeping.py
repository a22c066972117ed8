"""Servers that share the trainer's GPUs. The GPUs are made up, and a mock that sleeps loses its weights."""

import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

import syncline
from syncline.errors import InputError, RunError
from syncline.runtime.inputs import read_model
from syncline.sampling import Request
from syncline.topology.resolve import resolve_topology
from syncline.trainer.trainer import Trainer
from syncline.vllm.launch import serve_environment
from syncline.vllm.settings import vllm_settings
from syncline.vllm.sleeping import memory_share
from tests import tiny
from tests.command import syncline as command
from tests.recipes.runs import wait_until
from tests.runtime.tokens import exhaustive
from tests.vllm.mock_server import GENERATE, LOAD
from tests.vllm.program import is_running
from tests.vllm.settings import GIB, as_on_a_shared_gpu

pytestmark = pytest.mark.usefixtures("no_report")

FREE = "the trainer frees its cache"
WAKING = [
    FREE,
    "/wake_up",
    LOAD,
    "/reset_prefix_cache",
    "/weight_checker",
    "/update_weight_version",
    "/wake_up",
]


@pytest.fixture
def shared(config, program, monkeypatch):
    """shared(name, *overrides) -> a run whose trainer fails if it computes while a server holds memory."""
    mock = program.mock
    as_on_a_shared_gpu(monkeypatch, lambda: mock.calls.append((FREE, None)))

    def alone(method):
        def checked(*arguments):
            has_room = lambda: len(mock.asleep) == 2 or not is_running(program.starts()[-1]["pids"][0])  # noqa: E731
            assert has_room()
            result = method(*arguments)
            assert has_room()
            return result

        return checked

    for name in ("forward", "forward_backward", "optim_step"):
        monkeypatch.setattr(Trainer, name, alone(getattr(Trainer, name)))
    return lambda name, *overrides: config(name, [], program.key, "driver.mode=colocated", *overrides)


def wakings(mock):
    """Checks that each has all its calls, and counts them."""
    routes = [route for route in mock.routes() if route != GENERATE]
    count = routes.count(LOAD)
    assert routes[:2] == [FREE, "/server_info"]
    assert routes[2:] in (count * ["/sleep", *WAKING], [*count * ["/sleep", *WAKING], "/sleep"])
    return count


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ("sync.every=2 sync.validate=false", 4),  # three syncs, and a step that has none
        exhaustive("lora.rank=2 algorithm.beta=0.1", 5),  # four syncs, and the first check of log-probs
    ],
)
def test_it_gives_the_run_of_a_server_that_never_sleeps(
    config, serve, shared, program, tmp_path, keys, count
):
    keys = [*keys.split(), "max_steps=3", f"data.eval={tmp_path}/train.jsonl", "eval.every=3"]
    syncline.train(run := shared("shared", *keys))
    assert wakings(program.mock) == count and program.leftovers() == []
    (start,) = program.starts()
    assert start["options"]["--gpu-memory-utilization"] == "0.53" and program.mock.can_sleep
    assert start["options"]["--sleep-preserve-parameter-names"] == "draft.*"
    syncline.train(apart := config("apart", [serve()], *keys))
    assert tiny.read_log(run, "samples") == tiny.read_log(apart, "samples")
    torch.testing.assert_close(tiny.final_weights(run), tiny.final_weights(apart), rtol=0, atol=0)


def test_a_waking_with_no_load_is_caught_even_between_syncs(shared, program):
    program.mock.faults[LOAD] = [None, {}]
    with pytest.raises(RunError, match="holds other weights .* 14 of 14"):
        syncline.train(run := shared("run", "sync.every=2", "sync.validate=false"))
    assert program.mock.paused and Path(run.output_dir, "checkpoints/step-000001").is_dir()


def test_a_full_gpu_at_a_waking_names_the_settings(shared, program, monkeypatch):
    monkeypatch.setattr("syncline.vllm.server._RETRY_DELAYS_S", ())
    program.mock.faults["/wake_up"] = [None, 500]
    with pytest.raises(RunError, match="If the GPU is full.*rollout.kv_cache_mb"):
        syncline.train(shared("run"))


@pytest.mark.parametrize(
    ("route", "skipped", "how"),
    [
        ("/sleep", 2, "killed"),
        exhaustive("/sleep", 2, "refuses"),
        exhaustive("/wake_up", 4, "killed"),
        exhaustive(GENERATE, 12, "killed"),
    ],
)
def test_a_lost_server_costs_no_step(config, serve, shared, program, caplog, route, skipped, how):
    def kill():
        os.kill(program.starts()[0]["pids"][0], signal.SIGKILL)
        return 503

    program.mock.faults[route] = [*[None] * skipped, kill if how == "killed" else 400]
    syncline.train(run := shared("run"))
    assert "Starting vLLM again (restart 1 of 2)" in caplog.text and program.leftovers() == []
    syncline.train(calm := config("calm", [serve()]))
    torch.testing.assert_close(tiny.final_weights(run), tiny.final_weights(calm), rtol=0, atol=0)


@pytest.mark.exhaustive
def test_a_resume_between_syncs_and_an_evaluation(shared, program, tmp_path):
    keys = ["sync.every=2", "max_steps=4", "checkpoint.every=1", f"data.eval={tmp_path}/train.jsonl"]
    syncline.train(whole := shared("whole", *keys))
    second_batch = len(tiny.ROWS) + 4 + 8
    program.mock.faults[GENERATE] = [*[None] * second_batch, 400]
    with pytest.raises(RunError, match="planted"):
        syncline.train(broken := shared("broken", *keys))
    assert len(tiny.step_metrics(broken)) == 1
    syncline.train(broken)
    torch.testing.assert_close(tiny.final_weights(broken), tiny.final_weights(whole), rtol=0, atol=0)
    assert command("eval", whole).status == 0


def test_a_reward_model_scores_once_all_is_sampled(shared, program, model, tmp_path):
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
    judge.save_pretrained(tmp_path / "judge")
    program.mock.tokenizer.save_pretrained(tmp_path / "judge")
    program.mock.faults[GENERATE] = [*[None] * 15, lambda: threading.Event().wait(0.5) or None]
    keys = [f"rewards=[{tmp_path}/judge]", "batch_size=4", "max_steps=1", "sync.validate=false"]
    syncline.train(shared("run", *keys))
    assert wakings(program.mock) == 2


def test_a_sequence_outlasts_the_trainers_turn(shared, program):
    mock = program.mock
    with syncline.Runtime(shared("run")) as runtime:
        runtime.sync(0)
        mock.holds = lambda position, label: position == 1 and mock.routes().count(LOAD) == 1
        runtime.submit({"held": Request([5, 6, 7], 3, 1)})
        wait_until(lambda: any(mock._running.values()))
        assert runtime.workers.trainers.call(lambda worker: len(mock.asleep)) == [2]  # whatever the call is
        while not (finished := runtime.poll(["held"], 8)):
            pass
        found = finished["held"]
        (expected,) = runtime.forward(
            [syncline.Sample(prompt_ids=[5, 6, 7], completion_ids=found.token_ids.tolist())]
        )
    assert len(expected) == 3 and found.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def on_gpus(run):
    inputs = read_model(run)
    return vllm_settings(
        run, resolve_topology(run, inputs.models, replace(inputs.hardware, gpu_bytes=80 * GIB))
    )


def test_replicas_fill_the_trainers_gpus(config, program, serve, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5,6,7")
    keys = ["driver.mode=colocated", "trainer.dp=4"]
    settings = on_gpus(config("run", [], program.key, *keys, "rollout.tp=2"))
    replicas = range(settings.sampler.layout.dp)
    assert [serve_environment(settings, each)["CUDA_VISIBLE_DEVICES"] for each in replicas] == ["3,4", "5,6"]
    assert not on_gpus(config("run", [serve()], *keys)).sampler.sleeps


def test_the_share_fits_beside_the_fullest_rank(config, program):
    settings = on_gpus(config("run", [], program.key, "driver.mode=colocated", "trainer.dp=2"))
    # 39 GiB, less 3 and 5% of 80, are 32.
    assert memory_share(settings, [(60 * GIB, 80 * GIB), (39 * GIB + 1, 80 * GIB)]) == 0.4
    with pytest.raises(InputError, match="leaves vLLM 0.0 GiB .* optimizer.offload"):
        memory_share(settings, [(60 * GIB, 80 * GIB), (6 * GIB, 80 * GIB)])
