"""Saving, resuming and exporting in a loop of one's own."""

import resource
import shutil

import peft
import pytest
import torch

import syncline
from syncline import InputError, RunError, Sample
from tests import stock, tiny
from tests.checkpoint.states import flip
from tests.runtime.loops import exported, loop, policy_gradient

pytestmark = pytest.mark.usefixtures("reused_ranks")

# A large eps, or Adam would turn the rounding in a gradient near zero into a full-size update.
ADAMW = {"learning_rate": 3e-3, "eps": 1e-5, "schedule": "cosine", "weight_decay": 0.1}
SAMPLE = Sample(prompt_ids=[0, 7], completion_ids=[8, 9, 1], advantage=1.0)


@pytest.fixture(scope="module")
def config(tiny_model):
    return {
        "model": tiny_model(),
        "device": "cpu",
        "max_steps": 4,
        "optimizer": ADAMW,
        "roles": {"critic": {}},
    }


@pytest.fixture(scope="module")
def halfway(config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("halfway")
    return folder / "saved", loop(config, 2, folder)[0]


def step(runtime):
    runtime.forward_backward([SAMPLE], policy_gradient)
    return runtime.optim_step()


def test_a_loop_that_is_resumed_on_other_layouts_ends_as_the_unbroken_one(config, halfway, tmp_path):
    (saved, first), start = halfway, stock.weights(stock.load(config["model"])) | {"values": 0}
    drawn, state, weights = loop(config, 4, tmp_path / "unbroken")

    rest, same_state, same_weights = loop(config, 4, tmp_path / "same", saved)
    assert (first + rest, same_state) == (drawn, state)
    torch.testing.assert_close(same_weights, weights, rtol=0, atol=0)

    apart = {"trainer": {"pp": 2}, "driver": {"mode": "disaggregated"}}
    third = loop(config | apart, 3, tmp_path, saved)[0]
    # It replaces the checkpoint that it resumed from, and the earlier export.
    last, other_state, other_weights = loop(config | {"trainer": {"dp": 2}}, 4, tmp_path, tmp_path / "saved")
    assert (first + third + last, other_state) == (drawn, state)
    stock.assert_same_update(other_weights, weights, start, 1e-3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "same", "saved", "unbroken"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"lora": {}}, "lora was None"),
        ({"optimizer": {"name": "sgd"}}, "optimizer.name was 'adamw'"),
        ({"roles": {}}, "it trained critic, and this run doesn't"),
        ({"model": "other"}, "model: its weights have changed"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused(keys, words, config, halfway, tiny_model):
    keys = {"model": tiny_model(initializer_range=0.1)} if "model" in keys else keys
    with pytest.raises(InputError, match=f"(?s)belongs to another run.*{words}"):
        syncline.Runtime(config | keys, resume_from=halfway[0])


def test_only_a_whole_checkpoint_resumes(config, halfway, tmp_path):
    with pytest.raises(InputError, match="holds only weights"):
        syncline.Runtime(config, resume_from=config["model"])
    with pytest.raises(InputError, match="no such folder"):
        syncline.Runtime(config, resume_from=tmp_path / "saved")
    # As a kill between a save's two renames leaves it.
    shutil.copytree(halfway[0], tmp_path / ".replaced-saved")
    with syncline.Runtime(config, resume_from=tmp_path / "saved") as runtime:
        assert runtime.steps_done == 2
        for leftover in (".saving-saved-0123abcd", ".deleting-0123abcd"):  # and one before or after them
            shutil.copytree(halfway[0], tmp_path / leftover)
        runtime.save(tmp_path / "saved")
        assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    (state := tmp_path / "saved/flow.json").write_bytes(state.read_bytes().replace(b"0.", b"1."))
    with pytest.raises(InputError, match=r"flow\.json"):
        syncline.Runtime(config, resume_from=tmp_path / "saved")


def test_a_save_or_an_export_replaces_only_its_own_files_and_a_refusal_loses_nothing(config, tmp_path):
    model = shutil.copytree(config["model"], tmp_path / "model")
    (mine := tmp_path / "mine").mkdir()
    (mine / "config.json").write_text("mine")
    with syncline.Runtime(config | {"model": model}) as runtime:
        for write in (runtime.save, runtime.export):
            for path, words in [
                (mine, "path: .*mine"),
                (mine / "config.json", "is a file"),
                (model, "model names"),
            ]:
                with pytest.raises(InputError, match=words):
                    write(path)
            write(folder := tmp_path / "new" / write.__name__)
            (folder / "notes.txt").write_text("kept")
            step(runtime)
            write(folder)
            assert (folder / "notes.txt").read_text() == "kept"
        assert (mine / "config.json").read_text() == "mine"

        runtime.state["lock"] = object()
        with pytest.raises(InputError, match=r"state\['lock'\] is of type"):
            runtime.save(tmp_path / "new/save")
        runtime.state.clear()
        runtime.forward_backward([SAMPLE], policy_gradient)
        runtime.optim_step(learning_rate=1e30)
        with pytest.raises(RunError, match="has diverged"):
            runtime.save(tmp_path / "new/save")
    with syncline.Runtime(config, resume_from=tmp_path / "new/save") as runtime:  # where the model has moved
        assert runtime.steps_done == 1


def test_an_export_that_overflows_ends_nothing(config, tmp_path):
    with syncline.Runtime(config | {"export": {"dtype": "float16"}}) as runtime:
        runtime.forward_backward([SAMPLE], policy_gradient)
        runtime.optim_step(learning_rate=1e5)
        with pytest.raises(syncline.SynclineError, match="float16"):
            runtime.export(tmp_path / "model")
        assert not any(tmp_path.iterdir()) and runtime.forward([SAMPLE])


def limit_files(_, size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def test_a_full_disk_costs_neither_the_ranks_nor_the_last_save(config, halfway, tmp_path):
    saved = shutil.copytree(halfway[0], tmp_path / "saved")
    with syncline.Runtime(config | {"trainer": {"dp": 2}}, resume_from=saved) as runtime:
        runtime.workers.trainers.call(limit_files, 0)  # too full even for a rank to write down its failure
        for write, path in [(runtime.save, saved), (runtime.export, tmp_path / "model")]:
            with pytest.raises(RunError, match="File too large"):
                write(path)
        runtime.workers.trainers.call(limit_files, resource.getrlimit(resource.RLIMIT_FSIZE)[0])
        assert [*tmp_path.iterdir()] == [saved] and (saved / "flow.json").exists()
        runtime.save(saved)


def test_lora_has_its_reference_within_it_resumes_and_exports_for_peft(config, tmp_path):
    config = config | {"lora": {}, "roles": {"reference": {}}}
    with syncline.Runtime(config) as runtime:
        step(runtime)
        runtime.save(tmp_path / "saved")
        expected = step(runtime)
    with syncline.Runtime(config, resume_from=tmp_path / "saved") as runtime, torch.no_grad():
        assert step(runtime) == expected
        runtime.export(tmp_path / "model")
        base, merged = stock.load(config["model"]), stock.load(tmp_path / "model")
        adapted = peft.PeftModel.from_pretrained(stock.load(config["model"]), tmp_path / "model/adapter")
        for name, model in [("reference", base), ("policy", merged), ("policy", adapted)]:
            logprobs = stock.logprobs(model, SAMPLE.prompt_ids, SAMPLE.completion_ids)
            torch.testing.assert_close(runtime.forward([SAMPLE], name), [logprobs], atol=1e-4, rtol=0)


def test_a_loop_goes_on_from_a_runs_checkpoint_and_a_run_from_a_loops(run_config, tmp_path):
    adamw = ["optimizer.name=adamw", "optimizer.learning_rate=1e-3"]
    syncline.train(first := run_config("first", *adamw, "max_steps=1"))
    with syncline.Runtime(first, resume_from=tmp_path / "first/checkpoints/step-000001") as runtime:
        torch.testing.assert_close(
            exported(runtime, tmp_path / "model"), tiny.final_weights(first), rtol=0, atol=0
        )
        assert step(runtime)["step"] == 2
        runtime.save(tmp_path / "saved")
    loads = [f"checkpoint.load_from={tmp_path / 'saved'}", "checkpoint.load_state=all"]
    syncline.train(second := run_config("second", *adamw, *loads))
    assert [line["step"] for line in tiny.step_metrics(second)] == [3]


@pytest.mark.parametrize(("name", "index"), [("flow.json", -4), ("rank-00000.safetensors", -1)])
def test_damage_is_named_by_a_resume_and_by_a_start_from_all_of_a_state(config, tmp_path, name, index):
    with syncline.Runtime(config) as runtime:
        runtime.state["seen"] = 4
        runtime.save(tmp_path)
    flip(tmp_path / name, index)  # which makes a 5 of that 4
    loading = {"checkpoint": {"load_from": str(tmp_path), "load_state": "all"}}
    for arguments in [(config, tmp_path), (config | loading,)]:
        with pytest.raises(InputError, match=f"{name}: .* checksum"):
            syncline.Runtime(*arguments)
