"""Runs that the first release stopped midway resume to the result that it would have reached.

Never make the folders in version-1/ anew: they stand for the runs that users have on disk. Commit ce8bcf8 wrote
them in one process on a CPU, from the configs beside them. rewards.py sent each a SIGTERM at the step that STOP_AT
named. expected.json and NAME-unbroken/ come from the same configs, run to the end. All but run/ lost their report.html,
and the unbroken ones keep only their samples, their last checkpoint and their exported weights.
"""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import syncline
from syncline.config.load import load_config
from tests import tiny
from tests.recipes import runs

VERSION_1 = Path(__file__).with_name("version-1")


def exported(run):
    final = Path(run.output_dir, "final")
    return {str(path.relative_to(final)): load_file(path) for path in final.rglob("*.safetensors")}


@pytest.mark.parametrize(
    ("name", "stopped_at", "learnt"), [("lora", 2, "lora_B"), ("ppo", 4, "critic"), ("flow", 2, "judge")]
)
def test_a_run_resumes_to_the_samples_and_weights_of_the_unbroken_one(
    tmp_path, caplog, name, stopped_at, learnt
):
    folder = shutil.copytree(VERSION_1, tmp_path / "project")
    config = load_config(folder / f"{name}.yaml", [f"output_dir={folder / name}"])
    unbroken = SimpleNamespace(output_dir=folder / f"{name}-unbroken")
    assert runs.saved_steps(config) == [stopped_at]
    syncline.train(config, flow=runpy.run_path(str(folder / "flow.py"))["flow"] if name == "flow" else None)
    assert "Resuming with a change" not in caplog.text

    assert tiny.sampled_tokens(config) == tiny.sampled_tokens(unbroken)
    for found, expected in zip(*(tiny.read_log(run, "samples") for run in (config, unbroken)), strict=True):
        assert found["reward"] == expected["reward"]
        for key in ("logprobs", "advantage"):
            assert found[key] == pytest.approx(expected[key], abs=1e-5)
    torch.testing.assert_close(exported(config), exported(unbroken))
    # Only a checkpoint has the other models that train, and the optimizers' moments.
    found, expected = (
        runs.read_tensors(runs.checkpoint(run, config.max_steps)) for run in (config, unbroken)
    )
    assert exported(config) and any(learnt in tensor for tensor in expected)
    torch.testing.assert_close(found, expected)


def test_a_grpo_run_resumes_with_its_lookahead_and_keeps_the_users_files(tmp_path, caplog):
    """It was finished at step 1, made longer, and stopped by SIGTERM at step 2 with a batch sampled ahead."""
    folder = shutil.copytree(VERSION_1, tmp_path / "project")
    (folder / "run/final/README.md").write_text("My model")
    (folder / "run/final/generation_config.json").write_text("{}")
    changes = {"seed=1": "seed was 0", "data.columns.hint=answer": "data.train was"}
    for change, named in (changes | {"algorithm.delta=3": "algorithm.delta was None"}).items():
        with pytest.raises(syncline.InputError, match=named):
            syncline.train(load_config(folder / "run.yaml", [f"output_dir={folder / 'run'}", change]))
    config = load_config(folder / "run.yaml", [f"output_dir={folder / 'run'}"])
    syncline.train(config)
    assert "Resuming with a change" not in caplog.text
    expected = json.loads((folder / "expected.json").read_text())
    samples = tiny.read_log(config, "samples")
    found = [
        [s["step"], s["row"], s["group"], s["versions"][0], s["completion_ids"], s["reward"]] for s in samples
    ]
    assert found == expected["samples"]
    assert [line["step"] for line in runs.evaluations(config)] == [0, 2, 4, 6]
    assert [line["kl"] for line in tiny.step_metrics(config)] == pytest.approx(
        expected["kl"], rel=1e-3, abs=1e-9
    )
    torch.testing.assert_close(
        tiny.final_weights(config)["model.norm.weight"], torch.tensor(expected["model.norm.weight"])
    )
    assert (folder / "run/final/README.md").read_text() == "My model"
    name = "tokenizer_config.json"  # which that release rewrote
    assert (folder / "run/final" / name).read_bytes() == (folder / "model" / name).read_bytes()
    assert (folder / "run/final/generation_config.json").read_text() == "{}"
    assert not any(b"made-up-key" in data for data in runs.files_in(config).values())
