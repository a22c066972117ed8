"""The servers that a run starts. The program here only relays to a mock, but its processes are real."""

import json
import os
import shutil
import signal
import stat
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

import syncline
from syncline.errors import InputError, RunError
from syncline.stopping import STOP_SIGNALS
from syncline.vllm.launch import serve_command, serve_environment
from syncline.vllm.server import Server
from tests import tiny
from tests.models.folders import edit_json, save_adapter
from tests.recipes.runs import Command, wait_until
from tests.vllm.mock_server import GENERATE, LOAD
from tests.vllm.settings import settings_of

pytestmark = pytest.mark.usefixtures("no_report")

GAP = "sampling/sampling_logp_difference/max"
BOTH = '{"head_dtype": "float32", "a": 1}'
MIXED = ["--hf-overrides", '{"a": 1}', "--hf-overrides.b", "2"]  # vLLM keeps only the dotted ones


@pytest.mark.parametrize(
    ("member", "number", "message"),
    [(0, signal.SIGKILL, "was ended by signal 9"), (1, signal.SIGSTOP, "has been stopped for 1 s")],
)
def test_a_lost_server_is_started_again(config, program, caplog, member, number, message):
    def fault():
        os.kill(program.starts()[0]["pids"][member], number)
        wait_until(lambda: len(program.starts()) == 2)

    program.mock.faults[GENERATE] = [*[None] * 12, fault]
    run = config("run", [], program.key, "cluster.timeout_s=1", "rollout.vllm.args=[--max-num-seqs, 9]")
    syncline.train(run)
    assert message in caplog.text and "Starting vLLM again (restart 1 of 2)" in caplog.text
    assert [line["step"] for line in tiny.step_metrics(run)] == [1, 2]
    first, _ = program.starts()
    assert first["options"]["--max-num-seqs"] == "9"
    assert first["options"]["--logprobs-mode"] == "processed_logprobs"  # which suits any temperature
    assert (first["env"]["VLLM_HOST_IP"], first["env"]["VLLM_NO_USAGE_STATS"]) == ("127.0.0.1", "1")
    assert program.leftovers() == []


def modes(folder):
    return {stat.filemode(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}


def test_a_server_and_its_weights_are_private_and_outlast_stop_signals(
    config, program, tmp_path, monkeypatch
):
    seen = {}

    def look_and_signal():
        (start,) = program.starts()
        seen["weights"] = modes(Path(program.mock.calls[-1][1]["kwargs"]["weights_path"]).parent)
        seen["socket"] = stat.filemode(Path(start["options"]["--uds"]).parent.stat().st_mode)
        server, helper = map(psutil.Process, start["pids"])
        seen["ports"] = [each for each in server.net_connections() if each.status == psutil.CONN_LISTEN]
        for process in (server.parent(), server, helper):
            for number in STOP_SIGNALS:
                process.send_signal(number)

    (long := tmp_path / ("t" * 108)).mkdir()  # too long for a socket's path
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    program.mock.faults[LOAD] = [look_and_signal]
    syncline.train(config("run", [], program.key, "max_steps=1", "cluster.max_restarts=0"))
    assert seen == {"weights": {"drwx------", "-rw-------"}, "socket": "drwx------", "ports": []}
    assert len(program.starts()) == 1 and program.leftovers() == []


@pytest.mark.parametrize(
    ("mode", "expected"), [(0o777, {"drwx------", "-rw-------"}), (0o2770, {"drwxr-s---", "-rw-r-----"})]
)
def test_only_a_setgid_weights_dir_lets_others_read_and_its_files_stay(
    config, serve, tmp_path, mode, expected
):
    mock, folder, seen = serve(), tmp_path / "weights", set()
    folder.mkdir()
    folder.chmod(mode)
    (folder / "model.safetensors").write_text("the user's")
    mock.faults[LOAD] = [lambda: seen.update(modes(*folder.glob(".syncline-*")))]
    syncline.train(config("run", [mock], "max_steps=1", f"rollout.vllm.weights_dir={folder}"))
    assert seen == expected
    assert [path.read_text() for path in folder.iterdir()] == ["the user's"]


def test_no_credential_of_a_server_is_shown(config, program, monkeypatch):
    with pytest.raises(InputError, match="unrecognized arguments") as raised:
        syncline.train(config("run", [], program.key, "rollout.vllm.args=--nonsense --hf-token planted-one"))
    assert "planted" not in str(raised.value)

    def echo():
        raise ValueError("no /planted-two/pause for planted-three")

    monkeypatch.setenv("VLLM_API_KEY", "planted-three")
    program.mock.faults["/planted-two/pause"] = [echo] * 3
    monkeypatch.setattr("syncline.vllm.server._RETRY_DELAYS_S", ())
    with pytest.raises(RunError, match="answered /pause with status 500.*no /.../pause for") as raised:
        Server(f"{program.mock.url}/planted-two", 5).call("/pause")
    assert "planted" not in str(raised.value)


def test_nothing_outlives_a_controller_that_is_killed_in_a_sync(config, program):
    with Command(config("run", [], program.key)) as command:
        program.mock.faults[LOAD] = [command.process.kill]
        assert command.wait() == -signal.SIGKILL
    assert LOAD in program.mock.routes()
    wait_until(lambda: not program.leftovers())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.vllm.args=--nonsense", "(?s)status 1 while starting.*unrecognized arguments: --nonsense"),
        ("rollout.vllm.executable=missing/vllm", "executable=/.*/missing/vllm is not a program"),
        ("rollout.tp=3", "use one of 1, 2, 4"),
    ],
)
def test_a_server_that_cannot_start_is_bad_input(config, program, override, message):
    with pytest.raises(InputError, match=message):
        syncline.train(config("run", [], program.key, override))


def test_an_adapter_beside_the_weights_is_merged_before_a_server_starts(config, program, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    save_adapter(folder, folder)
    assert 0 < syncline.train(config("run", [], program.key, f"model={folder}", "max_steps=1"))[GAP] < 1e-4
    assert program.starts()[0]["options"]["serve"] != str(folder) and program.leftovers() == []


def test_a_head_that_a_users_server_would_tie_is_refused(config, serve, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(tie_word_embeddings=False), tmp_path / "model")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    with pytest.raises(InputError, match="would tie the model's head.*Let the run start the servers"):
        syncline.train(config("run", [serve()], f"model={folder}"))


@pytest.mark.parametrize(
    ("dtype", "args", "expected"),
    [
        ("float32", [], []),
        ("bfloat16", ["-q"], ["--hf-overrides.head_dtype", "float32", "-q"]),
        ("bfloat16", ["--hf-overrides", '{"a": 1}', "-q"], ["--hf-overrides", BOTH, "-q"]),
        ("bfloat16", ["-q", '--hf_overrides={"a": 1}'], ["-q", "--hf_overrides", BOTH]),
        ("bfloat16", ["--config", "own.yaml"], ["--hf-overrides", BOTH, "--config", "own.yaml"]),
        ("bfloat16", MIXED, ["--hf-overrides.head_dtype", "float32", *MIXED]),
    ],
)
def test_the_head_is_float32_and_the_users_overrides_stay(
    config, tmp_path, monkeypatch, dtype, args, expected
):
    monkeypatch.chdir(tmp_path)
    Path("own.yaml").write_text("hf_overrides: {a: 1}")
    keys = [f"rollout.vllm.executable={sys.executable}", f"rollout.vllm.args={json.dumps(args)}"]
    command = serve_command(settings_of(config("run", [], f"rollout.dtype={dtype}", *keys)), Path("socket"))
    assert command[command.index("--enforce-eager") + 1 :] == expected


def test_replicas_get_the_gpus_after_the_trainers(config, program, monkeypatch):
    def devices(*overrides):
        settings = settings_of(config("run", [], program.key, "rollout.tp=2", "rollout.dp=2", *overrides))
        return [
            serve_environment(replace(settings, device_type="cuda"), i)["CUDA_VISIBLE_DEVICES"]
            for i in (0, 1)
        ]

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 6)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,4,5,6,7")
    assert devices("trainer.dp=2") == ["4,5", "6,7"]
    with pytest.raises(InputError, match="needs 3 GPU.* vLLM 4 more, but this machine shows 6"):
        devices("trainer.dp=3")
