"""MXFP4 and FP8 files, against transformers' own dequantisation."""

import json
import shutil

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import syncline
from syncline.checkpoint.convert import convert
from syncline.checkpoint.source import Source
from syncline.checkpoint.stored import Stored
from syncline.errors import InputError
from syncline.pretrained.dequantize import dequantized
from syncline.runtime.inputs import read_model
from syncline.runtime.loading import starting_weights
from syncline.shards.box import Box
from tests import stock, tiny
from tests.matrix import case
from tests.models import every_type
from tests.models.folders import edit_json, edit_weights, our_tensors, read_all, weights_in
from tests.recipes.lessons import offline_config

FP8 = {"quant_method": "fp8", "weight_block_size": [8, 16], "activation_scheme": "dynamic"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def decoded(tensors, quantization):
    stored = dequantized("folder", {name: Stored.of(each) for name, each in tensors.items()}, quantization)
    return read_all(Source("folder", "hf", stored))


def fp8(*shape):
    return (50 * torch.randn(shape)).to(torch.float8_e4m3fn)


def mxfp4(experts, columns, rows):
    blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
    return blocks, torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)


def stock_fp8(weight, scales):
    """transformers takes only whole blocks, so partial ones are padded."""
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % 16, 0, -rows % 8))
    return Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)[:rows, :columns].contiguous()


def test_mxfp4():
    blocks, scales = mxfp4(3, 128, 10)
    found = decoded({"up_blocks": blocks, "up_scales": scales}, {"quant_method": "mxfp4"})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    torch.testing.assert_close(found, {"up": expected}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((32, 64), torch.rand(4, 4)),
        ((3, 32, 64), torch.rand(3, 4, 4)),
        ((32, 64), torch.tensor(0.3)),
        ((32, 64), torch.rand(32, 1)),
        ((3, 32, 64), torch.rand(3, 1, 1)),
        ((32, 64), torch.arange(118, 134, dtype=torch.uint8).view(4, 4)),
    ],
    ids=["blocks", "experts", "tensor", "rows", "each expert", "exponents"],
)
def test_fp8(shape, scales):
    weight = fp8(*shape)
    found = decoded({"a.weight": weight, "a.weight_scale_inv": scales, "a.activation_scale": scales}, FP8)
    expected = Fp8Dequantize(None)._dequantize_one(weight, scales, torch.float32)
    torch.testing.assert_close(found, {"a.weight": expected}, rtol=0, atol=0)


def test_partial_blocks_even_where_the_scales_divide_the_matrix():
    weight, scales = fp8(12, 70), torch.rand(2, 5)
    found = decoded({"weight": weight, "weight_scale_inv": scales}, FP8)
    torch.testing.assert_close(found, {"weight": stock_fp8(weight, scales)}, rtol=0, atol=0)


def test_only_what_a_box_needs_is_read():
    blocks, scales = mxfp4(3, 128, 10)
    tensors = {"a_blocks": blocks, "a_scales": scales, "b": fp8(32, 64), "b_scale_inv": torch.rand(4, 4)}
    asked = []
    stored = {
        n: Stored.whole(t.shape, t.dtype, lambda box, _: asked.append(str(box))) for n, t in tensors.items()
    }
    stored = dequantized("folder", stored, FP8)
    stored["a"].read(Box((1, 40, 2), (2, 70, 5)))
    stored["b"].read(Box((9, 0), (17, 16)))
    assert asked == ["[1:2, 2:5, 1:3, 0:16]", "[1:2, 2:5, 1:3]", "[1:3, 0:1]", "[9:17, 0:16]"]


@pytest.mark.parametrize(
    "tensors",
    [
        {"weight": fp8(8, 16)},
        {"weight": fp8(8, 16), "weight_scale_inv": torch.ones(3, 3)},
        {"weight": torch.ones(8, 8, dtype=torch.int8), "weight_scale_inv": torch.ones(1, 1)},
        {"weight_blocks": mxfp4(1, 32, 2)[0]},
    ],
)
def test_scales_that_dont_fit_are_refused(tensors):
    with pytest.raises(InputError, match="folder: weight.*scales"):
        decoded(tensors, FP8)


def quantised_and_plain(tmp_path, family):
    """Two folders with the same values. Each has a tensor that no model uses."""
    plain = every_type.save_model(tmp_path / "plain", family, intermediate_size=64, num_hidden_layers=2)
    edit_weights(plain, lambda tensors: tensors.update({"mtp.fc_proj.weight": torch.ones(12, 20)}))
    folder, exact = shutil.copytree(plain, tmp_path / "quantised"), {}

    def quantise(tensors):
        for name, tensor in list(tensors.items()):
            if family == "gpt_oss" and name.endswith("_proj"):
                blocks, scales = mxfp4(*tensors.pop(name).shape)
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                exact[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            elif family != "gpt_oss" and name.endswith("_proj.weight"):
                scales = 0.004 * torch.rand(-(-tensor.shape[0] // 8), -(-tensor.shape[1] // 16))
                tensors |= {name: fp8(*tensor.shape), f"{name}_scale_inv": scales}
                exact[name] = stock_fp8(tensors[name], scales)

    edit_weights(folder, quantise)
    edit_weights(plain, lambda tensors: tensors.update(exact))
    edit_json(
        folder / "config.json", quantization_config={"quant_method": "mxfp4"} if family == "gpt_oss" else FP8
    )
    return folder, plain


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        case("gpt_oss", [], always=True),
        case("deepseek_v3", [], always=True),
        case("olmoe", [], always=False),
        case("gpt_oss", ["trainer={tp: 2, pp: 2}"], always=False),
        case("deepseek_v3", ["trainer={tp: 2, dp: 2, ep: 2}"], always=False),
    ],
)
def test_a_run_trains_the_dequantised_model_and_exports_a_plain_one(tmp_path, caplog, family, layout):
    folder, plain = quantised_and_plain(tmp_path, family)
    torch.testing.assert_close(our_tensors(folder), our_tensors(plain), rtol=0, atol=0)
    configs = [
        offline_config(each, tmp_path / f"{each.name}-run", "sft", "max_steps=1", "data.eval=null", *layout)
        for each in (folder, plain)
    ]
    for config in configs:
        syncline.train(config)
    assert caplog.text.count("It is dequantised") == 1
    expected = tiny.final_weights(configs[1])
    if family != "gpt_oss":
        expected["mtp.fc_proj.weight"] = expected["mtp.fc_proj.weight"].bfloat16()
    convert(tmp_path / "quantised-run/checkpoints/step-000001", tmp_path / "converted", "hf")
    for written in (tmp_path / "quantised-run/final", tmp_path / "converted"):
        torch.testing.assert_close(weights_in(written), expected, rtol=0, atol=0)
        assert json.loads((written / "config.json").read_text()) == json.loads(
            (plain / "config.json").read_text()
        )
    assert stock.load(tmp_path / "converted").dtype == torch.float32


def test_load_from_dequantises_too(tmp_path):
    folder, plain = quantised_and_plain(tmp_path, "qwen3")
    keys = [f"checkpoint.load_from={folder}", "checkpoint.load_state=weights"]
    (source,) = starting_weights(read_model(offline_config(folder, tmp_path / "run", "sft", *keys))).sources[
        "policy"
    ]
    found, expected = read_all(source), our_tensors(plain)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
