"""A GPU's way of queuing several passes before it reads their tokens, tried on a CPU."""

import pytest

from syncline.rollout import engine
from syncline.rollout.passes import KernelPasses
from syncline.sampling import Request, Sampling, generate, noise_key
from tests import ranks
from tests.rollout.test_engine import PROMPTS, assert_stock_logprobs
from tests.rollout.test_requests import SETTINGS, assert_same, is_empty, pages_in_use
from tests.rollout.test_sessions import KEYS, converse

STOPS = Sampling(stop=("e", "a", " "))
GROUPS = [
    Request(prompt, 9 + 3 * index, noise_key(row, index), sampling)
    for row, prompt in enumerate(PROMPTS)
    for index, sampling in enumerate([Sampling(0), *SETTINGS, STOPS])
]


def sample_all(folder, overrides):
    with ranks.start(folder, overrides) as run:
        if not isinstance(run.trainers.call(lambda worker: worker.engine._passes)[0], KernelPasses):
            pytest.skip("needs the C kernels")
        groups = generate(run, GROUPS)
        requests, turns, _ = converse(run, 4)
        run.cancel(KEYS)
        assert run.trainers.call(is_empty) == [True] and run.trainers.call(pages_in_use) == [0]
    assert_stock_logprobs(folder, requests, turns)
    return groups + turns


@pytest.mark.parametrize(
    ("family", "overrides"), [("llama", ""), ("mistral", ""), ("llama", "rollout.kv_cache_mb=0.15")]
)
def test_the_samples_are_those_of_one_pass_at_a_time(tiny_model, monkeypatch, family, overrides):
    expected, again, repeats = sample_all(tiny_model(family), ""), KernelPasses.again, []
    monkeypatch.setattr(engine, "_RUNS_AHEAD_ON", ("cpu",))
    monkeypatch.setattr(KernelPasses, "again", lambda *arguments: repeats.append(1) or again(*arguments))
    assert_same(sample_all(tiny_model(family), overrides), expected)
    assert len(repeats) > 10


def test_polls_make_the_passes_of_a_replica_that_decodes_on_its_own(tiny_model, monkeypatch):
    """A pass's rows decide its rounding, and `disaggregated` must give `colocated`'s samples."""

    def batches(worker, passes):
        sampler, sizes = worker.engine, []
        requests = {key: Request(PROMPTS[0], 20 + 7 * key, noise_key(key)) for key in range(8)}
        sampler._sample = lambda rows, draws: sizes.append(len(rows)) or sample(sampler, rows, draws)
        sampler.poll(requests, set(), set(), 0)
        while passes and sampler.unfinished:
            sampler.poll({}, set(), set(), passes)
        list(sampler.decode(lambda: False))
        return sizes

    sample = engine.Engine._sample
    monkeypatch.setattr(engine, "_RUNS_AHEAD_ON", ("cpu",))
    with ranks.start(tiny_model()) as run:
        assert (
            run.trainers.call(batches, 0) == run.trainers.call(batches, 16) == run.trainers.call(batches, 32)
        )
