"""The same command again gives the run that never stopped."""

import json
import shutil
from pathlib import Path

import pytest

import syncline
from syncline.checkpoint.writer import ShardWriter
from tests import command, tiny
from tests.checkpoint.states import flip
from tests.matrix import case
from tests.recipes import runs
from tests.recipes.runs import STEPS, assert_same_bits, assert_same_run, checkpoint, read_tensors

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")
CONSTANT = "optimizer.schedule=constant"  # any other depends on max_steps


@pytest.mark.parametrize("step", range(1, STEPS + 1))
def test_a_resume_at_any_step_is_bit_identical(project, tmp_path, capsys, step):
    config = project.stopped_at(step, tmp_path / "run")
    for name in ("metrics", "samples"):
        with Path(config.output_dir, f"{name}.jsonl").open("a") as log:
            log.write('{"step": 1, "torn by a ki')
    syncline.train(config)
    assert f"Resuming from {checkpoint(config, step)}" in capsys.readouterr().out
    assert_same_run(config, project.unbroken)
    assert_same_bits(read_tensors(checkpoint(config, STEPS)), read_tensors(project.checkpoint(STEPS)))
    assert tiny.step_metrics(config)[-1]["kl"] > 0


@pytest.mark.parametrize(
    ("settings", "short", "long"),
    [
        ("optimizer.warmup_steps=2", "max_steps=1", "max_steps=3"),
        ("algorithm.num_minibatches=2 algorithm.num_iterations=2", "max_steps=4", "max_steps=8"),
        ("max_steps=null batch_size=7", "epochs=1", "epochs=3"),
        ("trainer.dp=2 trainer.sharding.stage=3 trainer.tp=2 rollout.dp=1", "max_steps=1", "max_steps=2"),
    ],
)
def test_a_finished_run_goes_on_as_if_it_had_been_longer(project, tmp_path, settings, short, long):
    settings = [CONSTANT, *settings.split()]
    project.train(tmp_path / "parts", *settings, short)
    assert_same_run(*(project.train(tmp_path / name, *settings, long) for name in ("parts", "whole")))


@pytest.fixture(scope="module")
def one_process(two_layers):
    return two_layers.train(two_layers.folder / "one-process", CONSTANT, "max_steps=4")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        case(
            "trainer.dp=2 trainer.sharding.stage=2",
            "trainer.dp=3 trainer.sharding.stage=3 rollout.dp=1",
            always=False,
        ),
        ("trainer.dp=2 trainer.sharding.stage=1", "trainer.tp=2 trainer.pp=2 rollout.tp=3"),
        ("trainer.cp=2 rollout.dp=1", "trainer.cp=3 trainer.sharding.stage=3 rollout.dp=1"),
        case("trainer.dp=2", "trainer.cp=2 trainer.tp=2", always=False),
        case("trainer.tp=4", "trainer.dp=2 trainer.sharding.stage=0 rollout.pp=2", always=False),
        case("trainer.pp=2 trainer.dp=2 rollout.dp=1", "", always=False),
        case("", "trainer.tp=3", always=False),
    ],
)
def test_another_layout_loads_the_same_bits_and_makes_the_same_run(
    two_layers, one_process, tmp_path, before, after
):
    def train(layout, *overrides):
        return two_layers.train(tmp_path / "run", CONSTANT, *layout.split(), *overrides)

    saved = checkpoint(train(before, "max_steps=2", "data.eval=null", "eval=null"), 2)
    state = read_tensors(saved)
    # With no step left, the closing evaluation makes the new layout save just what it loaded.
    shutil.rmtree(tmp_path / "run/final")
    manifest = (saved / "manifest.json").read_bytes()
    train(after, "max_steps=2")
    assert (saved / "manifest.json").read_bytes() != manifest
    assert_same_bits(read_tensors(saved), state)

    config = train(after, "max_steps=4")
    assert tiny.sampled_tokens(config) == tiny.sampled_tokens(one_process)
    for found, expected in zip(tiny.step_metrics(config), tiny.step_metrics(one_process), strict=True):
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-4)
    start, expected = read_tensors(config.model.path), tiny.final_weights(one_process)
    for name, weight in tiny.final_weights(config).items():
        assert (weight - expected[name]).norm() <= 1e-3 * (expected[name] - start[name]).norm(), name


def test_a_finished_run_says_so_and_changes_nothing(project, tmp_path):
    shutil.copytree(project.unbroken.output_dir, tmp_path / "run")
    config = project.config(tmp_path / "run")
    before = runs.files_in(config)
    ended = command.syncline("train", config)
    assert ended.status == 0 and f"already finished, at step {STEPS}" in ended.out
    assert syncline.train(config) == {}
    assert runs.files_in(config) == before


def test_a_finished_run_exports_again_in_another_dtype(project, tmp_path):
    shutil.copytree(project.unbroken.output_dir, tmp_path / "run")
    config = project.train(tmp_path / "run", "export.dtype=bfloat16")
    expected = {name: weight.bfloat16() for name, weight in tiny.final_weights(project.unbroken).items()}
    assert_same_bits(tiny.final_weights(config), expected)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("algorithm.beta=0.1", "algorithm.beta was 0.05 and is now 0.1"),
        ("seed=1", "seed was 0 and is now 1"),
        ("optimizer.eps=1e-8 optimizer.name=sgd", "optimizer.name was 'adamw' and is now 'sgd'"),
        ("data.train={held_out}", "data.train was .*train.jsonl' and is now .*eval.jsonl'"),
        ("model={trained}", "model.path was .* and is now .*final'"),
    ],
)
def test_another_run_is_refused_with_the_difference(project, tmp_path, change, named):
    paths = {"held_out": project.folder / "eval.jsonl", "trained": Path(project.unbroken.output_dir, "final")}
    config = project.stopped_at(2, tmp_path / "run", *change.format(**paths).split())
    before = runs.files_in(config)
    with pytest.raises(syncline.InputError, match=f"(?s)another run.*{named}.*another output_dir"):
        syncline.train(config)
    assert runs.files_in(config) == before


@pytest.mark.parametrize(
    ("key", "text"),
    [("data.train", json.dumps(tiny.ROWS[0]) + "\n"), ("model.chat_template", tiny.CHAT_TEMPLATE)],
    ids=["data", "template"],
)
def test_a_file_counts_by_its_contents_and_not_its_path(project, tmp_path, key, text):
    def train(path, steps):
        return project.train(tmp_path / "run", f"{key}={path}", f"max_steps={steps}")

    first, moved = tmp_path / "first.jsonl", tmp_path / "moved.jsonl"
    first.write_text(text)
    train(first, 1)
    first.write_text(text * 2)
    with pytest.raises(syncline.InputError, match=f"(?s)another run.*{key}"):
        train(first, 2)
    moved.write_text(text)
    assert runs.saved_steps(train(moved, 2)) == [1, 2]


def test_a_new_learning_rate_is_used_with_a_warning(project, tmp_path, caplog):
    config = project.stopped_at(STEPS - 1, tmp_path / "run", "optimizer.learning_rate=6e-3")
    expected = 2 * tiny.step_metrics(project.unbroken)[-1]["learning_rate"]
    assert syncline.train(config)["learning_rate"] == pytest.approx(expected)
    assert "optimizer.learning_rate was 0.003 and is now 0.006" in caplog.text


def test_a_finished_model_without_checkpoints_is_not_overwritten(project, tmp_path):
    shutil.copytree(project.unbroken.output_dir, tmp_path / "run", ignore=shutil.ignore_patterns("step-*"))
    with pytest.raises(syncline.InputError, match="holds a finished model"):
        project.train(tmp_path / "run")
    assert_same_run(project.config(tmp_path / "run"), project.unbroken)


def test_a_resume_needs_only_the_checkpoint(project, tmp_path):
    moved = shutil.copytree(project.base["model"], tmp_path / "model")
    config = project.config(tmp_path / "run", f"model={moved}")
    shutil.copytree(project.checkpoint(4), checkpoint(config, 4))
    syncline.train(config)
    assert tiny.step_metrics(config) == tiny.step_metrics(project.unbroken)[4:]
    assert_same_bits(tiny.final_weights(config), tiny.final_weights(project.unbroken))


@pytest.mark.parametrize(
    ("every", "limit", "expected"),
    [(5, "null", ["reserve", "copy", "last"]), (6, "null", ["last"]), (6, "9m", ["reserve", "last"])],
)
def test_buffers_are_made_ahead_of_a_save_and_only_for_one(
    project, tmp_path, monkeypatch, every, limit, expected
):
    config = project.stopped_at(4, tmp_path / "run", f"checkpoint.every={every}", f"time_limit={limit}")
    calls, reserve, save = [], ShardWriter.reserve, ShardWriter.save
    monkeypatch.setattr(ShardWriter, "reserve", lambda *args: calls.append("reserve") or reserve(*args))
    monkeypatch.setattr(
        ShardWriter, "save", lambda *args: calls.append("last" if args[3] else "copy") or save(*args)
    )
    syncline.train(config)
    assert calls == expected


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("file", "damage"),
    [("rank-00000.safetensors", flip_a_bit), ("manifest.json", flip_a_bit), ("config.json", Path.unlink)],
)
def test_a_damaged_newest_checkpoint_is_named_and_passed_over(project, tmp_path, caplog, file, damage):
    config = project.stopped_at(5, tmp_path / "run")
    damage(checkpoint(config, 5) / file)
    syncline.train(config)
    assert f"step-000005/{file}" in caplog.text
    assert (tmp_path / "run/checkpoints/damaged-step-000005").is_dir()
    assert_same_run(config, project.unbroken)


@pytest.mark.parametrize(
    "layout", ["trainer.dp=2", pytest.param("trainer.tp=2", marks=pytest.mark.exhaustive)]
)
def test_ranks_that_find_damage_late_in_their_load_fall_back_past_it(project, tmp_path, layout):
    damaged, clean = (
        project.stopped_at(step, tmp_path / name, layout, "cluster.max_restarts=0")
        for name, step in (("damaged", 5), ("clean", 4))
    )
    flip(checkpoint(damaged, 5) / "rank-00000.safetensors", -1)
    before = (checkpoint(damaged, 5) / "rank-00000.safetensors").read_bytes()
    for config in (damaged, clean):
        syncline.train(config)
    assert_same_run(damaged, clean)
    assert (
        tmp_path / "damaged/checkpoints/damaged-step-000005/rank-00000.safetensors"
    ).read_bytes() == before


def test_a_run_with_only_damaged_checkpoints_is_left_alone(project, tmp_path):
    config = project.stopped_at(2, tmp_path / "run")
    for step in (1, 2):
        flip_a_bit(checkpoint(config, step) / "rank-00000.safetensors")
    before = runs.files_in(config)
    with pytest.raises(syncline.InputError, match="rank-00000.safetensors"):
        syncline.train(config)
    assert runs.files_in(config) == before
