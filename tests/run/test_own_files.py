"""A run replaces or deletes only what it wrote itself, and never what it was told to read."""

import errno
import fcntl
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import syncline
from syncline.config.load import load_config
from syncline.runtime.export_folder import ExportFolder
from tests import command, tiny
from tests.configs import dump_config
from tests.properties import seeded
from tests.recipes import runs
from tests.recipes.lessons import offline_config


@pytest.fixture(scope="module")
def sft(tiny_model):
    model = tiny_model(num_hidden_layers=1)
    quick = ["max_steps=1", "batch_size=1", "data.eval=null", "checkpoint.keep=1"]
    return lambda folder, *overrides: offline_config(model, folder, "sft", *quick, *overrides)


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def assert_kept(folder, files):
    assert {name: (folder / name).read_bytes() for name in files} == files


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("config.yaml", []),
        ("metrics.jsonl", []),
        ("samples.jsonl", []),
        ("report.html", []),
        ("checkpoints", []),
        ("timeline.json", ["trainer.pipeline.timeline_step=1"]),
        ("wandb.json", ["log.to=wandb"]),
        ("final/model.safetensors", []),
        ("final/tokenizer.json", []),
    ],
)
def test_a_file_in_the_way_is_refused_by_name(sft, tmp_path, name, overrides):
    put(tmp_path / "run", {name: b'{"step": 1}\n'})
    config = sft(tmp_path / "run", *overrides)
    before = runs.files_in(config)
    ended = command.syncline("train", config)
    assert ended.status == 2 and str(tmp_path / "run" / name) in ended.err
    assert runs.files_in(config) == before


@pytest.mark.parametrize("source", ["samples.jsonl", "*.jsonl", "**/*.jsonl"])
def test_the_data_is_never_one_of_the_runs_own_files(sft, tmp_path, source):
    config = sft(tmp_path / "run", f"data.train={tmp_path}/run/{source}")
    put(
        tmp_path / "run",
        {source.replace("**/", "").replace("*", "rows"): (tmp_path / "run.jsonl").read_bytes()},
    )
    before = runs.files_in(config)
    with pytest.raises(syncline.InputError, match="data.train names .*jsonl, which this run would write"):
        syncline.train(config)
    assert runs.files_in(config) == before


NAMES = [
    *(
        "config.yaml",
        "metrics.jsonl",
        "samples.jsonl",
        "report.html",
        "timeline.json",
        "wandb.json",
        "notes.txt",
    ),
    *(
        ".lock",
        ".config.yaml.draft",
        ".final-draft/a",
        ".final-old/a",
        "tensorboard/events",
        ".syncline-files",
    ),
    *("checkpoints/notes.txt", "checkpoints/.saving-up/a", "checkpoints/.deleting-later/a"),
    *(
        "checkpoints/.replaced-step-000001/a",
        "checkpoints/step-000001/notes.txt",
        "checkpoints/step-000002/a",
    ),
    *(
        "final/README.md",
        "final/model.gguf",
        "final/.git/HEAD",
        "final/adapter/notes.txt",
        "final/config.json",
    ),
    *("final/model.safetensors", "final/model-00001-of-00002.safetensors", "final/.syncline-step"),
]
FILES = st.dictionaries(
    st.sampled_from(NAMES), st.binary(min_size=1, max_size=8).map(b"mine".__add__), max_size=3
)
HARMLESS = {name: b"mine" for name in NAMES if Path(name).name in ("a", "notes.txt", "events", ".lock")}
del HARMLESS["checkpoints/step-000002/a"]


@seeded(12)
@given(first=FILES, later=FILES)
@example(first={}, later=HARMLESS)
def test_whatever_lies_in_the_folder_stays_through_a_run_a_refusal_and_a_longer_run(
    sft, tmp_path_factory, first, later
):
    folder = tmp_path_factory.mktemp("files") / "run"
    planted = {}
    for files, overrides in [(first, []), (later, ["seed=1"]), ({}, ["max_steps=2"])]:
        put(folder, files)
        planted |= files
        with suppress(syncline.InputError):
            syncline.train(sft(folder, *overrides))
        assert_kept(folder, planted)
    if later == HARMLESS:
        assert [line["step"] for line in tiny.step_metrics(sft(folder))] == [1, 2]


def test_a_longer_run_replaces_the_model_and_keeps_what_the_user_added(sft, tmp_path):
    config = sft(tmp_path / "run")
    syncline.train(config)
    added = {"README.md": b"A model card", "model.gguf": b"GGUF", ".git/HEAD": b"ref: refs/heads/main"}
    put(tmp_path / "run/final", added)
    syncline.train(sft(tmp_path / "run", "max_steps=2"))
    assert_kept(tmp_path / "run/final", added)
    runs.assert_same_bits(tiny.final_weights(config), runs.read_tensors(runs.checkpoint(config, 2)))
    assert runs.saved_steps(config) == [2]

    settings = json.loads((tmp_path / "run/final/config.json").read_text()) | {"use_cache": False}
    edited = {"generation_config.json": b'{"temperature": 0.5}', "config.json": json.dumps(settings).encode()}
    put(tmp_path / "run/final", edited)
    assert syncline.train(sft(tmp_path / "run", "max_steps=2")) == {}
    syncline.train(sft(tmp_path / "run", "max_steps=3"))
    assert_kept(tmp_path / "run/final", added | edited)
    syncline.train(sft(tmp_path / "run", "max_steps=3", "export.dtype=bfloat16"))
    assert json.loads((tmp_path / "run/final/config.json").read_text()) == settings | {"dtype": "bfloat16"}


def test_a_rewards_argument_is_no_glob(quick_config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reward = {
        "name": lambda completions, bold, **_: [bold in str(c) for c in completions],
        "args": {"bold": "**"},
    }
    config = quick_config("run", "max_steps=1", "rewards=[{name: regex, args: {pattern: '**'}}]")
    assert syncline.train(config, rewards=[reward])["step"] == 1


@pytest.mark.parametrize("renames", [1, 3])
def test_an_export_that_is_cut_short_mixes_no_two_models_and_is_made_again(
    sft, tmp_path, monkeypatch, renames
):
    syncline.train(sft(tmp_path / "run"))
    config, install, rename, done = (
        sft(tmp_path / "run", "max_steps=2"),
        ExportFolder.install,
        Path.replace,
        [],
    )

    def cut_short(path, target):
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(rename(path, target))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            ExportFolder, "install", lambda *a: (patch.setattr(Path, "replace", cut_short), install(*a))
        )
        syncline.train(config)
    assert not (tmp_path / "run/final/model.safetensors").exists()
    syncline.train(config)
    runs.assert_same_bits(tiny.final_weights(config), runs.read_tensors(runs.checkpoint(config, 2)))


def test_a_run_resumes_from_its_own_config_and_leaves_it_as_the_user_has_it(sft, tmp_path):
    syncline.train(sft(tmp_path / "run"))
    own = tmp_path / "run/config.yaml"
    own.write_text(edited := "# longer\n" + own.read_text().replace("max_steps: 1", "max_steps: 2"))
    assert syncline.train(own)["step"] == 2
    assert own.read_text() == edited
    with pytest.raises(syncline.InputError, match="config.yaml has been changed"):
        syncline.train(sft(tmp_path / "run", "max_steps=3"))


def test_the_users_config_in_output_dir_is_refused(sft, tmp_path):
    put(tmp_path / "run", {"config.yaml": (text := dump_config(sft(tmp_path / "run")).encode())})
    with pytest.raises(syncline.InputError, match="config.yaml was not written by this run"):
        syncline.train(load_config(tmp_path / "run/config.yaml"))
    assert runs.files_in(sft(tmp_path / "run")) == {tmp_path / "run/config.yaml": text}


def test_load_from_cannot_roll_a_run_back_in_place_and_what_it_names_is_never_pruned(sft, tmp_path):
    config = sft(tmp_path / "run", "max_steps=2", "checkpoint.every=1", "checkpoint.keep=2")
    syncline.train(config)
    before = runs.files_in(config)
    with pytest.raises(syncline.InputError, match="older checkpoint.*another output_dir"):
        syncline.train(
            sft(tmp_path / "run", "max_steps=4", f"checkpoint.load_from={runs.checkpoint(config, 1)}")
        )
    assert runs.files_in(config) == before
    syncline.train(sft(tmp_path / "run", "max_steps=4", f"checkpoint.load_from={runs.checkpoint(config, 2)}"))
    assert runs.saved_steps(config) == [2, 4]


def test_a_model_that_the_run_reads_is_not_replaced_by_its_result(quick_config, tmp_path):
    syncline.train(quick_config("run", "max_steps=1", "algorithm.name=flow"), flow=reinforce)
    teacher = f"roles.extra.teacher.model={tmp_path}/run/final"
    with pytest.raises(syncline.InputError, match="teacher.model names .*final, which this run would write"):
        syncline.train(quick_config("run", "max_steps=2", "algorithm.name=flow", teacher), flow=reinforce)


def reinforce(groups, context):
    context.step(groups[0], lambda logprobs, sample: -sample.reward * logprobs)


def test_a_copy_without_hidden_files_resumes(sft, tmp_path):
    syncline.train(sft(tmp_path / "run"))
    shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "final"))
    assert syncline.train(sft(tmp_path / "copy", "max_steps=2"))["step"] == 2
    assert json.loads((tmp_path / "copy/final/.syncline-step").read_text())["step"] == 2


def test_a_disk_without_locks_is_refused(sft, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    ended = command.syncline("train", sft(tmp_path / "run"))
    assert ended.status == 2 and "has no file locks" in ended.err
