import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as stock
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from syncline.checkpoint import dcp
from syncline.checkpoint.convert import convert
from syncline.checkpoint.source import open_source
from syncline.checkpoint.verify import verify
from syncline.errors import InputError
from tests.checkpoint.states import Run, assert_same, flip, load, make_state, weights_of
from tests.groups import start_group

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is:UserWarning")


def test_reads_a_stock_model_and_optimizer(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.randn(5)).sum().backward()
        optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    stock.save({"app": {"model": weights, "optim": moments}, "epoch": 2}, checkpoint_id=tmp_path)
    expected = dict(weights)
    for name, parameter in model.named_parameters():
        expected |= {f"{name}@{key}": optimizer.state[parameter][key] for key in ("exp_avg", "exp_avg_sq")}
    source = open_source(tmp_path)
    assert (source.format, source.run_state) == ("dcp", {"step": 3, "optimizer_steps": 3})
    assert_same(load(source, dp=2, tp=2), expected)


def test_reads_a_flat_dict_with_a_transposed_tensor(tmp_path):
    state = {"model.a": torch.randn(4, 6).T, "b": torch.randn(8)[2:5], "c": torch.tensor(1.5)}
    stock.save(state, checkpoint_id=tmp_path)
    assert_same(load(open_source(tmp_path), dp=2, tp=3), state)


def save_sharded(rank, folder):
    mesh = init_device_mesh("cpu", (rank.world_size,))
    weights = weights_of(make_state())
    stock.save(
        {n: distribute_tensor(w, mesh, [Shard(w.ndim - 1)]) for n, w in weights.items()}, checkpoint_id=folder
    )


def test_reads_what_two_stock_ranks_saved(tmp_path):
    with start_group(lambda rank: rank, 2, "cpu") as group:
        group.call(save_sharded, tmp_path)
    assert_same(load(open_source(tmp_path), dp=3), weights_of(make_state()))


def test_stock_dcp_loads_what_convert_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(dcp, "PIECE_NUMEL", 16)
    state = make_state()
    convert(Run(tmp_path / "run", {"dp": 2}).save(4, state), tmp_path / "dcp", "dcp")
    expected = weights_of(state)
    expected["optimizer"] = {
        "state": {
            name: {"step": torch.tensor(4.0)} | {k: state[f"{name}@{k}"] for k in ("exp_avg", "exp_avg_sq")}
            for name in expected
        }
    }
    loaded = torch.utils._pytree.tree_map(torch.zeros_like, expected)
    stock.load(loaded, checkpoint_id=tmp_path / "dcp")
    assert_same(loaded, expected)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_an_index_that_would_run_code_is_refused(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    with pytest.raises(InputError, match="mkdir, which is not on the allow-list"):
        open_source(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda index: setattr(*index.storage_data.values(), "relative_path", "../x"), "not a file inside"),
        (lambda index: setattr(*index.storage_data.values(), "length", 10**9), "distcp.*truncated"),
        (
            lambda index: setattr(index.state_dict_metadata["w"], "size", torch.Size([10**15])),
            "no source holds",
        ),
        (lambda index: setattr(index, "storage_data", 3), "not an index"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, edit, message):
    stock.save({"w": torch.ones(4)}, checkpoint_id=tmp_path)
    index = stock.FileSystemReader(tmp_path).read_metadata()
    edit(index)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(InputError, match=message):
        open_source(tmp_path)


def test_the_safetensors_variant_is_refused(tmp_path):
    writer = stock.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    stock.save({"w": torch.randn(64)}, storage_writer=writer)
    with pytest.raises(InputError, match="not a sound torch.save archive"):
        load(open_source(tmp_path))


def test_a_flipped_value_is_found_by_verify_and_by_convert(tmp_path):
    stock.save({"w": torch.randn(4096)}, checkpoint_id=tmp_path / "dcp")
    assert "CRC-32" in verify(tmp_path / "dcp")
    flip(tmp_path / "dcp" / "__0_0.distcp", 8000)
    for check in (verify, lambda folder: convert(folder, tmp_path / "flex", "flex")):
        with pytest.raises(InputError, match="__0_0.distcp: w .*checksum"):
            check(tmp_path / "dcp")
