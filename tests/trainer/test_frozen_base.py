import shutil
from dataclasses import replace
from itertools import chain
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import syncline
from syncline.config.load import load_config
from syncline.runtime.inputs import read_model
from syncline.runtime.loading import starting_weights
from syncline.runtime.worker import Worker
from syncline.sampling import Request, Sampling
from syncline.topology.topology import Topology
from tests import ranks, stock
from tests.recipes.lessons import offline_config

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")

LORA = "dtype=bfloat16 lora.rank=3 optimizer.name=sgd"
WHOLE = "lora.modules_to_save=[k_proj,lm_head] lora.target_modules=[q_proj,o_proj]"


def held(worker):
    trainer = worker.trainers["policy"]
    trained = {shard.spec.name for shard in trainer.trained}
    return [(each.spec.name, each.spec.name in trained, each.tensor.dtype) for each in trainer.weights]


class InFloat32(Topology):
    def base_dtype(self, role):
        return torch.float32


def outcome(model, overrides, kind=Topology):
    """After a step, since adapters start at zero."""
    settings = {"model": {"path": str(model)}, "device": "cpu"}
    inputs = read_model(load_config(settings, f"{LORA} {overrides}".split(), runs_algorithm=False))
    inputs = replace(inputs, topology=kind(**vars(inputs.topology)))
    with ranks.Ranks.open(inputs, starting_weights(inputs)) as run:
        run.sync(0)
        run.step(stock.ragged_examples(), 0.3)
        run.sync(1)
        (sampled,) = run.generate([Request([5, 6, 7], 4, 1)], Sampling(1.0))
        gradients = [shard.tensor for shards in run.gradients(stock.ragged_examples()) for shard in shards]
        return [*gradients, torch.tensor(sampled.logprobs)], [*chain(*run.trainers.call(held))]


def exhaustive(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gemma3_text", WHOLE),
        ("gpt2", ""),
        ("llama", "trainer.dp=2 trainer.sharding.stage=3 model.add_tokens=[<new>]"),
        *(exhaustive("llama", f"trainer.dp=2 trainer.sharding.stage={stage} {WHOLE}") for stage in range(3)),
        exhaustive("qwen2", "trainer.tp=2 model.add_tokens=[<new>]"),
        exhaustive("llama", "trainer.dp=2 trainer.pp=2 trainer.pipeline.schedule=zero_bubble"),
        exhaustive("mixtral", "trainer.dp=2 trainer.ep=2"),
        exhaustive("gpt2", "trainer.dp=2 trainer.sharding.stage=3 model.add_tokens=[<new>]"),
        *(
            exhaustive(family, "")
            for family in ("mixtral", "gpt_oss", "deepseek_v3", "qwen3_5_text", "gemma4_text")
        ),
    ],
)
def test_a_base_in_bfloat16_gives_the_bits_of_one_in_float32(tiny_model, family, overrides):
    model = tiny_model(family, **({"num_hidden_layers": 2} if family in ("llama", "mixtral") else {}))
    found, tensors = outcome(model, overrides)
    dtypes = {name: dtype for name, trains, dtype in tensors if not trains}
    large = [
        name for name in dtypes if any(part in name for part in ("o_proj", "experts", "c_fc", "embed_tokens"))
    ]
    assert {dtypes[name] for name in large} == {torch.bfloat16}
    assert {dtype for _, trains, dtype in tensors if trains} == {torch.float32}
    expected, tensors = outcome(model, overrides, InFloat32)
    assert {dtype for _, _, dtype in tensors} == {torch.float32}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_float32_sampler_gets_the_files_weights(tiny_model, tmp_path, stored):
    model = shutil.copytree(tiny_model(num_hidden_layers=2), tmp_path / "model")
    stock.load(tiny_model(num_hidden_layers=2)).to(stored).save_pretrained(model)
    with ranks.start(model, f"{LORA} rollout.dtype=float32") as run:
        (shards,) = run.trainers.call(lambda worker: worker.engine.decoder.shards())
        assert {dtype for name, _, dtype in run.trainers.call(held)[0] if "embed" in name} == {stored}
    found = {shard.spec.name: shard.tensor for shard in shards if "lora_" not in shard.spec.name}
    torch.testing.assert_close(found, stock.weights(stock.load(model)), rtol=0, atol=0)


def test_the_export_of_a_bfloat16_run_is_the_files_weights_plus_the_adapters(tiny_model, tmp_path):
    model, overrides = tiny_model(num_hidden_layers=2), [*LORA.split(), "data.eval=null"]
    config = offline_config(model, tmp_path, "sft", *overrides, "max_steps=1")
    syncline.train(config)
    final = Path(config.output_dir, "final")
    expected = peft.PeftModel.from_pretrained(stock.load(model), final / "adapter").merge_and_unload()
    torch.testing.assert_close(stock.weights(stock.load(final)), stock.weights(expected), rtol=0, atol=1e-6)


def test_an_adapter_that_goes_on_in_bfloat16_starts_from_its_float32_values(tiny_model, tmp_path):
    model, settings = tiny_model(num_hidden_layers=2), {"r": 3, "init_lora_weights": False}
    tuned = peft.get_peft_model(stock.load(model), peft.LoraConfig(**settings, modules_to_save=["lm_head"]))
    tuned.save_pretrained(tmp_path)
    with ranks.start(model, f"{LORA} lora.adapter={tmp_path}") as run:
        (shards,) = run.trainers.call(Worker.copy_trained)
    found = {f"base_model.model.{shard.spec.name}": shard.tensor for shard in shards}
    torch.testing.assert_close(found, load_file(tmp_path / "adapter_model.safetensors"), rtol=0, atol=0)
