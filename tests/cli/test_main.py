import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import transformers
from typer.testing import CliRunner

from syncline.cli.main import app
from tests import stock, tiny
from tests.command import syncline
from tests.configs import dump_config
from tests.manual import ROOT

REWARDS = """
def raises(completions, **_):
    return 1 / 0

def too_few(completions, **_):
    return [1.0]

def needs_column(completions, solution, **_):
    return [1.0] * len(completions)
"""


@pytest.fixture
def bad_inputs(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(REWARDS)
    Path("torn.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    Path("renamed.jsonl").write_text('{"question": "a"}\n')
    Path("t5").mkdir()
    Path("t5/config.json").write_text('{"model_type": "t5"}')
    shutil.copytree(tiny_model(), "weightless", ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize(
    ("arguments", "fragments"),
    [
        ("train batch_sise=2", ["batch_sise", "batch_size"]),
        ("train rollout.temperature=-1", ["rollout.temperature"]),
        ("train output_dir=null", ["output_dir is not set"]),
        ("train trainer.pp=40", ["trainer.pp=40", "4 or fewer"]),
        ("plan rollout.tp=7", ["rollout.tp=7", "6 or fewer"]),
        (
            "train trainer.pp=2 trainer.pipeline.schedule=interleaved trainer.pipeline.num_slots=1",
            ["num_slots"],
        ),
        ("train rollout.kv_cache_mb=0.001 rollout.dp=2", ["rollout.kv_cache_mb"]),
        ("train data.max_length=5", ["data.max_length=5"]),
        ("train data.max_length=9000", ["data.max_length=9000", "8192"]),
        ("train data.train=missing.jsonl", ["missing.jsonl"]),
        ("train data.train=torn.jsonl", ["torn.jsonl, line 2"]),
        ("train data.eval=renamed.jsonl", ["renamed.jsonl, line 1", "data.columns.prompt=question"]),
        ("eval", ["data.eval is not set"]),
        ("train rewards=[]", ["rewards"]),
        ("train rewards=exact_mach", ["exact_mach", "exact_match"]),
        ("train rewards=rewards.py:absent", ["absent"]),
        ("train rewards=rewards.py:needs_column", ["needs_column", "solution"]),
        ("train rewards=rewards.py:too_few", ["too_few"]),
        ("train rewards=rewards.py:raises", ["raises", "ZeroDivisionError"]),
        ("train model=./missing", ["missing"]),
        ("train model=not/a/name", ["not/a/name"]),  # refused by its form, with no request made
        ("train model=t5", ["t5", "encoder-decoder", "causal"]),
        ("train model=weightless", ["weightless"]),
    ],
)
def test_bad_input_exits_2_with_the_place_and_no_traceback(run_config, bad_inputs, arguments, fragments):
    command, *overrides = arguments.split()
    ended = syncline(command, config := run_config("run"), *overrides)
    assert ended.status == 2, ended.err
    assert all(fragment in ended.err for fragment in fragments), ended.err
    assert "Traceback" not in ended.err
    assert not list(Path(config.output_dir).glob("checkpoints/step-*"))


def test_a_token_that_the_model_lacks_is_refused_only_where_a_prompt_has_it(run_config, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)
    (rows := tmp_path / "added.jsonl").write_text('{"prompt": "a"}\n{"prompt": "a<think>"}\n')
    config = run_config("run", f"model={folder}", "max_steps=1")
    ended = syncline("train", config, f"data.train={rows}")
    assert ended.status == 2
    assert "line 2: the row has the token '<think>'" in ended.err
    assert syncline("train", config).status == 0


def test_train_shows_its_steps_and_the_same_command_again_changes_nothing(run_config):
    ended = syncline("train", config := run_config("run"), "max_steps=2")
    assert (ended.status, ended.err) == (0, "")
    assert "step 2/2" in ended.out
    lines = tiny.read_log(config, "metrics")
    again = syncline("train", config, "max_steps=2")
    assert (again.status, tiny.read_log(config, "metrics")) == (0, lines)
    assert "already finished" in again.out


def test_a_failure_while_running_exits_1(run_config):
    config = run_config("run", "batch_size=1", "rollout.max_completion_length=3")
    ended = syncline("train", config, "optimizer.learning_rate=1e38", "algorithm.num_iterations=2")
    assert ended.status == 1
    assert "learning" in ended.err


@pytest.mark.parametrize("layout", ["", "rollout.tp=2"])
def test_eval_scores_the_greedy_outputs_of_stock_transformers(run_config, tiny_model, tmp_path, layout):
    model, tokenizer = stock.load(tiny_model()), transformers.AutoTokenizer.from_pretrained(tiny_model())
    rows = [{"prompt": "Wrong", "answer": "never said"}]
    for prompt in ["Hi", "Name a cat.", "2+2?"]:
        ids = tokenizer.encode(prompt)
        output = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12)[0, len(ids) :]
        written = [token for token in output.tolist() if token not in tiny.END_TOKENS]
        rows.append({"prompt": prompt, "answer": tokenizer.decode(written).strip()})
    (path := tmp_path / "eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = run_config("run", f"data.eval={path}", "rewards=exact_match", *layout.split())
    ended = syncline("eval", config, "--json", "--show=2")
    assert ended.status == 0
    assert json.loads(ended.out.splitlines()[-1])["eval/pass@1"] == 0.75
    assert ended.out.count("  completion  ") == 2
    assert not Path(config.output_dir).exists()


@pytest.mark.parametrize(("arguments", "status"), [("--help", 0), ("--version", 0), ("train run.yaml", 2)])
def test_help_and_a_misspelt_key_answer_without_torch(tmp_path, arguments, status):
    (tmp_path / "run.yaml").write_text("model: model\nmax_step: 3\n")
    command = [sys.executable, "-X", "importtime", "-m", "syncline", *arguments.split()]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert ended.returncode == status
    assert "typer" in imported
    assert not imported & {"torch", "transformers"}


def test_version_is_the_project_s():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ended = CliRunner().invoke(app, ["--version"])
    assert (ended.exit_code, ended.output) == (0, f"syncline {project['version']}\n")


def test_a_script_with_no_main_guard_trains_with_a_lambda_on_two_ranks(run_config, tmp_path):
    config = run_config("run", "trainer.dp=2", "max_steps=1")
    (tmp_path / "run.yaml").write_text(dump_config(config))
    (tmp_path / "script.py").write_text(
        "import syncline\n"
        "open('starts', 'a').write('x')\n"
        "scale = 3\n"
        "reward = lambda completion_ids, **_: [scale * ids[0] for ids in completion_ids]\n"
        "syncline.train('run.yaml', rewards=[reward], dataset=[{'prompt': 'Hi'}])\n"
    )
    ended = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert ended.returncode == 0, ended.stderr
    assert (tmp_path / "starts").read_text() == "x"
    samples = tiny.read_log(config, "samples")
    assert len(samples) == 12
    assert all(sample["reward"] == 3 * sample["completion_ids"][0] for sample in samples)
