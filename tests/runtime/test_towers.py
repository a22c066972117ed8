"""A vision tower from files to files: what is trained of it leaves as stock transformers and PEFT load it."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import syncline
from syncline.checkpoint.convert import convert
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.models.processor import Processor
from syncline.pretrained import tower as stored_towers
from syncline.runtime.adapters import stack_on_named_base
from syncline.runtime.inputs import read_model
from tests import ranks, vision
from tests.matrix import case
from tests.models import test_other_towers as others
from tests.models.folders import edit_json, edit_weights, weights_in

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("reused_ranks")]
LORA, RATE, ANSWER = "lora={rank: 2, alpha: 8}", 0.05, [40, 50, 60]
SIZES = {1: (32, 16), 2: (16, 24)}


def config_of(folder, *keys):
    base = {"model": str(folder), "device": "cpu", "algorithm": {"name": "sft"}}
    base["optimizer"] = {"name": "sgd", "learning_rate": RATE, "max_grad_norm": None}
    return load_config(base, [each for each in keys if each], runs_algorithm=False)


def opened(folder, *keys, resume_from=None):
    return syncline.Runtime(config_of(folder, *keys), resume_from)


def samples_of(runtime):
    found = []
    for seed, size in SIZES.items():
        text, shown = runtime.inputs.processor.show(vision.picture(seed, size))
        ids = runtime.tokenizer(f"Look: {text} What?", add_special_tokens=False)["input_ids"]
        found.append(syncline.Sample(prompt_ids=ids, completion_ids=ANSWER, pictures=(shown,)))
    return found


def step(runtime, model="policy"):
    runtime.forward_backward(samples_of(runtime), lambda outputs, sample: -outputs, model)
    runtime.optim_step(model)


def ours(runtime, model="policy"):
    return torch.cat(runtime.forward(samples_of(runtime), model))


def stock(model, folder, samples):
    images = [vision.noise(*each) for each in SIZES.items()]
    pairs = zip(samples, images, strict=True)
    return torch.cat([vision.logprobs(model, folder, s.prompt_ids, ANSWER, [image]) for s, image in pairs])


def stock_step(model, folder, samples):
    (-stock(model, folder, samples).mean()).backward()
    torch.optim.SGD([each for each in model.parameters() if each.requires_grad], RATE).step()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def shapes_in(folder):
    return {name: each.shape for name, each in weights_in(folder).items()}


def folder_of(family, vision_model, tmp_path):
    if family in others.NEED_TORCHVISION:
        pytest.importorskip("torchvision")
    return (
        vision_model(family) if family in vision.FAMILIES else others.save_model(tmp_path / "source", family)
    )


@pytest.mark.parametrize(
    "family", [case(each, always=each == "gemma3") for each in (*vision.FAMILIES, *others.OTHERS)]
)
def test_a_whole_towers_update_is_stocks_in_every_format(vision_model, tmp_path, family):
    source = folder_of(family, vision_model, tmp_path)
    model = vision.load(source)
    with opened(source, "model.tower=full", "checkpoint.save_formats=both") as runtime:
        stock_step(model, source, samples_of(runtime))
        step(runtime)
        runtime.export(tmp_path / "export")
        runtime.save(tmp_path / "saved")
    assert shapes_in(tmp_path / "export") == shapes_in(source)
    torch.testing.assert_close(vision.load(tmp_path / "export").state_dict(), model.state_dict())
    for old, new in [("saved", "dcp"), ("dcp", "flex"), ("flex", "hf")]:
        convert(tmp_path / old, tmp_path / new, new)
    for name in ("saved", "hf"):
        torch.testing.assert_close(
            weights_in(tmp_path / name), weights_in(tmp_path / "export"), rtol=0, atol=0
        )


@pytest.mark.parametrize(
    ("family", "tower", "layout"),
    [
        case(family, tower, layout, always=(family, tower, layout) == ("gemma3", "lora", ""))
        for tower in ("lora", "full")
        for family in (*vision.FAMILIES, *others.OTHERS)
        for layout in ["", "dp=2 tp=2", "pp=2"][: 3 if family in ("idefics3", "gemma3", "qwen3_vl") else 1]
    ],
)
def test_an_update_beside_adapters_is_pefts(vision_model, tmp_path, family, tower, layout):
    """The second step, as in the first no A has a gradient."""
    source, export = folder_of(family, vision_model, tmp_path), tmp_path / "export"
    keys = ranks.trainer_keys(layout).split()[:-1]
    with opened(source, LORA, f"model.tower={tower}", "roles.reference={}", *keys) as runtime:
        samples = samples_of(runtime)
        step(runtime)
        runtime.export(tmp_path / "before")
        step(runtime)
        runtime.export(export)
        runtime.save(tmp_path / "saved")
        trained, reference = ours(runtime), ours(runtime, "reference")
    model = vision.load(source)
    assert_close(reference, stock(model, source, samples))
    linear = {name for name, each in model.named_modules() if type(each) is torch.nn.Linear}
    model = peft.PeftModel.from_pretrained(model, tmp_path / "before/adapter", is_trainable=True)
    adapted = set(filter(runtime.inputs.spec.in_tower, model.targeted_module_names))
    assert adapted == set(filter(runtime.inputs.spec.in_tower, linear if tower == "lora" else ()))
    for name, parameter in model.named_parameters():  # which is in no module that PEFT could save
        parameter.requires_grad |= tower == "full" and name.endswith("image_newline")
    stock_step(model.eval(), source, samples)
    assert_close(trained, stock(model, source, samples))
    assert shapes_in(export) == shapes_in(source)
    torch.testing.assert_close(vision.load(export).state_dict(), model.merge_and_unload().state_dict())
    convert(tmp_path / "saved", tmp_path / "converted", "hf")
    for adapter in (export / "adapter", tmp_path / "converted"):
        loaded = peft.PeftModel.from_pretrained(vision.load(source), adapter)
        assert_close(trained, stock(loaded, source, samples))


KINDS = {
    "frozen": [],
    "full": ["model.tower=full"],
    "lora, frozen": [LORA],
    "lora, lora": [LORA, "model.tower=lora"],
    "lora, full": [LORA, "model.tower=full"],
}
ADAM = ["optimizer.name=adamw", "optimizer.learning_rate=0.01"]


@pytest.fixture(scope="module")
def gemma(vision_model):
    """Its files have other names than transformers' model."""
    return vision_model("gemma3")


@pytest.fixture(scope="module")
def trained(gemma, tmp_path_factory):
    """trained(kind) -> a folder with `saved` and `export` after a step, and the log-probs after that and the next."""
    made = {}

    def make(kind):
        if kind not in made:
            folder, logprobs = tmp_path_factory.mktemp("trained"), []
            with opened(gemma, *ADAM, *KINDS[kind]) as runtime:
                step(runtime)
                runtime.save(folder / "saved")
                runtime.export(folder / "export")
                logprobs.append(ours(runtime))
                step(runtime)
                made[kind] = folder, [*logprobs, ours(runtime)]
        return made[kind]

    return make


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        case("full", "trainer.pp=2", always=False),
        case("lora, lora", "trainer.dp=2", always=False),
        ("full", ""),
    ],
)
def test_a_tower_resumes_on_another_layout(gemma, trained, kind, layout):
    folder, (_, later) = trained(kind)
    with opened(gemma, *ADAM, *KINDS[kind], layout, resume_from=folder / "saved") as runtime:
        step(runtime)
        assert_close(ours(runtime), later)


@pytest.mark.parametrize(
    ("was", "part", "now", "state", "refusal"),
    [
        case("full", "export", "full", "weights", None, always=False),
        ("full", "saved", "frozen", "weights", "has its own model.*Set model.tower=full"),
        ("full", "export", "frozen", "weights", "has its own .*or set model.tower=full"),
        ("frozen", "saved", "full", "weights", None),
        ("frozen", "saved", "full", "all", "no optimizer state for model.tower=full"),
        case("lora, lora", "saved", "lora, frozen", "weights", "has adapters in its vision", always=False),
        case("lora, frozen", "saved", "lora, lora", "weights", None, always=False),
        case("lora, frozen", "saved", "lora, full", "weights", None, always=False),
        case("lora, full", "saved", "lora, full", "all", None, always=False),
        case("lora, full", "saved", "lora, lora", "weights", "Set model.tower=full", always=False),
    ],
)
def test_load_from_gives_the_same_model_or_is_refused(gemma, trained, was, part, now, state, refusal):
    folder, (logprobs, _) = trained(was)
    keys = [*ADAM, *KINDS[now], f"checkpoint.load_from={folder / part}", f"checkpoint.load_state={state}"]
    if refusal:
        with pytest.raises(InputError, match=refusal):
            opened(gemma, *keys)
        return
    with opened(gemma, *keys) as runtime:
        assert_close(ours(runtime), logprobs)


def test_a_tower_that_begins_to_train_is_the_checkpoints_own(gemma, trained, tmp_path):
    (folder, (logprobs, _)), other = trained("frozen"), shutil.copytree(gemma, tmp_path / "other")
    edit_weights(other, lambda tensors: [each.mul_(2) for name, each in tensors.items() if "vision" in name])
    keys = [f"checkpoint.load_from={folder / 'saved'}", "checkpoint.load_state=weights"]
    with opened(other, "model.tower=full", *keys) as runtime:
        assert_close(ours(runtime), logprobs)


@pytest.mark.parametrize(
    ("was", "tower", "refusal"),
    [
        ("lora, lora", "lora", None),
        ("lora, lora", "frozen", "has adapters in the vision tower. Set model.tower=lora"),
        case("lora, lora", "full", None, always=False),
        case("lora, frozen", "lora", None, always=False),
        case("lora, full", "full", None, always=False),
        case("lora, full", "frozen", "has another model.* Set model.tower=full", always=False),
    ],
)
def test_going_on_from_an_adapter(gemma, trained, was, tower, refusal):
    folder, (logprobs, _) = trained(was)
    keys = [f"lora.adapter={folder / 'export/adapter'}", f"model.tower={tower}", "roles.reference={}"]
    if refusal:
        with pytest.raises(InputError, match=refusal):
            opened(gemma, *keys)
        return
    with opened(gemma, *keys) as runtime:
        assert_close(ours(runtime), logprobs)
        step(runtime)
        assert_close(ours(runtime, "reference"), logprobs)


@pytest.mark.parametrize(
    ("was", "now"),
    [
        case(was, now, always=(was, now) == ("lora, lora", "frozen"))
        for was in ("lora, lora", "lora, full")
        for now in KINDS
    ],
)
def test_an_adapter_as_the_model(gemma, trained, tmp_path, was, now):
    folder, (logprobs, _) = trained(was)
    with opened(folder / "export/adapter", *KINDS[now]) as runtime:
        assert_close(ours(runtime), logprobs)
        step(runtime)
        runtime.export(tmp_path / "export")
        runtime.save(tmp_path / "saved")
        samples, later = samples_of(runtime), ours(runtime)
    assert_close(stock(vision.load(tmp_path / "export"), gemma, samples), later)
    if "lora" in now:
        convert(tmp_path / "saved", tmp_path / "converted", "hf", stack=stack_on_named_base)
        for adapter in (tmp_path / "export/adapter", tmp_path / "converted"):
            assert_close(
                stock(peft.PeftModel.from_pretrained(vision.load(gemma), adapter), gemma, samples), later
            )


def test_a_resume_refuses_another_tower_or_processor(gemma, trained, tmp_path):
    saved, other = trained("frozen")[0] / "saved", shutil.copytree(gemma, tmp_path / "other")
    edit_json(other / "preprocessor_config.json", image_mean=[0.1, 0.2, 0.3])
    for folder, key, change in [
        (gemma, "model.tower=full", r"model.tower\) was 'frozen' and is now 'full'"),
        (gemma, "model.processor.do_normalize=false", r"model.processor\) was {} and is now {'do_normalize"),
        (other, "", "its processor's files have changed"),
    ]:
        with pytest.raises(InputError, match=change):
            opened(folder, *ADAM, key, resume_from=saved)


@pytest.mark.parametrize(
    ("family", "keys", "refusal"),
    [
        (None, ["model.tower=full"], "model.tower has no effect on .*it has no vision tower"),
        (None, ["model.processor.do_resize=false"], "model.processor has no effect on"),
        ("idefics3", ["model.tower=lora"], "model.tower=lora needs the lora section"),
        ("idefics3", ["model.processor.splits=false"], "model.processor has 'splits'"),
        (
            "idefics3",
            ["model.processor.do_image_splitting=never"],
            "model.processor=.*never.* fails on a plain",
        ),
        ("idefics3", ["model.processor.size={edge: 3}"], "model.processor=.* fails on a plain picture"),
        ("idefics3", ["model.processor.max_image_size={longest_edge: 8}"], "tokens, and the tower .* makes"),
        (
            "idefics3",
            ["roles.reference.model={path: a, tower: full}"],
            "roles.reference.model.tower=full has no",
        ),
        ("idefics3", ["roles.extra.a.model={path: a, tower: full}"], "roles.extra.a.model.tower=full has no"),
        ("idefics3", ["roles.critic.model={path: a, tower: lora}"], "Set roles.critic.lora"),
    ],
)
def test_a_key_that_cannot_apply_is_refused(vision_model, tiny_model, family, keys, refusal):
    with pytest.raises(InputError, match=refusal):
        read_model(config_of(vision_model(family) if family else tiny_model(), *keys))


def test_a_tower_that_the_files_lack_cannot_train(gemma, tmp_path):
    source = shutil.copytree(gemma, tmp_path / "source")
    edit_weights(source, lambda tensors: tensors.pop(max(tensors)))
    assert "its files have no model.vision_tower" in read_model(config_of(source)).spec.why_blind
    with pytest.raises(InputError, match="model.tower has no effect .* its files have no"):
        read_model(config_of(source, "model.tower=full"))


def test_roles_with_one_tower_hash_it_once(gemma, monkeypatch):
    calls, digest = [], stored_towers.weights_digest
    monkeypatch.setattr(stored_towers, "weights_digest", lambda source: calls.append(1) or digest(source))
    inputs = read_model(config_of(gemma, f"roles.reference.model={gemma}", "roles.critic={}"))
    assert (len(inputs.topology.roles), len(calls)) == (3, 1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [*vision.FAMILIES, *others.OTHERS])
def test_every_family_takes_a_processor_setting(vision_model, tmp_path, family):
    read_model(config_of(folder_of(family, vision_model, tmp_path), "model.processor.do_normalize=false"))


@pytest.mark.parametrize("is_nested", [case(False, always=False), True])
def test_the_exports_processor_gives_the_ids_and_pixels_of_training(vision_model, tmp_path, is_nested):
    source, asked = shutil.copytree(vision_model(), tmp_path / "source"), [{"type": "image"}]
    if is_nested:  # as transformers 5 saves it
        images = source / "preprocessor_config.json"
        edit_json(source / "processor_config.json", image_processor=json.loads(images.read_text()))
        images.unlink()
    (source / "chat_template.jinja").unlink()
    template = "{% for part in messages[0].content %}See <image>{% endfor %}"
    keys = ["model.processor={do_image_splitting: false, image_mean: [0.1, 0.2, 0.3]}"]
    with opened(source, *keys, f"model.chat_template={json.dumps(template)}") as runtime:
        runtime.export(tmp_path / "export")
        runtime.save(tmp_path / "saved")
        processor = runtime.inputs.processor
    text, shown = processor.show(picture := vision.picture(1, (32, 16)))
    assert shown.tokens == 4
    for folder in ("export", "saved"):
        theirs = transformers.AutoProcessor.from_pretrained(tmp_path / folder)
        rendered = theirs.apply_chat_template([{"role": "user", "content": asked}])
        found = theirs(text=[rendered], images=[[picture.image()]], return_tensors="pt")
        assert found["input_ids"][0].tolist() == runtime.tokenizer(f"See {text}")["input_ids"]
        assert torch.equal(found["pixel_values"], processor.inputs(picture)["pixel_values"])


@pytest.mark.parametrize(
    "key", ["size={shortest_edge: 64, longest_edge: 256}", case("max_pixels=256", always=False)]
)
def test_qwens_limits_on_pixels_are_exported_as_they_applied(vision_model, tmp_path, key):
    source = shutil.copytree(vision_model("qwen3_vl"), tmp_path / "source")
    edit_json(source / "preprocessor_config.json", min_pixels=64, max_pixels=2048)
    with opened(source, f"model.processor.{key}") as runtime:
        runtime.export(tmp_path / "export")
    picture = vision.picture(1, (64, 64))
    found = vision.processor(tmp_path / "export").image_processor([picture.image()], return_tensors="pt")
    assert len(found["pixel_values"]) == 16
    assert torch.equal(found["pixel_values"], Processor(runtime.inputs.spec).inputs(picture)["pixel_values"])
