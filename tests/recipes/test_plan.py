import json
from dataclasses import replace

import pytest

from syncline.config.load import load_config
from syncline.models.spec import find_model
from syncline.runtime.worker import Worker
from syncline.topology.topology import make_setup
from tests import ranks, stock
from tests.command import syncline


def plan(config, overrides):
    ended = syncline("plan", config, "--json", *overrides.split())
    assert ended.status == 0, ended.err
    return json.loads(ended.out.splitlines()[-1])


def state_bytes(worker):
    """What the rank's weights and moments keep allocated, padding included."""
    tensors = [shard.tensor for trainer in worker.trainers.values() for shard in trainer.weights]
    if worker.trainers:
        tensors += [
            s.tensor for moment in worker.trainers["policy"].optimizer.moments.values() for s in moment
        ]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", ""),
        ("llama", "trainer.dp=4 trainer.sharding.stage=3 rollout.tp=2"),
        (
            "llama",
            "trainer.pp=2 trainer.tp=2 trainer.pipeline.schedule=interleaved rollout.pp=3 algorithm.beta=0.1",
        ),
        ("qwen2", "trainer.tp=3 rollout.tp=4 rollout.dtype=bfloat16"),
        ("qwen3", "trainer.dp=2 trainer.sharding.stage=0 trainer.tp=2 rollout.dp=3"),
    ],
)
def test_state_and_sync_bytes_are_those_of_real_ranks(run_config, tiny_model, family, layout):
    planned = plan(run_config("run"), f"model={tiny_model(family)} optimizer.name=adamw {layout}")
    with ranks.start(tiny_model(family), layout) as run:
        run.step(stock.ragged_examples(groups=1), 1e-3)
        received, held = run.workers.call(Worker.sync, 1), run.workers.call(state_bytes)
    assert [rank["sync_received"] for rank in planned["ranks"]] == received
    assert [rank["trainer_state"] for rank in planned["ranks"]] == pytest.approx(held, rel=0.05)
    assert planned["parameters"] == stock.load(tiny_model(family)).num_parameters()


def test_stage_3_on_four_ranks_keeps_under_three_tenths_of_the_state(run_config):
    alone, sharded = (
        plan(run_config("run"), keys)["ranks"] for keys in ("", "trainer.dp=4 trainer.sharding.stage=3")
    )
    assert max(rank["trainer_state"] for rank in sharded) <= 0.3 * alone[0]["trainer_state"]


def test_70b_on_512_ranks_from_config_json_alone(run_config, tmp_path):
    sizes = {
        "model_type": "llama",
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    }
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    layout = "trainer.dp=16 trainer.tp=8 trainer.pp=4 trainer.pipeline.num_micro_batches=16 rollout.tp=8"
    planned = plan(
        run_config("run"), f"model={tmp_path} device=cuda optimizer.name=adamw batch_size=512 {layout}"
    )
    parameters = 70_553_706_496
    assert (planned["parameters"], len(planned["ranks"])) == (parameters, 512)
    assert planned["bubble"] == pytest.approx(3 / 19)
    assert planned["kv_bytes_per_token"] == 2 * 80 * 128 * 2
    assert sum(rank["trainer_state"] for rank in planned["ranks"]) == pytest.approx(12 * parameters, rel=1e-3)
    assert planned["sync_bytes"] == pytest.approx(
        63 * 2 * parameters, rel=1e-3
    )  # 64 replicas, less what is local


@pytest.mark.parametrize(
    ("keys", "gigabytes", "held"),
    [
        ("", 80, 18),  # bytes a parameter: 4 of weight, 4 of gradient, 8 of moments, 2 in the sampler
        ("", 40, 18),
        ("algorithm.beta=0.1", 40, 20),
        ("driver.mode=disaggregated", 40, 16),
        ("optimizer.offload=true", 40, 10),
    ],
)
def test_micro_batches_get_half_of_what_the_models_leave_of_a_gpu(tmp_path, keys, gigabytes, held):
    sizes = {
        "model_type": "qwen2",
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_hidden_layers": 28,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
    }
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    config = load_config({"model": str(tmp_path), "device": "cuda"}, keys.split())
    setup = make_setup(config, find_model(config.model), frozenset(), needs_device=False)
    setup = replace(setup, gpu_bytes=gigabytes * 10**9)
    token_bytes = 2 * 28 * (6 * 1536 + 40 * 128 + 4 * 8960)
    spare = gigabytes * 10**9 - held * 1_543_714_304
    assert setup.token_budget(setup.roles["policy"]) == spare // 2 // token_bytes
    assert replace(setup, gpu_bytes=10**9).token_budget(setup.roles["policy"]) == 512
