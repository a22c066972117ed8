"""Every tuned family through whole GRPO runs: on layouts, stopped and resumed, with adapters, and exported."""

from pathlib import Path

import peft
import pytest
import torch

import syncline
from syncline.models.families import FAMILIES
from tests import stock, tiny
from tests.matrix import case
from tests.models.families import TINY, read_files
from tests.ranks import trainer_keys

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")

SPLIT = ["trainer.tp=2", "trainer.pp=2", "rollout.tp=2"]
# A large eps, or Adam would blow up the rounding in gradients near zero.
ADAM = ["optimizer={name: adamw, eps: 1e-3, learning_rate: 0.003, weight_decay: 0.1}"]
SHORT = ["rollout.max_completion_length=6", "max_steps=2"]
IDS = torch.arange(3, 40)[None]


def families(*always):
    return pytest.mark.parametrize("family", [case(name, always=name in always) for name in FAMILIES])


def assert_same_update(found, expected, start):
    """The whole model's, to 1e-4 of its size. A tensor's own may be as small as the rounding of its weights."""
    assert found.keys() == expected.keys()
    sizes = {name: (tensor - start[name]).norm() for name, tensor in expected.items()}
    floor = 0.05 * torch.stack([*sizes.values()]).norm()
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= 1e-4 * max(sizes[name], floor), name


@families("qwen3_5_moe_text", "gpt_oss")
def test_a_run_that_changes_layout_is_stocks_run(tiny_model, run_config, family):
    folder = tiny_model(family, **TINY[family])
    common = [f"model={folder}", *SHORT, *ADAM]
    later = trainer_keys("dp=2 ep=2 stage=3" if FAMILIES[family].mixture else "dp=2 stage=3").split()
    whole, resumed = run_config("whole", *common), run_config("parts", *common, *later)
    for config in (whole, run_config("parts", *common, *SPLIT, "max_steps=1"), resumed):
        syncline.train(config)
    assert tiny.sampled_tokens(resumed) == tiny.sampled_tokens(whole)
    model, steps = stock.replay(whole, tiny.read_log(whole, "samples"))
    for config in (whole, resumed):
        norms = [line["grad_norm"] for line in tiny.step_metrics(config)]
        assert norms == pytest.approx([norm for _, norm in steps], rel=1e-4)
        exported = stock.load(final := Path(config.output_dir, "final"))
        assert read_files(final).keys() == read_files(folder).keys()
        assert_same_update(exported.state_dict(), model.state_dict(), stock.load(folder).state_dict())
        torch.testing.assert_close(exported(IDS).logits, model(IDS).logits, rtol=0, atol=1e-3)


@families("deepseek_v3")
def test_adapters_train_as_pefts_do(tiny_model, run_config, family, monkeypatch):
    folder, load = tiny_model(family, **TINY[family]), stock.load
    common = [
        f"model={folder}",
        *SHORT,
        "lora={rank: 3, alpha: 12}",
        "algorithm.beta=0.5",
        # Ministral's gradient is five times Llama's. After so long a step, stock float32 is itself off by 1e-4.
        f"optimizer.learning_rate={0.01 if family == 'ministral3' else 0.03}",
    ]
    start = run_config("start", *common, "max_steps=1", "optimizer.learning_rate=0")
    config = run_config("run", *common, "trainer.tp=2", "rollout.tp=2")
    for each in (start, config):
        syncline.train(each)

    def adapted(run):
        adapter = Path(run.output_dir, "final", "adapter")
        return peft.PeftModel.from_pretrained(load(folder), adapter, is_trainable=True)

    monkeypatch.setattr(stock, "load", lambda _: adapted(start))
    model, _ = stock.replay(config, tiny.read_log(config, "samples"))
    assert_same_update(*(stock.weights(each) for each in (adapted(config), model, adapted(start))))
    merged = load(Path(config.output_dir, "final"))
    torch.testing.assert_close(merged(IDS).logits, adapted(config)(IDS).logits, rtol=0, atol=1e-3)


def buffers_of(worker):
    return [
        {s.spec.name: s.tensor for s in each.decoder.buffer_shards()}
        for each in (worker.trainers["policy"], worker.engine)
    ]


def test_a_routers_bias_stays_in_float32_all_the_way(tiny_model, tmp_path):
    folder = tiny_model("glm4_moe", **TINY["glm4_moe"])
    biases = {name: each for name, each in read_files(folder).items() if "correction_bias" in name}
    config = {"model": str(folder), "device": "cpu", "dtype": "bfloat16", "trainer": {"dp": 2}}
    with syncline.Runtime(config) as runtime:
        (samples,) = runtime.sample(["Hi"], n=2, max_tokens=3)
        runtime.forward_backward(samples, lambda logprobs, sample: -logprobs)
        runtime.optim_step(learning_rate=0.1)
        runtime.save(tmp_path / "saved")
    with syncline.Runtime(config, resume_from=tmp_path / "saved") as runtime:
        runtime.sample(["Hi"], max_tokens=1)
        held = [each for rank in runtime.workers.trainers.call(buffers_of) for each in rank]
        runtime.export(tmp_path / "export")
    exported = read_files(tmp_path / "export")
    assert len(biases) == 3 and exported["lm_head.weight"].dtype == torch.bfloat16
    for found in (*held, {name: exported[name] for name in biases}):
        torch.testing.assert_close(found, biases, rtol=0, atol=0)
