"""Every offline update, whole or with LoRA, is the one that TRL and PEFT make."""

import math
from functools import partial
from pathlib import Path
from unittest import mock

import datasets
import peft
import pytest
import torch
import transformers
import trl

import syncline
from syncline.config.load import load_config
from tests import stock, tiny
from tests.matrix import case
from tests.recipes.lessons import PAIRS, ROWS, TALKS, offline_config, turn
from tests.recipes.trl_runs import PLAIN

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")

TRAINERS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig, []),
    "dpo": (trl.DPOTrainer, trl.DPOConfig, ["rewards/accuracies", "rewards/margins", "logps/chosen"]),
    "kto": (trl.KTOTrainer, trl.KTOConfig, ["rewards/chosen", "rewards/margins", "logps/rejected"]),
    "reward_model": (trl.RewardTrainer, trl.RewardConfig, ["accuracy", "margin", "mean_reward"]),
}
# A step on each, with a resume between. Three tp ranks share KV heads, and a pair is over the token budget.
LAYOUTS = [
    "{dp: 2, sharding: {stage: 3}, micro_batch_tokens: 60}",
    "{tp: 3}",
    "{pp: 2, pipeline: {schedule: zero_bubble}}",
]
MARKING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# For TRL's SFT alone, which would score the newline after the last end token. Ours keeps the usual template.
UNPADDED_TEMPLATE = tiny.CHAT_TEMPLATE.replace(
    "<|im_end|>\n", "<|im_end|>{{ '\n' if not loop.last or m.role != 'assistant' }}"
)


@pytest.fixture(scope="module")
def tiny_model(tiny_model):
    return partial(tiny_model, num_hidden_layers=2)


def load(config, folder):
    if config.algorithm.name == "reward_model":
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def load_final(config):
    """With LoRA, through PEFT."""
    final = Path(config.output_dir, "final")
    if config.lora is None:
        return load(config, final)
    return peft.PeftModel.from_pretrained(
        load(config, config.model.path), final / "adapter", is_trainable=True
    )


def trained(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def starting_model(config):
    """If a part of it is random, a run that learns nothing gives TRL ours."""
    if config.lora is None and config.algorithm.name != "reward_model":
        return load(config, config.model.path)
    still = ["max_steps=1", "optimizer.learning_rate=0", "data.eval=null"]
    syncline.train(start := load_config(config, [f"output_dir={config.output_dir}-start", *still]))
    return load_final(start)


def trl_arguments(config, **options):
    return TRAINERS[config.algorithm.name][1](
        output_dir=f"{config.output_dir}-trl",
        optim="sgd",
        learning_rate=config.optimizer.learning_rate,
        max_grad_norm=config.optimizer.max_grad_norm,
        per_device_train_batch_size=config.batch_size,
        train_sampling_strategy="sequential",
        max_steps=config.max_steps,
        max_length=config.data.max_length,
        **PLAIN,
        **options,
    )


def run_trl(config, rows, template=None, **options):
    """TRL's model, its weights at the start, and its logs."""
    model, trainer_type = starting_model(config), TRAINERS[config.algorithm.name][0]
    before, tokenizer = trained(model), transformers.AutoTokenizer.from_pretrained(config.model.path)
    if config.algorithm.name == "sft":
        tokenizer.chat_template = template or UNPADDED_TEMPLATE
    arguments = trl_arguments(config, **options)
    more = {"ref_model": load(config, reference.model.path)} if (reference := config.roles.reference) else {}
    dataset = datasets.Dataset.from_list(rows)
    with mock.patch.object(datasets.Dataset, "shuffle", lambda self, seed: self):  # KTO's has no switch
        trainer = trainer_type(
            model, args=arguments, train_dataset=dataset, processing_class=tokenizer, **more
        )
    trainer.train()
    return model, before, trainer.state.log_history[:-1]


def assert_as_trl(config, model, before, logs, names=()):
    for ours, theirs in zip(tiny.step_metrics(config), logs, strict=True):
        for name in ("loss", "grad_norm", *names):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4, abs=1e-5), (ours["step"], name)
    expected = {name: tensor for name, tensor in trained(model).items() if name in before}
    stock.assert_same_update(trained(load_final(config)), expected, before, 1e-3)


@pytest.mark.parametrize(
    ("algorithm", "lora"),
    [
        case(algorithm, lora, always=algorithm != "kto" and (lora == "null") != (algorithm == "dpo"))
        for algorithm in TRAINERS
        for lora in ("null", "{rank: 3, alpha: 12}")
    ],
)
def test_updates_equal_trl_on_every_layout_and_across_resumes(algorithm, lora, tiny_model, tmp_path):
    alone, split = (
        offline_config(tiny_model(), tmp_path / name, algorithm, f"lora={lora}")
        for name in ("alone", "split")
    )
    model, before, logs = run_trl(alone, ROWS[algorithm])
    syncline.train(alone)
    for step, layout in enumerate(LAYOUTS, 1):
        syncline.train(load_config(split, [f"max_steps={step}", f"trainer={layout}"]))
    for config in (alone, split):
        assert_as_trl(config, model, before, logs, TRAINERS[algorithm][2])
    if algorithm == "dpo":
        assert tiny.step_metrics(split)[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    if split.lora:
        merged = load(split, Path(split.output_dir, "final"))
        expected = load_final(split).merge_and_unload()
        torch.testing.assert_close(stock.weights(merged), stock.weights(expected), rtol=0, atol=1e-6)


def test_a_reward_model_s_centring_equals_trl(tiny_model, tmp_path):
    keys = "algorithm.center_rewards_coefficient=0.5", "max_steps=2", "data.eval=null"
    syncline.train(config := offline_config(tiny_model(), tmp_path / "run", "reward_model", *keys))
    assert_as_trl(config, *run_trl(config, PAIRS, center_rewards_coefficient=0.5))


CHATS = [
    {
        "messages": turn("system", "Be brief.")
        + pair["prompt"]
        + pair["chosen"]
        + other["prompt"]
        + other["rejected"]
    }
    for pair, other in zip(PAIRS, PAIRS[::-1], strict=True)
]
TEXT_PAIRS = [{"prompt": asked, "chosen": f" {good}", "rejected": f" {bad}"} for asked, good, bad in TALKS]
WHOLE_PAIRS = [{side: pair["prompt"] + pair[side] for side in ("chosen", "rejected")} for pair in PAIRS]
FORMS = {
    "chats, unmarked on our side": ("sft", CHATS),
    "text": ("sft", [{"text": f"{asked} {good}"} for asked, good, _ in TALKS]),
    "text completions": (
        "sft",
        [{"prompt": asked, "completion": f" {good}"} for asked, good, _ in TALKS],
    ),
    "text pairs": ("dpo", TEXT_PAIRS),
    "pairs without a prompt": ("dpo", WHOLE_PAIRS),
    "margins, and an end token that is the padding": (
        "reward_model",
        [{**pair, "margin": index / 4} for index, pair in enumerate(TEXT_PAIRS)],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_row_trains_as_in_trl(form, tiny_model, tmp_path):
    algorithm, rows = FORMS[form]
    overrides = ["max_steps=1", "batch_size=9"]
    config = offline_config(tiny_model("qwen2"), tmp_path / "run", algorithm, *overrides, rows=rows)
    options = {"template": MARKING_TEMPLATE, "assistant_only_loss": True} if rows is CHATS else {}
    expected = run_trl(config, rows, **options)
    syncline.train(config)
    assert_as_trl(config, *expected)
    first_evaluation, first_step = tiny.read_log(config, "metrics")[:2]
    assert first_evaluation["eval/loss"] == pytest.approx(first_step["loss"], rel=1e-5)
