import json

import psutil
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from syncline.checkpoint import hf_writing
from syncline.checkpoint.convert import convert
from syncline.checkpoint.model_files import read_model_files
from syncline.checkpoint.source import open_source
from syncline.errors import InputError
from syncline.shards.files import INDEX, SINGLE
from tests import stock
from tests.checkpoint.states import Run, assert_same, lay_out, load


def assert_loads_as(folder, model):
    loaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same(stock.weights(loaded), stock.weights(model))


@pytest.mark.parametrize("max_shard_size", ["1GB", "20KB"])
def test_reads_what_save_pretrained_wrote(tmp_path, llama, max_shard_size):
    llama.bfloat16().save_pretrained(tmp_path, max_shard_size=max_shard_size)
    (tmp_path / "manifest.json").write_text('{"from": "another tool"}')
    source = open_source(tmp_path)
    assert (source.format, source.run_state) == ("hf", None)
    assert_same(load(source, dp=2, tp=5), stock.weights(llama.float()))
    if psutil.LINUX:
        assert not [m.path for m in psutil.Process().memory_maps() if m.path.startswith(str(tmp_path))]


@pytest.mark.parametrize("file_bytes", [hf_writing.FILE_BYTES, 30_000])
def test_from_pretrained_loads_what_one_process_wrote(tmp_path, llama, monkeypatch, file_bytes):
    monkeypatch.setattr(hf_writing, "FILE_BYTES", file_bytes)
    llama.config.save_pretrained(tmp_path)
    hf_writing.write_weights(
        tmp_path, lay_out(dict(llama.named_parameters()))[0], torch.float32, torch.device("cpu")
    )
    assert_loads_as(tmp_path, llama)


@pytest.mark.parametrize("formats", [["flex"], ["hf"], ["flex", "hf"]], ids="+".join)
def test_a_step_folder_gives_from_pretrained_the_master_weights(tmp_path, llama, formats):
    llama.config.dtype = torch.bfloat16  # as a hub model's config says, though training is in float32
    llama.config.save_pretrained(tmp_path / "model")
    run = Run(tmp_path / "run", {"tp": 2}, read_model_files(tmp_path / "model"), save_formats=formats)
    folder = run.save(1, stock.weights(llama))
    if "hf" not in formats:
        convert(folder, folder := tmp_path / "converted", "hf")
    assert_loads_as(folder, llama)


def write_index(folder, **file_of):
    (folder / INDEX).write_text(json.dumps({"weight_map": file_of}))


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda folder: None, "no weights here"),
        (lambda folder: (folder / "pytorch_model.bin").touch(), "truncated"),
        (lambda folder: (folder / SINGLE).write_bytes((folder / "a").read_bytes()[:-1]), "truncated"),
        (lambda folder: (folder / SINGLE).touch(), "truncated"),
        (lambda folder: write_index(folder, w="a", v="b"), "b: the file is missing"),
        (lambda folder: write_index(folder, w="a", v="a"), "a: it lacks v"),
        (lambda folder: write_index(folder, w="../a"), "not a file inside"),
        (lambda folder: (folder / INDEX).write_text("{"), "not a JSON index"),
    ],
)
def test_a_bad_folder_is_refused_clearly(tmp_path, prepare, message):
    save_file({"w": torch.ones(3)}, tmp_path / "a")
    prepare(tmp_path)
    with pytest.raises(InputError, match=message):
        open_source(tmp_path)
