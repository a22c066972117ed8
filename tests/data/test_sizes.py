"""Data of absurd size gets a message with the limit, and is never unpacked."""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from syncline.data.offline_examples import Demonstrations, Preferences, Rankings
from syncline.data.prompts import Prompts
from syncline.data.rows import load_rows
from syncline.data.sources import sizes
from syncline.episodes.call_format import ToolCallFormat
from syncline.errors import InputError
from tests.recipes.lessons import turn

HUGE = "word " * 2_800_000  # 14 MB


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(source):
    return load_rows(source, {}, "data.train")


def repeated(text, count):
    return pyarrow.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


def write(name, column, **options):
    return write_table(name, {"prompt": column}, **{"store_schema": False, "row_group_size": 2**26} | options)


def write_table(name, columns, **options):
    parquet.write_table(pyarrow.table(columns), name, compression="zstd", **options)
    assert os.path.getsize(name) < 20_000
    return name


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "', 2),
        ("a.json", '[{"prompt": "', 1),
        ("a.csv", "prompt\n", 2),
    ],
)
def test_two_gigabytes_on_one_line(name, start, line):
    with open(name, "w") as file:
        file.write(start)
        file.truncate(2 * 10**9)  # which takes no disk
    with pytest.raises(InputError, match=f"{name}, line {line}: the row is over 16 MiB, the limit"):
        load(name)


def test_rows_may_share_a_line_up_to_a_limit(monkeypatch):
    with open("a.json", "w") as file:
        file.write("[" + ", ".join(['{"prompt": "%s"}' % ("x" * 2**18)] * 12) + "]")
    monkeypatch.setattr(sizes, "MAX_ROW_BYTES", 2**19)
    assert len(load("a.json")) == 12
    monkeypatch.setattr(sizes, "MAX_LINE_BYTES", 2**21)
    with pytest.raises(InputError, match="a.json, line 1: the line is over 1 GiB, the limit"):
        load("a.json")


def nested(count, depth):
    """One row: a list of `count` objects."""
    items = pyarrow.array(np.zeros(count, np.int8))
    for _ in range(depth):
        items = pyarrow.StructArray.from_arrays([items], ["a"])
    return pyarrow.ListArray.from_arrays([0, count], items)


@pytest.mark.parametrize(
    ("column", "limit"),
    [
        (lambda: repeated("x" * 2**16, 2**16), "1,024"),
        (
            lambda: pyarrow.ListArray.from_arrays(
                [0, 2**16], pyarrow.StructArray.from_arrays([repeated("x" * 2**16, 2**16)], ["content"])
            ),
            "1,024",
        ),
        (lambda: pyarrow.nulls(3 * 10**6), "256"),
        (lambda: pyarrow.ListArray.from_arrays([0, 10**7], pyarrow.nulls(10**7)), "256"),
        (lambda: nested(3 * 10**6, 4), "256"),
    ],
    ids=["repeats", "repeats in one row", "rows", "items", "nested items"],
)
def test_a_small_parquet_file_that_unpacks_to_too_much(column, limit):
    with pytest.raises(InputError, match=f"a.parquet: the data .*unpacks to over {limit} MiB, the limit"):
        load(write("a.parquet", column()))


def test_many_rows_may_share_a_long_prompt():
    path = Path(write("a.parquet", repeated("x" * 2**15, 30_000)))  # 938 MiB
    sizes.check_files([(path, "a.parquet")])
    with pytest.raises(InputError, match="b.parquet: the data unpacks to over 1,024 MiB"):
        sizes.check_files([(path, "a.parquet"), (path, "b.parquet")])


def test_a_huge_row_in_arrow_is_never_copied_into_python(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_ROW_BYTES", 2000)  # the limit that Python's copy meets is unchanged
    objects = pyarrow.concat_arrays([nested(count, 4) for count in (50, 50, 50, 100, 1)])
    texts = pyarrow.ListArray.from_arrays([0, 1, 2, 3, 33], repeated("x" * 100, 33))
    for column in (objects, texts):
        with pytest.raises(InputError, match="a.parquet, row 4: the row is over 16 MiB"):
            load(write("a.parquet", column))
    assert [row["prompt"] for row in load(write("a.parquet", objects[:3]))] == objects[:3].to_pylist()
    with pytest.raises(InputError, match="index 3: the row is over 16 MiB"):
        load(datasets.Dataset(pyarrow.table({"prompt": objects})))


MANY = [{"prompt": f"é {number}"} for number in range(99)]
TALK = turn("user", "hi") * 99


@pytest.mark.parametrize("indent", [None, 1])
def test_json_is_read_no_further_ahead_than_a_row_may_be(monkeypatch, indent):
    def read(whole, *replaced):
        Path("a.json").write_text(json.dumps(whole, indent=indent).replace(*replaced or ("", "")))
        return load("a.json")

    monkeypatch.setattr("syncline.data.sources.json_files.MAX_ROW_BYTES", 200)
    for module in ("json_files", "text_files"):
        monkeypatch.setattr(f"syncline.data.sources.{module}.BLOCK", 40)
    assert list(read(MANY)) == MANY
    assert read(MANY).place(98) == ("a.json, line 296" if indent else "a.json, row 99")
    wrapped = read({"tags": [1], "data": MANY, "version": {}})
    assert list(wrapped) == MANY and wrapped.place(98) == 'a.json, "data" row 99'
    for whole in (
        {"prompt": TALK},
        {"turns": TALK, "prompt": "a"},
        {"turns": MANY, "prompt": "a"},
        {"train": MANY, "test": MANY},
        {"data": [*MANY, {"prompt": TALK}]},
        [*MANY, {"prompt": "x" * 999}],
    ):
        with pytest.raises(InputError, match=r"a.json, line \d+: the row is over 16 MiB"):
            read(whole)
    with pytest.raises(InputError, match='a.json: "test" follows the rows under "train"'):
        read({"train": MANY * 2, "test": MANY})
    with pytest.raises(InputError) as ours:
        read(MANY, ' 70"', ' 70" x')
    with pytest.raises(json.JSONDecodeError) as stock:
        json.loads(Path("a.json").read_text())
    assert ours.match(f"line {stock.value.lineno}: not valid JSON .* at column {stock.value.colno}\\)")


@pytest.mark.parametrize("version", ["1.0", "2.6"])
def test_every_kind_of_text_column_can_be_measured(version):
    text, kinds = pyarrow.string(), {"large": pyarrow.large_string(), "bytes": pyarrow.binary()}
    columns = {name: pyarrow.array(["a", None, "b"], kind) for name, kind in kinds.items()} | {
        "a.b": ["a", "a", None],
        "coded": repeated("a", 3),
        "none": pyarrow.array([None] * 3, text),
        "lists": [[["a"], []], None, [["b", None]]],
        "pairs": pyarrow.array([["a", "b"]] * 3, pyarrow.list_(text, 2)),
        "map": pyarrow.array([[("a", "b")], [], None], pyarrow.map_(text, text)),
        "objects": [[{"a": "b", "n": 1}], [], [{"a": "c", "n": 2}]],
    }
    rows = load(write_table("a.parquet", columns, row_group_size=2, version=version))
    assert [row["objects"] for row in rows] == columns["objects"]


def test_one_huge_value_in_parquet():
    with pytest.raises(InputError, match='a.parquet, column "prompt": a row is over 16 MiB'):
        load(write("a.parquet", ["x" * (2**24 + 1)]))


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dictionary": False}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}],
    ids=["dictionary", "plain", "delta"],
)
def test_the_files_of_a_glob_share_one_limit(monkeypatch, options):
    monkeypatch.setattr(sizes, "FREE_UNPACKED_BYTES", 6 * 2**20)
    for name in ("a.parquet", "b.parquet"):
        assert len(load(write(name, ["x" * 2**14] * 2**8, **options))) == 2**8
    with pytest.raises(InputError, match="b.parquet: the data unpacks to over 6 MiB"):
        load("*.parquet")


def test_data_that_is_larger_than_the_room_on_the_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with open("a.csv", "w") as file:
        file.write("prompt\n" * 2**18)
    for source in ("a.csv", datasets.Dataset.from_dict({"prompt": ["x" * 2**12]}).select([0] * 2**9)):
        with pytest.raises(InputError, match="over 1 MiB, the limit, which is the room in .* set TMPDIR"):
            load(source)


def test_a_huge_row_in_a_dataset_counts_only_if_it_is_selected(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_ROW_BYTES", 100)
    dataset = datasets.Dataset.from_dict({"prompt": ["a"] * 70 + ["x" * 1000, "b"]})
    with pytest.raises(InputError, match="data.train, index 70: the row is over 16 MiB"):
        load(dataset)
    assert list(load(dataset.select([71, 0]))) == [{"prompt": "b"}, {"prompt": "a"}]


@pytest.mark.parametrize(
    ("reader", "row"),
    [
        (Prompts, {"prompt": HUGE}),
        (Prompts, {"prompt": turn("user", "a"), "tools": [{"name": "f", "description": HUGE}]}),
        (Demonstrations, {"text": "é" * (2**21 + 1)}),
        (Demonstrations, {"messages": turn("user", "a") + turn("assistant", HUGE)}),
        (Preferences, {"prompt": "a", "chosen": "b", "rejected": HUGE}),
        (Rankings, {"chosen": HUGE, "rejected": "b"}),
    ],
)
def test_a_row_with_too_much_text_is_refused_at_the_start(ascii_tokenizer, reader, row):
    usual = {"prompt": turn("user", "a"), "completion": "b", "chosen": "b", "rejected": "c", "tools": []}
    with pytest.raises(InputError, match="index 1: the row has over 4 MiB of text to tokenise, the limit"):
        reader(
            load([usual, row]), ascii_tokenizer, 99, *([4] if reader is Prompts else [frozenset([2]), 128])
        )


def test_a_large_column_that_is_not_tokenised_is_no_fault(ascii_tokenizer):
    assert Prompts(load([{"prompt": "a", "tests": HUGE}]), ascii_tokenizer, 9, 4)[0].columns == {
        "tests": HUGE
    }


def test_a_template_that_makes_too_much_text_of_a_row(ascii_tokenizer):
    ascii_tokenizer.chat_template = "{{ messages[0].content * 2**20 }}"
    with pytest.raises(InputError, match="index 0: the row has over 4 MiB of text"):
        Prompts(load([{"prompt": turn("user", "Hello")}]), ascii_tokenizer, 9, 4)


def test_results_that_are_too_long_to_tokenise_are_cut(ascii_tokenizer, monkeypatch):
    monkeypatch.setattr("syncline.episodes.call_format.MAX_TEXT_BYTES", 20)
    ascii_tokenizer.chat_template = "{% for m in messages %}{{ m.content }};{% endfor %}"
    call_format = ToolCallFormat(ascii_tokenizer, frozenset(b";"), [])
    chat = call_format.chat({})
    assert (
        bytes(call_format.between_turns(chat, turn("user", "abcdef") * 3, is_closed=True)) == b"abcdef;abcd;;"
    )
