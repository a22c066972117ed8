"""Each fingerprint here is what the first release's own code gave for the same source."""

import datetime
import json
from pathlib import Path

import datasets
import pyarrow
import pytest
from pyarrow import parquet

from syncline.config.load import load_config
from syncline.data.rows import load_rows
from syncline.run.first_release import with_stored_switches
from syncline.run.provenance import pins_of
from tests.rows import read_rows

ASKED = {"role": "user", "content": "Café?"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
SHAREGPT = [
    {"from": "human", "value": "Hi"},
    {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
    {"from": "observation", "value": 2},
    {"from": "gpt", "value": "Two"},
]
CALLS = [
    ASKED,
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "2", "tool_call_id": "1"},
    {"Role": "Assistant", "content": [{"type": "text", "text": "Two"}], "tool_calls": [], "weight": 1},
]
NULLS = [{"prompt": "a", "extra_info": {"a": None, "b": [{"c": None}]}}, {"prompt": "b", "extra_info": None}]


def jsonl(*rows):
    return text("a.jsonl", "".join(json.dumps(row) + "\n" for row in rows).encode())


def text(name, content):
    Path(name).write_bytes(content)
    return name


def narrow():
    inner = pyarrow.struct({"x": pyarrow.list_(pyarrow.float32()), "y": pyarrow.string()})
    return {
        "prompt": ["a", "b"],
        "answer": pyarrow.array([0.1, None], pyarrow.float32()),
        "extra": pyarrow.array([{"x": [0.3]}, {"y": "z"}], inner),
    }


def in_parquet(**columns):
    parquet.write_table(pyarrow.table(columns), "a.parquet")
    return "a.parquet"


def with_json_column():
    features = datasets.Features(prompt=datasets.Value("string"), extra_info=datasets.Json())
    return datasets.Dataset.from_list(NULLS, features)


MAP = pyarrow.array([[("a", None)], []], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
CASES = {
    "sharegpt": (lambda: jsonl({"conversations": SHAREGPT, "system": "Be brief"}), {}, False),
    "tool calls": (lambda: jsonl({"messages": CALLS}), {}, False),
    "system": (lambda: jsonl({"system": "S", "messages": [ASKED]}, {"Prompt ": 7, "System": "S"}), {}, False),
    "alpaca": (
        lambda: jsonl({"instruction": "Add", "input": "1 2", "output": "3", "meta": {"gold": 3}}),
        {"prompt": "instruction", "completion": "Output", "answer": "meta.gold"},
        False,
    ),
    "chat": (lambda: jsonl({"prompt": "a"}, {"prompt": "b", "chosen": [ASKED]}), {}, True),
    "csv": (lambda: text("a.csv", f'Title\nAnswer;prompt\n007;"{[ASKED]}"\n'.encode("utf-16")), {}, False),
    "nulls": (lambda: jsonl(*NULLS), {}, False),
    "parquet": (lambda: in_parquet(**narrow(), counts=MAP), {}, False),
    "dataset": (lambda: datasets.Dataset(pyarrow.table(narrow())), {}, False),
    "json column": (with_json_column, {}, False),
    "list": (lambda: [{"prompt": json.dumps([ASKED]), "day": datetime.date(2024, 1, 2)}], {}, False),
}
FINGERPRINTS = {
    "sharegpt": "9dd5738a30845ed8130e21ef675f6e0e",
    "tool calls": "4e6cf8cd1937843f4f7edb42d34345db",
    "system": "55f141f87cc72a9d22025e66993cd32a",
    "alpaca": "3975f97af743ce26ba0f5ce72357022d",
    "chat": "637a1de2a78aa4ac7d80b03050185f42",
    "csv": "78a87b9ffe17bf5101d565979cd22fbc",
    "nulls": "e2fa79ca6f90a8cfdc4b463fbe801678",
    "parquet": "b06e90696c2556aae0847bc26bb3cf72",
    "dataset": "37011961d386cef334e2fc23361330a2",
    "json column": "f9ce9e4f4f566c0c0b98600ff36bc6e9",
    "list": "83431560f61333d7e4696e3865a179f3",
}


@pytest.mark.parametrize("case", CASES)
def test_the_fingerprint_is_the_one_that_release_gave(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, columns, chat = CASES[case]
    rows = load_rows(source(), columns, "data.train", chat=chat)
    assert rows.first_release_fingerprint() == FINGERPRINTS[case]


def test_rows_from_a_generator_can_be_checked_against_that_release_s_checkpoint():
    config = load_config({"model": "any", "output_dir": Path(__file__).parents[1] / "run/version-1/run"})
    rows = read_rows(config, "train", None, iter(CASES["list"][0]()))
    assert rows.first_release_fingerprint() == FINGERPRINTS["list"]


@pytest.mark.parametrize("is_resumed_again", [False, True])
def test_a_run_that_release_began_keeps_its_rows_and_its_args(is_resumed_again, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text("a.csv", b"prompt,answer\n(text),(kg)\na,1\n")
    text("held.csv", b"prompt,answer\nb,2\n")
    args = "{strict: no, more: [{a: On}], country: 'no'}"
    text("run.yaml", b"model: any\ndata: {train: '*.csv', eval: held.csv}\n")
    config = load_config("run.yaml", [f"rewards=[{{name: 'a.py:f', args: {args}}}]"])
    assert with_stored_switches(config, {}).rewards[0].args["strict"] == "no"

    stored = {"strict": False, "more": [{"a": True}], "country": "no"}
    state = {"fingerprints": {}}
    if is_resumed_again:
        state = {"pins": pins_of(state).model_dump(mode="json")}
    state["config"] = {"rewards": [{"args": stored}]}
    monkeypatch.setattr("syncline.run.sources.stored_run_state", lambda _: state)
    assert [row["prompt"] for row in read_rows(config, "train", None)] == ["(text)", "a", "b"]
    assert with_stored_switches(config, state).rewards[0].args == stored
