"""Any layout, same numbers: whole gradients against stock transformers', on ragged batches."""

import logging
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.distributed as dist

from syncline.models.layers import head
from syncline.trainer import tree
from tests import faults, ranks, stock, tiny
from tests.matrix import all_pairs, case
from tests.ranks import depth, trainer_keys

pytestmark = pytest.mark.usefixtures("reused_ranks")

# Samples of one group, and so of one micro-batch, differ in temperature.
EXAMPLES = [
    replace(each, temperature=(0.7, 1.0, 0.7)[i % 3]) for i, each in enumerate(stock.ragged_examples())
]


@cache
def expected(folder, count=None):
    return stock.gradients(folder, EXAMPLES[:count])


@cache
@torch.no_grad()
def expected_logprobs(folder):
    model = stock.load(folder)
    return [stock.logprobs(model, e.prompt_ids, e.completion_ids, e.temperature) for e in EXAMPLES]


def assert_stock_gradients(folder, layout):
    """A step in two calls, after one whose loss raised."""
    with ranks.start(folder, trainer_keys(layout)) as run:
        run.fail(EXAMPLES[:2], culprit=1)
        logprobs, forward_only = run.accumulate(EXAMPLES)
        ranks.assert_shards_match(run.models["policy"].gradients(), expected(folder))
    wanted = expected_logprobs(folder)
    torch.testing.assert_close((logprobs, forward_only), (wanted, wanted[:1]), rtol=0, atol=1e-4)


# test_conformance.py has every family on tp, dp and pp as well.
ALWAYS = [
    ("llama", "micro_batch_tokens=20"),
    ("mistral", "micro_batch_tokens=20"),
    ("qwen2", "tp=4"),
    ("qwen3", "tp=4"),
]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        case(family, layout, always=not layout or (family, layout) in ALWAYS)
        for family in tiny.FAMILIES
        for layout in ["", "micro_batch_tokens=20", "tp=4", "dp=2 tp=3 stage=3", "pp=2 tp=2"]
    ],
)
def test_every_family(tiny_model, family, layout):
    changes = {} if family == "qwen2" else depth(layout)  # only qwen2's later layers have a window
    assert_stock_gradients(tiny_model(family, **changes), layout)


@pytest.mark.parametrize(
    ("stage", "reduce_avg", "micro_batches", "tp"), all_pairs(range(4), ["true", "false"], [1, 2], [1, 3])
)
def test_every_sharding_stage(tiny_model, stage, reduce_avg, micro_batches, tp):
    layout = f"dp=2 tp={tp} stage={stage} reduce_avg={reduce_avg} num_micro_batches={micro_batches}"
    assert_stock_gradients(tiny_model(**depth(layout)), layout)


@pytest.mark.parametrize(
    "layout",
    [
        "activation_checkpointing=true",
        "tp=2",
        case("tp=5", always=False),  # as uneven as tp=4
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
    assert_stock_gradients(tiny_model(**depth(layout)), layout)


def test_biases_after_a_sum_over_ranks(tiny_model):
    assert_stock_gradients(
        tiny_model("llama", attention_bias=True, mlp_bias=True, num_hidden_layers=2), "tp=4"
    )


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_trees_of_many_tiles_and_heads_of_many_chunks(tiny_model, family, monkeypatch):
    monkeypatch.setattr(tree, "TILE_TOKENS", 7)
    monkeypatch.setattr(tree, "_KEPT_MASK_ELEMENTS", 500)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 10 * tiny.VOCAB_SIZE)
    monkeypatch.setattr(head, "KEPT_LOGITS", 30 * tiny.VOCAB_SIZE)
    assert_stock_gradients(tiny_model(family), "")


@pytest.mark.parametrize("layout", ["dp=3 stage=3 micro_batch_tokens=1", "dp=3 pp=2", "dp=3 stage=0"])
def test_ranks_with_little_or_nothing_to_do(tiny_model, layout):
    folder = tiny_model(**depth(layout))
    with ranks.start(folder, trainer_keys(layout)) as run:
        for count in (1, 4):
            ranks.assert_shards_match(run.gradients(EXAMPLES[:count]), expected(folder, count))


@pytest.mark.parametrize(
    "layout", ["", "dp=2 stage=1", case("dp=2 stage=3", always=False), "pp=2 schedule=zero_bubble"]
)
def test_a_loss_that_raises_in_any_micro_batch_of_any_rank_costs_only_its_step(tiny_model, layout):
    folder = tiny_model(**depth(layout))
    with ranks.start(folder, trainer_keys(f"{layout} micro_batch_tokens=1")) as run:
        for culprit in range(4):  # each is a micro-batch
            run.forward_backward(EXAMPLES[:1], ranks.policy_gradient)
            run.fail(EXAMPLES[:4], culprit)
            assert not any(s.tensor.any() for shards in run.models["policy"].gradients() for s in shards)
        ranks.assert_shards_match(run.gradients(EXAMPLES[:4]), expected(folder, 4))


def held_weights(worker):
    return worker.trainers["policy"].weights


@pytest.mark.parametrize("layout", ["", "dp=2 stage=3", "tp=3", "dp=2 pp=2 schedule=zero_bubble"])
def test_adapters_get_the_gradient_of_the_merged_weights_over_two_calls(tiny_model, layout):
    folder = tiny_model(**depth(layout))
    overrides = f"{trainer_keys(layout)} lora.rank=3 lora.alpha=12 optimizer.name=sgd"
    with ranks.start(folder, overrides) as run:
        run.step(EXAMPLES[:4], 0.3)  # B starts as zero, and so would A's gradient
        held = [shard for shards in run.trainers.call(held_weights) for shard in shards]
        found = run.accumulated_gradients(EXAMPLES)
    adapters = {s.spec.name: torch.zeros(s.spec.shape) for s in held if "lora_" in s.spec.name}
    for shard in (shard for shard in held if shard.spec.name in adapters):
        adapters[shard.spec.name][tuple(map(slice, *shard.spec.box))] = shard.tensor
    model, wanted = stock.load(folder), {}
    factors = {a.replace("lora_A.", ""): (a, a.replace("_A", "_B")) for a in adapters if "lora_A" in a}
    for name, (a, b) in factors.items():
        model.get_parameter(name).data += 12 / 3 * adapters[b] @ adapters[a]
    stock.policy_loss(model, EXAMPLES).backward()
    for name, (a, b) in factors.items():
        merged = 12 / 3 * model.get_parameter(name).grad
        wanted |= {a: adapters[b].T @ merged, b: merged @ adapters[a].T}
    assert all(gradient.any() for gradient in wanted.values())
    ranks.assert_shards_match(found, wanted)


@cache
def three_steps(folder):
    model, norms = stock.load(folder), []
    for _ in range(3):
        model.zero_grad()
        stock.policy_loss(model, EXAMPLES).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        torch.optim.SGD(model.parameters(), 0.1).step()
    return stock.weights(model), norms


@pytest.mark.parametrize("layout", ["dp=2 pp=2", "dp=2 tp=3 stage=0", "dp=4 group_size=2"])
def test_three_steps_keep_replicas_bit_equal_and_count_each_weight_once(tiny_model, layout):
    folder = tiny_model(**depth(layout))
    weights, norms = three_steps(folder)
    overrides = f"{trainer_keys(layout)} optimizer.name=sgd optimizer.max_grad_norm=0.5"
    with ranks.start(folder, overrides) as run:
        steps = [run.step(EXAMPLES, 0.1)]
        for part in (EXAMPLES[:1], EXAMPLES[1:9], EXAMPLES[9:]):
            run.forward_backward(part, ranks.policy_gradient)
        steps += [run.optim_step(learning_rate=0.1), run.step(EXAMPLES, 0.1)]
        held = run.trainers.call(held_weights)
    assert [step["grad_norm"] for step in steps] == pytest.approx(norms, rel=1e-4)
    ranks.assert_shards_match(held, weights, tolerance=1e-6)
    shards = [shard for rank in held for shard in rank]
    for a in shards:
        for b in shards:
            if a.spec.name == b.spec.name and (common := a.spec.box.intersect(b.spec.box)):
                assert torch.equal(a.view(common), b.view(common)), a.spec.name


def back_end_has_no_avg():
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


@pytest.mark.parametrize("layout", ["dp=2 stage=0", "dp=2 stage=3", "dp=4 group_size=2"])
def test_a_back_end_without_avg_warns_once_and_gives_the_same_gradient(
    tiny_model, layout, monkeypatch, caplog
):
    folder = tiny_model(**depth(layout))
    faults.plant(monkeypatch, back_end_has_no_avg)
    with caplog.at_level(logging.WARNING), ranks.start(folder, trainer_keys(layout)) as run:
        for _ in range(2):
            ranks.assert_shards_match(run.gradients(EXAMPLES[:4]), expected(folder, 4))
    assert caplog.text.count("has no AVG reduction") == 1


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "dp=2 stage=3 num_micro_batches=2",
        "tp=2",
        "dp=2 pp=2 schedule=zero_bubble",
        case("dp=2 pp=2 tp=2 schedule=zero_bubble", always=False),
    ],
)
def test_bfloat16_compute_has_float32_gradients_near_the_reference(tiny_model, layout):
    folder = tiny_model("qwen3", **depth(layout))
    with ranks.start(folder, f"dtype=bfloat16 {trainer_keys(layout)}") as run:
        for found in (run.gradients(EXAMPLES), run.accumulated_gradients(EXAMPLES)):
            assert {shard.tensor.dtype for shards in found for shard in shards} == {torch.float32}
            ranks.assert_shards_match(found, expected(folder), tolerance=0.15)
