"""What the built-in sampler reports, against stock transformers."""

import pickle

import numpy as np
import pytest
import torch

from syncline.models.layers.kept import as_bitmaps, without_cut
from syncline.parallel.mesh import Axis
from syncline.replay import kept_set, kept_sets
from syncline.rollout import engine
from syncline.sampling import Request, Sampling, generate, noise_key
from tests import ranks, stock, tiny
from tests.matrix import case
from tests.models.families import TINY
from tests.replay import by_hand

pytestmark = pytest.mark.usefixtures("reused_ranks")
SYSTEM = list(range(10, 47))
PROMPTS = [[*SYSTEM, 3], [*SYSTEM, 4, 5], [7]]
CUTS = [{"top_k": 2}, {"top_p": 0.8, "temperature": 0.7}, {}]


def as_mask(sets, size=tiny.VOCAB_SIZE):
    return without_cut(torch.zeros(len(sets), size), sets, range(size)) == 0


@pytest.mark.parametrize("share", [0.0001, 0.01, 0.04, 0.9])
def test_a_set_takes_four_bytes_a_token_or_a_bit_for_each_of_the_vocabulary(share):
    size = 50_257
    is_kept = torch.rand((3, size), generator=torch.Generator().manual_seed(0)) < share
    is_kept[:, -1] = True
    parts = [range(12_345), range(12_345, size)]  # as tp ranks would add them up
    bitmaps = sum(as_bitmaps(is_kept[:, part.start : part.stop], part, size, Axis()) for part in parts)
    for sets in (kept_sets(bitmaps.numpy()), [kept_set(row.nonzero()[:, 0].tolist()) for row in is_kept]):
        for each, count in zip(sets, is_kept.sum(1).tolist(), strict=True):
            assert len(each) <= min(4 * count, size // 8 + 5)
        found = [without_cut(torch.zeros(3, len(part)), sets, part) == 0 for part in parts]
        assert torch.equal(torch.cat(found, 1), is_kept)


def requests(run):
    return [
        Request(prompt, 11, noise_key(len(prompt), i), run.inputs.for_training(Sampling(**CUTS[i % 3])))
        for prompt in PROMPTS
        for i in range(6)
    ]


def assert_reported(model, request, completion, span=slice(None)):
    """`span` is of the completion's tokens."""
    ids, sampling = (request.prompt_ids, completion.token_ids.tolist()), request.sampling
    kept, experts = by_hand.choices(model, *ids, sampling.temperature, sampling.top_k, sampling.top_p)
    assert len(completion.replay.kept) == len(kept) * sampling.cuts
    assert not sampling.cuts or torch.equal(as_mask(completion.replay.kept)[span], kept[span])
    logprobs, entropies, _ = by_hand.scored(model, *ids, kept, None, sampling.temperature)
    assert completion.logprobs[span] == pytest.approx(logprobs[span].tolist(), abs=1e-4)
    assert completion.entropies[span] == pytest.approx(entropies[span].tolist(), abs=1e-4)
    agree = by_hand.same_sets(np.concatenate(completion.replay.experts), torch.stack(experts, 1))
    assert agree[len(ids[0]) - 1 :][span].all() and (span.start or agree[: len(ids[0])].all())


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", "rollout.kv_cache_mb=0.06"),  # so that some are pre-empted
        ("qwen3_moe", "ahead"),
        ("qwen3_moe", "rollout.pp=2"),
        case("qwen3_moe", "rollout.tp=2", always=False),
        case("qwen3_5_moe_text", "", always=False),
        case("deepseek_v3", "", always=False),
    ],
)
def test_the_kept_tokens_and_the_experts(tiny_model, monkeypatch, family, overrides):
    if overrides == "ahead":  # as a GPU does
        monkeypatch.setattr(engine, "_RUNS_AHEAD_ON", ("cpu",))
        monkeypatch.setattr("syncline.models.decoder.Decoder.waits_for_host", lambda _: False)
    folder = tiny_model(family, **TINY[family])
    with ranks.start(folder, overrides.replace("ahead", "")) as run:
        completions, model = generate(run, asked := requests(run)), stock.load(folder)
    for pair in zip(asked, completions, strict=True):
        assert_reported(model, *pair)
    prompts = {id(pickle.loads(pickle.dumps(each)).replay.experts[0]) for each in completions}
    assert len(prompts) == len(PROMPTS)


def test_each_token_of_a_partial_rollout_keeps_the_choices_of_its_version(tiny_model):
    folder = tiny_model("qwen3_moe", **TINY["qwen3_moe"])
    with ranks.start(folder, "optimizer.name=sgd optimizer.max_grad_norm=null") as run:
        run.submit(asked := dict(enumerate(requests(run)[::2])))
        finished = run.poll(asked, 4)
        run.step(examples := stock.ragged_examples(1), 0.02)
        run.sync(1)
        while len(finished) < len(asked):
            finished |= run.poll(asked.keys() - finished.keys(), 16)
    old, new = stock.load(folder), stock.load(folder)
    stock.policy_loss(new, examples).backward()
    torch.optim.SGD(new.parameters(), 0.02).step()
    assert any(len(each.version_range) == 2 for each in finished.values())
    for key, completion in finished.items():
        count = int((completion.versions == 0).sum())
        assert_reported(old, asked[key], completion, slice(count))
        assert_reported(new, asked[key], completion, slice(count, None))


def test_nothing_is_reported_where_neither_applies(tiny_model):
    with ranks.start(tiny_model(num_hidden_layers=2)) as run:
        assert run.trainers.call(lambda worker: worker.engine._experts) == [None]
        for settings in ({}, {"temperature": 0, "top_k": 2}):
            assert run.sample(["Go"], max_tokens=3, **settings)[0][0].replay is None
