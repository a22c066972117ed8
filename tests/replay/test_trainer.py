"""Samples of one model, trained on by a nudged copy of it, against stock transformers held to the same choices."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from syncline.models.layers import head
from tests import ranks, stock, tiny
from tests.matrix import case
from tests.models.families import TINY, as_saved
from tests.ranks import depth, trainer_keys
from tests.replay import by_hand

pytestmark = pytest.mark.usefixtures("reused_ranks")
PROMPTS = ["What follows is long enough to be worth a pass of its own, and to be shared: 1 + 1 =", "Go"]
TOP_2, NUCLEUS = (("top_k", 2),), (("top_p", 0.5), ("temperature", 0.7))


@cache
def nudged(folder):
    model, target = stock.load(folder), folder.with_name(f"{folder.name}-nudged")
    torch.manual_seed(0)
    with torch.no_grad():
        for part in [*by_hand.routers(model), model.get_output_embeddings()]:
            for parameter in part.parameters():
                parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(target)
    tiny.save_tokenizer(target)
    return target


@cache
def drawn(folder, settings):
    """Each sample with its choices. Some are the nudged model's own, whose prompts have other experts."""
    found = []
    for source, n in ((folder, 3), (nudged(folder), 1)):
        with ranks.start(source) as run:
            samples = [each for group in run.sample(PROMPTS, n, 6, **dict(settings)) for each in group]
        model = stock.load(source)
        for each in samples:
            each.advantage = (-1) ** len(found) * (1 + len(found) / 4)
            found.append(
                (each, by_hand.choices(model, each.prompt_ids, each.completion_ids, **dict(settings)))
            )
    return found


def with_bonus(logprobs, sample, entropies):
    return -sample.advantage * logprobs - 0.5 * entropies


@cache
def expected(folder, settings, bonus=0.0, balance=0.0):
    """The gradient, and the share of choices that the routers would have made otherwise."""
    model, losses, agree, counts, mass = stock.load(nudged(folder)), [], [], 0, []
    for sample, (kept, experts) in drawn(folder, settings):
        ids = sample.prompt_ids, sample.completion_ids
        logprobs, entropies, own = by_hand.scored(model, *ids, kept, experts, sample.temperature)
        losses.append(-sample.advantage * logprobs - bonus * entropies)
        for given, (chosen, logits) in zip(experts, own, strict=True):
            agree.append(by_hand.same_sets(given, chosen))
            counts += given.flatten().bincount(minlength=logits.shape[1])
            mass.append(logits.softmax(1))
    loss = torch.cat(losses).mean()
    if balance:
        loss = loss + balance * len(counts) * (counts / len(torch.cat(mass))) @ torch.cat(mass).mean(0)
    loss.backward()
    mismatch = 1 - torch.cat(agree).float().mean().item() if agree else None
    return as_saved(model, lambda parameter: parameter.grad), mismatch


@pytest.mark.parametrize(
    ("family", "settings", "layout"),
    [
        ("llama", TOP_2, ""),
        ("gemma2", NUCLEUS, "micro_batch_tokens=16"),  # a soft cap
        ("qwen3_moe", TOP_2, "micro_batch_tokens=16 activation_checkpointing=true"),
        ("mixtral", TOP_2, "dp=2 ep=2"),
        ("mixtral", NUCLEUS, "tp=2"),
        ("gpt_oss", (), ""),
        ("glm4_moe", (), ""),
        ("gemma4_text", (), ""),
        case("deepseek_v3", TOP_2, "", always=False),
        case("qwen3_5_moe_text", TOP_2, "micro_batch_tokens=16", always=False),
        case("mixtral", TOP_2, "tp=3", always=False),
        case("mixtral", TOP_2, "cp=2 ep=2 micro_batch_tokens=8", always=False),
        case("qwen3_moe", NUCLEUS, "cp=2 ep=2 pp=2 schedule=zero_bubble micro_batch_tokens=8", always=False),
    ],
)
def test_the_gradient_is_that_of_the_samplers_choices(tiny_model, monkeypatch, family, settings, layout):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 7 * tiny.VOCAB_SIZE)
    monkeypatch.setattr(head, "KEPT_LOGITS", 14 * tiny.VOCAB_SIZE)
    folder = tiny_model(family, **{**TINY[family], **({} if "text" in family else depth(layout))})
    samples, (gradient, mismatch) = [each for each, _ in drawn(folder, settings)], expected(folder, settings)
    with ranks.start(nudged(folder), trainer_keys(layout), publish=False) as run:
        (share, *_) = run.models["policy"]._shares(run._pack(samples))
        assert bool(share.prefixes) == ("micro_batch_tokens" in layout)
        ranks.assert_shards_match(run.gradients(samples), gradient)
        if settings == NUCLEUS:
            ranks.assert_shards_match(
                run.gradients(samples, loss=with_bonus), expected(folder, settings, 0.5)[0]
            )
        with pytest.raises(AssertionError):
            ranks.assert_shards_match(
                run.gradients([replace(s, replay=None) for s in samples]), gradient, 1e-2
            )
        assert run.step(samples, 0.1).get("experts/replay_mismatch_ratio") == pytest.approx(
            mismatch, abs=1e-6
        )
    assert mismatch is None or mismatch > 0.05


def test_the_balance_loss_counts_the_replayed_experts(tiny_model):
    folder = tiny_model("mixtral", **TINY["mixtral"], **depth(""))
    with ranks.start(nudged(folder), "algorithm.router_aux_loss_coef=5", publish=False) as run:
        found = run.gradients([each for each, _ in drawn(folder, TOP_2)])
    ranks.assert_shards_match(found, expected(folder, TOP_2, balance=5.0)[0])


@pytest.mark.parametrize("lora", ["", "lora.rank=2"])
def test_the_reference_takes_the_mask_and_keeps_its_own_experts(tiny_model, lora):
    folder = tiny_model("mixtral", **TINY["mixtral"], **depth(""))
    model, (samples, choices) = stock.load(nudged(folder)), zip(*drawn(folder, TOP_2), strict=True)
    with ranks.start(nudged(folder), f"algorithm.beta=0.1 roles.critic={{}} {lora}", publish=False) as run:
        for name in ("reference", "policy"):
            for sample, (kept, experts), found in zip(
                samples, choices, run.forward(samples, name), strict=True
            ):
                given = experts if name == "policy" else None
                logprobs = by_hand.scored(model, sample.prompt_ids, sample.completion_ids, kept, given)[0]
                torch.testing.assert_close(found, logprobs, atol=1e-4, rtol=0)
        assert all(each is None or not each for each in run.models["critic"]._own(run._pack(samples)).replays)


def test_an_edited_sample_keeps_its_choices_as_far_as_its_tokens(tiny_model):
    folder = tiny_model("mixtral", **TINY["mixtral"], **depth(""))
    sample = max((each for each, _ in drawn(folder, TOP_2)[:3]), key=lambda each: len(each.completion_ids))
    start = sample.completion_ids[:2]
    edits = [
        {"completion_ids": start},
        {"completion_ids": [*start, 9, 9]},
        {"prompt_ids": [9, *sample.prompt_ids]},
    ]
    with ranks.start(nudged(folder), publish=False) as run:
        whole, shorter, longer, moved = run.forward([sample, *(replace(sample, **each) for each in edits)])
        (by_itself,) = run.forward([replace(sample, **edits[2], replay=None)])
    torch.testing.assert_close(
        [shorter, longer[:2], moved], [whole[:2], whole[:2], by_itself], atol=1e-5, rtol=0
    )
    assert (longer[2:] > -30).all()


@pytest.mark.parametrize("family", ["gpt2", "phi"])  # a plain head, and one with a bias
def test_the_mask_on_the_general_path(tiny_model, family):
    folder = tiny_model(family, num_hidden_layers=1, max_position_embeddings=128)
    model = stock.load(nudged(folder))
    samples, choices = zip(*drawn(folder, NUCLEUS), strict=True)
    parts = [
        with_bonus(found[0], each, found[1])
        for each, (kept, _) in zip(samples, choices, strict=True)
        for found in [by_hand.scored(model, each.prompt_ids, each.completion_ids, kept, None, 0.7)]
    ]
    torch.cat(parts).mean().backward()
    with ranks.start(nudged(folder), publish=False) as run:
        assert run.inputs.spec.general
        found = run.gradients(samples, loss=with_bonus)
    # A key's bias has no gradient but rounding.
    found = [[each for each in found[0] if "k_proj.bias" not in each.spec.name]]
    ranks.assert_shards_match(
        found, {n: p.grad for n, p in model.named_parameters() if "k_proj.bias" not in n}
    )
