"""A sampler with pictures beside a trainer: syncs of a tower that trains, partial rollouts, replay and the checks."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import syncline
from syncline.algorithms.offline_losses import LikelihoodLoss
from syncline.config.load import load_config
from syncline.errors import InputError, RunError
from syncline.models.sight import Sight
from syncline.packed import PackedBatch, joined
from syncline.samples import Prompt
from syncline.sampling import Sampling, generate
from syncline.vllm.support import require_support
from tests import ranks, tiny, vision
from tests.matrix import case
from tests.replay import by_hand
from tests.replay.test_sampler import as_mask
from tests.rollout.test_pictures import ROWS, load, requests_for
from tests.vllm.settings import settings_of

pytestmark = pytest.mark.usefixtures("reused_ranks")


def packed(requests, completions):
    pairs = list(zip(requests, completions, strict=True))
    sequences = [(asked.prompt_ids, found.token_ids, None, asked.pictures) for asked, found in pairs]
    return PackedBatch.of(sequences, 0.8, replays=[each.replay for each in completions])


def logprobs_of(completions):
    return joined([each.logprobs for each in completions])


def tower_of(worker):
    sight = worker.engine.decoder.sight
    return sight and [each.sum().item() for each in sight.trained]


def train(run, batch):
    run.forward_backward(batch, LikelihoodLoss())
    run.optim_step(learning_rate=0.02)
    run.sync(1)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        case("gemma4", "model.tower=full", always=True),  # the sampler has the trainer's own weights
        case("qwen3_vl", "model.tower=full trainer.pp=2 rollout.tp=2", always=False),
        case("gemma3", "model.tower=lora lora.rank=2 driver.mode=disaggregated", always=True),
        case("qwen3_5", "model.tower=lora lora.rank=2 trainer.tp=2 rollout.pp=2", always=False),
        case("gemma4", "model.tower=full trainer.dp=2 trainer.sharding.stage=3 rollout.tp=2", always=False),
        case("smolvlm", "model.tower=full driver.mode=async trainer.tp=2 rollout.dp=2", always=False),
        case("qwen3_vl_moe", "driver.mode=disaggregated trainer.dp=2 trainer.ep=2", always=False),
        case("llava", "model.tower=lora lora.rank=2 trainer.dp=2", always=False),
    ],
)
def test_after_a_step_and_a_sync_the_sampler_has_the_trainers_logprobs(vision_model, family, overrides):
    with ranks.start(folder := vision_model(family), overrides) as run:
        requests = requests_for(run, folder, size=1)
        towers = [run.workers.sampler.workers.call(tower_of)[0]]
        train(run, packed(requests, before := generate(run, requests)))
        towers.append(run.workers.sampler.workers.call(tower_of)[0])
        assert (towers[0] != towers[1]) == ("model.tower" in overrides)
        after = generate(run, requests)
        np.testing.assert_allclose(logprobs_of(after), run.forward(packed(requests, after)), atol=1e-4)
    assert abs(after[0].entropies[0] - before[0].entropies[0]) > 10 * 1e-4


@pytest.mark.parametrize("family", ["qwen3_vl", case("llava", always=False)])
def test_a_partial_rollout_sees_its_picture_with_each_versions_tower(vision_model, family):
    with ranks.start(folder := vision_model(family), "model.tower=full") as run:
        requests = requests_for(run, folder, size=1, length=8)
        batch = packed(requests, whole := generate(run, requests))
        run.submit(asked := dict(enumerate(requests)))
        finished = run.poll(asked, 3)
        train(run, batch)
        while len(finished) < len(asked):
            finished |= run.poll(asked.keys() - finished.keys(), 16)
        parts = [finished[key] for key in asked]
        scored = run.forward(packed(requests, parts))
    is_new = joined([each.versions for each in parts]) == 1
    assert is_new.sum() > len(requests)
    np.testing.assert_allclose(logprobs_of(parts)[is_new], scored[is_new], atol=1e-4)
    for part, unbroken in zip(parts, whole, strict=True):
        assert part.logprobs[:3] == pytest.approx(unbroken.logprobs[:3], abs=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"), [("qwen3_vl_moe", {}), case("gemma4", {"enable_moe_block": True}, always=False)]
)
def test_replay_has_the_experts_of_each_picture_and_no_placeholder(vision_model, family, changes):
    with ranks.start(folder := vision_model(family, **changes)) as run:
        sampling = run.inputs.for_training(Sampling(0.8, top_k=5000))
        requests = [replace(each, sampling=sampling) for each in requests_for(run, folder, size=1)]
        completions = generate(run, requests)
        scored = run.forward(packed(requests, completions))
    np.testing.assert_allclose(logprobs_of(completions), scored, atol=1e-4)
    for request, found in zip(requests, completions, strict=True):
        chosen, ids = [], [*request.prompt_ids, *found.token_ids[:-1]]
        hooks = [
            each.register_forward_hook(lambda _, __, outputs, own=chosen: own.append(outputs[2]))
            for each in by_hand.routers(load(folder))
        ]
        images = [each.picture.image() for each in request.pictures]
        load(folder)(**vision.model_inputs(folder, ids, images), use_cache=False)
        for hook in hooks:
            hook.remove()
        assert by_hand.same_sets(np.concatenate(found.replay.experts), torch.stack(chosen, 1)).all()
        is_kept = as_mask(found.replay.kept, load(folder).config.text_config.vocab_size)
        assert not is_kept[:, requests[0].pictures[0].token_id].any() and is_kept[:, :200].all()


def mislead_the_sampler(monkeypatch):
    """Only it keeps features."""
    features = Sight.forward
    monkeypatch.setattr(Sight, "forward", lambda own, seen: features(own, seen) * (2 if seen.kept else 1))


def test_the_probe_finds_a_sampler_with_another_tower(vision_model, monkeypatch):
    mislead_the_sampler(monkeypatch)
    with ranks.start(folder := vision_model()) as run:
        requests = requests_for(run, folder, [ROWS[3], ROWS[0]], size=1)
        text, shown = (Prompt(0, "", "", {}, each.prompt_ids, 4, False, each.pictures) for each in requests)
        run.logprob_check.probe(run.models["policy"], run, [text], 1.0)
        with pytest.raises(RunError, match="The sampler's log-probs differ"):
            run.logprob_check.probe(run.models["policy"], run, [text, shown], 1.0)


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_vllm_is_refused(vision_model, family):
    keys = ["rollout.engine=vllm", "driver.mode=disaggregated"]
    config = load_config({"model": str(vision_model(family)), "device": "cpu"}, keys, runs_algorithm=False)
    with pytest.raises(InputError, match=r"rollout\.engine=vllm.*Use rollout\.engine=builtin"):
        require_support(settings_of(config))


def row_of(seed):
    return {"prompt": [{"role": "user", "content": "What is it?"}], "image": vision.noise(seed)}


def test_a_runtime_checks_the_logprobs_of_samples_with_pictures(vision_model, monkeypatch):
    with ranks.start(vision_model(), publish=False) as run:
        (sound,), _ = run.sample([row_of(1), "Text"], max_tokens=4)
        run.forward_backward([replace(sound, advantage=1.0)], ranks.policy_gradient)
        mislead_the_sampler(monkeypatch)
        (wrong,), _ = run.sample([row_of(1), "Text"], max_tokens=4)
        wrong.advantage = 1.0
        with pytest.raises(RunError, match="The sampler's log-probs differ"):
            run.forward_backward([wrong], ranks.policy_gradient)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("no_report")
def test_an_async_run_trains_a_tower(vision_model, quick_config):
    def length(completion_ids, **_):
        return [float(len(each)) for each in completion_ids]

    keys = [f"model={vision_model('qwen3_vl')}", "model.tower=full", "driver.mode=async", "max_steps=4"]
    config = quick_config("run", *keys, "batch_size=2", "rollout.max_completion_length=40")
    syncline.train(config, rewards=[length], dataset=[row_of(seed) for seed in range(12)])
    samples = tiny.read_log(config, "samples")
    assert len({version for each in samples for version in each["versions"]}) > 1
    start, folder = load(vision_model("qwen3_vl")), vision_model("qwen3_vl")
    for each in (each for each in samples if set(each["versions"]) == {0}):
        ids, images = (each["prompt_ids"], each["completion_ids"]), [vision.noise(each["row"])]
        expected = vision.logprobs(start, folder, *ids, images, config.rollout.temperature)
        assert each["logprobs"] == pytest.approx(expected.tolist(), abs=2e-4)
