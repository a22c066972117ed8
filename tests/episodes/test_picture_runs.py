"""Whole runs with pictures: what they learn, store and show."""

import base64
import io
import json
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import syncline
from syncline.config.load import load_config
from syncline.data.rows import load_rows
from syncline.messages import image_parts
from syncline.pictures import Picture
from syncline.recipes.commands import evaluate
from syncline.recipes.sample import sample as sample_rows
from syncline.report.page import write_report
from tests import tiny, vision
from tests.episodes import picture_kit as kit
from tests.recipes import runs
from tests.report.pages import Page, write_run

pytestmark = pytest.mark.usefixtures("reused_ranks")
ROWS = [{"prompt": "What?", "photo": f"files/{seed}.png"} for seed in range(10, 14)]
ENVIRONMENT = f"episodes.environment_factory={kit.__file__}:Gallery"
AGENT = f"episodes.agent={kit.__file__}:viewer"
IMAGES = {Picture.of(kit.png(kit.drawn(seed))).digest: kit.drawn(seed) for seed in range(10, 14)}


@pytest.fixture(scope="module")
def configure(vision_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    (folder / "files").mkdir()
    for row, image in zip(ROWS, IMAGES.values(), strict=True):
        (folder / row["photo"]).write_bytes(kit.png(image))
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    base = {
        "model": str(vision_model("qwen3_vl")),
        "max_steps": 1,
        "batch_size": 2,
        "device": "cpu",
        "data": {"train": str(folder / "rows.jsonl"), "columns": {"image": "photo"}},
        "algorithm": {"num_generations": 2},
        "optimizer": {"name": "sgd", "learning_rate": 0.1, "max_grad_norm": None},
        "rollout": {"max_completion_length": 100},
        "checkpoint": {"every": 1, "keep": 9},
    }
    return lambda name, *overrides: load_config({**base, "output_dir": str(folder / name)}, overrides)


def thumbnails(report):
    found = [attributes["src"] for tag, attributes in Page(report).elements if tag == "img"]
    return [
        Image.open(io.BytesIO(base64.b64decode(url.removeprefix("data:image/jpeg;base64,")))) for url in found
    ]


def test_a_resumed_run_is_the_unbroken_one_and_its_report_has_the_pictures(configure, tmp_path):
    overrides = ENVIRONMENT, "driver.mode=one_step_off", "max_steps=2"
    unbroken, resumed = configure("unbroken", *overrides), configure("resumed", *overrides)
    syncline.train(unbroken)
    later = shutil.ignore_patterns("final", "step-000002")
    shutil.copytree(unbroken.output_dir, resumed.output_dir, ignore=later)
    assert "picture_files" in (runs.checkpoint(resumed, 1) / "lookahead.jsonl").read_text()
    syncline.train(resumed)
    runs.assert_same_run(resumed, unbroken)
    assert tiny.read_log(resumed, "thumbnails") == tiny.read_log(unbroken, "thumbnails")
    assert any(line["grad_norm"] for line in tiny.step_metrics(resumed))

    samples = tiny.read_log(resumed, "samples")
    for line in samples:
        parts = [
            p for m in line["prompt_messages"] + line["messages"] if m["role"] == "user" for p in m["content"]
        ]
        assert [part["image"] for part in parts if "image" in part] == [
            each["digest"] for each in line["pictures"]
        ]
        assert line["pictures"][0]["digest"] == [*IMAGES][line["row"]]
    assert any(len(line["pictures"]) == 3 for line in samples)

    moved = shutil.move(resumed.output_dir, tmp_path / "moved")
    write_report([Path(moved)], report := tmp_path / "report.html")
    shown = thumbnails(report)
    assert len(shown) > 8 and "img-src data:;" in report.read_text() and "[picture]" not in Page(report).text
    greys = [np.asarray(each.convert("L")).ravel() for each in (*shown[:2], *IMAGES.values())]
    assert (
        np.corrcoef(greys)[[0, 1], [2, 2 + samples[0]["row"]]] > 0.9
    ).all()  # the example's, and a sample's


def test_an_agents_update_is_stock_transformers(configure, no_report):
    config = configure("agent", AGENT, "rollout.max_completion_length=5")
    syncline.train(config)
    folder, lines = Path(config.model.path), tiny.read_log(config, "samples")
    assert [len(line.get("pictures", ())) for line in lines] == [2, 0] * 4
    model, terms = vision.load(folder), []
    for line in lines:
        images = [IMAGES[each["digest"]] for each in line.get("pictures", ())]
        is_own = torch.tensor(line["tool_mask"]).bool()
        logprobs = vision.logprobs(model, folder, line["prompt_ids"], line["completion_ids"], images)[is_own]
        torch.testing.assert_close(torch.tensor(line["logprobs"])[is_own], logprobs, rtol=0, atol=1e-4)
        terms.append(-line["advantage"] * logprobs)
    torch.cat(terms).mean().backward()
    trained = dict(vision.load(Path(config.output_dir, "final")).named_parameters())
    for name, start in model.named_parameters():
        expected = torch.zeros_like(start) if "visual" in name else -0.1 * start.grad
        assert (trained[name] - start - expected).norm() <= 1e-3 * expected.norm(), name
    assert model.lm_head.weight.grad.any()


@pytest.mark.exhaustive
@pytest.mark.parametrize("more", [AGENT, "algorithm.name=online_dpo"], ids=["agent", "online_dpo"])
def test_a_run_with_pictures_resumes_on_another_layout(configure, no_report, more):
    overrides = more, "rollout.max_completion_length=5", "max_steps=3", "driver.mode=one_step_off"
    options = {} if more == AGENT else {"rewards": [lambda completion_ids, **_: [*map(sum, completion_ids)]]}
    name = more.partition(".")[0]
    unbroken, resumed = configure(name, *overrides), configure(f"{name}-2", *overrides, "trainer.tp=2")
    syncline.train(unbroken, **options)
    later = shutil.ignore_patterns("final", "step-00000[23]")
    shutil.copytree(unbroken.output_dir, resumed.output_dir, ignore=later)
    syncline.train(resumed, **options)
    assert any(line["grad_norm"] for line in tiny.step_metrics(resumed)[1:])
    assert tiny.read_log(resumed, "thumbnails") == tiny.read_log(unbroken, "thumbnails")
    weights = (runs.read_tensors(Path(each.output_dir, "final")) for each in (resumed, unbroken))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


@pytest.mark.exhaustive
def test_an_evaluation_s_episodes_have_its_length_and_the_report_their_pictures(configure):
    held_out = f"data.eval={configure('a').data.train}", "eval.max_completion_length=3"
    syncline.train(config := configure("held-out", ENVIRONMENT, *held_out, "log.samples_per_step=0"))
    lines = tiny.read_log(config, "eval_samples")
    assert max(line["completion_tokens"] for line in lines) == 3
    assert [next(iter(line["thumbnails"])) for line in lines] == [*IMAGES] * 2
    # The example's, and for each row its own and the environment's.
    assert len(thumbnails(Path(config.output_dir, "report.html"))) == 1 + 2 * len(IMAGES)


def test_what_sample_writes_is_evaluated_and_trained_on(configure, tmp_path, no_report):
    sample_rows(configure("best", ENVIRONMENT, "rollout.max_completion_length=400"), tmp_path / "out", 2)
    best = tmp_path / "out" / "best.jsonl"
    config = configure("retrained")
    settings = {"model": config.model.path, "output_dir": config.output_dir, "device": "cpu", "max_steps": 1}
    settings |= {
        "algorithm": {"name": "sft"},
        "data": {"train": str(best), "eval": str(shutil.copy(best, best.with_stem("held")))},
    }
    config = load_config(settings | {"batch_size": len(best.read_text().splitlines())})
    before = evaluate(config, None)["eval/loss"]
    syncline.train(config)
    assert tiny.step_metrics(config)[0]["loss"] == pytest.approx(before, abs=1e-5)


def test_a_flows_samples_keep_their_pictures_in_its_state(configure, no_report):
    def flow(groups, context):
        kept = context.state.setdefault("kept", [])
        kept += [sample for group in groups for sample in group]
        seen.append([(each.pictures, deepcopy(each.columns["image"]).tobytes()) for each in kept])
        context.step(kept, lambda logprobs, sample: logprobs.sum())

    seen, overrides = [], ("algorithm.name=flow", "max_steps=2", "rollout.max_completion_length=3")
    unbroken, resumed = configure("flow", *overrides), configure("flow-resumed", *overrides)
    options = {"flow": flow, "rewards": [lambda completions, **_: [0.0] * len(completions)]}
    syncline.train(unbroken, **options)
    shutil.copytree(
        unbroken.output_dir, resumed.output_dir, ignore=shutil.ignore_patterns("final", "step-000002")
    )
    syncline.train(resumed, **options)
    runs.assert_same_run(resumed, unbroken)
    assert seen[1] == seen[2] and len(seen) == 3
    assert (runs.checkpoint(resumed, 1) / "flow.json").read_text().count("iVBORw0KGgo") == 2


def test_the_rows_that_sample_writes_keep_their_pictures(configure, tmp_path):
    config = configure("sampled", ENVIRONMENT, "rollout.max_completion_length=400")
    sample_rows(config, tmp_path / "out", 2)
    out = Path(shutil.move(tmp_path / "out", tmp_path / "moved"))
    rows = load_rows(out / "rows.jsonl", config.data.columns, "data.train")
    assert [rows.loaded(index)["image"].digest for index in range(len(rows))] == [*IMAGES]
    logged = {
        tuple(p["digest"] for p in json.loads(line)["pictures"]) for line in (out / "samples.jsonl").open()
    }
    best = load_rows(out / "best.jsonl", config.data.columns, "data.train")
    for row in map(best.loaded, range(len(best))):
        found = tuple(part["image"].digest for part in image_parts(row["prompt"] + row["completion"]))
        assert len(found) == 3 and found in logged


def test_a_page_takes_only_so_many_thumbnails_and_only_those(tmp_path):
    jpeg = base64.b64encode(vision.file_of(kit.drawn(1), "JPEG")).decode()
    digests = ["a", "http", "long", "missing", *"aaaaaaaa"]
    pictures = [{"digest": each} for each in digests]
    lines = [{"step": 1, "group": group, "prompt": "Hi", "pictures": pictures} for group in range(16)]
    folder = write_run(tmp_path / "run", [{"step": 1, "loss": 1}], lines)
    write_report([folder], report := tmp_path / "report.html")
    assert "img-src" not in report.read_text() and "[picture]" in Page(report).text
    kept = {"a": jpeg, "http": '"><img src=http://example.invalid>', "long": jpeg * 99}
    (folder / "thumbnails.jsonl").write_text(
        json.dumps({"step": 1, "thumbnails": kept}) + '\n{"step": 2, "th'
    )
    write_report([folder], report)
    assert [each.size for each in thumbnails(report)] == [(24, 16)] * 48
