"""Replicas in other processes decode on their own: between polls, and with no regard for each other."""

import time

import pytest

from syncline.errors import InputError, RunError
from syncline.rollout.engine import Engine
from syncline.sampling import Request, Sampling, generate, noise_key
from tests import ranks
from tests.rollout.test_engine import assert_stock_logprobs, tokens
from tests.rollout.test_requests import assert_same, finish, is_empty

SHORT, OTHER = Request(tokens(9), 6, 1), Request(tokens(5, 1), 6, 2)
ENDLESS = Request(tokens(7), 10**6, 3)


def never_end(worker):
    worker.engine.end_token_ids = frozenset()


def before_each_pass(worker, action):
    def run_passes(*arguments):
        action(worker)
        return Engine._run_passes(worker.engine, *arguments)

    worker.engine._run_passes = run_passes


def progress(worker):
    return sum(len(each.token_ids) for each in worker.engine._samples.values())


@pytest.fixture(scope="module")
def started(tiny_model):
    with ranks.start(tiny_model(), "rollout.dp=2 rollout.tp=2 rollout.kv_cache_mb=1000") as run:
        run.trainers.call(never_end)
        yield run


@pytest.fixture
def run(started):
    yield started
    started.trainers.call(before_each_pass, lambda worker: None)
    assert all(started.trainers.call(is_empty))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_replica_finishes_with_no_poll_while_another_is_held_up(run, tiny_model, tmp_path):
    def hold_up(worker):
        if worker.rank.index < 2:
            wait_until((tmp_path / "go").exists)
        elif progress(worker) == SHORT.max_new_tokens - 1:
            (tmp_path / "last pass").touch()

    run.trainers.call(before_each_pass, hold_up)
    run.submit({"held up": OTHER, "free": SHORT})
    finished = run.poll(["held up", "free"], 0)
    wait_until((tmp_path / "last pass").exists)
    run.submit({"later": OTHER})  # goes to either, and the poll that sends it waits for neither
    while "free" not in finished:
        finished |= run.poll(["held up", "free", "later"], 1)
    assert "held up" not in finished
    (tmp_path / "go").touch()
    while len(finished) < 3:
        finished |= run.poll(["held up", "free", "later"], 1)
    found = [finished[each] for each in ("free", "held up", "later")]
    assert_stock_logprobs(tiny_model(), [SHORT, OTHER, OTHER], found)


def test_a_call_stops_all_ranks_of_a_replica_at_one_token_until_the_next_poll(run):
    run.submit({0: ENDLESS, 1: ENDLESS})
    seen = [0]
    while min(seen) < 5:
        assert run.poll([0, 1], 0) == {}
        time.sleep(0.2)  # long enough for a busy machine to start a pass
        seen = run.trainers.call(progress)
        assert seen[0] == seen[1] and seen[2] == seen[3]
        assert run.trainers.call(progress) == seen
    run.poll([0, 1], 0)
    run.cancel([0, 1])


def test_interruptions_change_no_bit(run):
    requests = {key: Request(tokens(3 + key), 3 + 2 * key, noise_key(key)) for key in range(8)}
    expected, finished = generate(run, list(requests.values())), {}
    run.submit(requests)
    while len(finished) < len(requests):
        finished |= run.poll(requests, 1)
        time.sleep(0.05)  # or on a busy machine, each call would come before a pass can start
        run.trainers.call(progress)
    assert [finished[key].logprobs.tolist() for key in requests] == [c.logprobs.tolist() for c in expected]


def test_an_answer_that_crosses_a_cancel_is_not_taken_for_that_of_the_ids_next_request(run):
    expected = generate(run, [OTHER])
    run.submit({"id": SHORT})
    if not run.poll(["id"], 0):
        wait_until(lambda: not run.trainers._updates.empty())
    run.cancel(["id"])
    run.submit({"id": OTHER})
    assert_same(finish(run, "id").values(), expected)


def test_a_refusal_is_raised_until_its_request_is_cancelled(run):
    run.submit({"too long": Request([7], 10**9, 0)})
    for _ in range(2):
        with pytest.raises(InputError, match="may need 1000000001"):
            finish(run, "too long")
    run.cancel(["too long"])
    assert generate(run, [SHORT])


def test_an_error_between_polls_is_raised_by_the_next(tiny_model):
    with ranks.start(tiny_model(), "rollout.dp=2") as run:
        run.trainers.call(before_each_pass, lambda worker: 1 / (1 - worker.rank.index))
        with pytest.raises(RunError, match="rank 1 failed with ZeroDivisionError"):
            generate(run, [Request([7], 5, 0, Sampling(0))] * 2)
        assert run.trainers.closed
