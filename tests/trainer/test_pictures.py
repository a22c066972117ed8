"""With pictures, log-probs and gradients are stock transformers' whole model's, in every family and on any layout."""

import random
from functools import cache

import numpy as np
import pytest
import torch

from syncline.algorithms.offline_losses import LikelihoodLoss
from syncline.errors import RunError
from syncline.models.tower import Tower
from syncline.packed import PackedBatch
from syncline.placeholders import Shown
from syncline.pretrained.names import names_of
from syncline.trainer.partition import partition
from tests import ranks, vision
from tests.matrix import case
from tests.models.folders import edit_weights

pytestmark = pytest.mark.usefixtures("reused_ranks")
# Texts, with the seeds of their pictures. The first two differ only in those.
ROWS = [
    ("Look: {} What is it?", [1]),
    ("Look: {} What is it?", [2]),
    ("Look: none.", []),
    ("{}{} or {}?", [1, 3, 1]),
]
SIZES = {1: (32, 16), 2: (32, 16), 3: (16, 24)}
NAMED = ["idefics3", "smolvlm", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"]


def images_of(seeds):
    return [vision.noise(seed, SIZES[seed]) for seed in seeds]


def sequences(folder, rows=ROWS):
    rng = random.Random(0)
    return [
        (vision.token_ids(folder, text, images_of(seeds)), [rng.randrange(200) for _ in range(length)], seeds)
        for text, seeds in rows
        for length in (3, 7)
    ]


def packed(runtime, sequences):
    def shown(seed):
        return runtime.inputs.processor.show(vision.picture(seed, SIZES[seed]))[1]

    return PackedBatch.of((prompt, ids, None, tuple(map(shown, seeds))) for prompt, ids, seeds in sequences)


@cache
def expected(folder, count=None):
    model = vision.load(folder)
    logprobs = torch.cat(
        [
            vision.logprobs(model, folder, *ids, images_of(seeds))
            for *ids, seeds in sequences(folder, ROWS[:count])
        ]
    )
    (-logprobs.mean()).backward()
    gradients = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in model.named_parameters()}
    return logprobs.detach().numpy(), gradients


def assert_equals_stock(folder, tower, layout, count=None):
    logprobs, gradients = expected(folder, count)
    keys = f"algorithm.name=sft model.tower={tower} " + ranks.trainer_keys(layout).removesuffix(
        "rollout.dp=1"
    )
    with ranks.start(folder, keys, publish=False) as runtime:
        batch, spec = packed(runtime, sequences(folder, ROWS[:count])), runtime.inputs.spec
        np.testing.assert_allclose(runtime.forward(batch), logprobs, atol=1e-4)
        np.testing.assert_allclose(runtime.forward_backward(batch, LikelihoodLoss()), logprobs, atol=1e-4)
        found = runtime.models["policy"].gradients()
    trained = {name: each for name, each in gradients.items() if tower == "full" or not spec.in_tower(name)}
    assert {shard.spec.name for shards in found for shard in shards} == names_of(spec).of_loaded(
        trained
    ).keys()
    vision.assert_gradients(found, names_of(spec).of_loaded(trained))


@pytest.mark.parametrize("tower", ["frozen", "full"])
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_one_process_equals_stock(vision_model, family, tower):
    assert_equals_stock(vision_model(family), tower, "")


_ALWAYS = {("gemma3", "full", "dp=2 tp=2"), ("qwen3_vl", "full", "pp=2")}


@pytest.mark.parametrize(
    ("family", "tower", "layout"),
    [
        *(
            case(family, tower, layout, always=(family, tower, layout) in _ALWAYS)
            for family in NAMED
            for tower in ("frozen", "full")
            for layout in ("dp=2 tp=2", "pp=2")
        ),
        *(case(family, "full", "cp=2", always=False) for family in ("qwen3_vl", "gemma3", "gemma4")),
        case("qwen3_vl_moe", "full", "dp=2 ep=2 stage=3", always=False),
        case("qwen3_vl", "full", "dp=2 pp=2 schedule=zero_bubble", always=False),
        case(
            "gemma3", "full", "dp=2 stage=3 micro_batch_tokens=30 activation_checkpointing=true", always=False
        ),
        case("llava", "full", "dp=2 stage=3", always=False),
    ],
)
def test_any_layout_equals_stock(vision_model, family, tower, layout):
    assert_equals_stock(vision_model(family), tower, layout)


@pytest.mark.parametrize("stage", [case(1, always=False), case(3, always=True)])
def test_a_tower_trains_while_some_ranks_have_no_picture(vision_model, stage):
    """Two sequences for three ranks."""
    assert_equals_stock(vision_model(), "full", f"dp=3 stage={stage}", count=1)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_a_prefix_with_a_picture_runs_apart(vision_model, family, monkeypatch):
    calls, encode = [], Tower.features
    monkeypatch.setattr(
        Tower, "features", lambda *given: calls.append(torch.is_grad_enabled()) or encode(*given)
    )
    assert_equals_stock(vision_model(family), "full", "micro_batch_tokens=8", count=1)
    assert calls == [False, True, True]  # the forward-only pass, and the step with its recomputation


@pytest.mark.parametrize("tokens", [4, 400])
def test_a_sequence_that_ends_on_a_picture_changes_no_other(vision_model, tokens):
    """The first has its picture's last token for its last input, and the second has it for no input."""
    folder, images = vision_model("gemma3"), images_of([1])
    ids, model = vision.token_ids(folder, "Look at this: {}", images), vision.load(folder)
    prompt = ids[: np.flatnonzero(np.array(ids) == model.config.image_token_id)[-1] + 1]
    answers = [[5], [6, 7, 8, 9], [7, 7, 8, 9], [9, 7, 8, 9]]
    stock = torch.cat([vision.logprobs(model, folder, prompt, each, images) for each in answers]).detach()
    with ranks.start(folder, f"trainer.micro_batch_tokens={tokens}", publish=False) as runtime:
        (shown,) = packed(runtime, [(prompt, [5], [1])]).pictures
        whole = [(prompt, each, None, shown) for each in answers]
        for rows in (whole, [*whole, (prompt[:2], prompt[2:], [0], shown)]):
            np.testing.assert_allclose(runtime.forward(PackedBatch.of(rows))[: len(stock)], stock, atol=1e-4)


@pytest.mark.parametrize("family", NAMED)
def test_the_same_text_with_another_picture_has_other_logprobs(vision_model, family):
    folder = vision_model(family)
    (prompt, ids, _), model = sequences(folder)[0], vision.load(folder)
    with ranks.start(folder, "algorithm.name=sft", publish=False) as runtime:
        found = runtime.forward(packed(runtime, [(prompt, ids, [1]), (prompt, ids, [2])])).reshape(2, -1)
    assert np.abs(found[0] - found[1]).max() > 20 * 1e-4
    for own, seed in zip(found, (1, 2), strict=True):
        stock = vision.logprobs(model, folder, prompt, ids, images_of([seed])).detach()
        np.testing.assert_allclose(own, stock, atol=1e-4)


def test_the_policy_and_its_reference_encode_each_picture_once(vision_model, monkeypatch):
    calls, encode, folder = [], Tower.features, vision_model()
    monkeypatch.setattr(Tower, "features", lambda *given: calls.append(1) or encode(*given))
    with ranks.start(folder, "algorithm.name=dpo", publish=False) as runtime:
        runtime.forward(batch := packed(runtime, sequences(folder)), "reference")
        runtime.forward_backward(batch, LikelihoodLoss())
    assert len(calls) == len(SIZES)


def test_groups_that_differ_only_in_their_pictures_stay_whole():
    batch = PackedBatch.of(
        ([1, 9, 9, 2], [10 + member] * length, None, (Shown(vision.picture(seed), 9, 2),))
        for seed, length in enumerate([20, 20, 23, 23])
        for member in range(16)
    )
    for (places,) in partition(batch, 4, None):
        assert len({place // 16 for place in places}) == 1


def test_a_rank_refuses_a_tower_that_changed_on_disk(tmp_path):
    folder = vision.save_model(tmp_path, "idefics3")
    with ranks.start(folder, "algorithm.name=sft", publish=False) as runtime:
        edit_weights(folder, lambda tensors: tensors["model.vision_model.post_layernorm.bias"].add_(1e-3))
        with pytest.raises(RunError, match="is not the one that this run began with"):
            runtime.forward(packed(runtime, sequences(folder)))
