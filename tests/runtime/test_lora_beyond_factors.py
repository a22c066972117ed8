"""LoRA's token rows, `modules_to_save` and `lora.adapter`, against stock PEFT."""

import json
import shutil

import peft
import pytest
import torch

import syncline
from syncline import InputError
from syncline.checkpoint.convert import convert
from syncline.config.load import load_config
from syncline.runtime.adapters import stack_on_named_base
from syncline.runtime.inputs import read_model
from tests import stock, tiny
from tests.command import syncline as command
from tests.models.folders import edit_json, save_adapter
from tests.recipes.lessons import offline_config
from tests.runtime.tokens import (
    ADDING,
    NEW,
    SAMPLES,
    SGD,
    assert_gives,
    assert_samples_from,
    config_of,
    exhaustive,
    grown,
    model_of,
    step,
    stock_steps,
)

pytestmark = [
    pytest.mark.usefixtures("reused_ranks", "no_report"),
    pytest.mark.filterwarnings("ignore::UserWarning"),  # PEFT's, about tied embeddings
]
LORA = {"rank": 3, "alpha": 6}
TAGGED = [{"prompt": "a<think>", "chosen": "b</think>", "rejected": text} for text in "cde"]


def trained(model):
    """A tied table's rows are there once."""
    return {name: each for name, each in stock.weights(model).items() if ".default" in name}


def loaded(adapter):
    """With no help, and on the plain base."""
    return peft.AutoPeftModelForCausalLM.from_pretrained(adapter, attn_implementation="eager")


def assert_reads_back(folder, model):
    with syncline.Runtime({"model": str(folder), "device": "cpu"}) as runtime:
        assert_gives(runtime.forward(SAMPLES), model)


@pytest.mark.parametrize(
    ("kind", "saved", "keys"),
    [
        ("tied", [], {"trainer": {"pp": 2}}),
        ("untied", [], {"trainer": {"tp": 2}}),
        ("tied", ["lm_head", "input_layernorm", "k_proj"], {}),
        ("general and tied", [], {}),
        exhaustive("tied", [], {"trainer": {"tp": 2}, "rollout": {"tp": 2}}),
        exhaustive("untied", [], {"trainer": {"pp": 2}, "rollout": {"pp": 2}}),
        exhaustive("tied", [], {"trainer": {"dp": 2, "pp": 2, "pipeline": {"schedule": "zero_bubble"}}}),
        exhaustive("tied", ["embed_tokens"], {"trainer": {"pp": 2}}),
        exhaustive("padded", ["embed_tokens", "lm_head", "norm"], {"trainer": {"tp": 2}}),
        exhaustive("padded", [], {"trainer": {"dp": 2, "sharding": {"stage": 2}}}),
        exhaustive("tied and partly padded", [], {"trainer": {"dp": 3, "sharding": {"stage": 3}}}),
        exhaustive("general with a bias", [], {"trainer": {"dp": 2}}),
        exhaustive("general and tied", ["lm_head"], {}),
    ],
)
def test_rows_and_saved_modules_give_the_update_of_peft(tiny_model, tmp_path, kind, saved, keys):
    base = model_of(tiny_model, kind)
    config = config_of(base, lora=LORA | {"modules_to_save": saved}, roles={"reference": {}}, **keys)
    with syncline.Runtime(config) as runtime:
        runtime.export(tmp_path / "start")
        model = peft.PeftModel.from_pretrained(grown(base), tmp_path / "start/adapter", is_trainable=True)
        assert_gives(runtime.forward(SAMPLES), grown(base))
        runtime.sample(["a"], max_tokens=1)  # so that the next sync is a later one
        start = stock_steps(model)
        step(runtime)
        step(runtime)
        assert_gives(runtime.forward(SAMPLES, model="reference"), grown(base))
        assert_samples_from(runtime, model)
        runtime.export(tmp_path / "end")
        found = runtime.forward(SAMPLES)
    rows = [each for name, each in trained(model).items() if "trainable_tokens" in name]
    whole = {"lm_head", "embed_tokens"} & {*saved}
    tables = 1 if "tied" in kind.split() and not whole else 2 - len(whole)
    assert [len(each) for each in rows] == [len(NEW)] * tables
    adapted = loaded(tmp_path / "end/adapter")
    stock.assert_same_update(trained(adapted), trained(model), start, 1e-3)
    assert_gives(found, adapted)
    assert_gives(found, stock.load(tmp_path / "end"))
    assert_reads_back(tmp_path / "end/adapter", model)


@pytest.fixture(scope="module")
def first_stage(tiny_model, tmp_path_factory):
    """Its config, and a folder with the `saved` checkpoint and the `model` after one step."""
    folder = tmp_path_factory.mktemp("first")
    config = config_of(model_of(tiny_model, "tied"), lora=LORA | {"modules_to_save": ["norm"]})
    with syncline.Runtime(config) as runtime:
        step(runtime)
        runtime.save(folder / "saved")
        runtime.export(folder / "model")
    return config, folder


def test_a_resume_and_lora_adapter_go_on_as_peft_does(first_stage, tmp_path):
    config, folder = first_stage
    adapter = folder / "model/adapter"
    model = peft.PeftModel.from_pretrained(grown(config["model"]["path"]), adapter, is_trainable=True)
    stock_steps(model, 1)
    with syncline.Runtime(config | {"trainer": {"tp": 2}}, resume_from=folder / "saved") as runtime:
        step(runtime)
        assert_gives(runtime.forward(SAMPLES), model)
    onward = config | {"lora": {"adapter": str(adapter)}, "roles": {"reference": {}}}
    with syncline.Runtime(onward) as runtime:
        step(runtime)
        assert_gives(runtime.forward(SAMPLES, model="reference"), loaded(adapter))
        runtime.save(tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "converted", "hf")
    moved = {"lora": {"adapter": str(shutil.copytree(adapter, tmp_path / "moved"))}}
    with syncline.Runtime(
        load_config(onward | moved, runs_algorithm=False).stored(), tmp_path / "saved"
    ) as runtime:
        assert_gives(runtime.forward(SAMPLES), model)
        assert_gives(runtime.forward(SAMPLES), loaded(tmp_path / "converted"))
    edit_json(tmp_path / "moved/adapter_config.json", lora_alpha=7)
    with pytest.raises(InputError, match=r"lora\.adapter: its weights have changed"):
        syncline.Runtime(onward | moved, tmp_path / "saved")


@pytest.mark.parametrize(
    "settings",
    [{"use_rslora": True, "trainable_token_indices": [5, 200]}, exhaustive({"modules_to_save": ["lm_head"]})],
)
def test_an_adapter_that_peft_made_goes_on_training(tiny_model, tmp_path, settings):
    base = model_of(tiny_model, "untied")
    save_adapter(base, tmp_path, target_modules=["q_proj", "down_proj"], **settings)
    model, samples = (
        peft.PeftModel.from_pretrained(stock.load(base), tmp_path, is_trainable=True),
        SAMPLES[:-2],
    )
    stock_steps(model, 1, samples)
    config = {"model": str(base), "device": "cpu", "optimizer": SGD, "lora": {"adapter": str(tmp_path)}}
    with syncline.Runtime(config) as runtime:
        step(runtime, samples)
        assert_gives(runtime.forward(samples), model, samples)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("tied", {"trainable_token_indices": {"embed_tokens": NEW}}),
        ("untied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        exhaustive("tied", {"trainable_token_indices": NEW}),
        exhaustive("tied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        exhaustive("untied", {"trainable_token_indices": {"embed_tokens": NEW, "lm_head": NEW}}),
    ],
)
def test_an_adapter_that_peft_made_after_a_resize_goes_on_training(tiny_model, tmp_path, kind, settings):
    base = model_of(tiny_model, kind)
    model = stock.load(base)
    model.resize_token_embeddings(NEW[-1] + 1, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **settings)).eval()
    stock_steps(model, 1)
    model.save_pretrained(tmp_path)
    stock_steps(model, 1)
    with syncline.Runtime(config_of(base, lora={"adapter": str(tmp_path)})) as runtime:
        step(runtime)
        assert_gives(runtime.forward(SAMPLES), model)


def test_an_adapter_that_changed_what_stays_frozen_is_refused(tiny_model, tmp_path):
    base = model_of(tiny_model, "untied")
    save_adapter(base, tmp_path, bias="all")
    with pytest.raises(InputError, match=r"has another .*\.bias than `model`"):
        syncline.Runtime({"model": str(base), "device": "cpu", "lora": {"adapter": str(tmp_path)}})


@pytest.mark.parametrize("model", ["model", "model/adapter"])
def test_an_adapter_over_a_model_that_has_it_is_refused(first_stage, model):
    config = config_of(first_stage[1] / model, lora={"adapter": str(first_stage[1] / "model/adapter")})
    with pytest.raises(InputError, match="would count twice"):
        read_model(load_config(config, runs_algorithm=False))


@pytest.mark.exhaustive
def test_new_adapters_over_one_with_tokens_load_as_one(first_stage, tmp_path):
    config, folder = first_stage
    more = {"path": str(folder / "model/adapter"), "add_tokens": ["<think>", "<more>"]}
    with syncline.Runtime(config | {"model": more}) as runtime:
        step(runtime)
        found = runtime.forward(SAMPLES)
        runtime.export(tmp_path / "model")
        runtime.save(tmp_path / "saved")
    convert(tmp_path / "saved", tmp_path / "converted", "hf", stack=stack_on_named_base)
    for model in (
        stock.load(tmp_path / "model"),
        *map(loaded, (tmp_path / "model/adapter", tmp_path / "converted")),
    ):
        assert_gives(found, model)
    assert_reads_back(tmp_path / "converted", model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["lora.rank=16"], "lora.rank=16, but .* has 3"),
        (["lora.target_modules=[q_proj]"], "lora.target_modules=.*Remove the key"),
        (["model.add_tokens=[]"], "has the token '<think>' as id 259"),
        (
            ["lora={modules_to_save: [head]}", "lora.adapter=null"],
            "'head', which names no module.*embed_tokens",
        ),
    ],
)
def test_what_conflicts_is_refused_by_name(first_stage, changes, message):
    config = first_stage[0] | {"lora": {"adapter": str(first_stage[1] / "model/adapter")}}
    with pytest.raises(InputError, match=message):
        read_model(load_config(config, changes, runs_algorithm=False))


@pytest.mark.exhaustive
@pytest.mark.parametrize("algorithm", ["dpo", "reward_model"])
def test_check_and_eval_take_a_continued_adapter(first_stage, tmp_path, algorithm):
    base, lora = first_stage[0]["model"]["path"], f"lora.adapter={first_stage[1] / 'model/adapter'}"
    config = offline_config(base, tmp_path / "run", algorithm, *ADDING, lora, "max_steps=1", rows=TAGGED)
    assert command("check", config, "trainer.tp=2").status == 0
    assert command("plan", config).status == 0
    loss = syncline.train(config)["eval/loss"]
    for result in ("final", "final/adapter"):
        scored = command("eval", config, f"model.path={tmp_path / 'run' / result}", "--json")
        assert json.loads(scored.out.splitlines()[-1])["eval/loss"] == pytest.approx(loss, rel=1e-4)
    if algorithm == "dpo":  # the same weights, but nothing says so
        other = [f"model.path={shutil.copytree(base, tmp_path / 'base')}", f"output_dir={tmp_path / 'other'}"]
        assert command("train", config, *other).status == 0
        refused = command("eval", config, f"model.path={tmp_path / 'other/final'}")
        assert refused.status == 2 and "roles.reference.model" in refused.err
    if algorithm == "reward_model":
        ids, kind = torch.tensor([[5, 259, 7, 260]]), peft.AutoPeftModelForSequenceClassification
        adapted = kind.from_pretrained(tmp_path / "run/final/adapter", num_labels=1)
        merged = type(adapted.get_base_model()).from_pretrained(tmp_path / "run/final")
        torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, rtol=0, atol=1e-4)
    assert tiny.step_metrics(config)[0]["grad_norm"] > 0
