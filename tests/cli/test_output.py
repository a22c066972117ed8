"""What reaches the terminal, a caller and a run's folder."""

import errno
import logging
import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import syncline
from syncline.checkpoint.manifest import read_manifest, write_manifest
from syncline.cli.main import main
from syncline.report.scrubbing import scrubbed
from tests.configs import dump_config
from tests.report.wandb_mock import private_environment, wandb_records

ESCAPE, SHOWN = "\x1b[2J\x9b", r"\x1b[2J\x9b"
PLANTED = "Zq7planted"


@pytest.fixture
def command(monkeypatch, capfd):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["syncline", *map(str, arguments)])
        monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, "".join(capfd.readouterr())

    return run


def test_names_are_shown_escaped(command, run_config, tiny_model, tmp_path):
    (source := tmp_path / f"hf{ESCAPE}").mkdir()
    save_file({f"w{ESCAPE}\nforged": torch.ones(2)}, source / "model.safetensors")
    flex, model = tmp_path / f"flex{ESCAPE}", shutil.copytree(tiny_model(), tmp_path / ESCAPE)
    outputs = [command("checkpoint", "convert", source, flex, "--format=flex")]
    write_manifest(flex, read_manifest(flex).model_copy(update={"metrics": {f"m{ESCAPE}\nforged": 1.0}}))
    (config := tmp_path / "run.yaml").write_text(dump_config(run_config("run")))
    (flex.parent / "metrics.jsonl").touch()
    outputs += [
        command("checkpoint", "inspect", flex, "--tensors"),
        command("checkpoint", "verify", flex),
        command("init", tmp_path / f"new{ESCAPE}"),
        command("report", tmp_path, "--output", tmp_path / f"{ESCAPE}.html"),
        command("plan", config, 'model="' + str(model).replace(ESCAPE, SHOWN) + '"'),
    ]
    for status, output in outputs:
        assert status == 0 and SHOWN in output and not {"\x1b", "\x9b"} & set(output), output
    assert rf"w{SHOWN}\nforged" in outputs[1][1] and rf"m{SHOWN}\nforged" in outputs[1][1]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (MemoryError(), "Out of memory"),
        (OSError(errno.EMFILE, "Too many open files"), "The limit on open files (ulimit -n) is"),
        (OSError(errno.ENOSPC, "No space left on device", "there"), "No space left on device: 'there'"),
    ],
)
def test_a_machine_s_limit_is_a_message(command, monkeypatch, error, message):
    def fail(*_):
        raise error

    monkeypatch.setattr("syncline.cli.main.load_config", fail)
    status, output = command("train", "run.yaml")
    assert status == 1 and message in output


@pytest.mark.parametrize(("arguments", "status"), [("--version", 141), ("train absent.yaml", 2)])
def test_a_closed_pipe_leaves_the_exit_status_telling(arguments, status):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        program = [sys.executable, "-m", "syncline", *arguments.split()]
        assert subprocess.run(program, stdout=closed, stderr=closed, timeout=120).returncode == status


@pytest.mark.parametrize(
    "arguments",
    ["checkpoint inspect a sk-@@", "checkpoint verify a @@", "@@", "--@@"],
)
def test_a_usage_error_quotes_no_key(command, arguments):
    status, output = command(*arguments.replace("@@", "b92e4d88c1fa5c3e0d22b92e4d88c1fa").split())
    assert status == 2 and "(hidden-credential)" in output and "b92e" not in output


class Odd(Exception):
    def __str__(self):
        return f"refused {PLANTED}-odd"


@pytest.mark.parametrize(
    ("error", "kind"),
    [(KeyError(f"{PLANTED}-odd"), KeyError), (Odd(), syncline.RunError)],
    ids=["by its arguments", "by its own text"],
)
def test_a_caller_s_errors_and_logs_hold_no_credential(monkeypatch, caplog, error, kind):
    monkeypatch.setenv("HF_TOKEN", secret := f"{PLANTED}-odd")
    with pytest.raises(kind) as caught, scrubbed():
        try:
            raise OSError(1, "refused", secret)
        except OSError as cause:
            logging.getLogger("library").exception("GET %s", secret)
            raise error from cause
    assert "GET" in caplog.text and PLANTED not in caplog.text + "".join(
        traceback.format_exception(caught.value)
    )


JUDGE = """
import os

def judge(completions, trainer_state, **columns):
    given = {name: columns[name] for name in ("api_key", "headers", "url", "named")}
    assert all("Zq7" + "planted" in str(value) for value in given.values())
    if trainer_state.global_step >= 2:
        raise ValueError(f"401 for {given} and {os.environ['OPENAI_API_KEY']}")
    return list(range(len(completions)))
"""


def test_no_file_stream_or_wandb_record_holds_a_planted_key(
    command, run_config, tmp_path, monkeypatch, caplog
):
    wandb = pytest.importorskip("wandb")
    variables = {name: f"{PLANTED}-{name}" for name in ("JUDGE", "OPENAI_API_KEY", "WANDB_API_KEY")}
    for name, value in (private_environment(tmp_path) | variables).items():
        monkeypatch.setenv(name, value)
    remote = f"https://{PLANTED}-git:x-oauth-basic@127.0.0.1/a.git"
    for words in (["init", "-q"], ["remote", "add", "origin", remote]):
        subprocess.run(["git", *words], cwd=tmp_path, check=True)
    (tmp_path / "judge.py").write_text(JUDGE)
    args = f"{{headers: {{x-api-key: {PLANTED}-h}}, url: 'http://127.0.0.1/?key={PLANTED}-u', named: '${{JUDGE}}'}}"
    reward = f"rewards=[{{name: '{tmp_path}/judge.py:judge', args: {args}}}]"
    config = run_config("run", reward, "log.to=wandb", "checkpoint.every=1")
    (path := tmp_path / "run.yaml").write_text(dump_config(config))
    run, key = Path(config.output_dir), f"rewards.0.args.api_key={PLANTED}"
    try:
        ended = [
            command("train", path, f"{key}-first", "max_steps=1"),
            command("train", path, f"{key}-second", "max_steps=2"),
            command("train", path, f"{key}-second"),
            command("report", run),
            command("plan", path, f"{key}-second"),
            command("checkpoint", "inspect", run / "checkpoints/step-000002"),
        ]
        with pytest.raises(syncline.SynclineError, match="401 for") as caught:
            syncline.train(run_config("run", reward, f"{key}-third"))
    finally:
        wandb.teardown()
    assert [status != 0 for status, _ in ended] == [False, False, True, False, False, False], ended
    assert "Resuming from" in ended[1][1] and "401 for" in ended[2][1]
    records = [str(record) for file in run.rglob("*.wandb") for record in wandb_records(file)]
    assert any("rewards.0.args.api_key" in record for record in records)
    assert PLANTED not in "".join(
        [str(ended), *records, caplog.text, *traceback.format_exception(caught.value)]
    )
    assert [file for file in run.rglob("*") if file.is_file() and PLANTED.encode() in file.read_bytes()] == []
    assert "${JUDGE}" in (run / "config.yaml").read_text()
