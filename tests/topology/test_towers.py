"""A plan's figures for vision towers, against what ranks hold and what autograd keeps."""

import copy

import pytest
import torch

from syncline.models.tower import KEPT_FEATURE_BYTES
from syncline.recipes.plan import make_plan
from syncline.runtime.inputs import read_model
from syncline.topology.footprint import footprint
from tests import ranks, vision
from tests.matrix import case
from tests.models import test_other_towers as others
from tests.recipes.test_plan import held_bytes, storages
from tests.runtime.test_towers import LORA, config_of, folder_of

pytestmark = pytest.mark.usefixtures("reused_ranks")


def tower_bytes(worker):
    decoders = [each.decoder for each in (*worker.trainers.values(), worker.engine) if each]
    towers = [each.sight.tower()._model.state_dict().values() for each in decoders if each.sight]
    return sum(storages(tensor for tower in towers for tensor in tower if not tensor.is_meta).values())


@pytest.mark.parametrize(
    "keys",
    [
        ["model.tower=full"],
        case(["trainer.pp=2", "roles.critic={}"], always=False),
        case(["model.tower=full", "trainer.dp=2", "trainer.sharding.stage=3"], always=False),
        case([LORA, "model.tower=lora", "trainer.tp=2", "rollout.dtype=bfloat16"], always=False),
    ],
)
def test_a_towers_bytes_are_those_of_real_ranks(vision_model, keys):
    folder, keys = vision_model("gemma4"), [*keys, "algorithm.beta=0.1"]
    with ranks.start(folder, keys) as run:
        frozen, held = run.trainers.call(tower_bytes), run.trainers.call(held_bytes)
    plan = make_plan(run.config)
    assert [rank.frozen_towers for rank in plan.ranks] == frozen
    assert [rank.host_copies > KEPT_FEATURE_BYTES for rank in plan.ranks] == list(map(bool, frozen))
    if "roles.critic={}" not in keys:  # whose moments `held_bytes` leaves out
        assert [rank.trainer_state for rank in plan.ranks] == pytest.approx([b for b, _ in held], rel=0.05)
    assert LORA in keys or plan.parameters == vision.load(folder).num_parameters()


def kept_for_backward(worker, picture):
    """Bytes, but for the weights."""
    sight, saved = worker.trainers["policy"].decoder.sight, []
    tower, trained = sight.tower(), dict(zip(sight._names, sight.trained, strict=True))
    inputs = tower.inputs(picture)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        tower.features(inputs, trained, 0.0)
    kept = storages(saved)
    return sum(kept[at] for at in kept.keys() - storages(trained.values()).keys())


@pytest.mark.parametrize(
    "family", ["idefics3", *(case(each, always=False) for each in ("qwen3_vl", "gemma3", "gemma4"))]
)
def test_a_pictures_activations_are_what_autograd_keeps(tmp_path, monkeypatch, family):
    entry = copy.deepcopy(vision.FAMILIES[family])
    sizes = entry["config"]["vision_config"]
    sizes |= {
        "hidden_size": 96,
        "intermediate_size": 384,
        "depth" if "depth" in sizes else "num_hidden_layers": 8,
    }
    sizes |= {"head_dim": 48} if "head_dim" in sizes else {}
    monkeypatch.setitem(vision.FAMILIES, family, entry)
    with ranks.start(vision.save_model(tmp_path, family), "model.tower=full", publish=False) as run:
        (kept,) = run.trainers.call(kept_for_backward, vision.picture(0, (64, 64)))
    tower = footprint(run.inputs.spec).tower
    assert kept == pytest.approx(4 * tower.layers * tower.picture_patches(256), rel=0.15)
    assert make_plan(run.config).ranks[0].activations > kept


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [*vision.FAMILIES, *others.OTHERS])
def test_every_familys_tower_is_counted(vision_model, tmp_path, family):
    folder = folder_of(family, vision_model, tmp_path)
    tower = footprint(read_model(config_of(folder)).spec).tower
    assert make_plan(config_of(folder)).parameters == vision.load(folder).num_parameters()
    assert tower.layer and tower.picture_patches(256)
