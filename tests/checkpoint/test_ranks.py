"""Saving, loading and export on real processes."""

import json

import pytest
import torch
from safetensors.torch import load_file

from syncline.checkpoint import hf_writing
from syncline.checkpoint.source import open_source
from syncline.checkpoint.store import CheckpointStore
from syncline.checkpoint.writer import ShardWriter
from syncline.config.checkpoint import CheckpointConfig, Transpose
from syncline.shards.box import Shard
from syncline.shards.files import INDEX
from tests.checkpoint.states import assert_same, lay_out, make_state, weights_of
from tests.groups import start_group


class Worker:
    def __init__(self, rank):
        self.rank, self.writer, self.shards = rank, ShardWriter(), []

    def hold(self, layout):
        self.shards = [*lay_out(make_state(), **layout), [], []][self.rank.index]

    def prepare(self):
        return self.writer.prepare(self.shards)

    def save(self, job):
        self.writer.save(job, self.shards)

    def load(self, source):
        self.shards = [Shard(shard.spec, torch.zeros(shard.spec.box.shape)) for shard in self.shards]
        source.read_into(self.shards)
        return [shard.tensor for shard in self.shards]

    def export(self, folder):
        # Many files, turns and pieces.
        hf_writing.FILE_BYTES, hf_writing.BATCH_BYTES, hf_writing.PIECE_NUMEL = 250, 60, 20
        hf_writing.write_weights(folder, self.shards, torch.bfloat16, self.rank.device)


@pytest.fixture(scope="module")
def group():
    with start_group(Worker, 3, "cpu") as group:
        yield group


def test_two_ranks_save_beside_an_idle_one_and_three_load(group, tmp_path):
    store = CheckpointStore(tmp_path, CheckpointConfig(), {})
    group.call(Worker.hold, {"dp": 2})
    jobs = store.begin({"step": 5, "optimizer_steps": 5}, group.call(Worker.prepare))
    group.call_each(Worker.save, [(job,) for job in jobs])
    store.wait()
    group.call(Worker.hold, {"tp": 3})
    expected = [[shard.tensor for shard in shards] for shards in lay_out(make_state(), tp=3)]
    assert_same(group.call(Worker.load, store.newest()), expected)
    there_and_back = [Transpose(transpose="*.o.weight")] * 2  # a remapped source must travel too
    assert_same(group.call(Worker.load, open_source(store.newest().path, remap=there_and_back)), expected)


@pytest.mark.parametrize("layout", [{"dp": 3}, {"tp": 2}, {"pp": 2}, {"replicas": 3}], ids=str)
def test_ranks_export_one_indexed_folder(group, tmp_path, layout):
    group.call(Worker.hold, layout)
    group.call(Worker.export, tmp_path)
    file_of = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    assert {path.name for path in tmp_path.glob("*.safetensors")} == set(file_of.values())
    assert len(set(file_of.values())) > 3
    exported = {name: load_file(tmp_path / file)[name] for name, file in file_of.items()}
    assert_same(exported, {name: weight.bfloat16() for name, weight in weights_of(make_state()).items()})
