"""Any layout, same numbers: whole gradients against stock transformers', on ragged batches."""

import logging
from functools import cache
from itertools import product

import pytest
import torch
import torch.distributed as dist

from syncline.models import head
from syncline.runtime.worker import Worker
from syncline.trainer import tree
from tests import ranks, stock, tiny
from tests.matrix import case

EXAMPLES = stock.ragged_examples()


@cache
def expected(folder, temperature=1.0):
    return stock.gradients(folder, EXAMPLES, temperature)


def trainer_keys(text):
    sections = {"stage": "sharding.", "reduce_avg": "sharding.", "group_size": "sharding."}
    sections |= dict.fromkeys(["schedule", "num_micro_batches", "num_slots", "chunks"], "pipeline.")
    return " ".join(f"trainer.{sections.get(pair.split('=')[0], '')}{pair}" for pair in text.split())


def assert_stock_gradients(folder, layout, temperature=1.0):
    with ranks.start(folder, trainer_keys(layout)) as run:
        ranks.assert_shards_match(run.gradients(EXAMPLES, temperature), expected(folder, temperature))
        logprobs = run.policy.logprobs(EXAMPLES, temperature)
        # Again, after a forward-only pass: nothing of either may linger.
        ranks.assert_shards_match(run.gradients(EXAMPLES, temperature), expected(folder, temperature))
    model = stock.load(folder)
    for example, found in zip(EXAMPLES, logprobs, strict=True):
        wanted = stock.logprobs(model, example.prompt_ids, example.completion_ids, temperature)
        assert found == pytest.approx(wanted.tolist(), abs=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(
    "layout",
    [
        "",
        "micro_batch_tokens=20",
        "tp=4",
        case("dp=2 tp=3 stage=3", always=False),
        case("pp=2 tp=2", always=False),
    ],
)
def test_every_family(tiny_model, family, layout):
    assert_stock_gradients(tiny_model(family), layout, temperature=0.7)


ALWAYS_WITH_TP = [(0, "true", 1), (1, "false", 1), (2, "true", 3), (3, "false", 3)]


@pytest.mark.parametrize(
    ("stage", "reduce_avg", "micro_batches", "tp"),
    [
        case(*keys, tp, always=tp == 1 or keys in ALWAYS_WITH_TP)
        for keys in product(range(4), ["true", "false"], [1, 3])
        for tp in (1, 3)
    ],
)
def test_every_sharding_stage(tiny_model, stage, reduce_avg, micro_batches, tp):
    layout = f"dp=2 tp={tp} stage={stage} reduce_avg={reduce_avg} num_micro_batches={micro_batches}"
    assert_stock_gradients(tiny_model(), layout)


@pytest.mark.parametrize(
    "layout",
    [
        "activation_checkpointing=true",
        "tp=2",
        "tp=5",
        "tp=6",
        "dp=3 stage=3 activation_checkpointing=true num_micro_batches=2",
        "dp=2 stage=3 micro_batch_tokens=20",  # only some ranks recompute
        "dp=4 stage=3 group_size=2 num_micro_batches=2",
        "dp=4 stage=2 group_size=2 reduce_avg=false num_micro_batches=2",
        "dp=2 stage=3 group_size=1 reduce_avg=false num_micro_batches=2",
        "pp=3 num_micro_batches=1",
        "pp=4 num_slots=2 activation_checkpointing=true",
        "dp=2 pp=2 stage=0 schedule=zero_bubble",
        "dp=2 pp=2 stage=2 schedule=interleaved num_micro_batches=3",
        "pp=2 tp=3 schedule=zero_bubble activation_checkpointing=true",
        *(
            case(f"dp=2 tp=2 pp=2 stage=3 schedule={name}", always=name == "gpipe")
            for name in ["gpipe", "1f1b", "interleaved", "zero_bubble"]
        ),
    ],
)
def test_other_layouts(tiny_model, layout):
    assert_stock_gradients(tiny_model(), layout)


def test_biases_after_a_sum_over_ranks(tiny_model):
    assert_stock_gradients(tiny_model("llama", attention_bias=True, mlp_bias=True), "tp=4")


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_trees_of_many_tiles_and_heads_of_many_chunks(tiny_model, family, monkeypatch):
    monkeypatch.setattr(tree, "TILE_TOKENS", 7)
    monkeypatch.setattr(tree, "_KEPT_MASK_ELEMENTS", 500)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 10 * tiny.VOCAB_SIZE)
    monkeypatch.setattr(head, "KEPT_LOGITS", 30 * tiny.VOCAB_SIZE)
    assert_stock_gradients(tiny_model(family), "")


@pytest.mark.parametrize("layout", ["dp=3 stage=3 micro_batch_tokens=1", "dp=3 pp=2", "dp=3 stage=0"])
def test_ranks_with_little_or_nothing_to_do(tiny_model, layout):
    with ranks.start(tiny_model(), trainer_keys(layout)) as run:
        for count in (1, 4):
            ranks.assert_shards_match(
                run.gradients(EXAMPLES[:count]), stock.gradients(tiny_model(), EXAMPLES[:count])
            )


@pytest.mark.parametrize("layout", ["dp=2 pp=2", "dp=2 tp=3 stage=0", "dp=4 group_size=2"])
def test_three_steps_keep_replicas_bit_equal_and_count_each_weight_once(tiny_model, layout):
    model = stock.load(tiny_model())
    tokens = sum(len(example.completion_ids) for example in EXAMPLES)
    with ranks.start(
        tiny_model(), f"{trainer_keys(layout)} optimizer.name=sgd optimizer.max_grad_norm=0.5"
    ) as run:
        for _ in range(3):
            model.zero_grad()
            for e in EXAMPLES:
                (
                    -e.advantage * stock.logprobs(model, e.prompt_ids, e.completion_ids).sum() / tokens
                ).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            torch.optim.SGD(model.parameters(), 0.1).step()
            assert run.step(EXAMPLES, 0.1).grad_norm == pytest.approx(norm.item(), rel=1e-4)
        held = run.workers.call(lambda worker: worker.trainers["policy"].weights)
    ranks.assert_shards_match(held, stock.weights(model), tolerance=1e-6)
    shards = [shard for rank in held for shard in rank]
    for a in shards:
        for b in shards:
            if a.spec.name == b.spec.name and (common := a.spec.box.intersect(b.spec.box)):
                assert torch.equal(a.view(common), b.view(common)), a.spec.name


def worker_without_avg(setup, rank):
    def refusing(collective):
        def call(*args, **kwargs):
            if any(
                isinstance(a, type(dist.ReduceOp.AVG)) and a == dist.ReduceOp.AVG
                for a in (*args, *kwargs.values())
            ):
                raise RuntimeError("AVG requires NCCL 2.10+")
            return collective(*args, **kwargs)

        return call

    for name in ["all_reduce", "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"]:
        if hasattr(dist, name):
            setattr(dist, name, refusing(getattr(dist, name)))
    return Worker(setup, rank)


@pytest.mark.parametrize("layout", ["dp=2 stage=0", "dp=2 stage=3", "dp=4 group_size=2"])
def test_a_back_end_without_avg_warns_once_and_gives_the_same_gradient(
    tiny_model, layout, monkeypatch, caplog
):
    from functools import partial

    from syncline.cluster.start import start_group

    monkeypatch.setattr(
        ranks, "start_workers", lambda s: start_group(partial(worker_without_avg, s), s.ranks, "cpu")
    )
    with caplog.at_level(logging.WARNING):
        assert_stock_gradients(tiny_model(), layout)
    assert caplog.text.count("has no AVG reduction") == 1


@pytest.mark.parametrize(
    "layout", ["", "dp=2 stage=3 num_micro_batches=2", "dp=2 pp=2 tp=2 schedule=zero_bubble"]
)
def test_bfloat16_compute_has_float32_gradients_near_the_reference(tiny_model, layout):
    with ranks.start(tiny_model("qwen3"), f"dtype=bfloat16 {trainer_keys(layout)}") as run:
        found = run.gradients(EXAMPLES)
    assert {shard.tensor.dtype for shards in found for shard in shards} == {torch.float32}
    ranks.assert_shards_match(found, expected(tiny_model("qwen3")), tolerance=0.15)
