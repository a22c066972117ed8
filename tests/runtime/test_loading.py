"""What a run saves, and what a new run starts from."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import syncline
from syncline.checkpoint.convert import convert
from tests import tiny
from tests.recipes import runs
from tests.recipes.runs import STEPS, assert_same_bits, checkpoint, read_tensors

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")
STANDSTILL = ("max_steps=1", "optimizer.learning_rate=0")  # final/ then holds just what was loaded


def stock_weights(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def test_both_formats_make_a_folder_that_transformers_loads_and_a_run_resumes(project, tmp_path):
    config = project.stopped_at(3, tmp_path / "run", "checkpoint.save_formats=both")
    syncline.train(config)
    assert_same_bits(stock_weights(checkpoint(config, STEPS)), tiny.final_weights(project.unbroken))
    assert transformers.AutoTokenizer.from_pretrained(checkpoint(config, STEPS)).chat_template
    assert "loss" in syncline.train(project.config(config.output_dir, f"max_steps={STEPS + 1}"))


def test_hf_alone_warns_that_the_run_cannot_resume(project, tmp_path, caplog):
    config = project.train(tmp_path / "run", "max_steps=1", "checkpoint.save_formats=[hf]", "trainer.tp=2")
    assert "can't be resumed" in caplog.text
    assert_same_bits(stock_weights(checkpoint(config, 1)), tiny.final_weights(config))
    assert not list(checkpoint(config, 1).glob("rank-*"))
    with pytest.raises(syncline.InputError, match="only hf weights, which checkpoint.load_from takes"):
        project.train(tmp_path / "run", "max_steps=2", "checkpoint.save_formats=[hf]")


def converted(project, step, folder, format):
    convert(project.checkpoint(step), folder, format)
    return folder


@pytest.mark.parametrize("format", ["flex", "hf", "dcp"])
def test_load_from_takes_the_weights_and_nothing_else(project, tmp_path, format):
    source = converted(project, STEPS, tmp_path / "source", format)
    config = project.train(tmp_path / "run", f"checkpoint.load_from={source}", *STANDSTILL)
    assert_same_bits(tiny.final_weights(config), tiny.final_weights(project.unbroken))
    rows = [
        [row for step, row, _ in tiny.sampled_tokens(run) if step == 1] for run in (config, project.unbroken)
    ]
    assert rows[0] == rows[1]
    # After one step from zero, m = 0.1 g and v = 0.001 g^2.
    state = read_tensors(checkpoint(config, 1))
    first, second = (state[f"model.norm.weight@{moment}"] for moment in ("exp_avg", "exp_avg_sq"))
    torch.testing.assert_close(second, 0.1 * first**2, rtol=1e-4, atol=0)
    assert tiny.step_metrics(config)[0]["kl"] > 0  # the reference is still `model`


@pytest.mark.parametrize("format", ["flex", "dcp"])
def test_load_state_all_carries_the_run_on_in_a_new_folder(project, tmp_path, format):
    source = converted(project, 3, tmp_path / "source", format)
    config = project.train(tmp_path / "run", f"checkpoint.load_from={source}", "checkpoint.load_state=all")
    assert tiny.step_metrics(config) == tiny.step_metrics(project.unbroken)[3:]
    assert_same_bits(tiny.final_weights(config), tiny.final_weights(project.unbroken))


@pytest.mark.parametrize(
    ("format", "message"), [("hf", "only weights.*load_state=weights"), ("flex", "leaves nothing to do")]
)
def test_load_state_all_is_refused_where_it_cannot_work(project, tmp_path, format, message):
    source = converted(project, STEPS, tmp_path / "source", format)
    with pytest.raises(syncline.InputError, match=message):
        project.train(tmp_path / "run", f"checkpoint.load_from={source}", "checkpoint.load_state=all")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_another_trainers_dcp_loads_with_its_optimizer(project, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(project.base["model"])
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(torch.tensor([[5, 6, 7]]), labels=torch.tensor([[5, 6, 7]])).loss.backward()
        optimizer.step()
    moments = {name: optimizer.state[parameter] for name, parameter in model.named_parameters()}
    dcp.save({"model": model.state_dict(), "optimizer": {"state": moments}}, checkpoint_id=tmp_path / "dcp")
    loading = [f"checkpoint.load_from={tmp_path / 'dcp'}", "checkpoint.load_state=all"]
    adam = (
        "optimizer.learning_rate=1e-3 optimizer.eps=1e-8 optimizer.schedule=constant optimizer.weight_decay=0"
    )
    config = project.config(tmp_path / "run", *loading, *adam.split(), "max_steps=3", "algorithm.beta=0")
    # Equal rewards give no gradient, so the step is the momentum's alone.
    syncline.train(config, lambda prompts, **_: [1.0] * len(prompts))
    optimizer.zero_grad(set_to_none=False)
    optimizer.param_groups[0]["weight_decay"] = 0
    optimizer.step()
    expected = {name: parameter.detach() for name, parameter in model.named_parameters()}
    torch.testing.assert_close(tiny.final_weights(config), expected, rtol=0, atol=1e-6)


@pytest.fixture
def foreign(two_layers, tmp_path):
    """The trained weights under other names, with gate and up fused, one transposed and one missing."""
    weights = load_file(Path(two_layers.unbroken.output_dir, "final/model.safetensors"))
    del weights["model.norm.weight"]
    for mlp in (f"model.layers.{layer}.mlp" for layer in range(2)):
        weights[f"{mlp}.fused"] = torch.cat(
            [weights.pop(f"{mlp}.{part}_proj.weight") for part in ("gate", "up")]
        )
    square = "model.layers.0.self_attn.o_proj.weight"
    weights[square] = weights[square].T.contiguous()
    (tmp_path / "foreign").mkdir()
    save_file({f"net.{name}": w for name, w in weights.items()}, tmp_path / "foreign/model.safetensors")
    return f"checkpoint.load_from={tmp_path / 'foreign'}"


def test_remap_fits_foreign_weights_to_a_split_model(two_layers, foreign, tmp_path):
    mlp = "model.layers.{n}.mlp"
    rules = [
        {"rename": "net.*", "to": "*"},
        {"split": f"{mlp}.fused", "to": [f"{mlp}.gate_proj.weight", f"{mlp}.up_proj.weight"]},
        {"transpose": "model.layers.0.self_attn.o_proj.weight"},
        {"keep": "model.norm.weight"},
    ]
    config = two_layers.train(
        tmp_path / "run", foreign, f"checkpoint.remap={rules}", "trainer.tp=2", *STANDSTILL
    )
    kept = {"model.norm.weight": stock_weights(config.model.path)["model.norm.weight"]}
    assert_same_bits(tiny.final_weights(config), tiny.final_weights(two_layers.unbroken) | kept)


def test_weights_that_do_not_fit_are_all_listed(two_layers, foreign, tmp_path):
    with pytest.raises(syncline.InputError) as refusal:
        two_layers.train(tmp_path / "run", foreign, "checkpoint.remap=[{rename: 'net.*', to: '*'}]")
    assert str(refusal.value).count("missing: ") == 5
    assert str(refusal.value).count("extra: ") == 2


@pytest.mark.parametrize("mode", [max, min])
def test_keep_best_keeps_the_best_across_a_resume(project, tmp_path, mode):
    best = f"checkpoint.keep_best={{metric: eval/entropy, mode: {mode.__name__}}}"
    settings = (
        best,
        "checkpoint.keep=1",
        "checkpoint.every=auto",
        "eval.every=1",
        "optimizer.schedule=constant",
    )
    project.train(tmp_path / "run", *settings, "max_steps=3")
    config = project.train(tmp_path / "run", *settings)
    winner = mode(runs.evaluations(config)[1:], key=lambda line: line["eval/entropy"])["step"]
    assert runs.saved_steps(config) == sorted({winner, STEPS})


def test_an_unknown_keep_best_metric_is_refused_before_training(project, tmp_path):
    config = project.config(tmp_path / "run", "checkpoint.keep_best=eval/rewrad", "eval.every=null")
    with pytest.raises(syncline.InputError, match=r"eval/rewrad. Did you mean eval/reward\? Use one of"):
        syncline.train(config)
    assert tiny.step_metrics(config) == []


@pytest.mark.parametrize(("quantize", "bits"), [("int8", 8), ("int4", 4)])
def test_a_run_resumes_from_quantised_moments(project, tmp_path, quantize, bits):
    config = project.stopped_at(3, tmp_path / "run", f"checkpoint.quantize={quantize}")
    syncline.train(config)
    runs.assert_same_run(config, project.unbroken)  # saving leaves the live moments alone
    small, full = (f / "rank-00000.safetensors" for f in (checkpoint(config, 5), project.checkpoint(5)))
    assert small.stat().st_size < (32 + 2 * (bits + 3)) / 96 * full.stat().st_size  # 3 for scales and header

    checkpoint(config, STEPS).rename(tmp_path / "last")
    project.train(config.output_dir)  # which saves in float32 again
    # The weights were exact, so the last step has the same gradient, and only the rounding carries on.
    assert tiny.step_metrics(config) == tiny.step_metrics(project.unbroken)
    rounded, after = (read_tensors(checkpoint(config, step)) for step in (5, 6))
    exact, exact_after = (read_tensors(project.checkpoint(step)) for step in (5, 6))
    for name in (name for name in exact if "@" in name):
        decay = 0.999 if name.endswith("_sq") else 0.9
        expected = exact_after[name] + decay * (rounded[name] - exact[name])
        assert (after[name] - expected).norm() <= 1e-6 * expected.norm(), name
        assert not torch.equal(rounded[name], exact[name]), name
