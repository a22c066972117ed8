import pytest
import torch
from pydantic import ValidationError

from syncline.checkpoint.source import open_source
from syncline.config.checkpoint import CheckpointConfig
from syncline.errors import InputError
from tests.checkpoint.states import Run, assert_same, lay_out, load, make_state, shapes_of

SUFFIXES = ("", "@exp_avg", "@exp_avg_sq")
QKV = ["l.{n}.q.{kind}", "l.{n}.k.{kind}", "l.{n}.v.{kind}"]


@pytest.fixture
def remapped(tmp_path):
    def open_with(state, *rules):
        folder = Run(tmp_path, {"dp": 3, "tp": 2}).save(1, state)
        return open_source(folder, remap=CheckpointConfig(load_from=".", remap=rules).remap)

    return open_with


def test_rename_with_wildcards_carries_the_moments(remapped):
    state = make_state(shapes={"h.0.mlp.w": (4, 3), "h.11.mlp.w": (4, 3), "h.0.x.mlp.w": (2,)})
    rules = {"rename": "h.{layer}.mlp.{kind}", "to": "{kind}.{layer}"}, {"rename": "*", "to": "model.*"}
    names = {"h.0.mlp.w": "model.w.0", "h.11.mlp.w": "model.w.11", "h.0.x.mlp.w": "model.h.0.x.mlp.w"}
    expected = {new + suffix: state[old + suffix] for old, new in names.items() for suffix in SUFFIXES}
    assert_same(load(remapped(state, *rules), dp=2), expected)


@pytest.mark.parametrize("groups", [1, 2])
def test_qkv_fuses_and_splits(remapped, groups):
    rows = {"q": 12, "k": 4, "v": 4}  # 6 query heads and 2 KV heads, of size 2
    shapes = {f"l.0.{p}.weight": (n, 5) for p, n in rows.items()} | {
        f"l.0.{p}.bias": (n,) for p, n in rows.items()
    }
    apart, fused = make_state(shapes=shapes), {}
    for tail in (kind + suffix for kind in ("weight", "bias") for suffix in SUFFIXES):
        by_group = [apart[f"l.0.{part}.{tail}"].unflatten(0, (groups, -1)) for part in "qkv"]
        fused[f"l.0.qkv.{tail}"] = torch.cat(by_group, dim=1).flatten(0, 1)
    merge = {"merge": QKV, "to": "l.{n}.qkv.{kind}", "groups": groups}
    assert_same(load(remapped(apart, merge), dp=7, tp=3), fused)
    split = {"split": "l.{n}.qkv.{kind}", "to": QKV, "sizes": [6, 2, 2], "groups": groups}
    assert_same(load(remapped(fused, split), dp=5, tp=3), apart)


def test_gate_and_up_split_by_column_then_transpose_then_merge(remapped):
    state = make_state(shapes={"gate_up": (5, 14)})
    source = remapped(
        state,
        {"split": "gate_up", "to": ["gate", "up"], "dim": 1},
        {"transpose": "*"},
        {"merge": ["up", "gate"], "to": "up_gate"},
    )
    expected = {"up_gate" + suffix: state["gate_up" + suffix].T.roll(7, 0) for suffix in SUFFIXES}
    assert_same(load(source, dp=4, tp=2), expected)


def test_a_square_tensor_is_really_transposed(remapped):
    state = make_state(shapes={"w": (6, 6)})
    assert_same(load(remapped(state, {"transpose": "w"}), dp=2), {name: t.T for name, t in state.items()})


def test_a_cast_rounds_and_does_not_excuse_a_forgotten_transpose(remapped):
    state = make_state(shapes={"w": (4, 6)})
    source = remapped(state, {"cast": "w", "to": "bfloat16"})
    assert_same(load(source), {name: tensor.bfloat16().float() for name, tensor in state.items()})
    with pytest.raises(InputError, match=r"wrong shape: w is \[4, 6\]"):
        source.require({"w": (6, 4)})
    halved = load(remapped(state, {"cast": "w", "to": "float16"}))
    assert_same(halved, {**state, "w": state["w"].half().float()})


def test_drop_and_keep(remapped):
    state = make_state(shapes={"w": (4, 2), "junk": (2,), "head.w": (3, 2)})
    source = remapped(state, {"drop": "junk"}, {"keep": "head.*"})
    model = make_state(1, {"w": (4, 2), "head.w": (9, 2), "head.b": (9,)})
    expected = {name: (model if "head" in name else state)[name].clone() for name in model}
    source.require(shapes_of(model))
    source.read_into(lay_out(model)[0])
    assert_same(model, expected)
    with pytest.raises(InputError, match=r"keep: head.\* matches no tensor"):
        source.require({"w": (4, 2)})


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"drop": "c"}, r"remap\[0\] \(drop\): no tensor matches c"),
        ({"rename": "a", "to": "b"}, "two tensors would be called b"),
        ({"split": "a", "to": ["x", "y"]}, "length 5"),
        ({"split": "a", "to": ["x", "y"], "sizes": [3, 2], "groups": 2}, "don't make 2 groups"),
        ({"merge": ["a", "c"], "to": "x"}, "x also needs c"),
        ({"merge": ["a", "b"], "to": "x"}, "must agree"),
        ({"transpose": "b"}, "no dim 1"),
    ],
)
def test_a_rule_that_cannot_apply_is_refused(remapped, rule, message):
    with pytest.raises(InputError, match=message):
        remapped(make_state(shapes={"a": (5, 2), "b": (4,)}), rule)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"load_from": ".", "remap": [{"move": "a"}]}, "one of the keys rename"),
        ({"load_from": ".", "remap": [{"rename": "a.{n}", "to": "b"}]}, "same wildcards"),
        ({"load_from": ".", "remap": [{"split": "a", "to": ["b", "c"], "sizes": [1]}]}, "2 parts"),
        ({"remap": [{"drop": "a"}]}, "no effect without checkpoint.load_from"),
        ({"save_formats": ["hf"], "quantize": "int8"}, "needs flex"),
        ({"save_formats": []}, "is empty"),
        ({"load_from": ".", "load_format": "hf", "load_state": "all"}, "only weights"),
        ({"keep_best": "reward"}, "evaluation metric"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(ValidationError, match=message):
        CheckpointConfig(**config)
