"""Submit, poll and cancel on the built-in sampler, with settings that differ from request to request."""

import random
import signal

import pytest

from syncline import sampling, stopping
from syncline.errors import InputError, Stopped
from syncline.sampling import Request, Sampling, generate, noise_key
from tests import ranks, stock, tiny

SETTINGS = [
    Sampling(),
    Sampling(0),
    Sampling(0.6, top_k=5),
    Sampling(1.3, top_p=0.7),
    Sampling(stop=("never", "\ufffd")),
]
PROMPTS = [list(range(20, 31)), [7]]
# Neighbours have the same prompt and the same noise, so only their settings set them apart.
MIXED = [Request(prompt, 10, noise_key(*prompt), each) for prompt in PROMPTS for each in SETTINGS]
LONG = Request(PROMPTS[0], 10, 1, Sampling(0))
SMALL_CACHE = {"": "rollout.kv_cache_mb=0.04", "rollout.tp=2 rollout.pp=2": "rollout.kv_cache_mb=0.02"}


@pytest.fixture(scope="module", params=SMALL_CACHE)
def run(request, tiny_model):
    with ranks.start(tiny_model(), f"{request.param} {SMALL_CACHE[request.param]}") as run:
        yield run


@pytest.fixture
def stepped(run, monkeypatch):
    """Its ranks make just the passes that a poll asks for."""
    monkeypatch.setattr(run.workers.sampler, "stepped", True)
    return run


@pytest.fixture
def alone(tiny_model):
    with ranks.start(tiny_model()) as run:
        yield run


def is_empty(worker):
    return not (worker.engine._cache or worker.engine._samples or worker.engine._held)


def pages_in_use(worker):
    pool = worker.engine._scheduler.pool
    return pool.capacity - pool.available


def finish(run, request_id):
    while not (finished := run.poll([request_id], 8)):
        pass
    return finished


def assert_same(found, expected):
    assert [(c.token_ids.tolist(), c.finish_reason) for c in found] == [
        (c.token_ids.tolist(), c.finish_reason) for c in expected
    ]
    for one, other in zip(found, expected, strict=True):
        assert one.logprobs == pytest.approx(other.logprobs, abs=1e-4)
        assert one.entropies == pytest.approx(other.entropies, abs=1e-4)


def test_requests_with_different_settings_give_what_each_gives_alone(run, alone):
    expected = [generate(alone, [request])[0] for request in MIXED]
    assert len({tuple(each.token_ids) for each in expected[: len(SETTINGS)]}) == len(SETTINGS)
    assert_same(generate(run, MIXED), expected)


def assert_order_and_company_change_nothing(run, alone):
    prompts = [random.Random(0).choices(range(3, tiny.VOCAB_SIZE), k=length) for length in (9, 23)]
    requests = [Request(each, 10, noise_key(row, i)) for row, each in enumerate(prompts) for i in range(8)]
    expected = generate(alone, requests)
    assert len({tuple(each.token_ids) for each in expected[:8]}) == 8
    order = random.Random(0).sample(range(16), 16)
    for chosen in (order, order[:1], []):
        assert_same(generate(run, [requests[i] for i in chosen]), [expected[i] for i in chosen])


def test_order_company_and_layout_do_not_change_a_sample(run, alone):
    assert_order_and_company_change_nothing(run, alone)


def test_replicas_change_no_sample_and_one_that_refuses_loses_nothing_of_the_others(tiny_model, alone):
    with ranks.start(tiny_model(), "rollout.dp=3 rollout.kv_cache_mb=0.04") as run:
        assert_order_and_company_change_nothing(run, alone)
        run.workers.sampler.stepped = True
        run.submit({"fits": LONG, "too long": Request([7], 400, 0)})
        with pytest.raises(InputError, match="may need 401"):
            run.poll(["fits", "too long"], 10)
        run.cancel(["too long"])
        assert_same(run.poll(["fits"], 0).values(), generate(alone, [LONG]))
        assert all(run.trainers.call(is_empty))


def test_different_settings_share_their_passes_and_their_prompt(alone):
    with stock.counted_tokens() as passes:
        completions = generate(alone, MIXED)
    assert passes[0] == sum(map(len, PROMPTS))
    assert len(passes) == max(len(each.token_ids) for each in completions)


def test_a_request_stands_still_while_another_caller_samples(stepped):
    run = stepped
    expected = generate(run, [LONG, MIXED[0]])
    run.submit({"sent": LONG, "unsent": LONG})
    assert run.poll(["sent"], 3) == {}
    assert_same(generate(run, [MIXED[0], LONG]), expected[::-1])
    assert run.poll(["sent"], len(expected[0].token_ids) - 4) == {}
    assert_same([run.poll(["sent"], 1)["sent"], finish(run, "unsent")["unsent"]], expected[:1] * 2)
    assert all(run.trainers.call(is_empty))


def test_cancelling_frees_pages_and_the_id_and_leaves_the_others_alone(stepped):
    run = stepped
    expected = generate(run, [LONG, MIXED[5]])
    run.submit({"kept": LONG, "twin": LONG, "other": Request([9] * 3, 20, 0, Sampling(0))})
    run.poll(["kept", "twin", "other"], 2)
    before = run.trainers.call(pages_in_use)
    run.cancel(["twin", "other", "unknown"])
    run.submit({"other": MIXED[5]})
    run.poll(["kept"], 0)
    assert run.trainers.call(pages_in_use) == [pages - 1 for pages in before]
    assert_same([finish(run, name)[name] for name in ("kept", "other")], expected)
    assert all(run.trainers.call(is_empty))


def test_a_request_that_can_never_fit_is_refused_and_the_ranks_live_on(run):
    with pytest.raises(InputError, match=r"rollout.kv_cache_mb=0.0\d holds \d+ tokens, .* may need 411"):
        generate(run, [LONG, Request(PROMPTS[0], 400, 0)])
    assert all(run.trainers.call(is_empty))
    assert generate(run, [LONG])[0].token_ids.size


def test_a_stop_ends_a_blocking_call_and_cancels_what_is_left(alone, monkeypatch):
    monkeypatch.setattr(stopping, "_signal", signal.SIGTERM)
    monkeypatch.setattr(stopping, "PATIENCE_S", 0)
    monkeypatch.setattr(sampling, "_PASSES", 1)
    with pytest.raises(Stopped):
        generate(alone, [LONG])
    assert all(alone.trainers.call(is_empty))
