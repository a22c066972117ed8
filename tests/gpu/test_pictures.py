"""Sampling with pictures on a GPU, against stock transformers on the CPU in float32."""

import pytest

from syncline.sampling import generate
from tests import ranks, vision
from tests.rollout import test_pictures
from tests.rollout.test_pictures import ROWS, assert_stock, distributions, requests_for, sampled

fond_of_placeholders = test_pictures.fond_of_placeholders
FLOAT32 = "device=cuda dtype=float32"


@pytest.mark.parametrize("tower", ["frozen", "full"])
@pytest.mark.parametrize("family", vision.FAMILIES)
def test_float32_samples_match_stock(vision_model, family, tower):
    folder = vision_model(family)
    assert_stock(folder, *sampled(folder, f"{FLOAT32} model.tower={tower}", length=20), 2e-4)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_bfloat16_samples_stay_near_stock(vision_model, family):
    folder, gaps = vision_model(family, **{"query_pre_attn_scalar": 100} if family == "gemma3" else {}), []
    for request, found in zip(*sampled(folder, "device=cuda", length=20), strict=True):
        rows = distributions(folder, request, found)
        gaps += abs(rows[range(len(rows)), found.token_ids.tolist()].numpy() - found.logprobs).tolist()
    assert sum(gaps) / len(gaps) < 0.05


def test_graphs_with_and_without_shifts_take_turns(vision_model):
    with ranks.start(folder := vision_model("qwen3_vl"), FLOAT32) as run:
        for row in (3, 0, 3, 4):
            requests = requests_for(run, folder, [ROWS[row]], size=4, length=20)
            assert_stock(folder, requests, generate(run, requests), 2e-4)
        graphs = run.trainers.call(lambda worker: list(worker.engine._passes._graphs))[0]
    assert {is_shifted for _, is_shifted in graphs} == {False, True}


def test_a_placeholder_is_never_sampled(fond_of_placeholders):
    folder, ids = fond_of_placeholders("qwen3_vl")
    requests, completions = sampled(folder, FLOAT32, length=20)
    assert not {token for each in completions for token in each.token_ids.tolist()} & set(ids)
    assert_stock(folder, requests, completions, 5e-4)
