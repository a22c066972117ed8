"""The models beside the policy read pictures, or are refused by name."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

import syncline
from syncline.checkpoint.convert import convert
from syncline.config.inputs import ModelConfig
from syncline.config.load import load_config
from syncline.data.transcripts import Transcriber
from syncline.errors import InputError
from syncline.models.finding import find_model
from syncline.models.processor import Processor
from syncline.recipes.check import check
from syncline.runtime.inputs import read_model
from syncline.samples import Completion, EpisodeRecord, Prompt
from tests import tiny, vision
from tests.matrix import case
from tests.models.folders import edit_json, edit_weights, weights_in
from tests.rows import read_rows
from tests.runtime.test_towers import LORA, assert_close, opened, ours, samples_of, shapes_in, step

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("reused_ranks", "no_report"),
]
SEEDS, SIZE = (1, 2), (32, 16)


def asked(**image):
    return [
        {"role": "user", "content": [{"type": "image", **image}, {"type": "text", "text": "What is it?"}]}
    ]


def said(text):
    return [{"role": "assistant", "content": text}]


def config_of(model, folder, algorithm, *keys):
    """One step on two rows that differ only in their pictures."""
    more = (
        {"chosen": said("Noise."), "rejected": said("A cat")} if algorithm in ("reward_model", "dpo") else {}
    )
    folder.mkdir()
    with (folder / "train.jsonl").open("w") as file:
        for seed in SEEDS:
            vision.noise(seed, SIZE).save(folder / f"{seed}.png")
            print(json.dumps({"prompt": asked(), "image": f"{seed}.png", **more}), file=file)
    config = {
        "model": str(model),
        "output_dir": str(folder / "run"),
        "max_steps": 1,
        "batch_size": 2,
        "device": "cpu",
        "data": {"train": str(folder / "train.jsonl"), "shuffle": False},
        "algorithm": {"name": algorithm},
        "optimizer": {"name": "sgd", "learning_rate": 0.05},
    }
    if not more:
        config["algorithm"]["num_generations"] = 2
        config |= {"rollout": {"max_completion_length": 4}, "log": {"samples_per_step": "all"}}
        config |= {"rewards": [f"{tiny.REWARDS}:letters"]} if algorithm != "distill" else {}
    return load_config(config, keys)


def stock_scorer(folder, source):
    """score(seed, answer), by transformers' classifier, or else by its whole model and the head beside it."""
    processor, config = vision.processor(source), transformers.AutoConfig.from_pretrained(folder)
    has_classifier = config.architectures[0].endswith("ForSequenceClassification")
    kind = (
        transformers.AutoModelForSequenceClassification
        if has_classifier
        else transformers.AutoModelForImageTextToText
    )
    model, report = kind.from_pretrained(folder, output_loading_info=True, attn_implementation="eager")
    assert not report["missing_keys"]
    assert set(report["unexpected_keys"]) == (set() if has_classifier else {"score.weight"})

    @torch.no_grad()
    def score(seed, answer):
        whole = [*asked(), {"role": "assistant", "content": [{"type": "text", "text": answer}]}]
        text, images = (
            processor.tokenizer.apply_chat_template(whole, tokenize=False),
            [vision.noise(seed, SIZE)],
        )
        ids = processor(text=[text], images=[images], add_special_tokens=False)["input_ids"][0]
        while not has_classifier and ids[-1] == config.pad_token_id:
            ids = ids[:-1]
        inputs = vision.model_inputs(source, ids, images)
        if has_classifier:
            return model(**inputs).logits.item()
        return (model.model(**inputs)[0][0, -1] @ weights_in(folder)["score.weight"][0]).item()

    return score


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("idefics3", []),
        case("gemma3", ["model.tower=full"], always=False),
        *(case(each, [], always=False) for each in ("gemma3", "gemma4", "qwen3_vl", "qwen3_5", "llava")),
        *(case(each, [LORA, "model.tower=lora"], always=False) for each in ("idefics3", "gemma3")),
    ],
)
def test_a_reward_model_keeps_its_tower_and_scores_as_in_transformers(vision_model, tmp_path, family, keys):
    source, final = vision_model(family), tmp_path / "ranked/run/final"
    ranking = config_of(source, tmp_path / "ranked", "reward_model", *keys)
    metrics = syncline.train(load_config(ranking, [f"data.eval={ranking.data.train}"]))
    score = stock_scorer(final, source)
    losses = [math.log1p(math.exp(score(seed, "A cat") - score(seed, "Noise."))) for seed in SEEDS]
    assert metrics["eval/loss"] == pytest.approx(sum(losses) / 2, abs=1e-4)
    assert abs(score(1, "A cat") - score(2, "A cat")) > 2e-3
    assert (final / "preprocessor_config.json").read_bytes() == (
        source / "preprocessor_config.json"
    ).read_bytes()

    # The policy has other tokens for a picture.
    for index, reward in enumerate([final, final / "adapter"][: 1 + (LORA in keys)]):
        policy = config_of(vision_model("qwen3_vl"), tmp_path / f"rl{index}", "grpo", f"rewards=[{reward}]")
        syncline.train(policy)
        logged = [*map(json.loads, (tmp_path / f"rl{index}/run/samples.jsonl").read_text().splitlines())]
        expected = [score(SEEDS[each["row"]], each["completion"]) for each in logged]
        assert [each["reward"] for each in logged] == pytest.approx(expected, abs=1e-4) and len(logged) == 4


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "critic", ["", "model: {path: RM, tower: full}", "model: {path: RM, tower: lora}, lora: {}"]
)
def test_ppo_resumes_with_a_critic_that_sees(vision_model, tmp_path, critic):
    with opened(source := vision_model(), "algorithm.name=reward_model") as runtime:
        runtime.export(tmp_path / "scorer")
    keys = ["roles.critic={" + critic.replace("RM", str(tmp_path / "scorer")) + "}", "algorithm.beta=0.1"]
    config = config_of(source, tmp_path / "ppo", "ppo", *keys)
    syncline.train(config)
    syncline.train(load_config(config, ["max_steps=2"]))
    convert(tmp_path / "ppo/run/checkpoints/step-000002", tmp_path / "critic", "hf", role="critic")
    if "full" in critic:
        before, after = (weights_in(tmp_path / each) for each in ("scorer", "critic"))
        name = "model.connector.modality_projection.proj.weight"
        assert not torch.equal(before[name], after[name])


@pytest.mark.parametrize(
    ("family", "tower"),
    [
        ("idefics3", "frozen"),
        *(case(each, "frozen", always=False) for each in ("gemma3", "qwen3_vl", "llava")),
        case("gemma4", "full", always=False),
    ],
)
def test_a_converted_critic_sees_as_it_did(vision_model, tmp_path, family, tower):
    source = vision_model(family)
    critic = f"roles.critic.model={{path: {source}, tower: {tower}}}"
    with opened(source, critic, "checkpoint.save_formats=both") as runtime:
        step(runtime, "critic")
        runtime.save(tmp_path / "saved")
        values = ours(runtime, "critic")
    convert(tmp_path / "saved", tmp_path / "dcp", "dcp")
    convert(tmp_path / "dcp", tmp_path / "critic", "hf", role="critic")
    convert(tmp_path / "dcp", tmp_path / "policy", "hf")
    assert shapes_in(tmp_path / "saved") == shapes_in(tmp_path / "policy") == shapes_in(source)
    with opened(source, f"roles.critic.model={tmp_path / 'critic'}") as runtime:
        assert_close(ours(runtime, "critic"), values)
    assert values.abs().min() > 0


def test_a_run_outlasts_files_that_go_before_its_first_picture(vision_model, tmp_path):
    source = shutil.copytree(vision_model(), tmp_path / "source")
    config = config_of(source, tmp_path / "rl", "grpo", "batch_size=1", "max_steps=2", "sync.validate=false")
    rows = [{"prompt": [{"role": "user", "content": "Hi"}]}, {"prompt": asked(image=vision.noise(1, SIZE))}]

    def removing(completions, **_):
        shutil.rmtree(source, ignore_errors=True)
        return [*range(len(completions))]

    syncline.train(load_config(config, ["data.train=null", "rewards=[]"]), rewards=[removing], dataset=rows)
    assert shapes_in(tmp_path / "rl/run/final") == shapes_in(vision_model())


def test_rows_of_text_keep_the_tokenizers_template(vision_model, tmp_path):
    source = shutil.copytree(vision_model(), tmp_path / "source")
    (source / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    config = config_of(source, tmp_path / "rl", "grpo")
    rows = read_rows(config, "train", None)
    assert read_model(config, rows=[rows]).tokenizer.chat_template == "{{ messages }}"
    rows.has_pictures = False
    own = (source / "chat_template.jinja").read_text()
    assert read_model(config, rows=[rows]).tokenizer.chat_template == own


@pytest.mark.exhaustive
def test_a_teacher_follows_the_policys_processor(vision_model, tmp_path):
    """It is the student's own model, so on the same pictures they don't differ."""
    keys = [f"roles.teacher.model={vision_model()}", "model.processor.image_mean=[0.1, 0.2, 0.3]"]
    same = syncline.train(config_of(vision_model(), tmp_path / "same", "distill", *keys))
    keys[0] = f"roles.teacher.model={{path: {vision_model()}, processor: {{do_normalize: true}}}}"
    other = syncline.train(config_of(vision_model(), tmp_path / "other", "distill", *keys))
    assert abs(same["loss"]) < 1e-6 < 1e-4 < other["loss"]


def test_pictures_that_a_role_cannot_read_are_refused_and_end_nothing(vision_model, tmp_path):
    source = vision_model()
    (blind := tmp_path / "blind").mkdir()
    for path in (each for each in source.iterdir() if "processor" not in each.name):
        (blind / path.name).symlink_to(path)
    whole = f"roles.extra.whole.model={{path: {source}, processor: {{do_image_splitting: false}}}}"
    with opened(source, f"roles.reference.model={blind}", whole) as runtime:
        expected, (sample, _) = ours(runtime), samples_of(runtime)
        scored = replace(sample, prompt_ids=sample.prompt_ids[:1], completion_ids=sample.prompt_ids[1:])
        for given, model, refusal in [
            (
                sample,
                "reference",
                "roles.reference.model: a sample's picture can't be shown .* no processor files",
            ),
            (sample, "whole", r"roles.extra.whole.model: a sample has 12 tokens .* gives it 4 tokens"),
            (replace(sample, pictures=()), "policy", "Sample 0 has 12 picture tokens .* `pictures`"),
            (scored, "policy", "Sample 0 would be scored on a picture's tokens"),
        ]:
            with pytest.raises(InputError, match=refusal):
                runtime.forward([given], model)
        assert_close(ours(runtime), expected)


def test_a_reward_model_of_text_refuses_pictures(vision_model, tiny_model, tmp_path):
    with opened(tiny_model(), "algorithm.name=reward_model") as runtime:
        runtime.export(tmp_path / "scorer")
    with pytest.raises(
        InputError, match="line 1: it can't read the sample's picture, as it has no vision tower"
    ):
        syncline.train(config_of(vision_model(), tmp_path / "rl", "grpo", f"rewards=[{tmp_path / 'scorer'}]"))


def test_a_tower_that_would_meet_no_picture_is_refused(vision_model, quick_config):
    with pytest.raises(InputError, match="model.tower=full has no effect, as data.train has no pictures"):
        syncline.train(quick_config("run", f"model={vision_model()}", "model.tower=full"))


def test_a_cut_takes_a_picture_whole(vision_model):
    spec = find_model(ModelConfig(path=str(vision_model())))
    tokenizer, processor = spec.load_tokenizer(), Processor(spec)
    first, second = (asked(image=vision.picture(seed, SIZE)) for seed in SEEDS)
    result = [{"role": "assistant", "content": "Wait."}, second[0] | {"role": "tool"}, *said("Noise.")]
    given = Prompt(0, "row", first, {}, [], 1), Completion(episode=EpisodeRecord(first, result))
    whole, pictures, _ = Transcriber("judge", tokenizer, 999, False, processor).tokens(*given)
    counts = set()
    for length in range(2, len(whole) + 1):
        ids, kept, is_cut = Transcriber("judge", tokenizer, length, False, processor).tokens(*given)
        assert len(ids) <= length and is_cut == (length < len(whole))
        assert kept == pictures[2 - len(kept) :] and ids.count(processor.token_id) == 12 * len(kept)
        counts.add(len(kept))
    assert counts == {0, 1, 2}


@pytest.mark.parametrize(
    ("family", "algorithm", "keys", "layers"),
    [
        ("qwen3_vl", "grpo", [LORA, "model.tower=lora"], None),
        case("qwen3_vl_moe", "dpo", ["model.tower=full"], 1, always=False),
        case("gemma3", "dpo", [LORA, "model.tower=lora", "model.add_tokens=[<new>]"], None, always=False),
        case("gemma4", "reward_model", ["model.tower=full"], None, always=False),
        case("llava", "ppo", [], None, always=False),
        case("idefics3", "grpo", ["rewards=[RM]", "trainer.tp=2"], 1, always=False),
    ],
)
def test_check_covers_pictures(vision_model, tmp_path, family, algorithm, keys, layers):
    if "rewards=[RM]" in keys:
        with opened(vision_model("gemma3"), "algorithm.name=reward_model") as runtime:
            runtime.export(tmp_path / "scorer")
    keys = [each.replace("RM", str(tmp_path / "scorer")) for each in keys]
    findings = check(config_of(vision_model(family), tmp_path / "checked", algorithm, *keys), layers)
    assert [each for each in findings if not each.passed] == []
    assert any(each.text.startswith("transformers, with pictures: gradient") for each in findings)


def test_check_rounds_no_dequantised_weight(vision_model, tmp_path):
    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("q_proj.weight")]:  # the tower's too
            tensors[name] = (tensors[name] / 0.01).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((1, 1), 0.01)

    edit_weights(source := shutil.copytree(vision_model(), tmp_path / "source"), quantise)
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(source / "config.json", quantization_config=fp8)
    assert all(each.passed for each in check(config_of(source, tmp_path / "checked", "dpo"), None))
