"""Folders as `datasets` saves and downloads them, and held-out rows that lie among the others."""

import json
import os
from pathlib import Path

import datasets
import pytest

from syncline.config.load import load_config
from syncline.errors import InputError
from tests.rows import read_rows

CARD = """---
configs:
- config_name: main
  data_files: [{split: train, path: main/a-*}, {split: test, path: main/b-*}]
- config_name: hard
  data_files: [{split: train, path: hard/*.jsonl}]
---
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")


def named(name, count=1):
    return [f"{name}{number}" for number in range(count)]


def dataset(name, count=1):
    return datasets.Dataset.from_dict({"prompt": named(name, count)})


def write(path, name, count=1):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".parquet"):
        dataset(name, count).to_parquet(path)
    else:
        Path(path).write_text("".join(json.dumps({"prompt": text}) + "\n" for text in named(name, count)))


def read(split="train", first=None, **data):
    return read_rows(load_config({"model": "any", "data": data}), split, None, first=first)


def prompts(split="train", **data):
    return [row["prompt"] for row in read(split, **data)]


def test_a_save_to_disk_folder_gives_its_train_rows():
    train = dataset("a", 9).select([8, 2, 4, 0])
    datasets.DatasetDict(train=train, validation=dataset("v")).save_to_disk("set", num_shards={"train": 3})
    dataset("stale").save_to_disk("set/train/old")
    assert prompts(train="set", eval="set") == prompts(train="set/train") == ["a8", "a2", "a4", "a0"]
    assert prompts("eval", eval="set") == prompts("eval", eval="set/validation") == ["v0"]
    assert prompts(train="./set@validation") == prompts(train="set/validation/*.arrow") == ["v0"]
    assert read(train="set").place(3) == "train/data-00002-of-00003.arrow, row 1"
    with pytest.raises(InputError, match="has only rows that data.eval=.*set/train has too"):
        prompts(train="set/train", eval="set/train")


def test_a_downloaded_folder_gives_its_train_rows_and_slices_as_datasets_does():
    write("owner/set/data/train-00000-of-00002.parquet", "a", 7)
    write("owner/set/data/train-00001-of-00002.parquet", "b", 6)
    write("owner/set/data/test-00000-of-00001.parquet", "t", 3)
    Path("owner/set/README.md").write_text("# A set")
    assert prompts(train="owner/set") == named("a", 7) + named("b", 6)
    assert prompts("eval", eval="owner/set") == named("t", 3)
    for split in ("test", "train[:5]", "train[25%:75%]", "train[-2:]+test[1:]"):
        assert prompts(train=f"owner/set@{split}") == list(
            datasets.load_dataset("./owner/set", split=split)["prompt"]
        )
    with pytest.raises(InputError, match='Unknown split "dev"'):
        prompts(train="owner/set@dev")


def test_subsets_are_those_of_the_readme():
    for path, name in [("main/a-0.jsonl", "a"), ("main/b-0.jsonl", "b"), ("hard/c.jsonl", "c")]:
        write(f"set/{path}", name)
    Path("set/README.md").write_text(CARD)
    assert prompts(train="set:main") == ["a0"] and prompts("eval", eval="set:main") == ["b0"]
    assert prompts(train="set:hard@train") == ["c0"]
    for source, fault in [("set", "pick one .*'main', 'hard'"), ("set:easy", "'easy' not found")]:
        with pytest.raises(InputError, match=fault):
            prompts(train=source)
    with pytest.raises(InputError, match="no test or validation split; it has train"):
        prompts("eval", eval="set:hard")


def test_what_a_readme_says_of_reading_is_honoured_or_refused():
    def card(keys):
        Path("set/README.md").write_text(
            f"---\nconfigs:\n- {{config_name: a, data_files: a.csv, {keys}}}\n---\n"
        )

    Path("set").mkdir()
    Path("set/a.csv").write_bytes("prompt\nbir, başka\n".encode("cp1254"))
    card('sep: "\\t", encoding: cp1254, default: true')
    assert prompts(train="set") == datasets.load_dataset("./set")["train"]["prompt"] == ["bir, başka"]
    for key, value in [("skiprows", 1), ("names", "[a]"), ("sep", "'::'")]:
        card(f"{key}: {value}")
        with pytest.raises(InputError, match=f"README.md sets `{key}`"):
            prompts(train="set")


def test_plain_folders():
    for path in ("set [1]/train.jsonl", "set [1]/val.parquet", "loose/b.jsonl", "loose/more/a.jsonl"):
        write(path, Path(path).stem)
    Path("empty").mkdir()
    assert prompts(train="set [1]") == ["train0"] and prompts("eval", eval="set [1]") == ["val0"]
    assert prompts(train="loose") == prompts("eval", eval="loose") == ["b0", "a0"]
    for source, fault in [
        ("empty", "did not load as a dataset's folder"),
        ("loose:main", 'no subset "main"'),
    ]:
        with pytest.raises(InputError, match=fault):
            prompts(train=source)


def test_a_glob_that_matches_the_held_out_file_leaves_it_out(caplog):
    write("set/a.jsonl", "a")
    write("set/held.jsonl", "held")
    os.symlink("held.jsonl", "set/soft.jsonl")
    os.link("set/held.jsonl", "set/hard.jsonl")
    for train in ("set/*.jsonl", "set"):
        assert prompts(train=train, eval="set/held.jsonl") == ["a0"]
    assert 'has in "hard.jsonl", "held.jsonl", "soft.jsonl" are left out' in caplog.messages[0]
    assert prompts("eval", train="set/*.jsonl", eval="set/held.jsonl") == ["held0"]
    for train, held_out in [("set/soft.jsonl", "set/held.jsonl"), ("set/a.jsonl", "set/*")]:
        with pytest.raises(InputError, match=f'has only rows that data.eval.* in "{train[4:]}"'):
            prompts(train=train, eval=held_out)


def test_a_held_out_slice_is_left_out():
    write("set/train.jsonl", "a", 5)
    assert prompts(train="set", eval="set@train[1:3]") == ["a0", "a3", "a4"]
    assert prompts(train="set@train[:3]", eval="set@train[2:]") == ["a0", "a1"]
    assert read(train="set", eval="set@train[1:3]").place(1) == "train.jsonl, line 4"


def test_the_very_same_name_for_both_is_meant(caplog):
    write("a.jsonl", "a")
    assert prompts(train="a.jsonl", eval="./a.jsonl") == ["a0"]
    assert caplog.messages == [
        "data.eval is the same as data.train, so its scores are of rows that are learnt."
    ]


def test_only_the_first_rows_are_read_when_so_asked():
    write("a.jsonl", "a", 20_000)
    with open("a.jsonl", "ab") as file:
        file.write(b"\xff broken")
    assert prompts(train="a.jsonl", first=2) == ["a0", "a1"]
