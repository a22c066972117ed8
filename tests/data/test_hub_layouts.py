"""Datasets as people lay them out on the hub give the rows that `load_dataset` gives."""

import io

import datasets
import pytest

from syncline.config.load import load_config
from syncline.errors import InputError
from tests.rows import read_rows

SUBSETS = b"""---
configs:
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
- config_name: hard.v2
  data_files: [{split: train_sft, path: hard/train_sft-*}, {split: test_sft, path: hard/test_sft-*}]
---
"""


def shard(name, count=2):
    rows = [{"prompt": [{"role": "user", "content": f"{name} {n}"}], "level": n} for n in range(count)]
    datasets.Dataset.from_list(rows).to_parquet(file := io.BytesIO())
    return file.getvalue()


def shards(*names):
    return {f"{name}.parquet": shard(name) for name in names}


def read(split="train", first=None, **data):
    return list(read_rows(load_config({"model": "any", "data": data}), split, None, first=first))


def test_subsets_splits_and_revisions(hub):
    card = {"README.md": SUBSETS} | shards("main/test-0", "hard/train_sft-0", "hard/test_sft-0")
    hub.commit_folder(card | shards("main/train-old"), "refs/pr/1")
    hub.commit_folder(card | shards("main/train-00000-of-00002", "main/train-00001-of-00002"))
    for source, subset, split, revision in [
        ("owner/set:main", "main", "train", None),
        ("owner/set:main@train[25%:]+test", "main", "train[25%:]+test", None),
        ("owner/set:main", "main", "train", "refs/pr/1"),
        ("owner/set:hard.v2@test_sft", "hard.v2", "test_sft", None),
    ]:
        found = read(train=source, revision=revision)
        assert found == datasets.load_dataset("owner/set", subset, split=split, revision=revision).to_list()
    for source, words in {
        "owner/set": "has the subsets main, hard.v2. Choose one, as in data.train=owner/set:main",
        "owner/set:easy@test": "has the subsets main, hard.v2. Choose one, as in data.train=owner/set:main@test",
        "owner/set:hard.v2": "no train split; it has train_sft, test_sft",
        "owner/set:main@dev": 'Unknown split "dev"',
    }.items():
        with pytest.raises(InputError, match=words):
            read(train=source)


def test_a_glance_at_a_slice_gives_that_slice_s_rows(hub):
    hub.commit_folder(
        {"data/train-00000-of-00001.parquet": shard("a", 6), **shards("data/test-00000-of-00001")}
    )
    sources = [
        f"owner/set@{split}" for split in ("train[3:]", "train[1:4]+test", "train[-3:]", "train[50%:]")
    ]
    glances = [read(first=2, train=source) for source in sources]
    assert glances == [read(train=source)[:2] for source in sources]
    assert read("eval", eval="owner/set") == datasets.load_dataset("owner/set", split="test").to_list()


def test_a_damaged_file_says_what_is_wrong_with_it(hub):
    hub.commit_folder({"a.jsonl": b'{"prompt": "a"}\n{"prompt":\n'})
    with pytest.raises(InputError, match="did not load as a hub dataset: .*JSON parse error"):
        read(train="owner/set")
