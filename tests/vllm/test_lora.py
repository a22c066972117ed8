"""LoRA on servers, which get the adapters merged into the weights."""

import peft
import pytest
import torch

import syncline
from syncline.errors import RunError
from syncline.runtime.merging import Merger
from syncline.shards.box import Box, Shard, ShardSpec
from tests import stock, tiny
from tests.models.folders import save_adapter
from tests.runtime.tokens import ADDING, exhaustive
from tests.vllm.mock_server import LOAD
from tests.vllm.settings import settings_of

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")

GAP = "sampling/sampling_logp_difference/max"
STAGE_3 = "trainer.dp=2 trainer.sharding.stage=3"


def assert_holds_what_peft_merges(mock, run, base):
    assert all(0 < line[GAP] < 1e-4 for line in tiny.step_metrics(run))
    merged = peft.PeftModel.from_pretrained(base, f"{run.output_dir}/final/adapter").merge_and_unload()
    torch.testing.assert_close(mock.model.state_dict(), merged.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "layout",
    [
        "trainer.dp=1",
        exhaustive(f"trainer.tp=2 {STAGE_3}"),
        exhaustive("trainer.pp=2"),
        exhaustive("trainer.tp=4"),
        exhaustive("trainer.cp=2"),
        exhaustive("trainer.dp=2 trainer.sharding.stage=0 dtype=float32"),
        exhaustive("trainer.dp=3 lora.rank=2 lora.modules_to_save=[norm,down_proj]"),
        exhaustive("driver.mode=colocated algorithm.beta=0.1 sync.every=2"),
    ],
)
def test_a_server_holds_what_peft_merges(config, serve, model, layout):
    mock = serve(tp=2)
    syncline.train(run := config("run", [mock], "lora.rank=4", "max_steps=1", *layout.split()))
    assert_holds_what_peft_merges(mock, run, stock.load(model))
    name = "model.layers.1.self_attn.o_proj.weight"
    assert not torch.equal(mock.model.state_dict()[name], stock.load(model).state_dict()[name])


@pytest.mark.parametrize("layout", ["trainer.tp=2", exhaustive(f"trainer.tp=2 {STAGE_3}")])
def test_an_adapter_with_token_rows_goes_on_training(config, serve, model, tmp_path, layout):
    mock = serve()
    save_adapter(model, tmp_path / "adapter", trainable_token_indices=[5, 200, 258])
    syncline.train(run := config("run", [mock], f"lora.adapter={tmp_path}/adapter", *layout.split()))
    assert_holds_what_peft_merges(mock, run, stock.load(model))


@pytest.mark.parametrize(
    "keys",
    [
        ["lora.modules_to_save=[lm_head]", *ADDING],
        exhaustive(["lora.rank=4", "trainer.pp=2", "trainer.tp=2", *ADDING]),
        exhaustive(ADDING),
    ],
)
def test_servers_start_with_the_tokens_and_the_head_that_the_models_files_lack(config, program, keys):
    syncline.train(run := config("run", [], program.key, *keys))
    assert all(0 < line[GAP] < 1e-4 for line in tiny.step_metrics(run))
    torch.testing.assert_close(
        dict(program.mock.model.named_parameters()), tiny.final_weights(run), rtol=0, atol=0
    )
    assert program.mock.tokenizer.decode([259]) == "<think>" and program.leftovers() == []


def test_a_skipped_load_is_caught(config, serve):
    mock = serve()
    mock.faults[LOAD] = [None, {}]
    with pytest.raises(RunError, match="holds other weights .* 2 of 14"):
        syncline.train(config("run", [mock], "lora.target_modules=[v_proj]"))


def test_bfloat16_keeps_a_change_that_is_smaller_than_its_steps(config):
    spec = settings_of(config("run", [], "lora.rank=1", "lora.alpha=1")).sampler.spec
    torch.manual_seed(0)
    base = (1.25 + torch.rand(512, 512) / 2).bfloat16()  # in steps of 1/128
    a, b = torch.randn(1, 512).sign(), torch.randn(512, 1).sign() / 1024

    def merged(b, box=Box.whole((512, 512))):  # noqa: B008
        tensors = {"layer.weight": base, "layer.lora_A.weight": a, "layer.lora_B.weight": b}
        held = [
            Shard(ShardSpec(name, tuple(t.shape), Box.whole(tuple(t.shape))), t)
            for name, t in tensors.items()
        ]
        return Merger(spec, held, torch.bfloat16, torch.device("cpu")).merged(held[0].narrow(box)).tensor

    assert torch.equal((base + b @ a).bfloat16(), base)  # the nearest loses it all
    change = merged(b).float() - base
    assert change.abs().max() <= 1 / 128
    assert (change * (b @ a)).sum() / (b @ a).square().sum() == pytest.approx(1, abs=0.02)
    assert torch.linalg.matrix_norm(change - b @ a, 2) < 0.3 * torch.linalg.matrix_norm(b @ a, 2)
    assert torch.equal(merged(b, Box((100, 7), (300, 90))), merged(b)[100:300, 7:90])
    assert torch.equal(merged(b * 0), base) and merged(b * torch.nan).isnan().all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["trainer.dp=1", f"trainer.tp=2 {STAGE_3}"])
def test_both_checks_pass_in_bfloat16(config, program, layout):
    syncline.train(run := config("run", [], program.key, "lora.rank=4", "dtype=bfloat16", *layout.split()))
    assert program.mock.head_dtype == "float32" and program.mock.model.dtype == torch.bfloat16
    assert all(0 < line[GAP.replace("max", "mean")] < 0.05 for line in tiny.step_metrics(run))
