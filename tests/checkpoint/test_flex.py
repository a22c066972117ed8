import json
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from syncline.checkpoint.source import open_source
from syncline.checkpoint.tensorfile import CHUNK_BYTES, DamageError
from syncline.checkpoint.verify import verify
from syncline.errors import InputError
from syncline.shards.box import Box, Shard, ShardSpec
from tests.checkpoint.states import Run, assert_same, flip, lay_out, load, make_state, shapes_of

LAYOUTS = [{}, {"dp": 2}, {"dp": 3}, {"tp": 2, "pp": 2}, {"dp": 7, "tp": 4}, {"dp": 2, "replicas": 2}]
VERSION_1 = Path(__file__).with_name("version-1")


@pytest.mark.parametrize("saved", LAYOUTS, ids=str)
def test_any_layout_loads_bit_for_bit_on_any_other(tmp_path, saved):
    state = make_state()
    source = open_source(Run(tmp_path, saved).save(20, state, position={"row": 7}))
    assert source.run_state == {"step": 20, "optimizer_steps": 20, "position": {"row": 7}}
    for loaded in LAYOUTS:
        assert_same(load(source, **loaded), state)


def test_scalars_empty_tensors_and_other_dtypes_survive(tmp_path):
    state = {"scale": torch.tensor(2.5), "none": torch.zeros(0, 3), "odd": torch.randn(3).bfloat16()}
    source = open_source(Run(tmp_path, {"dp": 2}).save(1, state))
    assert source.tensors["odd"].dtype == torch.bfloat16
    assert_same(load(source), {name: tensor.float() for name, tensor in state.items()})


def test_replicas_are_written_once_and_spread_over_the_ranks(tmp_path):
    state = make_state()
    folder = Run(tmp_path, {"replicas": 3}).save(1, state)
    parts = [load_file(path) for path in sorted(folder.glob("rank-*"))]  # the stock reader
    assert_same({key.partition("[")[0]: value for part in parts for key, value in part.items()}, state)
    total = sum(tensor.numel() for tensor in state.values())
    assert [sum(tensor.numel() for tensor in part.values()) for part in parts] == [total // 3] * 3


def test_a_rank_reads_only_the_chunks_that_hold_its_rows(tmp_path, monkeypatch):
    weight = torch.randn(8 * 256, 1024)  # eight chunks
    folder = Run(tmp_path).save(1, {"w": weight})
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    out = torch.empty(400, 1024)
    target = Shard(ShardSpec("w", (2048, 1024), Box((500, 0), (900, 1024))), out)
    open_source(folder).read_into([target])
    assert_same(out, weight[500:900])
    assert sum(counts) == 3 * CHUNK_BYTES

    flip(folder / "rank-00000.safetensors", -5 * CHUNK_BYTES - 1)  # in the third chunk
    with pytest.raises(DamageError, match="rank-00000.safetensors.*w.*checksum"):
        open_source(folder).read_into([target])


@pytest.mark.parametrize(
    ("mask", "stride"), [(0x01, 1), (0xFF, 7), pytest.param(0xFF, 1, marks=pytest.mark.exhaustive)]
)
def test_any_flipped_byte_of_any_file_is_found_and_named(tmp_path, mask, stride):
    folder = Run(tmp_path, {"dp": 2}, save_formats=["flex", "hf"]).save(1, {"w": torch.randn(2, 2)})
    files = sorted(folder.iterdir())
    assert len(files) == 7
    for path in files:
        for index in range(0, path.stat().st_size, stride):
            flip(path, index, mask)
            with pytest.raises(InputError, match=re.escape(f"{path}:")):
                verify(folder)
            flip(path, index, mask)
    assert "every byte" in verify(folder)


@pytest.mark.parametrize("name", ["rank-00001.safetensors", "manifest.json", "tokenizer.json"])
@pytest.mark.parametrize("harm", ["missing", "truncated", "longer"])
def test_a_missing_or_resized_file_is_named_on_opening(tmp_path, name, harm):
    folder = Run(tmp_path, {"dp": 2}).save(1, make_state())
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if harm != "missing":
        (folder / name).write_bytes(data[:-1] if harm == "truncated" else data + b" ")
    for check in (open_source, verify):
        with pytest.raises(DamageError, match=name):
            check(folder)


def first_shard(manifest):
    return manifest["tensors"]["embed.weight"]["shards"][0]


def grow_shape_and_box(manifest):
    manifest["tensors"]["embed.weight"]["shape"] = first_shard(manifest)["stop"] = [10**12, 10**12]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: first_shard(m).update(file="../other.safetensors"), "not a file inside"),
        (lambda m: m["files"].update({"/other": {"size": 1, "checksum": ""}}), "not a file inside"),
        (lambda m: m["tensors"]["embed.weight"].update(shape=[10**12, 10**12]), "shape of embed.weight"),
        (lambda m: m["tensors"]["embed.weight"].update(shape=[-1, 6]), "embed.weight.shape"),
        (lambda m: m["tensors"]["embed.weight"].update(shape=[10**30]), "embed.weight.shape"),
        (grow_shape_and_box, "embed.weight.*shape"),
        (lambda m: first_shard(m).update(offset=10**9), "offset of embed.weight"),
        (lambda m: first_shard(m).update(encoding="pickle"), "unknown encoding"),
        (lambda m: m["tensors"]["embed.weight"].update(dtype="object"), "unknown dtype"),
        (lambda m: m.update(version=2), "version 2 is newer.*Upgrade"),
        (lambda m: m["run_state"].update(step=3), "own checksum"),
    ],
)
def test_a_hostile_manifest_is_refused(tmp_path, edit, message):
    path = Run(tmp_path).save(1, make_state()) / "manifest.json"
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        open_source(path.parent)


def test_require_lists_every_difference(tmp_path):
    source = open_source(
        Run(tmp_path).save(1, make_state(shapes={"a": (2,), "b": (3,), "c": (4,), "d": (1,)}))
    )
    with pytest.raises(InputError) as refusal:
        source.require({"a": (2,), "b": (5,), "x": (1,), "y": (1,)}, ignore=lambda name: name == "d")
    assert [line.strip() for line in str(refusal.value).splitlines()[1:-1]] == [
        "missing: x [1]",
        "missing: y [1]",
        "extra: c [4]",
        "wrong shape: b is [3], and the model needs [5]",
    ]


def test_parameters_are_filled_in_place_from_several_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    state = make_state()
    live = {name: torch.nn.Parameter(torch.empty_like(t, dtype=torch.bfloat16)) for name, t in state.items()}
    for shards in lay_out(live, tp=2):
        open_source(Run(tmp_path).save(1, state)).read_into(shards)
    assert_same(live, {name: tensor.bfloat16() for name, tensor in state.items()})


def test_a_run_folder_is_not_taken_for_a_checkpoint(tmp_path):
    Run(tmp_path / "checkpoints").save(3, make_state())
    with pytest.raises(InputError, match="Name one, such as .*step-000003"):
        open_source(tmp_path)


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_format_version_1_still_opens(quantize):
    """These folders are never regenerated. Their values lie on the grids, so quantising loses nothing."""
    index = torch.arange(90.0).view(6, 15)
    expected = {
        "w": index / 4,
        "w@exp_avg": index % 3 - 1,
        "w@exp_avg_sq": 4 ** (index % 3) * (index % 7 > 0),
    }
    source = open_source(VERSION_1 / quantize)
    assert "every byte" in verify(VERSION_1 / quantize)
    assert source.run_state == {"step": 20, "optimizer_steps": 20}
    source.require(shapes_of(expected))
    torch.testing.assert_close(load(source, dp=4), expected)
