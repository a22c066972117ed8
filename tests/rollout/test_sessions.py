"""Sessions on the built-in sampler: what is kept between turns saves work, and changes no result."""

from collections import Counter
from dataclasses import replace

import pytest

from syncline import Sample
from syncline.sampling import Request, Router, Sampling, generate, noise_key
from tests import ranks, stock
from tests.models.families import TINY
from tests.rollout.test_engine import assert_stock_logprobs, tokens
from tests.rollout.test_requests import assert_same, is_empty

FAMILIES = ["llama", "qwen3_5_text", "lfm2", "mistral"]
KEYS = [f"session {index}" for index in range(4)]


def converse(run, turns, keys=KEYS, rewrite=lambda talk: talk):
    """Every turn's request and completion, and the tokens of the conversations as they end."""
    talks, requests, completions = {key: tokens(21) for key in keys}, [], []
    for turn in range(turns):
        asked = [Request(talks[key], 6, noise_key(key, turn), session=key) for key in keys]
        requests += asked
        completions += generate(run, asked)
        for key, answer in zip(keys, completions[-len(keys) :], strict=True):
            talks[key] = rewrite(talks[key] + answer.token_ids.tolist()) + tokens(turn % 7, turn)
    return requests, completions, sum(map(len, talks.values()))


def without_sessions(run, requests):
    return generate(run, [replace(each, session=None) for each in requests])


@pytest.mark.parametrize("family", FAMILIES)
def test_each_token_is_computed_once_and_results_are_those_of_no_session(tiny_model, family):
    folder = tiny_model(family, **TINY.get(family, {}))
    with ranks.start(folder) as run:
        with stock.counted_tokens() as passes:
            requests, completions, own = converse(run, 6)
        assert sum(passes) <= own
        assert not any(run.trainers.call(is_empty))
        run.cancel(KEYS)
        assert all(run.trainers.call(is_empty))
        assert_same(completions, without_sessions(run, requests))
    assert_stock_logprobs(folder, requests[-4:], completions[-4:])


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_a_turn_may_rewrite_the_end_of_what_was_kept(tiny_model, family):
    with ranks.start(tiny_model(family, **TINY.get(family, {}))) as run:
        with stock.counted_tokens() as passes:
            requests, completions, _ = converse(run, 4, KEYS[:1], lambda talk: [*talk[:-3], *tokens(20, 5)])
        assert_same(completions, without_sessions(run, requests))
    assert family != "llama" or sum(passes) < 0.7 * sum(len(each.prompt_ids) for each in requests)


@pytest.mark.parametrize(
    "overrides", ["rollout.kv_cache_mb=0.08", "rollout.dp=2 rollout.pp=2 rollout.kv_cache_mb=0.05"]
)
def test_evictions_and_layouts_change_nothing(tiny_model, overrides):
    with ranks.start(tiny_model(), overrides) as run:
        requests, completions, _ = converse(run, 4)
        run.cancel(KEYS)
        assert all(run.trainers.call(is_empty))
    assert_stock_logprobs(tiny_model(), requests, completions)


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_nothing_that_was_kept_outlives_a_sync(tiny_model, family):
    with ranks.start(tiny_model(family, **TINY.get(family, {}))) as run:
        requests, completions, _ = converse(run, 2)
        following = [
            replace(each, prompt_ids=each.prompt_ids + answer.token_ids.tolist(), sampling=Sampling(0))
            for each, answer in zip(requests[-4:], completions[-4:], strict=True)
        ]
        before = without_sessions(run, following)
        run.step([Sample(prompt_ids=tokens(5), completion_ids=tokens(30), advantage=1.0)], 0.05)
        run.sync(1)
        found = generate(run, following)
        run.cancel(KEYS)
        assert_same(found, without_sessions(run, following))
    assert all(abs(a.logprobs[0] - b.logprobs[0]) > 1e-3 for a, b in zip(found, before, strict=True))


def test_a_session_that_ends_during_a_turn_keeps_nothing(tiny_model):
    with ranks.start(tiny_model()) as run:
        run.submit({"turn": Request(tokens(9), 4, 0, Sampling(0), "session")})
        assert run.poll(["turn"], 1) == {}
        run.cancel(["session"])
        assert run.poll(["turn"], 4)
        assert all(run.trainers.call(is_empty))


def test_sessions_stay_with_their_replicas_and_newcomers_even_them_out():
    def route(keys):
        return router.route({("turn", key): Request([1], 1, 0, session=key) for key in keys})

    router = Router(3)
    assert route(range(8)) == [0, 0, 0, 1, 1, 1, 2, 2]
    router.finish([("turn", key) for key in range(8)])
    assert route([7, 3, 0]) == [2, 1, 0]
    router.cancel([3, 4, 5])
    assert [route([key]) for key in range(8, 12)] == [[1], [1], [1], [2]]
    assert Counter(router.sessions.values()) == {0: 3, 1: 3, 2: 3}
    assert router.route(dict.fromkeys("ab", Request([1], 1, 0))) == [0, 1]
    router.finish("a")
    assert router.route(dict.fromkeys("cd", Request([1], 1, 0))) == [0, 2]
