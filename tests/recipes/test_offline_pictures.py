"""Offline steps on rows with pictures, mixed with rows of text, are those of TRL and of stock transformers."""

import copy

import datasets
import pytest
import torch
from PIL import Image

import syncline
from syncline.config.load import load_config
from syncline.errors import InputError
from tests import stock, tiny, vision
from tests.data.test_picture_tokens import says, stock_ids
from tests.recipes.lessons import ROWS, offline_config
from tests.recipes.test_offline_against_trl import TRAINERS, trl_arguments

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")
SEEDS = [[1], [], [2, 3], [4], [], [1]]  # of each row's pictures


def picture_run(model, folder, algorithm, *overrides, form=None):
    """Two steps, on a file that names its pictures by their paths."""
    rows = [
        row | {"images": [f"{seed}.png" for seed in seeds]}
        for row, seeds in zip(ROWS[form or algorithm], SEEDS, strict=False)
    ]
    for seed in range(5):
        vision.noise(seed).save(folder.parent / f"{seed}.png")
    return offline_config(model, folder, algorithm, "max_steps=2", *overrides, rows=rows)


def weights(model):
    return {
        name: each.detach().clone()
        for name, each in model.named_parameters()
        if "vision_model" not in name and "connector" not in name
    }


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_updates_equal_trl(algorithm, vision_model, tmp_path):
    folder = vision_model("idefics3")
    config = picture_run(folder, tmp_path / "run", algorithm)
    syncline.train(config)
    rows = [
        row | {"images": [*map(vision.noise, seeds)]}
        for row, seeds in zip(ROWS[algorithm], SEEDS, strict=False)
    ]
    model, processor = vision.load(folder), copy.deepcopy(vision.processor(folder))
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False)
    processor.chat_template, before = processor.tokenizer.chat_template, weights(model)
    if algorithm == "sft":  # or it would score the newline after the end token
        processor.chat_template = processor.chat_template.replace(
            "<end_of_utterance>\n", "<end_of_utterance>{{ '\n' if message.role != 'assistant' }}"
        )
    trainer, arguments = TRAINERS[algorithm][0], trl_arguments(config)
    more = {"ref_model": vision.load(folder)} if algorithm == "dpo" else {}
    dataset = datasets.Dataset.from_list(rows)
    (
        trained := trainer(model, args=arguments, train_dataset=dataset, processing_class=processor, **more)
    ).train()
    for ours, theirs in zip(tiny.step_metrics(config), trained.state.log_history[:-1], strict=True):
        for name in ("loss", "grad_norm", *TRAINERS[algorithm][2]):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-4, abs=1e-5), (ours["step"], name)
    stock.assert_same_update(weights(vision.load(tmp_path / "run/final")), weights(model), before, 1e-3)


def stock_logprobs(model, folder, sample):
    return vision.logprobs(model, folder, sample.prompt_ids, sample.completion_ids, sample.columns["images"])


@pytest.mark.parametrize("algorithm", ["sft", "kto"])
def test_an_own_loss_gets_stock_logprobs_and_pil_images(algorithm, vision_model, tmp_path):
    folder, counts = vision_model("qwen3_vl"), []
    model = vision.load(folder)

    def loss(logprobs, sample):
        assert all(isinstance(each, Image.Image) for each in sample.columns["images"])
        expected = stock_logprobs(model, folder, sample).detach()
        for found in (logprobs, sample.data.get("ref_logprobs", logprobs)):
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        counts.append(len(sample.pictures))
        return -logprobs

    config = picture_run(folder, tmp_path / "run", algorithm, "max_steps=1", "data.eval=null")
    syncline.train(config, loss=loss)
    assert sorted(counts) == [0, 1, 2]
    assert "<|vision_start|><|image_pad|>\u00d7" in (tmp_path / "run/example.txt").read_text()


def test_distillation_shows_the_teacher_the_pictures(vision_model, tmp_path):
    student, teacher = vision_model("idefics3"), vision_model("idefics3", num_hidden_layers=1)
    keys = f"roles.teacher.model={teacher}", "algorithm.on_policy=false", "algorithm.divergence=forward_kl"
    config = picture_run(student, tmp_path / "run", "distill", *keys, "max_steps=1", form="sft")
    syncline.train(config)
    models, divergences = [vision.load(student), vision.load(teacher)], []
    for row, seeds in zip(ROWS["sft"][:3], SEEDS, strict=False):
        asked = [says("user", *map(vision.picture, seeds), row["prompt"][0]["content"])]
        start = len(stock_ids(student, asked, add_generation_prompt=True))
        inputs = vision.model_inputs(
            student, stock_ids(student, asked + row["completion"])[:-1], [*map(vision.noise, seeds)]
        )
        own, taught = (model(**inputs).logits[0, start - 1 : -1].log_softmax(-1) for model in models)
        divergences.append((taught.exp() * (taught - own)).sum(-1))
    assert tiny.step_metrics(config)[0]["loss"] == pytest.approx(
        torch.cat(divergences).mean().item(), rel=1e-4
    )


def test_a_resume_notices_an_edited_picture_and_not_a_moved_folder(vision_model, tmp_path):
    (old := tmp_path / "old").mkdir()
    config = picture_run(vision_model(), old / "run", "sft", f"output_dir={tmp_path}/run", "data.eval=null")
    syncline.train(load_config(config, ["max_steps=1"]))
    new = old.rename(tmp_path / "new")
    syncline.train(moved := load_config(config, [f"data.train={new}/run.jsonl"]))
    vision.noise(9).save(new / "4.png")
    with pytest.raises(InputError, match="the rows of data.train have changed: run.jsonl, line 4"):
        syncline.train(load_config(moved, ["max_steps=3"]))


def test_a_runtime_samples_from_prompts_with_pictures(vision_model, tmp_path):
    folder = vision_model("qwen3_vl")
    model, images = vision.load(folder), [vision.noise(seed, (16, 24)) for seed in (1, 2)]
    prompts = [
        {"prompt": "What?", "image": images[0]},
        [{"role": "user", "content": [{"type": "image", "image": images[1]}]}],
    ]
    with syncline.Runtime({"model": str(folder), "device": "cpu", "output_dir": str(tmp_path)}) as runtime:
        groups = runtime.sample(prompts, n=1, max_tokens=4)
    for (sample,), image in zip(groups, images, strict=True):
        assert sample.prompt[0]["content"][0]["image"].tobytes() == image.tobytes()
        expected = vision.logprobs(model, folder, sample.prompt_ids, sample.completion_ids, [image])
        torch.testing.assert_close(sample.logprobs, expected.detach(), atol=1e-4, rtol=0)
