"""The Triton kernels with no GPU: real work runs them in the interpreter, and its launches are compiled for sm_90.

A new kernel needs no test of its own, if `interpreted.work` reaches it on one of the `QUICK` models.
"""

import ast
import os
import pickle
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from syncline import kernels
from tests.matrix import case
from tests.models.families import TINY

pytest.importorskip("triton", "3.7")  # 3.6's interpreter fails with numpy 2.4
from tests.kernels.launches import H100_SHARED_BYTES

SHALLOW = {"num_hidden_layers": 2}
# Real heads, and rows of more than one block.
WIDE = {
    "hidden_size": 96,
    "head_dim": 128,
    "intermediate_size": 1200,
    "vocab_size": 4200,
    "initializer_range": 0.04,
}
# (family, dtype) -> its config
QUICK = {
    ("qwen2", "bfloat16"): WIDE | SHALLOW,
    ("qwen3", "float32"): SHALLOW,
    ("gemma2", "float32"): TINY["gemma2"] | SHALLOW,
}
FURTHER = {(family, "float32"): config for family, config in TINY.items()} | {
    ("qwen2", "float32"): WIDE | SHALLOW,
    ("qwen3", "bfloat16"): WIDE | SHALLOW,
    ("gemma2", "bfloat16"): TINY["gemma2"] | WIDE | SHALLOW | {"head_dim": 256, "query_pre_attn_scalar": 256},
}
MODELS = FURTHER | QUICK


@pytest.fixture(scope="module")
def outcomes(tiny_model, tmp_path_factory):
    """outcomes(*names) -> the outcome of each of those `MODELS`, from one process."""

    @cache
    def run(*names):
        folder = tmp_path_factory.mktemp("interpreted")
        cases = {name: (tiny_model(name[0], **MODELS[name]), name[1]) for name in names}
        (folder / "cases").write_bytes(pickle.dumps(cases))
        subprocess.run(
            [sys.executable, "-m", "tests.kernels.interpreted", folder / "cases", folder / "outcomes"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"TRITON_INTERPRET": "1"},
            check=True,
        )
        return pickle.loads((folder / "outcomes").read_bytes())

    return run


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))


def outcome_of(outcomes, name):
    return outcomes(*(QUICK if name in QUICK else [name]))[name]


def assert_compile(launches):
    assert launches
    for launch in launches:
        compiled = launch.compile()
        assert compiled.asm["cubin"], launch
        assert compiled.metadata.shared <= H100_SHARED_BYTES, launch


@pytest.mark.parametrize(("family", "dtype"), [case(*name, always=name in QUICK) for name in MODELS])
def test_sampling_and_training_match_stock_in_the_interpreter(outcomes, family, dtype):
    outcome = outcome_of(outcomes, (family, dtype))
    if outcome.failure:
        pytest.fail(outcome.failure, pytrace=False)
    assert outcome.launches


def test_every_kernel_is_reached(outcomes):
    written = {
        (f"{kernels.__name__}.{path.stem}", node.name)
        for path in Path(kernels.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(each).startswith("triton.jit") for each in node.decorator_list)
    }
    assert written
    assert not written.difference(*(outcome.reached for outcome in outcomes(*QUICK).values()))


def test_each_form_of_launch_compiles_for_sm_90(outcomes):
    launches = sorted((each for outcome in outcomes(*QUICK).values() for each in outcome.launches), key=repr)
    assert_compile({launch.form: launch for launch in launches}.values())


@pytest.mark.exhaustive
@pytest.mark.parametrize(("family", "dtype"), MODELS)
def test_every_launch_compiles_for_sm_90(outcomes, family, dtype):
    assert_compile(outcome_of(outcomes, (family, dtype)).launches)
