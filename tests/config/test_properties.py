"""Whatever is written, a config is refused with its place, or is read as what it says and survives a dump."""

import json

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from syncline.config.keys import all_keys, dotted
from syncline.config.load import load_config, load_rules
from syncline.config.schema import Config
from syncline.errors import InputError
from tests.configs import dump_config
from tests.properties import damaged, nested, seeded

KEYS = list(all_keys(Config))
WORDS = [
    "auto",
    "all",
    "both",
    "sft",
    "dpo",
    "ppo",
    "sgd",
    "async",
    "ray",
    "./a",
    "a/b",
    "r.py:f",
    "~nobody/a",
    "010",
    "2e-5",
    "no",
    "null",
    "1:30",
    "<<",
    "*",
    "{n}",
]
NAMES = st.sampled_from([*sorted({str(key[-1]) for key in KEYS}), "0", "1", "-1", "x"])
TEXT = st.sampled_from(WORDS) | st.text(max_size=5)
LEAVES = st.none() | st.booleans() | st.integers(-1, 4) | st.integers() | st.floats() | TEXT
VALUES = LEAVES | nested(LEAVES, NAMES)
YAML_NOISE = [
    *(bytes([byte]) for byte in b" \t\n\r:-[]{},&*!?|>'\"#%=0e.\\\x00\xe9\xff"),
    *b"!!int !!float !!bool !!binary !!set !!seq !!map !!omap !!null !!timestamp <<: --- &a *a 0x 0b _".split(),
    *rb"\ud800 \0 \U99999999".split(),
    b"\xc2\x85",
    b"\xef\xbb\xbf",
]
CONFIG = b"""model: "a/b"
seed: 1
trainer: &a {tp: 2}
rewards:
  - {name: "r.py:f", args: {k: [1, 2e-5]}}
data:
  train: "a.csv"
"""
RULES = b"""- {rename: "h.{n}.*", to: "l.{n}.*"}
- split: qkv
  to: [q, k]
  sizes: [2, 1]
- {cast: "*", to: float16}
"""
DUMPED = set()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "run.yaml"


def outcome(file, source, overrides=()):
    """The config's values, or None if it is refused."""
    try:
        config = load_config(source, overrides)
    except InputError as error:
        assert str(error).startswith((str(file), "override ", "config"))
        return None
    values = repr(config.model_dump())
    if values not in DUMPED:  # many inputs give one config, and a dump takes most of the time
        file.write_text(dump_config(config))
        assert repr(load_config(file).model_dump()) == values
        DUMPED.add(values)
    return values


def written(value):
    """On one line, with all text quoted, so that YAML 1.1 and 1.2 agree on it."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{written(key)}: {written(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(written, value)) + "]"
    style = '"' if isinstance(value, str) else None
    return yaml.safe_dump(value, default_style=style, width=10**6).removesuffix("...\n").strip()


@seeded(150)
@given(damaged(CONFIG, YAML_NOISE))
@example(b'model: "\\ud800"')
@example(b'model: "\\U99999999"')
@example(b'model: a/b\noutput_dir: "~\\0"')
@example(b"model: !!seq a")
def test_a_damaged_config(file, content):
    file.write_bytes(content)
    outcome(file, file)


@seeded(100)
@given(damaged(RULES, YAML_NOISE))
def test_a_damaged_remap_file(file, content):
    file.write_bytes(content)
    try:
        rules = load_rules(file)
    except InputError as error:
        assert str(error).startswith(f"{file}, line ")
        return
    file.write_text(json.dumps([rule.model_dump() for rule in rules]))
    assert load_rules(file) == rules


@seeded(100)
@given(st.sampled_from([key for key in KEYS if key[0] != "model"]), VALUES)
def test_an_override_is_the_value_written_in_the_file(file, key, value):
    whole = value
    for part in reversed(key):
        whole = [whole] if part == 0 else {part: whole}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(file.parent)
        file.write_text(written({"model": "a/b", **whole}))
        in_file = outcome(file, file)
        assert outcome(file, {"model": "a/b"}, [f"{dotted(key)}={written(value)}"]) == in_file


OVERRIDES = st.builds(
    "{}{}={}".format,
    st.sampled_from(KEYS).map(dotted),
    st.just("") | NAMES.map(".{}".format),
    VALUES.map(written) | TEXT,
)


@seeded(150)
@given(st.lists(OVERRIDES | st.text(max_size=8), min_size=1, max_size=3))
def test_any_overrides(file, overrides):
    outcome(file, {"model": "a/b", "rewards": ["f"]}, overrides)


@seeded(60)
@given(
    nested(LEAVES, TEXT), st.sampled_from(["utf-8-sig", "utf-16", "utf-32"]), st.sampled_from(["\n", "\r\n"])
)
def test_a_reward_s_arguments_come_back_from_a_dump_however_it_is_saved(file, value, encoding, line_end):
    config = load_config({"model": "a/b", "rewards": [{"name": "f", "args": {"a": value}}]})
    file.write_bytes(dump_config(config).replace("\n", line_end).encode(encoding))
    assert repr(load_config(file).rewards[0].args) == repr({"a": value})
