"""The sampler against stock transformers, through its public handle."""

import random
from collections import Counter

import pytest
import torch
import transformers

from syncline.errors import InputError
from syncline.rollout.scheduler import MAX_PASS_TOKENS
from syncline.sampling import Request, Sampling, noise_key
from tests import ranks, stock, tiny


def tokens(count, seed=0):
    return random.Random(seed).choices(range(3, tiny.VOCAB_SIZE), k=count)


def requests_for(prompts, size, length):
    return [
        Request(prompt, length, noise_key(row, i)) for row, prompt in enumerate(prompts) for i in range(size)
    ]


PROMPTS = [[7], tokens(8), tokens(9), tokens(16) + tokens(7, 1), tokens(16) + tokens(21, 2)]
REQUESTS = requests_for(PROMPTS, 4, 20)


def generate(folder, requests, sampling, overrides=""):
    with ranks.start(folder, overrides) as run:
        return run.generate(requests, sampling)


def ids(completions):
    return [completion.token_ids.tolist() for completion in completions]


@torch.no_grad()
def assert_stock_logprobs(folder, requests, completions, temperature=1.0):
    model = stock.load(folder)
    for request, found in zip(requests, completions, strict=True):
        rows = stock.distributions(model, request.prompt_ids, found.token_ids.tolist(), temperature)
        assert found.logprobs == pytest.approx(
            rows[range(len(rows)), found.token_ids.tolist()].tolist(), abs=1e-4
        )
        assert found.entropies == pytest.approx((-rows.exp() * rows).sum(1).tolist(), abs=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_log_probs_and_greedy_outputs(tiny_model, family):
    folder = tiny_model(family)
    assert_stock_logprobs(folder, REQUESTS, generate(folder, REQUESTS, Sampling(0.7)), 0.7)
    model = stock.load(folder)
    for prompt, found in zip(
        PROMPTS, generate(folder, requests_for(PROMPTS, 1, 20), Sampling(0)), strict=True
    ):
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=20)
        assert found.token_ids.tolist() == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_prompts_longer_than_a_pass(tiny_model, family):
    long = tokens(MAX_PASS_TOKENS + 77)
    requests = requests_for([[5, 6], long, [*long[:-30], 9]], 1, 3)
    with stock.counted_tokens() as passes:
        completions = generate(tiny_model(family), requests, Sampling())
    assert max(passes) == MAX_PASS_TOKENS
    assert_stock_logprobs(tiny_model(family), requests, completions)


@pytest.mark.parametrize("overrides", ["", "rollout.tp=3"])
def test_samples_follow_the_distribution_that_transformers_warpers_leave(tiny_model, overrides):
    folder, count = tiny_model("llama", vocab_size=700), 1500  # blocks of 256 that straddle the ranks' slices
    with torch.no_grad():
        unwarped = stock.distributions(stock.load(folder), PROMPTS[2], [0], 0.8)
    with ranks.start(folder, overrides) as run:
        for top_k, top_p in [(0, 1.0), (1, 1.0), (5, 1.0), (0, 0.2), (30, 0.5), (0, 0.9), (5000, 1.0)]:
            scores = transformers.TopKLogitsWarper(top_k)(None, unwarped) if top_k else unwarped
            expected = count * transformers.TopPLogitsWarper(top_p)(None, scores)[0].softmax(0)
            drawn = run.generate(requests_for(PROMPTS[2:3], count, 1), Sampling(0.8, top_k, top_p))
            picks = torch.tensor(ids(drawn))[:, 0]
            found = picks.bincount(minlength=700)
            assert not found[expected == 0].any()
            assert found[expected > 20].all()
            common = expected > 5
            chi_square, bins = ((found - expected)[common] ** 2 / expected[common]).sum(), common.sum()
            assert chi_square < bins + 4 * (2 * bins) ** 0.5
            assert [c.logprobs[0] for c in drawn] == pytest.approx(unwarped[0, picks].tolist(), abs=1e-4)


def test_every_end_token_ends_a_completion_and_is_kept(tiny_model):
    completions = generate(tiny_model(), requests_for(PROMPTS, 20, 10), Sampling())
    for completion in completions:
        *body, last = completion.token_ids
        assert not set(body) & set(tiny.END_TOKENS)
        assert completion.finish_reason == ("stop" if last in tiny.END_TOKENS else "length")
        assert completion.finish_reason == "stop" or len(body) == 9
    assert len(Counter(c.token_ids[-1] for c in completions if c.finish_reason == "stop")) > 5
    assert any(completion.finish_reason == "length" for completion in completions)


def test_a_stop_string_ends_a_completion_at_the_token_that_completes_it(tiny_model):
    decode = transformers.AutoTokenizer.from_pretrained(tiny_model()).decode
    free = ids(generate(tiny_model(), REQUESTS, Sampling()))
    pairs = (decode(each[i : i + 2]) for each in free for i in range(1, len(each) - 3))
    stop = (next(text for text in pairs if text.isascii() and len(text) == 2), "e")
    stopped = generate(tiny_model(), REQUESTS, Sampling(stop=stop), "rollout.stop=e")
    assert ids(stopped) != free
    for whole, found in zip(free, stopped, strict=True):
        ends = [n for n in range(1, len(whole) + 1) if any(text in decode(whole[:n]) for text in stop)]
        assert found.token_ids.tolist() == whole[: min(ends, default=len(whole))]
        assert not ends or found.finish_reason == "stop"


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_small_cache_pre_empts_and_gives_the_same_samples(tiny_model, family):
    requests = requests_for(PROMPTS[-1:], 8, 20)
    with stock.counted_tokens() as roomy:
        expected = generate(tiny_model(family), requests, Sampling())
    with stock.counted_tokens() as cramped:
        found = generate(tiny_model(family), requests, Sampling(), "rollout.kv_cache_mb=0.04")
    assert sum(cramped) > sum(roomy)
    assert ids(found) == ids(expected)
    assert_stock_logprobs(tiny_model(family), requests, found)


def test_a_cache_too_small_for_one_sample_is_refused_with_a_size_that_works(tiny_model):
    with pytest.raises(InputError, match=r"rollout.kv_cache_mb=0.01 .* Set it to 0.04 or more"):
        generate(tiny_model(), REQUESTS, Sampling(), "rollout.kv_cache_mb=0.01")


def test_prefixes_are_filled_once_and_finished_samples_leave_at_once(tiny_model):
    with stock.counted_tokens() as passes:
        completions = generate(tiny_model(), requests_for(PROMPTS[-2:], 8, 20), Sampling())
    assert passes[0] == 16 + 7 + 21
    going_on = [
        {(i // 8, *each[:n]) for i, each in enumerate(ids(completions)) if len(each) > n}
        for n in range(1, 20)
    ]
    assert passes[1:] == [len(distinct) for distinct in going_on if distinct]
