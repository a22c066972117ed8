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
