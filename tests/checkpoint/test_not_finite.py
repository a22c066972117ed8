"""Weights that aren't finite, or wouldn't be once cast, are never written. Nor are any over another's file."""

import pytest
import torch
from safetensors.torch import load_file

from syncline.checkpoint import hf_writing
from syncline.checkpoint.stored import Stored
from syncline.errors import RunError
from syncline.shards.box import Box, Shard, ShardSpec
from syncline.shards.files import INDEX, SINGLE
from tests.groups import start_group

CPU = torch.device("cpu")
OVERFLOW = "^b overflows float16, whose largest value is 65504.*export.dtype"
FAULTS = [(-70000.0, OVERFLOW), (torch.inf, "^b is not finite"), (torch.nan, "^b is not finite")]


def state(value):
    return {"a": torch.ones(2, 3), "b": torch.tensor([[1.0, 2.0, 3.0], [4.0, value, 6.0]])}


def stream(folder, value):
    tensors = {name: Stored.of(each)._replace(dtype=torch.float16) for name, each in state(value).items()}
    hf_writing.write_stored(folder, tensors)


def write(folder, value, rows=range(2)):
    box = Box.whole((2, 3)).along(0, rows)
    shards = [Shard(ShardSpec(name, (2, 3), box), t[list(rows)]) for name, t in state(value).items()]
    hf_writing.write_weights(folder, shards, torch.float16, CPU)


@pytest.mark.parametrize("writer", [write, stream])
@pytest.mark.parametrize(("value", "message"), FAULTS)
def test_the_tensor_is_named_and_no_file_is_left(tmp_path, writer, value, message):
    with pytest.raises(RunError, match=message):
        writer(tmp_path, value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("writer", [write, stream])
def test_the_largest_value_that_fits_is_written(tmp_path, writer):
    writer(tmp_path, 65504.0)
    assert load_file(tmp_path / SINGLE)["b"][1, 1] == 65504


@pytest.mark.parametrize("file_bytes", [hf_writing.FILE_BYTES, 1])
@pytest.mark.parametrize("name", [SINGLE, INDEX])
def test_weights_that_are_there_are_not_replaced(tmp_path, monkeypatch, name, file_bytes):
    monkeypatch.setattr(hf_writing, "FILE_BYTES", file_bytes)
    (tmp_path / name).write_text("the user's")
    with pytest.raises(RunError, match="can't write the weights"):
        write(tmp_path, 5.0)
    assert (tmp_path / name).read_text() == "the user's"


def test_every_rank_raises_though_one_holds_the_value_and_another_writes_it(tmp_path):
    def fault(index, value):
        with pytest.raises(RunError) as raised:
            write(tmp_path, value, range(index, index + 1))
        return str(raised.value).split(",")[0]

    with start_group(lambda rank: rank.index, 2, "cpu") as group:
        assert group.call(fault, 1e5) == ["b overflows float16"] * 2
        assert group.call(fault, torch.nan) == ["b is not finite: it holds NaN or inf"] * 2
    assert not list(tmp_path.iterdir())
