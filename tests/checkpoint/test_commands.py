import subprocess
import sys
from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

from syncline.checkpoint import convert, dcp, hf_writing
from syncline.checkpoint.source import open_source
from syncline.cli.checkpoint import app
from syncline.errors import InputError
from tests.checkpoint.states import Run, assert_same, flip, load, make_state, weights_of

FORMATS = ("flex", "hf", "dcp")


def syncline_checkpoint(*args):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def saved(tmp_path):
    return Run(tmp_path / "run", {"dp": 2, "tp": 2}).save(20, make_state(), row=3)


@pytest.mark.parametrize(("first", "second"), list(product(FORMATS, FORMATS)))
def test_converts_between_any_two_formats(tmp_path, saved, first, second):
    syncline_checkpoint("convert", saved, tmp_path / "a", "--format", first)
    syncline_checkpoint("convert", tmp_path / "a", tmp_path / "b", "--format", second)
    assert "is sound" in syncline_checkpoint("verify", tmp_path / "b")
    assert syncline_checkpoint("inspect", tmp_path / "b").split()[1].startswith(second)
    source, whole = open_source(tmp_path / "b"), "hf" not in (first, second)
    assert_same(load(source), make_state() if whole else weights_of(make_state()))
    assert source.run_state == ({"step": 20, "optimizer_steps": 20, "row": 3} if whole else None)
    assert (tmp_path / "b" / "tokenizer.json").read_text() == "{}"


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.numel = max(self.numel, result.numel())
        return result


@pytest.mark.parametrize("format", FORMATS)
def test_convert_never_holds_a_large_tensor_whole(tmp_path, monkeypatch, format):
    for module in (convert, dcp, hf_writing):
        monkeypatch.setattr(module, "PIECE_NUMEL", 1000)
    folder = Run(tmp_path / "run").save(1, {"w": torch.randn(200, 100)})
    with LargestTensor() as largest:
        convert.convert(folder, tmp_path / "a", format)
        convert.convert(tmp_path / "a", tmp_path / "b", "flex")
    assert largest.numel == 4000  # a piece, seen as bytes


def test_convert_remaps_and_quantises_and_inspect_says_so(tmp_path, saved):
    (tmp_path / "rules.yaml").write_text('- {drop: "layers.*"}\n- {rename: "score.*", to: "head.*"}')
    options = "--format", "flex", "--quantize", "int4", "--remap", tmp_path / "rules.yaml"
    syncline_checkpoint("convert", saved, tmp_path / "a", *options)
    lines = {
        " ".join(line.split())
        for line in syncline_checkpoint("inspect", tmp_path / "a", "--tensors").splitlines()
    }
    assert lines >= {
        "format flex, version 1",
        "step 20",
        "weights 2 tensors, 144 values, float32",
        "quantized int4-linear, int4-log",
        "head.weight@exp_avg float32 [1, 6] shards: 1",
    }


@pytest.mark.parametrize("name", ["rank-00002.safetensors", "tokenizer.json"])
def test_damage_stops_verify_and_convert_and_leaves_nothing(tmp_path, saved, name):
    flip(saved / name, -1)
    for args in (("verify", saved), ("convert", saved, tmp_path / "a", "--format", "flex")):
        with pytest.raises(InputError, match=name):
            syncline_checkpoint(*args)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_convert_refuses_bad_arguments(tmp_path, saved):
    (tmp_path / "rules.yaml").write_text("- {rename: a}")
    for args, message in [
        ((saved, "--format", "hf"), "already exists"),
        ((tmp_path / "a", "--format", "hf", "--quantize", "int8"), "only with --format flex"),
        ((tmp_path / "a", "--format", "hf", "--remap", tmp_path / "rules.yaml"), "remap.0.to is missing"),
        ((tmp_path / "a", "--format", "hf", "--remap", tmp_path / "none.yaml"), "No such file"),
    ]:
        with pytest.raises(InputError, match=message):
            syncline_checkpoint("convert", saved, *args)


def test_the_commands_import_without_torch():
    code = "import sys, syncline.cli.checkpoint; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
