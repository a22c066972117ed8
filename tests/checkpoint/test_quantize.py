import copy

import pytest
import torch

from syncline.checkpoint.quantize import ENCODINGS, decode, encode
from syncline.checkpoint.source import open_source
from tests.checkpoint.states import Run, assert_same, load, make_state, weights_of

pytestmark = pytest.mark.parametrize("quantize", ["int8", "int4"])


def round_trip(values, name):
    return decode(encode(values, ENCODINGS[name]), ENCODINGS[name])[: values.numel()].view(values.shape)


@pytest.mark.parametrize("grid", ["linear", "log"])
@pytest.mark.parametrize("value", [0.0, 0.35, 1e-42, 3e38])
def test_a_constant_block_comes_back_exactly(quantize, grid, value):
    assert_same(round_trip(torch.full((70,), value), f"{quantize}-{grid}"), torch.full((70,), value))


def test_no_update_is_blown_up_beside_zeros_and_outliers(quantize):
    generator = torch.Generator().manual_seed(0)
    scale = 10 ** (torch.rand(100_000, generator=generator) * 24 - 22)
    scale[::5] = 0
    m, v = scale * torch.randn(100_000, generator=generator), scale**2
    m_back, v_back = round_trip(m, f"{quantize}-linear"), round_trip(v, f"{quantize}-log")
    assert_same(v_back == 0, v == 0)
    assert (v_back >= v / 2.001).all()
    assert ((m_back / (v_back.sqrt() + 1e-8)).abs() <= 3 * (m / (v.sqrt() + 1e-8)).abs()).all()


def test_every_layout_loads_the_same_values_and_exact_weights(tmp_path, quantize):
    state = make_state()
    source = open_source(Run(tmp_path, {"dp": 2, "tp": 2}, quantize=quantize).save(1, state))
    loaded = load(source)
    assert_same(weights_of(loaded), weights_of(state))
    assert_same(load(source, dp=3, tp=4), loaded)
    for name in weights_of(state):
        m = state[f"{name}@exp_avg"]
        half_step = m.abs().max() / {"int8": 254, "int4": 14}[quantize]
        assert 0 < (loaded[f"{name}@exp_avg"] - m).abs().max() <= half_step * 1.001


def test_the_size_is_within_its_promise(tmp_path, quantize):
    state = make_state(shapes={"w": (576, 576)})
    sizes = [
        sum(path.stat().st_size for path in Run(tmp_path / kind, quantize=kind).save(1, state).iterdir())
        for kind in (quantize, "none")
    ]
    assert sizes[0] / sizes[1] <= {"int8": 0.53, "int4": 0.46}[quantize]


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        # Counting in threes, over a part of the vocabulary: other rows get far smaller gradients.
        starts = torch.randint(60, (4, 1), generator=torch.Generator().manual_seed(step))
        tokens = (starts + 3 * torch.arange(12)) % 60
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_training_goes_on_from_real_moments(tmp_path, llama, quantize):
    optimizer = torch.optim.AdamW(llama.parameters(), lr=1e-3)
    train(llama, optimizer, range(10))
    resumed, resumed_optimizer = copy.deepcopy((llama, optimizer))
    state = {}
    for name, parameter in resumed.named_parameters():
        state[name] = parameter.detach()
        state |= {
            f"{name}@{key}": resumed_optimizer.state[parameter][key] for key in ("exp_avg", "exp_avg_sq")
        }
    for name, tensor in load(open_source(Run(tmp_path, quantize=quantize).save(10, state))).items():
        state[name].copy_(tensor)
    exact, lossy = train(llama, optimizer, range(10, 30)), train(resumed, resumed_optimizer, range(10, 30))
    progress = exact[0] - exact[-1]
    assert 0 < (lossy - exact).abs().max() < progress * {"int8": 0.002, "int4": 0.02}[quantize]
