"""Whatever a manifest or a remap rule says, it is refused with a message, or the right values are read."""

import json
from fnmatch import fnmatchcase

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from syncline.checkpoint.manifest import BLANK
from syncline.checkpoint.remap import matches
from syncline.checkpoint.source import open_source
from syncline.checkpoint.tensorfile import checksum
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.shards.box import Box, Shard, ShardSpec
from tests.checkpoint.states import Run, assert_same, load, make_state
from tests.properties import damaged, nested, seeded

STATE = make_state(shapes={"a.0.w": (4, 6), "a.1.w": (4, 6), "b": (4,)})
LEAVES = (
    st.integers(-1, 7)
    | st.sampled_from([None, True, 1.5, 2**47, 2**64, float("nan"), "", "int8", "int4", "float16", "bool"])
    | st.sampled_from(["../a", "/a", "config.json", "manifest.json", "a" * 300, "\ud800"])
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("run"), {"dp": 2}).save(1, STATE)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """The path and bytes of a manifest that tests write over."""
    path = Run(tmp_path_factory.mktemp("run"), {"dp": 2}).save(1, STATE) / "manifest.json"
    return path, path.read_bytes()


@seeded(100)
@given(st.data())
def test_a_manifest_with_any_bytes_changed_is_refused(manifest, data):
    path, clean = manifest
    content = data.draw(damaged(clean, [bytes([byte]) for byte in b' \n"\\{}[],:09e-\x00\xff']))
    path.write_bytes(content)
    if content != clean:
        with pytest.raises(InputError, match="manifest.json"):
            open_source(path.parent, "flex")


def read_whole(source):
    state = {name: torch.full(shape, torch.nan) for name, shape in source.shapes.items()}
    source.read_into(
        [
            Shard(ShardSpec(name, shape, Box.whole(shape)), state[name])
            for name, shape in source.shapes.items()
        ]
    )
    return state


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@seeded(200)
@given(st.data())
def test_a_manifest_with_any_field_changed_and_a_right_checksum(manifest, data):
    path, clean = manifest
    fields = json.loads(clean) | {"checksum": BLANK}
    options = list(places(fields))
    holder, key = options[data.draw(st.sampled_from(range(len(options))))]
    match data.draw(st.sampled_from(["set", "remove", "rename"])):
        case "set":
            holder[key] = data.draw(LEAVES | nested(LEAVES, st.just("a")))
        case "rename" if holder is fields["files"]:
            holder[str(data.draw(LEAVES))] = holder[key]
        case _:
            del holder[key]
    text = json.dumps(fields).encode()
    path.write_bytes(text.replace(BLANK.encode(), checksum(text).encode(), 1))
    try:
        state = read_whole(open_source(path.parent, "flex"))
    except InputError as error:
        assert str(path.parent) in str(error)
        return
    assert_same(state, {name: STATE[name] for name in state})


@seeded(100)
@given(st.text("ab.*+(", max_size=5), st.text("ab.+(", max_size=6))
def test_a_star_matches_as_in_the_shell(pattern, name):
    assert matches(pattern, name) == fnmatchcase(name, pattern)


PATTERNS = st.sampled_from(["*", "a.*", "a.{n}.w", "c.{n}", "{n}.{n}.w", "a.0.w", "a.1.w", "b", "c", "*.w"])
PARTS, SMALL = st.lists(PATTERNS, min_size=2, max_size=2, unique=True), st.integers(0, 3)
RULES = st.one_of(
    st.fixed_dictionaries({"rename": PATTERNS, "to": PATTERNS}),
    st.fixed_dictionaries(
        {"split": PATTERNS, "to": PARTS},
        optional={"dim": SMALL, "groups": SMALL, "sizes": st.lists(SMALL, max_size=3)},
    ),
    st.fixed_dictionaries({"merge": PARTS, "to": PATTERNS}, optional={"dim": SMALL, "groups": SMALL}),
    st.fixed_dictionaries({"transpose": PATTERNS}, optional={"dims": st.tuples(SMALL, SMALL)}),
)


def remapped(folder, rules):
    config = load_config({"model": "a/b", "checkpoint": {"load_from": str(folder), "remap": rules}})
    return load(open_source(folder, remap=config.checkpoint.remap), dp=3)


@seeded(200)
@given(st.lists(RULES, min_size=1, max_size=2))
def test_rules_that_only_move_values_are_refused_or_keep_each_once(saved, rules):
    try:
        state = remapped(saved, rules)
    except InputError as error:
        assert "checkpoint.remap" in str(error)
        return
    before, after = (torch.cat([t.flatten() for t in side.values()]).sort().values for side in (STATE, state))
    assert torch.equal(before, after)


@seeded(30)
@given(st.booleans(), st.integers(0, 1), st.integers(1, 2))
def test_a_merge_is_torch_s_and_a_split_undoes_it(saved, transposed, dim, groups):
    parts, shape = ["a.0.w", "a.1.w"], {"dim": dim, "groups": groups}
    turn = [{"transpose": "a.*"}] * transposed
    merge = [*turn, {"merge": parts, "to": "c", **shape}]
    chunks = [(STATE[part].T if transposed else STATE[part]).chunk(groups, dim) for part in parts]
    expected = torch.cat([chunk for group in zip(*chunks, strict=True) for chunk in group], dim)
    assert_same(remapped(saved, merge)["c"], expected)
    assert_same(remapped(saved, [*merge, {"split": "c", "to": parts, **shape}, *turn]), STATE)
