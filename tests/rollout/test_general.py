"""The sampler of the general path, against whole passes of stock transformers."""

import pytest
import torch

from syncline.errors import InputError
from syncline.models.general.decoding import CACHED_WAYS, UNCACHED
from syncline.rollout import general
from syncline.sampling import Request, Sampling, generate
from tests import ranks, stock
from tests.models import every_type

PROMPTS = [list(range(20, 51)), [7], [9, 0, 9, 4], [5, 6, 7, 8]]
REQUESTS = [Request(prompt, 9, key, Sampling(0.8)) for prompt in PROMPTS for key in range(3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return every_type.save_model(tmp_path_factory.mktemp("gpt2"), "gpt2")


@torch.no_grad()
def assert_stock(model, requests, completions, start=0):
    for request, completion in zip(requests, completions, strict=True):
        wanted = stock.logprobs(model, request.prompt_ids, completion.token_ids, 0.8)
        assert completion.logprobs[start:] == pytest.approx(wanted[start:].tolist(), abs=1e-4)


def tokens(completions):
    return [each.token_ids.tolist() for each in completions]


def engine(run):
    return run.trainers.call(lambda worker: worker.engine)[0]


def watched_calls(run):
    """The shape of the token ids of each later call of the model."""
    generate(run, REQUESTS[:1])  # the probe's come first
    shapes = []
    engine(run).decoder.model.register_forward_pre_hook(
        lambda _, __, arguments: shapes.append(tuple(arguments["input_ids"].shape)), with_kwargs=True
    )
    return shapes


@pytest.mark.parametrize(
    ("model_type", "way", "warning"),
    [
        ("gpt2", CACHED_WAYS[0], ""),
        ("mamba", CACHED_WAYS[1], ""),
        ("bart", CACHED_WAYS[2], "only prompts of one length"),
        ("rwkv", CACHED_WAYS[4], "one at a time"),
        ("recurrent_gemma", UNCACHED, "every sequence again"),
    ],
)
def test_each_way_gives_what_a_sample_gets_alone(tmp_path, caplog, model_type, way, warning):
    folder = every_type.save_model(tmp_path, model_type)
    with ranks.start(folder) as run:
        together = generate(run, REQUESTS)
        assert tokens(together[::4]) == tokens(generate(run, [each])[0] for each in REQUESTS[::4])
        assert engine(run)._plan.way == way
    said = [each.getMessage() for each in caplog.records if each.name == general.__name__]
    assert [warning in line for line in said] == [True] * bool(warning)
    assert_stock(stock.load(folder), REQUESTS, together)


def test_a_prompt_is_filled_once_and_a_finished_sample_leaves(folder):
    with ranks.start(folder) as run:
        shapes = watched_calls(run)
        completions = generate(run, REQUESTS)
    assert shapes[0] == (len(PROMPTS), len(PROMPTS[0]))
    pairs = [
        (*request.prompt_ids, None, *ids) for request, ids in zip(REQUESTS, tokens(completions), strict=True)
    ]
    prefixes = {pair[:stop] for pair in pairs for stop in range(pair.index(None) + 2, len(pair))}
    assert sum(rows * width for rows, width in shapes[1:]) == len(prefixes)


def test_late_paused_and_cancelled_requests_change_no_other(folder):
    with ranks.start(folder) as run:
        expected, finished = generate(run, REQUESTS), {}
        for index, request in enumerate(REQUESTS):
            run.submit({index: request, ("gone", index): request})
            waiting = [i for i in range(index + 1) if i not in finished and (i + index) % 5]
            finished |= run.poll([*waiting, ("gone", index)], 1)
            run.cancel([("gone", index)])
        while left := [index for index in range(len(REQUESTS)) if index not in finished]:
            finished |= run.poll(left, 4)
        assert not (engine(run)._batches or engine(run)._samples or engine(run)._waiting)
    assert tokens(finished[index] for index in range(len(REQUESTS))) == tokens(expected)


def test_after_a_sync_the_cache_is_filled_again(folder):
    examples, model = stock.ragged_examples(groups=1), stock.load(folder)
    stock.policy_loss(model, examples).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    with ranks.start(folder, "optimizer.name=sgd optimizer.max_grad_norm=null") as run:
        run.submit(dict(enumerate(REQUESTS)))
        early = run.poll(range(len(REQUESTS)), 3)
        run.step(examples, 0.1)
        run.sync(1)
        late = run.poll([index for index in range(len(REQUESTS)) if index not in early], 9)
    assert late
    assert all(each.versions[2:4].tolist() == [0, 1] for each in late.values())
    assert_stock(model, [REQUESTS[index] for index in late], late.values(), start=3)


def test_the_cache_stays_within_its_limit(folder):
    token_bytes = 2 * 4 * 32 * 4  # keys and values, layers, width, float32
    with ranks.start(folder, "rollout.kv_cache_mb=0.1") as run:
        run.submit(dict(enumerate(REQUESTS)))
        finished, sizes = {}, []
        while left := [index for index in range(len(REQUESTS)) if index not in finished]:
            finished |= run.poll(left, 1)
            sizes.append(sum(batch.decoding.cache_bytes() for batch in engine(run)._batches))
        assert 31 * token_bytes <= max(sizes) <= 0.1 * 2**20
        assert_stock(stock.load(folder), [REQUESTS[index] for index in finished], finished.values())
        with pytest.raises(InputError, match="holds 102 tokens.*may need 131. Set it to 0.13"):
            generate(run, [Request(PROMPTS[0], 100, 0)])


def test_padding_never_takes_a_cache_past_the_context(tmp_path):
    folder = every_type.save_model(tmp_path, "gpt_neo", max_position_embeddings=40)
    requests = [
        Request(PROMPTS[0], 2, 0, Sampling(0.8)),
        *(Request([7], 30, key, Sampling(0.8)) for key in range(4)),
    ]
    with ranks.start(folder) as run:
        completions = generate(run, requests)
    assert max(map(len, tokens(completions))) > 10
    assert_stock(stock.load(folder), requests, completions)
