"""Context parallelism: stock transformers' gradient, from ranks that each hold a share of the tokens."""

import random

import numpy as np
import pytest
import torch

from syncline import InputError, Sample
from syncline.packed import PackedBatch
from syncline.parallel.context import deal
from syncline.trainer import flash, tree
from tests import faults, ranks, stock
from tests.matrix import case
from tests.models.families import TINY
from tests.ranks import depth, trainer_keys
from tests.tiny import VOCAB_SIZE
from tests.trainer import test_flash, test_prefix
from tests.trainer.test_gradients import assert_stock_gradients

pytestmark = pytest.mark.usefixtures("reused_ranks")

RECURRENT = {"qwen3_5_text": "gated DeltaNet", "lfm2": "short convolution"}


@pytest.mark.parametrize(
    "layout",
    [
        "cp=2",
        "cp=3",
        "cp=2 tp=2",
        "cp=2 pp=2 schedule=zero_bubble",
        "cp=2 stage=3 micro_batch_tokens=20",
        "cp=2 dp=2 stage=2 num_micro_batches=2",
        *(
            case(layout, always=False)
            for layout in [
                "cp=2 stage=0",
                "cp=5 activation_checkpointing=true",
                "cp=2 tp=3",  # ranks share KV heads
                "cp=2 tp=4 stage=3",  # and have unequal numbers of query heads
                "cp=2 dp=3 stage=3 group_size=3 reduce_avg=false",
                "cp=4 stage=3 group_size=2",
                "cp=2 dp=2 pp=2 schedule=interleaved",
                "cp=2 tp=2 pp=2 schedule=gpipe activation_checkpointing=true",
                "cp=3 pp=2",
            ]
        ),
    ],
)
def test_every_layout(tiny_model, layout):
    assert_stock_gradients(tiny_model(**depth(layout)), layout)


def has_recurrence(family):
    return family.startswith(("qwen3_5", "qwen3_next", "lfm2"))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        # A window with sinks, and keys that layers share.
        case(family, layout, always=family in ("gpt_oss", "gemma4_text") and layout == "cp=2")
        for family in TINY
        for layout in ["cp=2", "cp=3 pp=2 activation_checkpointing=false"]
        if not has_recurrence(family) and (layout == "cp=2" or family in test_prefix.KINDS)
    ],
)
def test_every_family_behind_long_prompts(tiny_model, family, layout):
    test_prefix.assert_stock(tiny_model(family, **TINY[family]), layout)


@pytest.mark.parametrize(
    "layout",
    [
        "cp=2 ep=2",
        case("cp=2 dp=2 ep=4 stage=3", always=False),
        case("cp=4 ep=2 stage=2", always=False),
        case("cp=3 dp=2 ep=2", always=False),  # an ep group lies in two cp groups
    ],
)
def test_experts_and_their_balance_loss(tiny_model, layout):
    test_prefix.assert_stock(tiny_model("mixtral", **TINY["mixtral"] | depth(layout)), layout, aux_coef=5.0)


def in_small_tiles():
    flash.fits, tree.TILE_TOKENS = lambda query, cap: False, 7


def as_on_a_gpu():
    flash.fits, flash._kernels_for, flash.GATHERED_TOKENS = lambda query, cap: True, flash._OnGpu, 100
    torch.ops.aten._flash_attention_forward = test_flash.forward
    torch.ops.aten._flash_attention_backward = test_flash.backward


@pytest.mark.parametrize("kernels", [in_small_tiles, as_on_a_gpu])
def test_the_other_attention_kernels(tiny_model, kernels, monkeypatch):
    faults.plant(monkeypatch, kernels)
    test_prefix.assert_stock(tiny_model("gpt_oss", **TINY["gpt_oss"]), "cp=2")


@pytest.mark.parametrize("layout", ["cp=3 stage=3", case("cp=2 dp=2 pp=2", always=False)])
def test_ranks_with_no_token_or_no_target(tiny_model, layout):
    folder = tiny_model(tie_word_embeddings=False, **depth(layout))
    with ranks.start(folder, trainer_keys(layout), publish=False) as run:
        for prompt in ([4, 5], list(range(30))):
            examples = [Sample(prompt_ids=prompt, completion_ids=[9], advantage=1.0, temperature=1.0)]
            ranks.assert_shards_match(run.gradients(examples), stock.gradients(folder, examples))


def whole_sequences(outputs, batch, entropies):
    """No sum over tokens: no rank could work it out from its own."""
    sums = (each.sum() for each in (outputs + entropies).split(batch.target_counts.tolist()))
    return sum(each.square() for each in sums)


whole_sequences.needs_entropy = True


def test_a_loss_of_whole_sequences_and_their_entropies(tiny_model):
    folder, examples = tiny_model(num_hidden_layers=2), stock.ragged_examples(groups=1)
    batch, model = PackedBatch.of(stock.sequences(examples)), stock.load(folder)
    logprobs = torch.cat([stock.logprobs(model, e.prompt_ids, e.completion_ids) for e in examples])
    rows = torch.cat([stock.distributions(model, e.prompt_ids, e.completion_ids, 1.0) for e in examples])
    (loss := whole_sequences(logprobs, batch, -(rows.exp() * rows).sum(1))).backward()
    with ranks.start(folder, trainer_keys("cp=2"), publish=False) as run:
        run.forward_backward(batch, whole_sequences)
        found = run.models["policy"].gradients(1)
        run.forward_backward(batch, whole_sequences)
        assert run.optim_step(divisor=1)["loss"] == pytest.approx(loss.item(), rel=1e-4)
    ranks.assert_shards_match(found, {name: each.grad for name, each in model.named_parameters()})


def noisy(logprobs, sample):
    return random.SystemRandom().uniform(1, 100) * logprobs


@pytest.mark.parametrize("layout", ["cp=2", case("tp=2", always=False), case("cp=2 tp=2 pp=2", always=False)])
def test_a_loss_that_draws_random_numbers_is_one_loss_for_all_ranks(tiny_model, layout):
    folder = tiny_model(**depth(layout))
    sample = Sample(prompt_ids=[1], completion_ids=list(range(30)), temperature=1.0)
    model = stock.load(folder)
    (total := stock.logprobs(model, sample.prompt_ids, sample.completion_ids).sum()).backward()
    with ranks.start(folder, trainer_keys(layout), publish=False) as run:
        run.forward_backward([sample], noisy)
        drawn = run.models["policy"]._loss / total.item()
        found = run.models["policy"].gradients(drawn)
    ranks.assert_shards_match(found, {name: each.grad for name, each in model.named_parameters()})


def bytes_kept(worker, tokens):
    """Of all that autograd saves in a pass over one sample, but for the weights."""
    trainer, saved = worker.trainers["policy"], []
    batch = PackedBatch.of([([1], random.Random(0).choices(range(VOCAB_SIZE), k=tokens), None)])
    packed, targets = tree.Tree(batch, 0, trainer.mesh.cp).pack(trainer.device)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        trainer.decoder(0, packed, None, targets)
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved}
    return sum(sizes.values())


def test_a_rank_keeps_a_quarter_of_a_long_samples_activations_at_cp_4(tiny_model):
    kept = []
    for layout in ("cp=1", "cp=4"):
        with ranks.start(tiny_model(num_hidden_layers=2), trainer_keys(layout), publish=False) as run:
            short, long = (max(run.trainers.call(bytes_kept, tokens)) for tokens in (64, 1024))
        kept.append(long - short)
    assert kept[1] == pytest.approx(kept[0] / 4, rel=0.02)


@pytest.mark.parametrize("lengths", [[16000], [16000, *[100] * 160], [5000, 9000, 2000]])
@pytest.mark.parametrize("cp", [2, 3, 4, 8])
def test_ranks_get_about_as_many_tokens_and_as_much_attention(lengths, cp):
    positions = np.concatenate([np.arange(n) for n in lengths])
    shares = deal(positions, cp)
    assert sorted(np.concatenate(shares)) == list(range(len(positions)))
    assert np.ptp([len(each) for each in shares]) <= 4
    assert max(positions[each].sum() for each in shares) < 1.15 * positions.sum() / cp


@pytest.mark.parametrize("family", RECURRENT)
def test_a_layer_that_cant_share_its_tokens_is_refused_by_name(tiny_model, family):
    with pytest.raises(InputError, match=rf"trainer.cp=2, but the model's layer \d is a {RECURRENT[family]}"):
        ranks.start(tiny_model(family, **TINY[family]), "trainer.cp=2")
