"""The kept tokens and the experts, as vLLM reports them."""

from dataclasses import replace
from pathlib import Path

import pytest

import syncline
from syncline.errors import InputError
from syncline.recipes.check import check
from syncline.recipes.plan import make_plan
from syncline.topology import resolve
from syncline.topology.replay import resolve_replays
from syncline.vllm.launch import serve_command
from tests import tiny
from tests.replay.test_runs import MISMATCH, assert_by_hand
from tests.vllm.settings import settings_of
from tests.vllm.test_experts import model as model

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")
PLAIN = {"moe_backend": "triton"}
REPORTING = PLAIN | {
    "reports_experts": True,
    "return_sampling_mask": True,
    "logprobs_mode": "processed_logprobs",
}


def test_the_update_is_that_of_the_servers_choices(config, serve, tmp_path):
    keys = [
        "rollout.top_k=2",
        "sync.every=2",
        f"data.eval={tmp_path}/train.jsonl",
        "batch_size=3",
    ]
    syncline.train(run := config("run", [serve(**REPORTING)], *keys))
    assert [line[MISMATCH] > 0 for line in tiny.step_metrics(run)] == [False, True]
    assert_by_hand(run)


def test_a_server_that_reports_neither_is_named(config, serve, caplog):
    mock = serve(**PLAIN)
    assert MISMATCH not in syncline.train(config("run", [mock], "rollout.top_k=2", "max_steps=1"))
    for key, option in [
        ("sampling_mask", "--return-sampling-mask"),
        ("routing", "--enable-return-routed-experts"),
    ]:
        assert f"algorithm.replay_{key} is off for" in caplog.text
        with pytest.raises(InputError, match=f"algorithm.replay_{key} needs. Start it with {option}"):
            syncline.train(config(key, [mock], "rollout.top_k=2", f"algorithm.replay_{key}=true"))
    with pytest.raises(InputError, match="has --return-sampling-mask, which needs rollout.top_k"):
        syncline.train(config("uncut", [serve(**REPORTING)]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("rollout.top_k=2 algorithm.replay_sampling_mask=true", "only on GPUs"),
        (
            "rollout.top_p=0.9 algorithm.replay_sampling_mask=true rollout.vllm.urls=[http://127.0.0.1:1]",
            "under top-k",
        ),
        ("rollout.pp=2 algorithm.replay_routing=true", "no experts with rollout.pp=2"),
    ],
)
def test_what_vllm_cannot_report_is_refused(config, keys, message):
    with pytest.raises(InputError, match=f"=true can't work: vLLM reports .*{message}"):
        make_plan(config("run", [], *keys.split()))


def test_the_runs_own_servers_report_both_on_gpus(config, program):
    settings = settings_of(run := config("run", [], program.key, "rollout.top_k=2"))
    sampler = replace(settings.sampler, replays=resolve_replays(run, settings.sampler.spec, "cuda"))
    command = " ".join(serve_command(replace(settings, sampler=sampler, device_type="cuda"), Path("socket")))
    assert "--return-sampling-mask --enable-return-routed-experts" in command
    assert "--logprobs-mode processed_logprobs" in command


@pytest.fixture
def as_on_gpus(config, program, monkeypatch):
    """as_on_gpus(*overrides) -> a run under top-k, which asks its own servers for both."""
    monkeypatch.setattr(resolve, "resolve_replays", lambda run, spec, _: resolve_replays(run, spec, "cuda"))
    monkeypatch.setattr("syncline.runtime.workers.require_support", lambda _: None)  # of experts on a CPU
    return lambda *keys: config("run", [], program.key, "rollout.top_k=2", "max_steps=1", *keys)


def test_auto_does_without_what_a_server_refuses_to_start_with(as_on_gpus, program, caplog):
    args = "rollout.vllm.args=[--no-enable-prefix-caching, --logprobs-mode, raw_logprobs]"
    with pytest.raises(InputError, match="AuxOutput Connector requires prefix caching.\nCheck"):
        syncline.train(as_on_gpus(args, "algorithm.replay_routing=true"))
    assert MISMATCH not in syncline.train(as_on_gpus(args))
    assert (
        "replay_routing is off, as vLLM says: AuxOutput Connector requires prefix caching. Set" in caplog.text
    )
    assert "replay_sampling_mask is off, as vLLM says" in caplog.text and not program.leftovers()


def test_check_compares_a_greedy_samples_own_logprobs(as_on_gpus):
    assert [each for each in check(as_on_gpus(), None) if not each.passed] == []


def test_a_sample_that_would_come_with_the_whole_vocabulary_is_refused(config, serve):
    with syncline.Runtime(config("run", [serve(**REPORTING)], "rollout.top_k=2")) as runtime:
        with pytest.raises(InputError, match="whole vocabulary with each token. Give one of them"):
            runtime.sample(["Go"], top_k=0)
        assert runtime.sample(["Go on"], temperature=0)[0][0].completion_ids
