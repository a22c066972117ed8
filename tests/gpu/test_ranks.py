"""Whole runs on several ranks over NCCL, against one process on the CPU."""

import pytest
import torch

import syncline
from syncline.cluster import local
from tests import stock, tiny
from tests.models.families import TINY, read_files


@pytest.fixture(autouse=True)
def shared_gpus(monkeypatch):
    """NCCL refuses two ranks on one GPU unless it takes them for two hosts. They then talk over loopback."""
    take = local.LocalCluster._take

    def take_as_hosts(self, seats, *arguments):
        taken = []
        for seat in seats:
            monkeypatch.setenv("NCCL_HOSTID", f"seat-{seat}")
            taken += take(self, range(seat, seat + 1), *arguments)
        return taken

    if torch.cuda.device_count() < 4:
        monkeypatch.setenv("NCCL_IB_DISABLE", "1")
        monkeypatch.setattr(local, "check_gpus", lambda ranks: None)
        monkeypatch.setattr(local.LocalCluster, "_take", take_as_hosts)
        monkeypatch.setattr(
            local.LocalCluster,
            "_device",
            lambda self, _: torch.device("cuda:0" if self.device_type == "cuda" else "cpu"),
        )


def assert_same_run(found, expected):
    assert tiny.sampled_tokens(found) == tiny.sampled_tokens(expected)
    start = read_files(expected.model.path)
    stock.assert_same_update(tiny.final_weights(found), tiny.final_weights(expected), start, 2e-4)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "trainer.dp=2 trainer.sharding.stage=3 rollout.tp=2"),
        ("llama", "trainer.tp=3 rollout.pp=2"),
        ("mistral", "trainer.cp=3 trainer.sharding.stage=3"),
        ("llama", "trainer.pp=2 trainer.pipeline.schedule=zero_bubble"),
        ("llama", "trainer.dp=2 trainer.pp=2 trainer.pipeline.schedule=interleaved"),
        ("llama", "driver.mode=disaggregated rollout.tp=2"),
        ("mixtral", "trainer.dp=2 trainer.ep=2"),
    ],
)
def test_any_layout_makes_the_same_update(run_config, tiny_model, family, layout):
    common = f"model={tiny_model(family, **TINY[family])}", "max_steps=2", "rollout.max_completion_length=5"
    syncline.train(alone := run_config("alone", *common))
    syncline.train(spread := run_config("spread", *common, "device=cuda", "dtype=float32", *layout.split()))
    assert_same_run(spread, alone)


def test_a_run_resumes_on_another_layout(run_config):
    syncline.train(alone := run_config("alone", "max_steps=2"))
    for overrides in (("trainer.dp=2", "max_steps=1"), ("trainer.tp=2", "max_steps=2")):
        syncline.train(moved := run_config("moved", "device=cuda", "dtype=float32", *overrides))
    assert_same_run(moved, alone)


@pytest.mark.parametrize("layout", ["trainer.dp=2", "trainer.cp=2", "driver.mode=async"])
def test_bfloat16_keeps_the_sampler_beside_the_trainer(run_config, layout):
    syncline.train(config := run_config("run", "device=cuda", "optimizer.learning_rate=1e-3", layout))
    steps = tiny.step_metrics(config)
    assert [line["step"] for line in steps] == [1, 2, 3]
    assert max(line["sampling/sampling_logp_difference/mean"] for line in steps) < 0.1
