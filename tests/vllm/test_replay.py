"""The kept tokens and the experts, as vLLM reports them."""

from dataclasses import replace
from pathlib import Path

import pytest

import syncline
from syncline.errors import InputError
from syncline.recipes.plan import make_plan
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
