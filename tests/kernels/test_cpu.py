"""The C kernels against float64 at awkward sizes, and what happens when a kernel is missing or wrong."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from syncline import kernels
from syncline.kernels.cpu import build
from syncline.models.layers import softmax
from syncline.rollout import sampling
from syncline.sampling import Request, Sampling, noise_key
from tests import ranks, stock, tiny
from tests.models.families import TINY, as_saved
from tests.rollout.test_engine import assert_stock_logprobs, ids

CPU = torch.device("cpu")
EXAMPLES = stock.ragged_examples(groups=2)
# Samples that share more than one stretch of keys, and neighbours that share some or none.
LONG = random.Random(0).choices(range(3, tiny.VOCAB_SIZE), k=120)
PROMPTS = [LONG, LONG[:100] + LONG[:9], LONG[:5]]
REQUESTS = [Request(prompt, 11, noise_key(row, i)) for row, prompt in enumerate(PROMPTS) for i in range(7)]
needs_kernels = pytest.mark.skipif(build.library() is None, reason="needs gcc, Linux and AVX2")


def close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found.double(), expected.double(), rtol=tolerance, atol=tolerance)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@needs_kernels
@pytest.mark.parametrize("seed", range(12))
def test_each_step_of_a_layer_at_any_size(seed, threads):
    sizes, module = random.Random(seed), kernels.load("cpu.layers")
    rows, width, depth = sizes.randint(1, 70), sizes.randint(1, 900), sizes.randint(1, 100)
    torch.manual_seed(seed)
    inputs, weight = torch.randn(rows, depth + 3)[:, 3:], torch.randn(width, depth)
    close(module.product_of_few(inputs, weight), inputs.double() @ weight.double().T, 1e-4)
    gate, up, grad = torch.randn(3, rows, width) * torch.tensor([30.0, 1, 1])[:, None, None]
    wide = [each.double().requires_grad_() for each in (gate, up, up[0])]
    close(module.swiglu(gate, up), gated := F.silu(wide[0]) * wide[1])
    close(module.norm(gate, up[0], 1e-5), normed := F.rms_norm(wide[0], (width,), wide[2], 1e-5))
    found = (
        *module.swiglu_backward(grad, gate, up).chunk(2, 1),
        *module.norm_backward(grad, gate, up[0], 1e-5),
    )
    expected = *torch.autograd.grad(gated, wide[:2], grad), *torch.autograd.grad(normed, wide[::2], grad)
    for pair in zip(found, expected, strict=True):
        close(*pair, 1e-4)


@needs_kernels
@pytest.mark.parametrize("temperature", [0, 1e-30, 0.6, 1])
def test_a_draw_is_the_plain_one(temperature, threads):
    logits = torch.randn(5, 1301, generator=torch.Generator().manual_seed(0)) * 4
    arguments = torch.arange(200) % 5, sampling.noise_streams(range(200), [3] * 200, CPU), temperature
    found = kernels.load("cpu.softmax").draw(logits, *arguments)
    for pair in zip(found, sampling._draw.__wrapped__(logits, *arguments), strict=True):
        close(*pair)


@needs_kernels
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_shows_in_the_log_prob(value):
    logits, zero = torch.zeros(1, 700), torch.zeros(1, dtype=torch.int64)
    logits[0, 300] = value
    assert not kernels.load("cpu.softmax").draw(logits, zero, zero, 1.0)[1].isfinite()


def run_against_stock(folder):
    with ranks.start(folder) as run:
        found, completions = run.gradients(EXAMPLES), run.generate(REQUESTS, Sampling())
    stock.policy_loss(model := stock.load(folder), EXAMPLES).backward()
    ranks.assert_shards_match(found, as_saved(model, lambda parameter: parameter.grad))
    assert_stock_logprobs(folder, REQUESTS, completions)
    return ids(completions)


@needs_kernels
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_with_and_without_a_compiler_the_numbers_are_stocks(tiny_model, family, threads, monkeypatch, caplog):
    folder, called = tiny_model(family, **TINY[family]), set()

    class Library:
        def __getattr__(self, name, real=build.library()):  # noqa: B008
            called.add(name)
            return getattr(real, name)

    monkeypatch.setattr(build, "library", Library)
    sampled = run_against_stock(folder)
    assert {"draw", "attend_backward", "norm_backward", "logits_gradient", "attend_cached"} <= called
    assert ("decode_layer" in called) == (family in ("qwen2", "qwen3", "mistral"))
    assert not [each for each in caplog.records if each.name.startswith("syncline.kernels")]
    monkeypatch.setattr(build, "library", lambda: None)
    assert run_against_stock(folder) == sampled


@needs_kernels
@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("cpu.layers", "swiglu"),
        ("cpu.layers", "norm"),
        ("cpu.paged", "attend"),
        ("cpu.layers", "product_of_few"),
    ],
)
def test_a_wrong_kernel_steps_aside_with_a_warning(tiny_model, module, name, monkeypatch, caplog):
    right = getattr(kernels.load(module), name)
    monkeypatch.setattr(kernels.load(module), name, lambda *arguments: right(*arguments) * 1.01)
    run_against_stock(tiny_model())
    assert caplog.text.count("gives other results here than plain torch") == 1


@needs_kernels
def test_a_low_temperature_fails_no_check(caplog):
    call, none = (
        kernels.fused("softmax")(softmax.logits_gradient.__wrapped__),
        torch.zeros(0, dtype=torch.int64),
    )
    found = call(torch.zeros(9, 500), torch.ones(3, 9), none, none, torch.zeros(0), 0.02, None, torch.float32)
    close(found, torch.zeros(9, 500))
    assert not caplog.records


@needs_kernels
def test_a_kernel_that_raises_steps_aside_with_a_warning(tiny_model, monkeypatch, caplog):
    monkeypatch.setattr(kernels.load("cpu.decoding").Layer, "__call__", lambda *arguments: 1 / 0)
    run_against_stock(tiny_model())
    assert "The kernel for a whole layer fails here (division by zero)" in caplog.text


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Starts from an empty cache, with a gcc that copies the real build and then runs the given line."""
    if not Path(real := build.library()._name).exists():
        pytest.skip("needs a cache folder to write to")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def install(line=""):
        (tmp_path / "gcc").write_text(f'#!/bin/sh\nfor draft; do :; done\ncp "{real}" "$draft"\n{line}\n')
        (tmp_path / "gcc").chmod(0o755)
        return tmp_path / "syncline" / Path(real).name

    return install


@needs_kernels
def test_no_compiler_stops_nothing_and_a_cached_build_needs_none(compiler, monkeypatch, caplog):
    with monkeypatch.context() as without:
        without.setenv("PATH", "/nowhere")
        assert build.library.__wrapped__() is None
    compiler()
    build.library.__wrapped__()
    monkeypatch.setenv("PATH", "/nowhere")
    assert build.library.__wrapped__() is not None
    assert not [each for each in caplog.records if each.levelname == "WARNING"]


@needs_kernels
def test_a_compiler_that_fails_stops_nothing_and_leaves_nothing(compiler, caplog):
    cached = compiler("echo no omp.h >&2; exit 1")
    assert build.library.__wrapped__() is None
    assert "can't be built (no omp.h)" in caplog.text
    assert not list(cached.parent.iterdir())


@needs_kernels
def test_a_build_that_another_rank_finished_first_is_not_replaced(compiler, tmp_path):
    cached, first = compiler(), tmp_path / "first"
    compiler(f'cp "$draft" "{first}"; ln "{first}" "{cached}"')
    assert build.library.__wrapped__() is not None
    assert cached.samefile(first)
    assert list(cached.parent.iterdir()) == [cached]


@needs_kernels
@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_cache_that_is_of_no_use_costs_only_a_build(compiler, caplog, is_damaged):
    cached = compiler()
    if is_damaged:
        cached.parent.mkdir()
    (cached if is_damaged else cached.parent).touch()
    assert build.library.__wrapped__().draw.argtypes
    assert "Set XDG_CACHE_HOME to another folder" in caplog.text
