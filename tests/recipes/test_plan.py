import json

import pytest
import torch

from syncline.config.load import load_config
from syncline.packed import PackedBatch
from syncline.runtime.role_models import find_models
from syncline.runtime.worker import Worker
from syncline.topology.memory import plan_ranks
from syncline.topology.resolve import resolve_topology
from syncline.topology.topology import Hardware
from syncline.trainer.memory import token_size
from syncline.trainer.tree import Tree
from tests import ranks, stock
from tests.command import syncline
from tests.models.families import TINY

pytestmark = pytest.mark.usefixtures("reused_ranks")


def plan(config, overrides):
    ended = syncline("plan", config, "--json", *overrides.split())
    assert ended.status == 0, ended.err
    return json.loads(ended.out.splitlines()[-1])


def storages(tensors):
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}


def held_bytes(worker):
    """What the rank keeps allocated, padding included: the trainers' weights and moments, and the sampler's."""
    shards = [shard for trainer in worker.trainers.values() for shard in trainer.weights]
    if worker.trainers:
        shards += [
            shard for moment in worker.trainers["policy"].optimizer.moments.values() for shard in moment
        ]
    state = storages(shard.tensor for shard in shards)
    both = state | storages(worker.engine.decoder.parameters() if worker.engine else [])
    return sum(state.values()), sum(both.values()) - sum(state.values())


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
        received = run.trainers.call(Worker.sync, 1)
        held, sampler_held = zip(*run.trainers.call(held_bytes), strict=True)
    assert [rank["sync_received"] for rank in planned["ranks"]] == received
    assert [rank["trainer_state"] for rank in planned["ranks"]] == pytest.approx(held, rel=0.05)
    assert tuple(rank["sampler_weights"] for rank in planned["ranks"]) == sampler_held
    assert planned["parameters"] == stock.load(tiny_model(family)).num_parameters()


def bytes_kept_for_backward(worker, length):
    """Of all that autograd saves in a pass over 16 sequences that share nothing, but for the weights."""
    trainer, saved = worker.trainers["policy"], []
    batch = PackedBatch.of(([first] * length, [7], None) for first in range(16))
    packed, _ = Tree(batch).pack(trainer.device)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        trainer.decoder(0, packed, recompute=False)
    kept = storages(saved)
    return sum(kept[at] for at in kept.keys() - storages(trainer.decoder.parameters()).keys())


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("llama", {}, ""),
        ("llama", {}, "trainer.tp=2"),
        ("qwen3", {"head_dim": 32}, ""),
        ("gemma3_text", TINY["gemma3_text"], ""),
        ("mixtral", {"num_local_experts": 4}, ""),
        ("gpt_oss", TINY["gpt_oss"], ""),
    ],
)
def test_activations_are_what_autograd_really_keeps(tiny_model, family, changes, layout):
    folder = tiny_model(family, **changes | {"hidden_size": 192, "intermediate_size": 640})
    with ranks.start(folder, f"{layout} rollout.dp=1", publish=False) as run:
        kept = max(run.trainers.call(bytes_kept_for_backward, 16)) / (16 * 16)
    planned = 4 * token_size(run.inputs.spec, run.config.trainer.tp).layers
    assert kept == pytest.approx(planned, rel=0.15)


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
    # 64 replicas, less what is local.
    assert planned["sync_bytes"] == pytest.approx(63 * 2 * parameters, rel=1e-3)


@pytest.mark.parametrize(
    ("keys", "gigabytes", "held"),
    [
        ("", 80, 18),  # bytes a parameter: 4 of weight, 4 of gradient, 8 of moments, 2 in the sampler
        ("", 40, 18),
        ("algorithm.beta=0.1", 48, 20),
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
    models = find_models(config, [])
    roomy, full = (resolve_topology(config, models, Hardware(n * 10**9)) for n in (gigabytes, 1))
    policy, gpu_bytes = roomy.roles["policy"], gigabytes * 10**9
    activations = policy.token_budget * 2 * token_size(roomy.spec, 1).layers
    (rank,) = plan_ranks(roomy, [0], with_tokens=False)
    assert activations == pytest.approx((gpu_bytes - rank.peak) / 2, rel=1e-3)
    # Beside the models: rounded weights, logits and CUDA's own.
    models_bytes = rank.trainer_state + rank.sampler_weights + 4 * 1_543_714_304
    assert models_bytes == held * 1_543_714_304
    assert rank.logits + rank.reserved < rank.peak - models_bytes < 0.25 * gpu_bytes
    assert full.roles["policy"].token_budget == 512
