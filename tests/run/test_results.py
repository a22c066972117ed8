"""Exit status 0 means that final/ is sound, holds what was learnt, and answers the config that was given."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import syncline
from tests import command, tiny
from tests.recipes import runs
from tests.recipes.lessons import offline_config

pytestmark = pytest.mark.usefixtures("no_report")
ONE_EPOCH = [
    "max_steps=null",
    "epochs=1",
    "batch_size=1",
    "data.shuffle=false",
    "algorithm.num_generations=2",
]
JUDGE = """
import os

def score(completion_ids, n, **_):
    fails = str(n[0]) in os.environ["FAILING_ROWS"]
    return [float("nan") if fails else sum(ids) % 7 for ids in completion_ids]
"""


@pytest.fixture
def judged(quick_config, tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE)
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": "Go", "n": n}) + "\n" for n in range(10))
    )
    overrides = [f"data.train={tmp_path}/rows.jsonl", f"rewards=['{tmp_path}/judge.py:score']", *ONE_EPOCH]
    return quick_config("run", *overrides, "rollout.max_completion_length=2")


def test_a_scorer_that_fails_until_the_data_runs_out_is_a_failure_and_loses_no_row(judged, monkeypatch):
    monkeypatch.setenv("FAILING_ROWS", "123456789")
    for _ in range(2):
        ended = command.syncline("train", judged)
        assert ended.status == 1
        assert "step 1 of 10, and the last 9 batches made no optimizer step: scoring failed" in ended.err
        assert not Path(judged.output_dir, "final").exists()
    monkeypatch.setenv("FAILING_ROWS", "9")  # a batch here and there is borne
    assert command.syncline("train", judged).status == 0
    assert sorted({line["row"] for line in tiny.read_log(judged, "samples")}) == list(range(9))


def test_dynamic_sampling_hides_no_failed_batch(judged, monkeypatch):
    monkeypatch.setenv("FAILING_ROWS", "6789")
    ended = command.syncline("train", judged, "driver.dynamic_sampling=true")
    assert ended.status == 1 and "scoring failed" in ended.err


def test_a_run_in_which_most_batches_failed_is_a_failure(judged, monkeypatch):
    monkeypatch.setenv("FAILING_ROWS", "0124578")
    for _ in range(2):
        ended = command.syncline("train", judged)
        assert ended.status == 1 and "most batches (7)" in ended.err
    assert command.syncline("train", judged, "max_steps=3", "epochs=null").status == 0


@pytest.mark.parametrize("rate", [1e25, 3e38])
def test_a_run_that_diverges_fails_and_keeps_its_last_sound_checkpoint(tiny_model, tmp_path, rate):
    def config(*overrides):
        return offline_config(
            tiny_model(num_hidden_layers=1),
            tmp_path / "run",
            "sft",
            "checkpoint={every: 1, keep: 1}",
            *overrides,
        )

    syncline.train(config("max_steps=1"))
    sound = tiny.final_weights(config())
    wild = config(
        "max_steps=2",
        f"optimizer.learning_rate={rate}",
        "optimizer.max_grad_norm=null",
        "optimizer.weight_decay=1",
    )
    ended = command.syncline("train", wild)
    assert ended.status == 1 and "diverged: after step 2" in ended.err and "step 1 stays" in ended.err
    assert runs.saved_steps(wild) == [1]
    runs.assert_same_bits(tiny.final_weights(wild), sound)


def test_weights_that_overflow_the_export_are_a_failure_that_a_wider_dtype_mends(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(num_hidden_layers=1), tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    weights["model.layers.0.mlp.up_proj.weight"][0, 0] = 7e4
    save_file(weights, model / "model.safetensors")
    config = offline_config(model, tmp_path / "run", "sft", "max_steps=1", "export.dtype=float16")
    ended = command.syncline("train", config)
    assert ended.status == 1 and "up_proj.weight" in ended.err and "export.dtype" in ended.err
    assert not (tmp_path / "run/final").exists()
    assert command.syncline("train", config, "export.dtype=float32").status == 0


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("optimizer.learning_rate=0.5", "optimizer.learning_rate was 0.003 and is now 0.5"),
        ("rewards=[exact_match]", "rewards was .*letters.* and is now .*exact_match"),
        ("rewards.0.weight=2", "'weight': 1.0.* and is now .*'weight': 2.0"),
        ("rollout.dtype=bfloat16", "rollout.dtype was 'float32' and is now 'bfloat16'"),
        ("max_steps=3", "max_steps=3, but .* is past that, at step 6"),
        ("max_steps=null epochs=1", "epochs=1, but .* is past that"),
    ],
)
def test_a_finished_run_is_no_answer_to_another_config(project, tmp_path, change, named):
    shutil.copytree(project.unbroken.output_dir, tmp_path / "run")
    config = project.config(tmp_path / "run", *change.split())
    before = runs.files_in(config)
    with pytest.raises(syncline.InputError, match=named):
        syncline.train(config)
    assert runs.files_in(config) == before


def test_a_finished_run_answers_the_same_config_spelt_otherwise(project, tmp_path):
    shutil.copytree(project.unbroken.output_dir, tmp_path / "run")
    reward = tmp_path / "trapped_reward.py"
    reward.write_text(Path(runs.__file__).with_name(reward.name).read_text() + "# a note\ndef other(): ...\n")
    same = [
        f"rewards=['{reward}:letters']",
        "rewards.0.timeout_s=99",
        "dtype=float32",
        "data.max_length=8192",
        "driver.mode=disaggregated",
    ]
    assert syncline.train(project.config(tmp_path / "run", *same)) == {}
    reward.write_text(reward.read_text().replace("% 7", "% 5"))
    with pytest.raises(syncline.InputError, match="the code or the arguments of rewards have changed"):
        syncline.train(project.config(tmp_path / "run", *same))


def test_a_finished_run_is_no_answer_to_another_function_from_python(quick_config):
    def longer_than(limit):
        return lambda completions, **_: [len(text) > limit for text in completions]

    config = quick_config("run", "max_steps=1")
    syncline.train(config, rewards=[longer_than(3)])
    assert syncline.train(config, rewards=[longer_than(3)]) == {}
    for other in (longer_than(4), lambda completions, **_: [0] * len(completions)):
        with pytest.raises(syncline.InputError, match="rewards have changed"):
            syncline.train(config, rewards=[other])


def test_a_fault_lets_a_reward_be_mended_and_passes_off_no_other_config(quick_config, tmp_path):
    def train(steps, breaks_at, *overrides):
        def score(completion_ids, trainer_state, **_):
            return [sum(ids) % 7 / (trainer_state.global_step != breaks_at) for ids in completion_ids]

        config = quick_config("run", f"max_steps={steps}", f"data.eval={tmp_path}/train.jsonl", *overrides)
        return syncline.train(config, rewards=[score])

    with pytest.raises(syncline.InputError, match="ZeroDivisionError"):  # in the closing evaluation
        train(1, 1)
    with pytest.raises(syncline.InputError, match="learning_rate was 0.1 and is now 0.9"):
        train(1, 9, "optimizer.learning_rate=0.9")
    assert "eval/reward" in train(1, 9)
    with pytest.raises(syncline.InputError, match="ZeroDivisionError"):
        train(2, 1)
    with pytest.raises(syncline.InputError, match="rewards have changed"):
        train(1, 1)
    train(1, 9)


def test_a_finished_run_is_no_answer_to_another_optimizer_of_its_critic(quick_config):
    ppo = ["max_steps=1", "algorithm.name=ppo"]
    syncline.train(quick_config("run", *ppo))
    with pytest.raises(
        syncline.InputError, match="roles.critic.optimizer.learning_rate was 0.1 and is now 0.5"
    ):
        syncline.train(quick_config("run", *ppo, "roles.critic.optimizer={name: sgd, learning_rate: 0.5}"))


def test_a_stopped_run_with_a_schedule_can_be_taken_as_it_is(project, tmp_path):
    config = project.stopped_at(2, tmp_path / "run", "max_steps=2")
    syncline.train(config)
    saved = runs.read_tensors(project.checkpoint(2))
    assert all(weight.equal(saved[name]) for name, weight in tiny.final_weights(config).items())


def test_a_finished_run_whose_model_is_missing_or_damaged_is_not_called_done(project, tmp_path):
    shutil.copytree(project.unbroken.output_dir, tmp_path / "run")
    config, weights = project.config(tmp_path / "run"), tmp_path / "run/final/model.safetensors"
    for file in (weights, weights.with_name("tokenizer.json")):
        file.write_bytes(file.read_bytes()[:-9])
        with pytest.raises(syncline.InputError, match=f"{file.name} has been changed"):
            syncline.train(config)
        file.unlink()
        syncline.train(config)
    runs.assert_same_run(config, project.unbroken)


@pytest.mark.parametrize("setting", ["checkpoint.load_from={start}", "lora={{rank: 2}}"])
def test_eval_of_a_dpo_runs_result_gives_the_runs_last_figures(tiny_model, tmp_path, setting):
    setting = setting.format(start=tiny_model(num_hidden_layers=1, initializer_range=0.1))
    config = offline_config(tiny_model(num_hidden_layers=1), tmp_path / "run", "dpo", setting)
    last = {name: value for name, value in syncline.train(config).items() if name.startswith("eval/")}
    assert abs(last["eval/loss"] - 0.693) > 0.01
    models = [tmp_path / "run/final"]
    if "lora" in setting:
        models.append(shutil.copytree(models[0], tmp_path / "copy"))
    for model in models:
        ended = command.syncline("eval", config, f"model={model}", "--json")
        assert json.loads(ended.out.splitlines()[-1]) == pytest.approx(last, rel=1e-3, abs=1e-3)


def test_eval_of_a_second_dpo_stage_and_of_a_moved_project(tiny_model, tmp_path):
    def loss(config, *overrides):
        ended = command.syncline("eval", config, *overrides, "--json")
        return json.loads(ended.out.splitlines()[-1])["eval/loss"]

    base = shutil.copytree(tiny_model(num_hidden_layers=1), tmp_path / "a/base")
    first = syncline.train(offline_config(base, tmp_path / "a/first", "dpo", "max_steps=1"))["eval/loss"]
    second = offline_config(tmp_path / "a/first/final", tmp_path / "second", "dpo", "max_steps=1")
    expected = syncline.train(second)["eval/loss"]
    assert loss(second) == pytest.approx(math.log(2))
    assert loss(second, f"checkpoint.load_from={runs.checkpoint(second, 1)}") == pytest.approx(expected)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    config = offline_config(moved / "base", moved / "first", "dpo")
    assert loss(config, f"model={moved}/first/final") == pytest.approx(first)


def test_the_merged_model_of_a_bfloat16_lora_run_keeps_what_was_learnt(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model(num_hidden_layers=1), tmp_path / "model")
    base = {name: weight.bfloat16() for name, weight in load_file(model / "model.safetensors").items()}
    save_file(base, model / "model.safetensors")
    overrides = [
        "dtype=bfloat16",
        "lora={rank: 4, alpha: 8}",
        "optimizer=null",
        "max_steps=20",
        "data.eval=null",
    ]
    config = offline_config(model, tmp_path / "run", "dpo", *overrides, "batch_size=1")
    syncline.train(config)
    merged, adapter = (
        tiny.final_weights(config),
        load_file(tmp_path / "run/final/adapter/adapter_model.safetensors"),
    )
    for name in (name for name in base if name.endswith("_proj.weight")):
        a, b = (adapter[f"base_model.model.{name.removesuffix('weight')}lora_{side}.weight"] for side in "AB")
        learnt = 2 * b.double() @ a.double()
        kept = merged[name].double() - base[name].double()
        assert torch.linalg.norm(kept - learnt) < 0.1 * torch.linalg.norm(learnt)
