"""The real `datasets` and `huggingface_hub`, against a hub on loopback."""

import gzip
import io
import json

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from syncline.config.load import load_config
from syncline.data.sources import sizes
from syncline.errors import InputError
from tests.rows import read_rows


def files(text, *splits):
    return {f"{split}.jsonl": json.dumps({"prompt": f"{text} {split}"}).encode() for split in splits}


def read(split, dataset=None, **data):
    rows = read_rows(load_config({"model": "any", "data": data}), split, None, dataset)
    return rows[0]["prompt"], rows.revision


def test_the_commit_that_was_read_is_recorded_and_can_be_pinned(hub, monkeypatch):
    old = hub.commit(files("old", "train", "validation"), "v1")
    new = hub.commit(files("new", "train", "validation"))
    assert read("train", train="owner/set", revision="v1") == ("old train", old)
    assert read("eval", eval="owner/set:main", eval_revision=old) == ("old validation", old)
    assert read("train", train="owner/set:main@validation") == ("new validation", new)
    with pytest.raises(InputError, match="data.revision=v2: Revision 'v2' doesn't exist"):
        read("train", train="owner/set", revision="v2")

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert read("train", train="owner/set") == ("new train", new)
    for revision in (old, "v1"):
        assert read("train", train="owner/set", revision=revision) == ("old train", old)
    for revision in ("0" * 40, "v2"):
        with pytest.raises(InputError, match=f"data.revision={revision}: the hub can't be reached"):
            read("train", train="owner/set", revision=revision)


def test_hub_faults(hub):
    hub.commit(files("a", "train"))
    with pytest.raises(InputError, match="data.train=owner/missing is not a local file.*doesn't exist"):
        read("train", train="owner/missing")
    with pytest.raises(InputError, match="no test or validation split; it has train"):
        read("eval", eval="owner/set")
    with pytest.raises(InputError, match="no file matches"):
        read("train", train="owner/missing.jsonl")


def test_a_hub_file_is_measured_before_it_is_unpacked(hub, monkeypatch):
    monkeypatch.setattr(sizes, "FREE_UNPACKED_BYTES", 2**20)
    parquet.write_table(
        pyarrow.table({"prompt": ["x" * 2**8] * 2**14}), packed := io.BytesIO(), compression="zstd"
    )
    for name, content in [
        ("train.parquet", packed.getvalue()),
        ("train.jsonl.gz", gzip.compress(b'{"prompt": "%s"}' % (b"x" * 2**22))),
    ]:
        hub.commit({name: content})
        with pytest.raises(InputError, match=f"data.train=owner/set: {name}: the data unpacks to over"):
            read("train", train="owner/set")
    hub.commit({"train.jsonl.gz": gzip.compress(b'{"prompt": "a"}')})
    assert read("train", train="owner/set")[0] == "a"


def test_only_hub_data_has_a_revision(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt\na")
    assert read("train", train=str(path)) == ("a", None)
    with pytest.raises(InputError, match="data.revision has no effect, as data.train is not on the hub"):
        read("train", train=str(path), revision="main")
    with pytest.raises(InputError, match="data.revision has no effect, as dataset is not on the hub"):
        read("train", [{"prompt": "a"}], train="owner/set", revision="main")
    with pytest.raises(InputError, match="data.eval_revision has no effect, as data.eval is not"):
        read("eval", eval=str(path), eval_revision="main")
    with pytest.raises(InputError, match="data.eval_revision has no effect without data.eval"):
        read("train", train=str(path), eval_revision="main")


def test_the_first_rows_are_streamed_and_nothing_is_prepared(hub, monkeypatch):
    hub.commit(files("a", "train", "test"))
    monkeypatch.delattr(datasets.DatasetBuilder, "download_and_prepare")
    for source, prompt in [("owner/set", "a train"), ("owner/set@test[:5]", "a test")]:
        config = load_config({"model": "any", "data": {"train": source}})
        assert list(read_rows(config, "train", None, first=1)) == [{"prompt": prompt}]


def test_a_held_out_slice_is_left_out(hub):
    hub.commit({"train.jsonl": b"".join(b'{"prompt": "%d"}\n' % n for n in range(5)), **files("a", "test")})

    def prompts(train, held_out):
        config = load_config({"model": "any", "data": {"train": train, "eval": held_out}})
        return "".join(row["prompt"] for row in read_rows(config, "train", None))

    assert prompts("owner/set", "owner/set@train[1:3]") == "034"
    assert prompts("owner/set:main@train[:4]", "owner/set@train[-2:]") == "012"
    assert prompts("owner/set@train+test", "owner/set") == prompts("owner/set", "owner/set") == "01234"
    assert (
        prompts("owner/set@train", "owner/set@train") == prompts("owner/set", "owner/other@train") == "01234"
    )
    with pytest.raises(InputError, match="has only rows that data.eval=owner/set@train has too"):
        prompts("owner/set", "owner/set@train")
