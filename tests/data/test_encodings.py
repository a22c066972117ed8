"""Any Unicode file loads, and another code page only by its name."""

import gzip
import json
import os
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from syncline.config.load import load_config
from syncline.data.rows import load_rows
from syncline.errors import InputError
from tests.properties import nested, seeded
from tests.rows import read_rows

TURKISH = "prompt,answer\nbir,1\nbaşka,2\n"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def prompts(split="train", dataset=None, **data):
    config = load_config({"model": "any", "data": data})
    return [row["prompt"] for row in read_rows(config, split, None, dataset)]


def test_a_turkish_csv_is_refused_until_its_code_page_is_named():
    write("a.csv", TURKISH, "cp1254")
    with pytest.raises(InputError, match="a.csv, line 3: not valid UTF-8 .*data.encoding="):
        prompts(train="a.csv")
    assert prompts(train="a.csv", encoding="Windows-1254") == ["bir", "başka"]
    with pytest.raises(InputError, match="a.csv, line 3: not valid ASCII .* in data.encoding"):
        prompts(train="a.csv", encoding="ascii")


@pytest.mark.parametrize("encoding", UNICODE)
def test_unicode_loads_whatever_letter_it_starts_with(encoding):
    for header in ("prompt", "вопрос", "一个问题", "上文"):
        write("a.csv", f"{header},n\r\n😀 başka,1\r\n", encoding)
        # With no mark, only an ASCII letter at the start tells the encoding.
        named = encoding if encoding.endswith("e") and not header.isascii() else None
        assert prompts(train="a.csv", columns={"prompt": header}, encoding=named) == ["😀 başka"]


def test_unicode_that_its_start_does_not_tell_is_refused_until_it_is_named():
    with pytest.raises(InputError, match="a.csv, line 1: .*data.encoding=utf-16-le"):
        prompts(train=write("a.csv", "вопрос,n\nb,1\n", "utf-16-le"))


@pytest.mark.parametrize("encoding", ["cp932", "iso2022_jp", "gb18030"])
def test_code_pages_of_several_bytes(encoding):
    write("a.jsonl", '{"prompt": "表示"}\n' * 2, encoding)
    assert prompts(train="a.jsonl", encoding=encoding) == ["表示"] * 2


@pytest.mark.parametrize("unicode", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_unicode_file_is_never_read_in_a_code_page(unicode):
    write("a.csv", TURKISH, "cp1254")
    write("b.csv", "prompt\nplain\n")
    assert prompts(train="*.csv", encoding="cp1254") == ["bir", "başka", "plain"]
    write("c.csv", TURKISH, unicode)
    assert prompts(train="*.csv", encoding="cp1254") == ["bir", "başka", "plain", "bir", "başka"]


def test_an_encoding_that_is_unknown_or_idle_is_refused():
    write("a.csv", TURKISH)
    for name in ("ansi-turkish", "hex"):
        with pytest.raises(InputError, match="data.encoding.* is not a known encoding"):
            prompts(train="a.csv", encoding=name)
    for source in ({"train": "owner/set"}, {"dataset": [{"prompt": "a"}]}):
        with pytest.raises(InputError, match="data.encoding=cp1254 has no effect"):
            prompts(**source, encoding="cp1254")
    assert prompts(train="a.csv", encoding="UTF8") == ["bir", "başka"]


def test_a_bad_byte_far_into_a_file_has_its_line():
    Path("a.jsonl").write_bytes('{"prompt": "é"}\n'.encode() * 9000 + b'{"prompt": "\xe9"}')
    with pytest.raises(InputError, match="line 9001: not valid UTF-8"):
        prompts(train="a.jsonl")


def test_a_compressed_file_and_a_pipe():
    Path("a.csv.gz").write_bytes(packed := gzip.compress(TURKISH.encode("utf-16")))
    assert prompts(train="a.csv.gz") == ["bir", "başka"]
    Path("a.csv.gz").write_bytes(packed[:-9])
    with pytest.raises(InputError, match="a.csv.gz: can't be read .* download it again"):
        prompts(train="a.csv.gz")
    os.mkfifo("b.csv")
    threading.Thread(target=write, args=("b.csv", TURKISH, "cp1254"), daemon=True).start()
    assert prompts(train="b.csv", encoding="cp1254") == ["bir", "başka"]


LEAVES = st.none() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text(max_size=30)
VALUES = nested(LEAVES, st.text(max_size=3))


def test_json_comes_back_exactly_wherever_a_block_ends(monkeypatch):
    for module in ("json_files", "text_files"):
        monkeypatch.setattr(f"syncline.data.sources.{module}.BLOCK", 64)

    @seeded(30)
    @given(st.lists(VALUES, min_size=1, max_size=4), st.sampled_from(UNICODE), st.booleans())
    def check(values, encoding, escaped):
        rows = [{"z": value, "prompt": "a"} for value in values]
        texts = [json.dumps(whole, ensure_ascii=escaped) for whole in (rows, {"n": 10**20, "data": rows})]
        texts += [
            "\r\n".join(json.dumps(row, ensure_ascii=escaped, indent=indent) for row in rows)
            for indent in (None, 1)
        ]
        for text in texts:
            assert repr(list(load_rows(write("a.json", text, encoding), {}, "data.train"))) == repr(rows)

    check()
