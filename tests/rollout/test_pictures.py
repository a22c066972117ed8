"""The built-in samplers with pictures, against whole passes of stock transformers."""

import pickle
from dataclasses import replace
from functools import cache

import pytest
import torch

from syncline.models import tower
from syncline.models.general import probe
from syncline.models.general.decoding import CACHED_WAYS
from syncline.models.vision import placeholder_ids
from syncline.rollout import cache as kv_cache
from syncline.rollout import engine, passes, scheduler
from syncline.rollout.admission import Room
from syncline.runtime.worker import Worker
from syncline.sampling import Request, Sampling, generate, noise_key
from tests import ranks, stock, vision
from tests.matrix import case
from tests.models import test_other_towers as other_towers
from tests.models.folders import edit_weights
from tests.rollout.test_requests import assert_same, is_empty

pytestmark = pytest.mark.usefixtures("reused_ranks")
LONG = "A start that is long enough to fork at, with "
# Texts, with the seeds of their pictures. Neighbours differ only in those, or only after them.
ROWS = [
    (LONG + "{} What is it?", [1]),
    (LONG + "{} What is it?", [2]),
    (LONG + "{} What is it? Tell me.", [2]),
    ("Look: none.", []),
    ("{}{} or {}", [1, 3, 1]),
]
SIZES = {1: (32, 16), 2: (32, 16), 3: (16, 24)}
load = cache(vision.load)


def request_for(run, folder, text, seeds, key=0, length=5):
    pictures = [vision.picture(seed, SIZES[seed]) for seed in seeds]
    ids = vision.token_ids(folder, text, [each.image() for each in pictures])
    shown = tuple(run.inputs.processor.show(each)[1] for each in pictures)
    return Request(ids, length, noise_key(key), Sampling(0.8), pictures=shown)


def requests_for(run, folder, rows=ROWS, size=2, length=5):
    firsts = [request_for(run, folder, *row, length=length) for row in rows]
    return [replace(each, noise_key=noise_key(key)) for each in firsts for key in range(size)]


@torch.no_grad()
def distributions(folder, request, completion):
    images = [each.picture.image() for each in request.pictures]
    inputs = vision.model_inputs(folder, [*request.prompt_ids, *completion.token_ids], images)
    logits = load(folder)(**inputs, use_cache=False).logits[0, len(request.prompt_ids) - 1 : -1]
    return (logits / (request.sampling.temperature or 1)).log_softmax(-1)


def assert_stock(folder, requests, completions, tolerance=1e-4):
    for request, found in zip(requests, completions, strict=True):
        rows = distributions(folder, request, found)
        wanted = rows[range(len(rows)), found.token_ids.tolist()]
        assert found.logprobs == pytest.approx(wanted.tolist(), abs=tolerance)
        assert found.entropies == pytest.approx((-rows.exp() * rows).sum(1).tolist(), abs=tolerance)


def sampled(folder, overrides="", **sizes):
    with ranks.start(folder, overrides) as run:
        requests = requests_for(run, folder, **sizes)
        return requests, generate(run, requests)


@pytest.fixture
def encoded(monkeypatch):
    """Grows by one whenever a tower in this process encodes a picture."""
    calls, encode = [], tower.Tower.features
    monkeypatch.setattr(tower.Tower, "features", lambda *given: calls.append(1) or encode(*given))
    return calls


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_every_family_samples_with_stock_logprobs(vision_model, family, encoded):
    requests, completions = sampled(folder := vision_model(family))
    assert_stock(folder, requests, completions)
    assert requests[0].prompt_ids == requests[2].prompt_ids and len(encoded) == len(SIZES)
    assert completions[0].logprobs != pytest.approx(completions[2].logprobs, abs=20 * 1e-4)


@pytest.mark.parametrize(
    ("family", "has_kernels"),
    [
        case(family, has_kernels, always=has_kernels == (family in ("gemma3", "qwen3_5")))
        for family in ("qwen3_vl", "qwen3_5", "gemma3", "gemma4")
        for has_kernels in (True, False)
    ],
)
def test_short_passes_cut_a_picture_only_where_it_attends_one_way(
    vision_model, family, has_kernels, encoded, monkeypatch
):
    monkeypatch.setattr(scheduler, "MAX_PASS_TOKENS", 7)
    monkeypatch.setattr(kv_cache, "_PREFILL_TILE_TOKENS", 6)
    monkeypatch.setattr(passes, "_kernel_agrees", lambda *_: has_kernels)
    with stock.counted_tokens() as sizes:
        requests, completions = sampled(folder := vision_model(family), "model.tower=full", size=1)
    assert (max(sizes) > 7 + len(requests)) == family.startswith("gemma")
    assert len(encoded) == len(SIZES)
    assert_stock(folder, requests, completions)


def test_a_group_that_is_split_and_preempted_encodes_its_picture_once(vision_model, encoded, monkeypatch):
    monkeypatch.setattr(Room, "fitting", lambda *_: 3)
    with ranks.start(folder := vision_model("qwen3_vl"), "model.tower=full rollout.kv_cache_mb=0.04") as run:
        requests = requests_for(run, folder, ROWS[:2], size=4, length=24)
        completions = generate(run, requests)
        assert run.trainers.call(lambda worker: worker.engine._scheduler.preemptions)[0]
    assert len(encoded) == 2
    assert_stock(folder, requests, completions)


def test_kept_features_are_bounded(vision_model, encoded, monkeypatch):
    with ranks.start(folder := vision_model(), "model.tower=full") as run:
        one, two = requests_for(run, folder, ROWS[:2], size=1)
        monkeypatch.setattr(tower, "KEPT_FEATURE_BYTES", one.pictures[0].tokens * 48 * 4)
        counts = [generate(run, [each]) and len(encoded) for each in (one, one, two, one)]
    assert counts == [1, 1, 2, 3]


def test_passes_that_run_ahead_keep_each_samples_shift(vision_model, monkeypatch):
    again, repeats, folder = passes.KernelPasses.again, [], vision_model("qwen3_vl")
    monkeypatch.setattr(engine, "_RUNS_AHEAD_ON", ("cpu",))
    monkeypatch.setattr(passes.KernelPasses, "again", lambda *given: repeats.append(1) or again(*given))
    with ranks.start(folder) as run:
        if not isinstance(run.trainers.call(lambda worker: worker.engine._passes)[0], passes.KernelPasses):
            pytest.skip("needs the C kernels")
        requests = requests_for(run, folder, size=1, length=12)
        assert_stock(folder, requests, generate(run, requests))
    assert len(repeats) > 5


def test_a_pass_of_a_pictures_last_token_is_not_repeated(vision_model, monkeypatch):
    monkeypatch.setattr(engine, "_RUNS_AHEAD_ON", ("cpu",))
    with ranks.start(folder := vision_model()) as run:
        whole = request_for(run, folder, "{}", [1])
        request = replace(whole, prompt_ids=whole.prompt_ids[:-1])
        assert request.prompt_ids[-1] == request.pictures[0].token_id
        monkeypatch.setattr(scheduler, "MAX_PASS_TOKENS", len(request.prompt_ids) - 1)
        assert_stock(folder, [request], generate(run, [request]))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", case("gemma3", always=False)])
def test_a_session_keeps_only_what_has_the_same_pictures(vision_model, family):
    with ranks.start(folder := vision_model(family)) as run:
        requests = [replace(request_for(run, folder, *ROWS[0]), session="talk")]
        completions, more = generate(run, requests), request_for(run, folder, "And {}?", [3])
        ids = requests[0].prompt_ids + completions[0].token_ids.tolist() + more.prompt_ids
        for row in ROWS[:2]:
            pictures = request_for(run, folder, *row).pictures + more.pictures
            requests.append(replace(requests[0], prompt_ids=ids, pictures=pictures))
        with stock.counted_tokens() as sizes:
            completions += generate(run, requests[1:2])
        completions += generate(run, requests[2:])
        run.cancel(["talk"])
        assert all(run.trainers.call(is_empty))
    assert sizes[0] == len(more.prompt_ids) + 1
    assert_stock(folder, requests, completions)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        case("qwen3_vl", "rollout.tp=2 rollout.pp=2", always=True),
        *(
            case(family, overrides, always=False)
            for family in ("smolvlm", "qwen3_vl_moe", "qwen3_5", "gemma3", "gemma4")
            for overrides in ("rollout.dp=2 rollout.tp=2 model.tower=full", "rollout.pp=2")
        ),
        case("llava", "rollout.dp=2", always=False),
    ],
)
def test_any_layout_samples_the_same(vision_model, family, overrides):
    assert_same(sampled(vision_model(family), overrides)[1], sampled(vision_model(family))[1])


@pytest.mark.parametrize("ways", [CACHED_WAYS[:1], CACHED_WAYS[2:3], CACHED_WAYS[4:], ()])
def test_each_way_of_the_general_path(vision_model, ways, encoded, monkeypatch):
    monkeypatch.setattr(probe, "CACHED_WAYS", ways)
    with ranks.start(folder := vision_model("llava"), "model.tower=full") as run:
        requests = requests_for(run, folder, length=3)
        completions = generate(run, requests)
        assert run.trainers.call(lambda worker: worker.engine._plan.way) == [(*ways, probe.UNCACHED)[0]]
    assert len(encoded) == len(SIZES)
    assert_stock(folder, requests, completions)


def test_a_picture_goes_to_the_ranks_once_for_its_group(vision_model, monkeypatch):
    sent, poll = [], Worker.poll
    monkeypatch.setattr(Worker, "poll", lambda *given: sent.append(pickle.dumps(given[1])) or poll(*given))
    with ranks.start(folder := vision_model()) as run:
        requests = [request_for(run, folder, *ROWS[0], key) for key in range(4)]  # equal, and not one object
        generate(run, requests)
    assert b"".join(sent).count(requests[0].pictures[0].picture.data) == 1


@pytest.fixture(scope="module")
def fond_of_placeholders(tmp_path_factory):
    """family -> a model in which one placeholder or another often has nearly all of the softmax."""

    @cache
    def make(family):
        folder = vision.save_model(tmp_path_factory.mktemp(family), family, tie_word_embeddings=False)
        ids = placeholder_ids(vision.load(folder).config)

        def edit(tensors):
            head = next(each for name, each in tensors.items() if name.endswith("lm_head.weight"))
            head[ids] = head[ids[0]] * torch.tensor([-8.0, 8.0])[: len(ids), None]

        edit_weights(folder, edit)
        return folder, ids

    return make


@pytest.mark.parametrize(
    ("family", "overrides"), [("qwen3_vl", ""), ("llava", ""), case("qwen3_vl", "rollout.tp=2", always=False)]
)
def test_a_placeholder_is_never_sampled(fond_of_placeholders, family, overrides):
    folder, ids = fond_of_placeholders(family)
    with ranks.start(folder, overrides) as run:
        requests = [
            replace(request, sampling=sampling)
            for request in requests_for(run, folder, ROWS[2:4], size=1, length=8)
            for sampling in (Sampling(0), Sampling(top_k=1), Sampling(), Sampling(0.8, top_p=0.5))
        ]
        completions = generate(run, requests)
    rows = [distributions(folder, *pair) for pair in zip(requests, completions, strict=True)]
    assert (torch.cat(rows)[:, ids].exp().sum(1) > 0.9).sum() > 5
    assert not {token for each in completions for token in each.token_ids.tolist()} & set(ids)
    for index in (0, 1):
        best = rows[index].index_fill(1, torch.tensor(ids), -torch.inf).argmax(1)
        assert completions[index].token_ids.tolist() == best.tolist()
    assert_stock(folder, requests, completions, 2e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", other_towers.OTHERS)
def test_the_other_families_sample_with_stock_logprobs(tmp_path, family):
    if family in other_towers.NEED_TORCHVISION:
        pytest.importorskip("torchvision")
    with ranks.start(folder := other_towers.save_model(tmp_path, family)) as run:
        requests = []
        for seed, size in [(1, (48, 32)), (2, (24, 40))]:
            text, shown = run.inputs.processor.show(vision.picture(seed, size))
            ids = run.tokenizer(f"Look: {text} What?", add_special_tokens=False)["input_ids"]
            requests += [Request(ids, 4, noise_key(key), pictures=(shown,)) for key in range(2)]
        assert_stock(folder, requests, generate(run, requests))


@pytest.mark.exhaustive
def test_layers_that_reuse_keys_see_a_picture_both_ways(vision_model):
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    folder = vision_model("gemma4", num_kv_shared_layers=2, **layers)
    assert_stock(folder, *sampled(folder, "rollout.pp=2", size=1))
