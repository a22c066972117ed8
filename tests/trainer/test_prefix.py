"""A prefix that runs once for several micro-batches: few tokens, and stock transformers' gradient."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch

from syncline import Sample
from syncline.packed import PackedBatch
from tests import ranks, stock
from tests.matrix import case
from tests.models.families import TINY, as_saved
from tests.models.test_experts import routed
from tests.ranks import depth, trainer_keys
from tests.tiny import VOCAB_SIZE

pytestmark = pytest.mark.usefixtures("reused_ranks")

BUDGET = 24


def long_groups():
    """Prompts over the budget, with unequal groups. The last has its shared tokens in the completions, as targets."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(VOCAB_SIZE) for _ in range(count)]

    first, second, history = tokens(70), tokens(40), tokens(45)
    pairs = [(first, tokens(n)) for n in (9, 12, 5, 1, 11, 8, 30)] + [
        (second, tokens(n)) for n in (10, 7, 12, 4)
    ]
    pairs += [(first, pairs[0][1][:4] + tokens(3)), ([3, 4], tokens(6))]
    pairs += [([5], history + tokens(n)) for n in (9, 10, 11)]
    rng.shuffle(pairs)
    return [Sample(prompt_ids=p, completion_ids=c, advantage=rng.gauss(0, 1)) for p, c in pairs]


EXAMPLES = [replace(each, temperature=(1.0, 0.7)[i % 2]) for i, each in enumerate(long_groups())]


def tree_tokens(examples):
    sequences = [each.prompt_ids + each.completion_ids for each in examples]
    return len({tuple(ids[:stop]) for ids in sequences for stop in range(1, len(ids))})


@cache
def expected(folder, aux_coef=0.0):
    model = stock.load(folder)
    with torch.no_grad():
        logprobs = [stock.logprobs(model, e.prompt_ids, e.completion_ids, e.temperature) for e in EXAMPLES]
    loss = stock.policy_loss(model, EXAMPLES)
    (loss + aux_coef * routed(model, EXAMPLES)[0].aux_loss if aux_coef else loss).backward()
    return logprobs, as_saved(model, lambda parameter: parameter.grad)


def start(folder, layout="", more=""):
    return ranks.start(
        folder, f"{trainer_keys(f'micro_batch_tokens={BUDGET} {layout}')} {more}", publish=False
    )


def assert_shares_prefixes(run, model="policy"):
    shares = run.models[model]._shares(PackedBatch.of(stock.sequences(EXAMPLES)))
    assert all(any(prefix.tokens > BUDGET for prefix in share.prefixes) for share in shares)


def assert_stock(folder, layout, aux_coef=0.0):
    logprobs, gradients = expected(folder, aux_coef)
    with start(folder, layout, f"algorithm.router_aux_loss_coef={aux_coef}" if aux_coef else "") as run:
        assert_shares_prefixes(run)
        found = run.forward(EXAMPLES), run.forward_backward(EXAMPLES, ranks.policy_gradient)
        ranks.assert_shards_match(run.models["policy"].gradients(), gradients)
    torch.testing.assert_close(found, (logprobs, logprobs), rtol=0, atol=1e-4)


@pytest.mark.parametrize("setting", ["false", "auto"])
def test_prompts_longer_than_a_micro_batch_cost_the_tokens_of_the_tree(tiny_model, setting):
    with start(tiny_model(), f"activation_checkpointing={setting}") as run:
        with stock.counted_tokens() as forward:
            run.forward(EXAMPLES)
        with stock.counted_tokens() as update:
            run.gradients(EXAMPLES)
    assert tree_tokens(EXAMPLES) <= sum(forward) <= 1.05 * tree_tokens(EXAMPLES)
    # Only what is over the budget is recomputed, once: the three prefixes, and the one long completion.
    recomputed = [size for size in forward if size > BUDGET] if setting == "auto" else []
    assert sorted(update) == sorted(forward + recomputed)
    assert len([size for size in forward if size > BUDGET]) == 4


def test_by_default_a_cpu_recomputes_nothing_that_fits_its_memory(tiny_model, monkeypatch):
    monkeypatch.setattr("syncline.trainer.memory._AUTO_TOKENS", (1, BUDGET))
    with ranks.start(tiny_model(), publish=False) as run, stock.counted_tokens() as update:
        assert_shares_prefixes(run)
        run.gradients(EXAMPLES)
    assert sum(update) <= 1.05 * tree_tokens(EXAMPLES)


# A window, sinks, latent attention, shared keys with layer inputs, a DeltaNet and short convolutions.
KINDS = ["mistral", "gpt_oss", "deepseek_v3", "gemma4_text", "qwen3_5_text", "lfm2"]


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        case(
            family,
            layout,
            always=family in KINDS and (not layout or family == "gemma4_text"),
        )
        for family in TINY
        for layout in ["", "pp=2 tp=2 schedule=zero_bubble activation_checkpointing=false"]
    ]
    + [case(family, "dp=2 stage=3", always=False) for family in KINDS],
)
def test_every_family(tiny_model, family, layout):
    assert_stock(tiny_model(family, **TINY[family]), layout)


@pytest.mark.parametrize(
    "layout",
    [
        "dp=2 stage=1",
        "dp=3 stage=3",
        "dp=2 pp=2 schedule=interleaved",
        case("dp=2 stage=0", always=False),
        case("dp=2 stage=2 activation_checkpointing=false", always=False),
        case("dp=2 stage=3 activation_checkpointing=false", always=False),
        case("dp=2 tp=3 stage=3 activation_checkpointing=true", always=False),
        case("pp=3 schedule=1f1b", always=False),
        case("pp=2 schedule=gpipe num_slots=2", always=False),
        case("dp=2 pp=2 schedule=zero_bubble", always=False),
    ],
)
def test_every_layout(tiny_model, layout):
    assert_stock(tiny_model(**depth(layout)), layout)


@pytest.mark.parametrize(
    "layout",
    ["", "dp=2 ep=2 stage=3", case("dp=4 ep=2 stage=2", always=False), case("dp=2 ep=2 pp=2", always=False)],
)
def test_the_balance_loss_counts_a_prefix_for_each_of_its_samples(tiny_model, layout):
    assert_stock(tiny_model("mixtral", **TINY["mixtral"] | depth(layout)), layout, aux_coef=5.0)


@pytest.mark.parametrize("stage", [case(1, always=False), 3])
def test_a_rank_with_no_prefix_moves_in_step_with_one_that_has(tiny_model, stage):
    folder, rng = tiny_model(num_hidden_layers=2), random.Random(1)
    group = [each for each in EXAMPLES if len(each.prompt_ids) == 40]
    examples = [replace(each, prompt_ids=[0, *each.prompt_ids]) for each in group] + [
        Sample(prompt_ids=[first], completion_ids=rng.choices(range(VOCAB_SIZE), k=15), advantage=1.0)
        for first in range(9, 14)
    ]
    with start(folder, f"dp=2 stage={stage}") as run:
        shares = run.models["policy"]._shares(PackedBatch.of(stock.sequences(examples)))
        assert sorted(prefix.tokens for share in shares for prefix in share.prefixes) == [0, 41]
        ranks.assert_shards_match(run.gradients(examples), stock.gradients(folder, examples))


def squared(outputs, sample):
    return (outputs - sample.advantage).square()


def pair_loss(outputs, batch):
    """Of neighbours, which a bundle keeps together."""
    sums = torch.stack([each.sum() for each in outputs.split(batch.target_counts.tolist())])
    return (sums[::2] - sums[1::2]).sigmoid().sum()


pair_loss.needs_entropy = False


@pytest.mark.parametrize(
    ("family", "model", "more"),
    [
        ("llama", "critic", "roles.critic={}"),
        ("llama", "policy", "lora.target_modules=[v_proj,down_proj]"),
        ("llama", "policy", "lora.target_modules=[q_proj]"),
        ("qwen3_5_text", "policy", "lora.rank=2"),
    ],
)
def test_critics_and_adapters_get_the_gradient_of_one_whole_tree(tiny_model, family, model, more):
    found = []
    for budget in (10_000, BUDGET):
        with start(
            tiny_model(family, **TINY[family]), f"micro_batch_tokens={budget}", f"{more} optimizer.name=sgd"
        ) as run:
            run.forward_backward(EXAMPLES[:1], squared, model)
            run.optim_step(model=model, learning_rate=0.01)  # some factors start as zero
            run.forward_backward(EXAMPLES, squared, model)
            found.append(run.models[model].gradients())
            if budget == BUDGET:
                assert_shares_prefixes(run, model)
    whole = {shard.spec.name: shard.tensor for shard in found[0][0]}
    assert all(gradient.any() for gradient in whole.values())
    ranks.assert_shards_match(found[1], whole)


def test_pairs_stay_together_behind_a_prefix(tiny_model):
    group = [each for each in EXAMPLES if len(each.prompt_ids) == 70]
    batch = PackedBatch.of(stock.sequences(group), bundles=[index // 2 for index in range(len(group))])
    with start(tiny_model(), "activation_checkpointing=false") as run, stock.counted_tokens() as update:
        run.forward_backward(batch, pair_loss)
        found = run.models["policy"].gradients(1)
    assert sum(update) <= 1.05 * tree_tokens(group)
    model = stock.load(tiny_model())
    pair_loss(
        torch.cat([stock.logprobs(model, e.prompt_ids, e.completion_ids) for e in group]), batch
    ).backward()
    ranks.assert_shards_match(found, {name: each.grad for name, each in model.named_parameters()})


@pytest.mark.parametrize(
    "layout", ["", case("dp=2 stage=1", always=False), case("dp=2 pp=2 schedule=zero_bubble", always=False)]
)
def test_bfloat16_compute_stays_near_the_reference(tiny_model, layout):
    folder = tiny_model("qwen3", **depth(layout))
    with start(folder, layout, "dtype=bfloat16") as run:
        ranks.assert_shards_match(run.gradients(EXAMPLES), expected(folder)[1], tolerance=0.15)
