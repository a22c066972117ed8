"""Whole runs on servers at `rollout.vllm.urls`, which here are mocks."""

import hashlib
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch

import syncline
from syncline.errors import InputError, RunError
from syncline.runtime import worker
from syncline.sampling import noise_key
from syncline.vllm import server
from syncline.vllm.checksums import Checksums
from tests import tiny
from tests.command import syncline as command
from tests.vllm.mock_server import GENERATE, HANG_UP, LOAD

pytestmark = pytest.mark.usefixtures("no_report")

GAP = "sampling/sampling_logp_difference/max"
SYNC = ["/pause", LOAD, "/reset_prefix_cache", "/weight_checker", "/update_weight_version", "/resume"]
PROBES = 4


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(server, "_RETRY_DELAYS_S", (0.01, 0.01))


def assert_holds_final_weights(mock, run):
    live = dict(mock.model.named_parameters())
    torch.testing.assert_close(live, tiny.final_weights(run), rtol=0, atol=0)


def test_replicas_and_layouts_give_one_run(config, serve):
    alone, pair = [serve()], [serve(), serve(tp=4)]
    one = config("one", alone, "driver.mode=colocated")
    two = config("two", pair, "trainer.tp=2")
    for run in (one, two):
        syncline.train(run)
        assert all(0 < line[GAP] < 1e-4 and line["entropy"] > 0 for line in tiny.step_metrics(run))
        assert not list(Path(run.output_dir).glob(".syncline-weights*"))
    samples = tiny.read_log(two, "samples")
    assert tiny.sampled_tokens(two) == tiny.sampled_tokens(one)
    assert all(set(line["versions"]) == {line["step"] - 1} for line in samples)
    assert all(
        (s["completion_ids"][-1] in tiny.END_TOKENS) == (s["finish_reason"] == "stop") for s in samples
    )
    seeds = [body["sampling_params"]["seed"] for route, body in alone[0].calls if route == GENERATE]
    assert len(set(seeds)) == len(seeds) == PROBES + len(samples)
    size = sum(tensor.nbytes for tensor in tiny.final_weights(two).values())
    assert tiny.read_log(two, "metrics")[0]["sync/bytes"] == 2 * size
    for mock in pair:
        assert [route for route in mock.routes() if route != GENERATE] == ["/server_info", *3 * SYNC]
        assert mock.routes().count(GENERATE) == PROBES + len(samples) // 2
        assert_holds_final_weights(mock, two)


@pytest.mark.parametrize(
    ("mode", "overrides"),
    [("processed_logprobs", ["rollout.temperature=0.6"]), ("raw_logprobs", ["rollout.top_k=3"])],
)
def test_logprobs_are_after_temperature_and_before_top_k(config, serve, mode, overrides):
    run = config("run", [serve(logprobs_mode=mode)], "max_steps=1", *overrides)
    metrics = syncline.train(run)
    assert 0 < metrics[GAP] < 1e-4
    assert ("entropy" in metrics) == (mode == "processed_logprobs")


def test_no_entropy_is_made_of_logprobs_from_another_temperature(config, serve, tmp_path):
    evaluation = [f"data.eval={tmp_path}/train.jsonl", "eval.temperature=0.5"]
    metrics = syncline.train(config("run", [serve()], "max_steps=1", *evaluation))
    assert "entropy" in metrics and "eval/reward" in metrics and "eval/entropy" not in metrics


def test_the_plan_gives_vllm_ranks_of_its_own(config):
    printed = command("plan", config("run", [], "driver.mode=colocated", "rollout.dp=2", "rollout.tp=2")).out
    assert "5, 4 of them vLLM's" in printed and "trainer's own weights" not in printed


def test_one_step_off_trains_on_the_last_version_but_one(config, serve):
    run = config("run", [serve()], "driver.mode=one_step_off", "max_steps=3")
    syncline.train(run)
    versions = {
        (line["step"], version) for line in tiny.read_log(run, "samples") for version in line["versions"]
    }
    assert versions == {(1, 0), (2, 0), (3, 1)}


def test_async_publishes_in_the_middle_of_sequences(config, serve):
    mock = serve()
    run = config("run", [mock], "driver.mode=async", "driver.max_staleness=1")
    # Once the probes and one batch are through, version 0 gives a sequence no more than two tokens.
    held_keys = {_seed(draw, index) for draw in (2, 3) for index in range(4)}
    answer, local = mock.answer, threading.local()

    def noting_the_seed(route, query, body):
        local.is_held = route == GENERATE and body["sampling_params"]["seed"] in held_keys
        return answer(route, query, body)

    mock.answer = noting_the_seed
    mock.holds = lambda position, label: local.is_held and position >= 2 and label.endswith("-0")
    syncline.train(run)
    second = [line for line in tiny.read_log(run, "samples") if line["step"] == 2]
    assert [0, 0, 1, 1] in [line["versions"] for line in second]
    assert tiny.step_metrics(run)[1]["partial_ratio"] > 0


def _seed(draw, index):
    return noise_key(0, "train", draw, index) >> 1


def test_eval_and_check_use_the_servers(config, serve, tmp_path):
    mock = serve()
    mock.model.lm_head.weight.data.zero_()
    run = config("run", [mock], f"data.eval={tmp_path}/train.jsonl", "rollout.stop=a")
    builtin = command("eval", run, "rollout.engine=builtin", "rollout.vllm={}")
    found = command("eval", run)
    assert mock.routes().count(GENERATE) == len(tiny.ROWS)
    assert found.status == 0
    assert set(found.out.split()) <= set(builtin.out.split())
    as_greedy = "eval={temperature: 2, top_k: 1}"
    assert command("eval", run, as_greedy).out == found.out
    checked = command("check", run)
    assert checked.status == 0 and "2 of 2 equal" in checked.out
    assert command("check", run, "--layers", "1").status == 2


def test_a_skipped_load_is_caught_by_the_checksums(config, serve):
    mock = serve()
    mock.faults[LOAD] = [None, {}]
    with pytest.raises(RunError, match=f"Weight sync: vLLM at {mock.url} holds other weights .* 14 of 14"):
        syncline.train(config("run", [mock]))
    assert mock.paused


def test_all_hashing_is_done_before_a_server_is_paused(config, serve, monkeypatch):
    mocks, digest, paused = [serve(), serve(tp=2)], Checksums._compute_digest, []

    def watched(*arguments):
        paused.append(any(mock.paused for mock in mocks))
        return digest(*arguments)

    monkeypatch.setattr(Checksums, "_compute_digest", watched)
    syncline.train(config("run", mocks, "max_steps=1"))
    assert len(paused) > 2 * 14 and not any(paused)


def test_one_wrong_element_on_one_rank_is_caught(config, serve):
    mock = serve(tp=2)
    weight = mock.model.model.layers[1].self_attn.v_proj.weight
    mock.faults["/weight_checker"] = [lambda: weight.data[-1, -1].neg_() is None or None]
    with pytest.raises(
        RunError, match="tp1:model.layers.1.self_attn.qkv_proj.weight. Tensors that differ: 1 of"
    ):
        syncline.train(config("run", [mock]))


def test_a_tensor_that_the_server_lacks_is_caught(config, serve):
    mock = serve()
    mock.faults["/weight_checker"] = [lambda: {"checksums": dict(list(mock._checksums().items())[:-1])}]
    with pytest.raises(RunError, match="has no model.norm.weight on tp rank 0"):
        syncline.train(config("run", [mock]))


def test_files_that_differ_from_the_trainers_weights_are_caught(config, serve, monkeypatch):
    write = worker.write_weights

    def spoiling(folder, *arguments, **options):
        write(folder, *arguments, **options)
        path = folder / "model.safetensors"
        path.write_bytes(path.read_bytes()[:-4] + bytes(4))

    monkeypatch.setattr(worker, "write_weights", spoiling)
    with pytest.raises(RunError, match="model.norm.weight .* differs from what"):
        syncline.train(config("run", [serve()]))


@pytest.mark.parametrize(
    ("answer", "message"),
    [({"success": False}, "could not clear its prefix cache"), ({"success": True}, "log-probs differ")],
)
def test_a_prefix_cache_that_stays_is_caught(config, serve, answer, message):
    mock = serve()
    mock.faults["/reset_prefix_cache"] = [None, answer]
    with pytest.raises(RunError, match=message):
        syncline.train(config("run", [mock], "batch_size=7", "algorithm.num_generations=2"))


def test_tensors_without_a_checksum_get_one_warning(config, serve, caplog):
    mock = serve()
    empty = {"dp0:pp0:pcp0:tp0:model.layers.0.mlp.down_proj.weight": hashlib.sha256().hexdigest()}
    mock.faults["/weight_checker"] = 2 * [lambda: {"checksums": mock._checksums() | empty}]
    syncline.train(config("run", [mock], "max_steps=1"))
    assert caplog.text.count("keeps 1 of its 14 tensors") == 1


def test_faults_change_nothing(config, serve, caplog):
    calm = config("calm", [serve()])
    syncline.train(calm)
    second_batch = [None] * (PROBES + 8)
    aborted = {"choices": [{"finish_reason": "abort"}]}

    plans = {
        "passing": lambda mock: {
            GENERATE: [503, None, None, None, HANG_UP, *second_batch[5:], aborted],
            LOAD: [500],
        },
        "dies sampling": lambda mock: {GENERATE: [*second_batch, mock.restart]},
        "dies in a sync": lambda mock: {"/weight_checker": [None, mock.restart]},
        "taken over": lambda mock: {"/resume": [None, lambda: setattr(mock, "label", "other")]},
    }
    for name, plan in plans.items():
        caplog.clear()
        mock = serve()
        mock.faults.update(plan(mock))
        run = config(name, [mock])
        syncline.train(run)
        assert caplog.text.count("Waiting for vLLM (restart") == (name != "passing"), name
        assert tiny.read_log(run, "samples") == tiny.read_log(calm, "samples"), name
        assert_holds_final_weights(mock, calm)


def test_async_trains_each_row_once_though_a_replica_is_lost(config, serve, caplog):
    steady, shaky = serve(), serve()
    shaky.faults[LOAD] = [None, shaky.restart]
    run = config("run", [steady, shaky], "driver.mode=async", "max_steps=null", "epochs=1")
    syncline.train(run)
    assert f"vLLM at {shaky.url}" in caplog.text and "restart 1 of 2" in caplog.text
    assert Counter(line["row"] for line in tiny.read_log(run, "samples")) == dict.fromkeys(range(7), 4)


def test_a_server_that_stays_away_ends_the_run_with_its_steps_saved(config, serve):
    mock = serve()
    mock.faults[GENERATE] = [*[None] * (PROBES + 8), mock.die]
    run = config("run", [mock], "cluster.timeout_s=1", "cluster.max_restarts=1")
    with pytest.raises(RunError, match=f"(?s)vLLM at {mock.url} .* did not come back.*max_restarts=1"):
        syncline.train(run)
    assert Path(run.output_dir, "checkpoints/step-000001").is_dir()
    syncline.train(config("run", [serve()]))
    assert [line["step"] for line in tiny.step_metrics(run)] == [1, 2]


def test_a_silent_server_is_lost_and_a_slow_one_is_not(config, serve):
    mock, never = serve(), threading.Event()
    mock.faults[LOAD] = [lambda: never.wait(1.6) or None]
    limits = ["cluster.timeout_s=1", "cluster.max_restarts=0", "max_steps=1"]
    syncline.train(config("slow", [mock], *limits))
    mock.faults[LOAD] = [lambda: mock.faults["/health"].extend(9 * [never.wait]) or never.wait()]
    with pytest.raises(RunError, match=r"has not answered for 1 s \(cluster.timeout_s\)"):
        syncline.train(config("silent", [mock], *limits))
    never.set()


@pytest.mark.parametrize(
    ("settings", "faults", "overrides", "message"),
    [
        ({"dtype": "torch.bfloat16"}, {}, [], "--dtype float32, or set rollout.dtype=bfloat16"),
        ({"quantization": "fp8"}, {}, [], "is quantised"),
        ({}, {}, ["rollout.temperature=0.7"], "--logprobs-mode processed_logprobs"),
        ({"logprobs_mode": "processed_logprobs"}, {}, ["rollout.top_p=0.9"], "--logprobs-mode raw_logprobs"),
        ({"max_model_len": 16}, {}, [], "Raise its --max-model-len"),
        ({}, {"/server_info": [404]}, [], "VLLM_SERVER_DEV_MODE=1"),
        ({}, {"/server_info": [{}]}, [], "as vLLM 0.33 does"),
        ({}, {"/health": [404] * 9}, [], "Start the server first"),
        ({}, {GENERATE: [404]}, [], "--enable-scale-out"),
        ({}, {GENERATE: [401]}, [], "VLLM_API_KEY"),
        ({}, {LOAD: [500] * 3}, [], "rollout.vllm.weights_dir"),
    ],
)
def test_an_unfit_server_is_refused_with_the_fix(config, serve, settings, faults, overrides, message):
    mock = serve(**settings)
    mock.faults.update(faults)
    with pytest.raises(InputError, match=message):
        syncline.train(config("run", [mock], *overrides))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rollout.engine=builtin", "rollout.vllm.executable=x"], "no effect without rollout.engine=vllm"),
        (["rollout.temperature=0.7", "rollout.top_k=5"], "Use rollout.temperature=1"),
        (["rollout.temperature=0.001"], "Use 0.01 or more"),
        (["rollout.vllm.urls=127.0.0.1:1"], "such as http://"),
        (["rollout.vllm.urls=http://127.0.0.1:port"], "urls"),
        (["rollout.vllm.urls=[http://127.0.0.1:1, http://127.0.0.1:1/]"], "twice"),
        (["rollout.vllm.urls=http://127.0.0.1:1", "rollout.tp=2"], "rollout.tp has no effect"),
        (["rollout.vllm.urls=http://127.0.0.1:1", "rollout.dp=2"], "names 1 server"),
        (["rollout.vllm.urls=http://127.0.0.1:1", "rollout.vllm.args=-q"], "args has no effect"),
        (["rollout.vllm.args=[--host, 0.0.0.0]"], "--host, which is the run's to set"),
        (["rollout.vllm.args=--tensor_parallel_size=2"], "Use rollout.tp"),
        (["sync.bucket_mb=1"], "bucket_mb has no effect"),
        (["cluster.backend=ray", "cluster.address=auto"], "Start the servers yourself"),
    ],
)
def test_what_vllm_cannot_do_is_refused_with_the_config(config, overrides, message):
    with pytest.raises(InputError, match=message):
        config("run", [], *overrides)
