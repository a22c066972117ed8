"""What leaves a run: the source's files as they came, and settings under which `generate` does as the sampler did."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import syncline
from syncline.checkpoint.convert import convert
from syncline.checkpoint.model_files import write_model_files
from syncline.config.inputs import ModelConfig
from syncline.config.load import load_config
from syncline.models.classifier import find_classifier
from syncline.models.identity import template_digest, tokenizer_digest
from syncline.runtime.export_files import model_files, unedited_since_first_release
from syncline.runtime.export_folder import ExportFolder
from syncline.runtime.inputs import read_model
from syncline.sampling import Request, Sampling
from tests import ranks, stock, tiny
from tests.checkpoint.test_commands import syncline_checkpoint
from tests.properties import seeded
from tests.recipes import runs
from tests.recipes.lessons import offline_config

pytestmark = pytest.mark.usefixtures("no_report")

VERSION_1 = Path(__file__).parents[1] / "run/version-1"
TEMPLATE = tiny.CHAT_TEMPLATE.replace("{{ m.role }}", "→{{ m.role }}")
QUICK = ["max_steps=1", "batch_size=2", "data.eval=null"]
LORA = "lora={rank: 2, alpha: 8}"
PROMPT = [1, 70, 71, 72, 70, 71]
STEERING = {
    "do_sample": False,
    "num_beams": 2,
    "repetition_penalty": 1.7,
    "no_repeat_ngram_size": 2,
    "suppress_tokens": [*range(3, 90)],
    "min_new_tokens": 30,
    "max_length": 9,
    "use_cache": False,
}
UNRELATED = [
    "trainer_state.json",
    "training_args.bin",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "model.gguf",
    "manifest.json",
    "credentials.json",
    "token.txt",
    "train.py",
    "README.md",
]


def read(path):
    return json.loads(path.read_bytes())


def edit(path, *without, **changes):
    """In a layout that no library writes, so that a rewrite would show."""
    settings = (read(path) if path.exists() else {}) | changes
    path.write_text(json.dumps({key: settings[key] for key in settings if key not in without}, indent=3))


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "safetensors" not in path.name)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths if path.name[0] != "."}


def changes(source, export):
    """By file: None if it is gone, and otherwise the JSON keys that differ, or its text."""
    before, after = files_of(source), files_of(export)
    found = dict.fromkeys(before.keys() - after.keys())
    for name, data in after.items():
        if data != before.get(name) and name.endswith(".json"):
            old, new = json.loads(before.get(name, "{}")), json.loads(data)
            found[name] = {key: new.get(key) for key in old | new if old.get(key, ...) != new.get(key, ...)}
        elif data != before.get(name):
            found[name] = data.decode()
    return found


@pytest.fixture
def source(tiny_model, tmp_path):
    """A folder in the form that transformers 4 writes."""
    folder = shutil.copytree(tiny_model(num_hidden_layers=1), tmp_path / "source")
    old_keys = {
        "rope_theta": 300.0,
        "rope_scaling": {"type": "linear", "factor": 2.0},
        "torch_dtype": "float32",
    }
    edit(folder / "config.json", "rope_parameters", "dtype", **old_keys, transformers_version="4.44.2")
    edit(folder / "generation_config.json", temperature=0.6, do_sample=True, repetition_penalty=1.1)
    (folder / "chat_template.jinja").unlink()
    old_keys = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.CHAT_TEMPLATE}
    edit(folder / "tokenizer_config.json", "backend", **old_keys)
    edit(folder / "special_tokens_map.json", eos_token="<|im_end|>", pad_token="<|im_end|>")
    edit(folder / "added_tokens.json", **{"<|im_end|>": 2})
    edit(folder / "vocab.json", **read(folder / "tokenizer.json")["model"]["vocab"])
    for name, text in {"merges.txt": "#version: 0.2\n", "tokenizer.model": "\n\0", "LICENSE": "Keep"}.items():
        (folder / name).write_text(text)
    return folder


def sft(source, *overrides, algorithm="sft"):
    return offline_config(source, source.parent / "run", algorithm, *QUICK, *overrides)


def export(config):
    """What a run would leave, had it changed no weight."""
    folder = Path(config.output_dir, "untrained")
    write_model_files(folder, model_files(read_model(config)), [torch.float32])
    shutil.copy(Path(config.model.path, "model.safetensors"), folder)
    return folder


def tokenizing(config):
    inputs = read_model(config)
    return tokenizer_digest(inputs.tokenizer), template_digest(inputs.tokenizer), inputs.end_token_ids


def starting_from(folder, config):
    return load_config(config, [f"model={{path: {folder}}}", "model.chat_template=null"])


def test_a_folder_of_transformers_4_leaves_as_it_came(source, tmp_path):
    for name in UNRELATED:
        (source / name).write_text("{}")
    config = sft(source, "checkpoint.save_formats=both")
    syncline.train(config)
    convert(runs.checkpoint(config, 1), tmp_path / "converted", "hf")
    convert(source, tmp_path / "copied", "hf")
    for folder in ("run/final", "converted", "copied"):
        assert changes(source, tmp_path / folder) == dict.fromkeys(UNRELATED)
    assert files_of(tmp_path / "run/final").items() < files_of(runs.checkpoint(config, 1)).items()
    assert tokenizing(starting_from(tmp_path / "run/final", config)) == tokenizing(config)

    syncline.train(load_config(config, ["export.dtype=bfloat16"]))
    assert changes(tmp_path / "copied", tmp_path / "run/final") == {
        "config.json": {"torch_dtype": "bfloat16"}
    }


def test_the_files_are_those_that_the_run_began_with(source, run_config, tmp_path):
    def rewrite(groups, context):
        edit(source / "tokenizer_config.json", chat_template=TEMPLATE)
        context.step(groups[0], lambda logprobs, sample: -logprobs)

    before = (source / "tokenizer_config.json").read_bytes()
    syncline.train(run_config("run", f"model={source}", "max_steps=1", "algorithm.name=flow"), flow=rewrite)
    assert (tmp_path / "run/final/tokenizer_config.json").read_bytes() == before


@pytest.mark.parametrize("places", ["", "config", "jinja", "config jinja", "named", "jinja more"])
def test_another_template_goes_wherever_the_source_kept_its_own(source, places):
    named = [{"name": name, "template": "{{ 1 }}"} for name in ("default", "tool_use")]
    if "config" not in places:
        edit(source / "tokenizer_config.json", *["chat_template"] * (places != "named"), chat_template=named)
    expected = {"tokenizer_config.json": {"chat_template": TEMPLATE}}
    if "jinja" in places:
        (source / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
        expected = (expected if "config" in places else {}) | {"chat_template.jinja": TEMPLATE}
    if "more" in places:
        (source / "additional_chat_templates").mkdir()
        (source / "additional_chat_templates/tool_use.jinja").write_text("{{ 1 }}")
        expected["additional_chat_templates/tool_use.jinja"] = None
    (path := source.parent / "template.jinja").write_text(TEMPLATE)
    folder = export(sft(source, f"model.chat_template={path}"))
    assert changes(source, folder) == expected
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE


def test_a_reward_model_gains_only_its_head_and_a_padding_token(source):
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        edit(source / name, "pad_token")
    edit(source / "config.json", "pad_token_id")
    syncline.train(sft(source, algorithm="reward_model"))
    final = source.parent / "run/final"
    assert changes(source, final) == {
        "config.json": {
            "architectures": ["LlamaForSequenceClassification"],
            "id2label": {"0": "LABEL_0"},
            "label2id": {"LABEL_0": 0},
            "pad_token_id": 2,
            "scores_after_eos": True,
        },
        "generation_config.json": None,
        "tokenizer_config.json": {"pad_token": "<|im_end|>"},
        "special_tokens_map.json": {"pad_token": "<|im_end|>"},
    }
    score = transformers.pipeline("text-classification", str(final), device="cpu", function_to_apply="none")
    texts = ["Hi", "A longer text"]
    alone = [score(text)[0]["score"] for text in texts]
    assert [each["score"] for each in score(texts, batch_size=2)] == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("has_code", [True, False])
def test_the_config_names_no_file_that_stays_behind(source, has_code):
    edit(source / "config.json", auto_map={"AutoModel": "modeling_own.Own"})
    if has_code:
        (source / "modeling_own.py").write_text("raise SystemExit")
    assert changes(source, export(sft(source))) == ({} if has_code else {"config.json": {"auto_map": None}})


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({"eos_token_id": 0, "top_k": 3}, {"eos_token_id": [0, 2]}),
        ({"top_k": 3, "_from_model_config": True}, {"eos_token_id": [0, 2], "_from_model_config": None}),
        (None, {"eos_token_id": [0, 2], "max_length": 7, "bos_token_id": 1, "pad_token_id": 2}),
    ],
)
def test_without_a_sampler_only_the_end_tokens_change(source, generation, expected):
    """A base model, whose template closes a turn with a token that none of its files calls an end."""
    edit(source / "config.json", "use_cache", "transformers_version", eos_token_id=0, max_length=7)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        edit(source / name, eos_token="<|endoftext|>")
    (source / "generation_config.json").unlink()
    if generation:
        edit(source / "generation_config.json", **generation)
    folder = export(sft(source))
    assert changes(source, folder) == {"generation_config.json": expected}
    answer = stock.load(folder).generate(
        torch.tensor([PROMPT]), max_new_tokens=5, sequence_bias=[[[2], 99.0]]
    )
    assert answer[0].tolist() == [*PROMPT, 2]


def test_a_source_that_needs_no_generation_config_gets_none(source):
    (source / "generation_config.json").unlink()
    assert changes(source, export(sft(source))) == {}


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7, 6, 0.8)], ids=["plain", "truncated"])
def test_after_rl_generate_draws_as_the_sampler_did(source, run_config, file, sampling):
    if file == "config.json":
        (source / "generation_config.json").unlink()
    edit(source / file, **STEERING)
    edit(source / "config.json", max_position_embeddings=16)
    rollout = f"temperature: {sampling.temperature}, top_k: {sampling.top_k}, top_p: {sampling.top_p}"
    folder = export(run_config("run", f"model={source}", f"rollout={{{rollout}, max_completion_length: 25}}"))
    prompts = [PROMPT, *([token, 9] for token in range(20, 27))]
    with ranks.start(source, "") as run:
        greedy = run.generate([Request(prompt, 25, 0) for prompt in prompts], Sampling(0))
        drawn = run.generate([Request(PROMPT, 1, key) for key in range(150)], sampling)
    model = stock.load(folder)
    for prompt, ours in zip(prompts, greedy, strict=True):
        answer = model.generate(torch.tensor([prompt]), do_sample=False)[0, len(prompt) :].tolist()
        assert answer[: 25 if ours.finish_reason == "length" else None] == ours.token_ids.tolist()
    assert max(len(each.token_ids) for each in greedy) == 25

    output = model.generate(torch.tensor([PROMPT]), output_scores=True, return_dict_in_generate=True)
    scores, ours = output.scores[0][0], {each.token_ids[0]: each.logprobs[0] for each in drawn}
    if sampling.top_k:  # our log-probs are from before the cut
        assert set(ours) == set(scores.isfinite().nonzero()[:, 0].tolist())
    expected = torch.tensor([*ours.values()]).float()
    expected = expected.log_softmax(0) if sampling.top_k else expected
    torch.testing.assert_close(scores.log_softmax(0)[[*ours]], expected, rtol=0, atol=1e-4)

    pipeline = transformers.pipeline("text-generation", str(folder), device="cpu")
    torch.manual_seed(0)
    piped = pipeline("Hello", return_tensors=True)[0]["generated_token_ids"]
    torch.manual_seed(0)
    assert piped == model.generate(**pipeline.tokenizer("Hello", return_tensors="pt"))[0].tolist()


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, {"max_length": 16384}),
        ({"max_length": 20000, "use_cache": False}, {}),
        ({"max_new_tokens": 2048}, {}),
        ({"max_new_tokens": 5}, {"max_new_tokens": 12}),
    ],
)
def test_after_rl_a_server_finds_no_new_limit_and_no_value_that_it_refuses(source, run_config, own, expected):
    edit(
        source / "generation_config.json",
        "use_cache",
        "_from_model_config",
        "output_attentions",
        "output_hidden_states",
    )
    edit(source / "generation_config.json", **own)
    sampling = {"temperature": 1.0, "top_k": tiny.VOCAB_SIZE, "top_p": 1.0, "repetition_penalty": None}
    folder = export(run_config("run", f"model={source}"))
    assert changes(source, folder) == {"generation_config.json": sampling | expected}


def test_generate_stops_at_the_tokens_that_hold_a_stop_string(source, run_config):
    stop = ["<|im_start|>", *"abcdefghijklmnopqrstuvwxyz"]
    config = run_config("run", f"model={source}", f"rollout.stop={json.dumps(stop)}")
    folder, prompts = export(config), [[token, 9] for token in range(20, 30)]
    with ranks.start(source, "rollout.stop=a") as run:
        ours = run.generate([Request(each, 12, 0) for each in prompts], Sampling(0, stop=tuple(stop)))
    model = stock.load(folder)
    for prompt, each in zip(prompts, ours, strict=True):
        answer = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)
        assert answer[0].tolist() == prompt + each.token_ids.tolist()
    assert any(each.finish_reason == "stop" and each.token_ids[-1] not in tiny.END_TOKENS for each in ours)
    assert 1 in model.generation_config.eos_token_id
    assert tokenizing(onward := sft(folder)) == tokenizing(config)
    assert read(export(onward) / "generation_config.json")["eos_token_id"] == tiny.END_TOKENS


def adapted(folder, head=peft.AutoPeftModelForCausalLM, **options):
    return head.from_pretrained(folder, **options)(torch.tensor([PROMPT])).logits


def test_the_best_checkpoint_of_a_lora_run_converts_to_what_transformers_and_peft_load(source, tmp_path):
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    saving = "checkpoint={keep_best: {metric: eval/loss, mode: max}, keep: 1, quantize: int8}"
    options = [LORA, saving, "optimizer.name=adamw", f"model.chat_template={template}", "eval.every=1"]
    config = offline_config(source, tmp_path / "run", "sft", *options, "max_steps=1")
    syncline.train(config)
    expected = stock.load(tmp_path / "run/final")(torch.tensor([PROMPT])).logits
    assert not torch.allclose(expected, stock.load(source)(torch.tensor([PROMPT])).logits, atol=1e-2)
    adapter = files_of(tmp_path / "run/final/adapter")
    syncline.train(load_config(config, ["max_steps=2"]))
    assert runs.saved_steps(config) == [1, 2]

    convert(runs.checkpoint(config, 1), tmp_path / "dcp", "dcp")
    for saved in (runs.checkpoint(config, 1), tmp_path / "dcp"):
        convert(saved, folder := tmp_path / f"from-{saved.name}", "hf")
        assert files_of(folder) == adapter and "config.json" not in adapter
        torch.testing.assert_close(adapted(folder), expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(stock.load(folder)(torch.tensor([PROMPT])).logits, expected, rtol=0, atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == TEMPLATE


def test_adapters_on_an_adapter_leave_as_one_on_the_plain_base(source, tmp_path):
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    syncline.train(first := sft(source, LORA, f"model.chat_template={template}"))
    convert(runs.checkpoint(first, 1), tmp_path / "first", "hf")
    config = load_config(starting_from(tmp_path / "first", first), [f"output_dir={tmp_path / 'second'}"])
    assert tokenizing(config) == tokenizing(first)
    syncline.train(config)
    assert changes(tmp_path / "run/final", tmp_path / "second/final").keys() == {
        "adapter/adapter_config.json"
    }
    syncline_checkpoint("convert", runs.checkpoint(config, 1), tmp_path / "both", "--format=hf")
    assert "headers and file sizes agree" in syncline_checkpoint("verify", tmp_path / "both")
    assert "14 tensors" in syncline_checkpoint("inspect", tmp_path / "both")
    expected = stock.load(tmp_path / "second/final")(torch.tensor([PROMPT])).logits
    assert not torch.allclose(expected, adapted(tmp_path / "first"), atol=1e-2)
    for folder in ("second/final/adapter", "both"):
        torch.testing.assert_close(adapted(tmp_path / folder), expected, rtol=0, atol=1e-4)
    with pytest.raises(syncline.InputError, match="holds a PEFT adapter"):
        convert(tmp_path / "both", tmp_path / "again", "flex")


@pytest.mark.parametrize("shift", [0, 1], ids=["tied", "differs"])
def test_a_head_that_differs_is_exported_untied_and_frozen_tensors_keep_their_values(source, tmp_path, shift):
    weights = {name: tensor.bfloat16() for name, tensor in load_file(source / "model.safetensors").items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].roll(shift, 0)
    save_file(weights, source / "own.safetensors", {"format": "pt"})
    (source / "model.safetensors").unlink()
    edit(source / "config.json", transformers_weights="own.safetensors")
    syncline.train(config := sft(source, "lora={target_modules: [q_proj]}"))
    expected = {"transformers_weights": None} | ({"tie_word_embeddings": False} if shift else {})
    assert changes(source, tmp_path / "run/final")["config.json"] == expected
    found = stock.load(tmp_path / "run/final").state_dict()
    changed = [name for name, tensor in weights.items() if not torch.equal(found[name], tensor.float())]
    assert changed == ["model.layers.0.self_attn.q_proj.weight"]
    assert ("lm_head.weight" in tiny.final_weights(config)) == bool(shift)


def test_a_lora_reward_models_checkpoint_converts_with_its_head(source, tmp_path):
    config = sft(source, LORA, algorithm="reward_model")
    syncline.train(config)
    convert(runs.checkpoint(config, 1), tmp_path / "converted", "hf")
    merged = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/final")
    found = adapted(tmp_path / "converted", peft.AutoPeftModelForSequenceClassification, num_labels=1)
    torch.testing.assert_close(found, merged(torch.tensor([PROMPT])).logits, rtol=0, atol=1e-4)
    assert find_classifier("", ModelConfig(path=str(tmp_path / "converted")), None).config.scores_after_eos


def test_a_first_release_checkpoint_converts(tmp_path):
    convert(saved := VERSION_1 / "run/checkpoints/step-000002", tmp_path / "converted", "hf")
    weights = {name: tensor for name, tensor in runs.read_tensors(saved).items() if "@" not in name}
    runs.assert_same_bits(dict(stock.load(tmp_path / "converted").named_parameters()), weights)


def test_a_first_release_final_is_replaced_but_for_what_the_user_edited(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "project")
    edit(
        folder / "model/tokenizer_config.json",
        chat_template=(folder / "model/chat_template.jinja").read_text(),
    )
    (folder / "model/chat_template.jinja").unlink()
    edit(folder / "run/final/config.json", use_cache=False)
    inputs = read_model(load_config(folder / "run.yaml"))
    final = ExportFolder(folder / "run/final", files := model_files(inputs))
    final.adopt(unedited_since_first_release(inputs.spec, final.path))
    with final.draft() as draft:
        write_model_files(draft, files, [torch.float32])
        final.install(draft, {"step": 3})
    found = changes(folder / "model", folder / "run/final")
    assert found.pop("generation_config.json")["top_k"] == inputs.spec.config.vocab_size
    assert found == {"config.json": {"use_cache": False}}


NAMES = ["config.json", "generation_config.json", "chat_template.jinja", "additional_chat_templates/a.jinja"]
EXPORTS = st.dictionaries(st.sampled_from(NAMES), st.sampled_from([b'{"a": 1}', b'{"a": 2}']))


@seeded(40)
@given(st.lists(st.tuples(EXPORTS, st.integers(1, 12)), max_size=3), EXPORTS)
def test_no_file_of_an_earlier_export_stays_even_if_that_was_cut_short(tmp_path_factory, earlier, last):
    folder, rename = tmp_path_factory.mktemp("run") / "final", Path.replace

    def install(files, renames):
        def cut_short(path, target):
            if not next(allowed, False):
                raise KeyboardInterrupt
            return rename(path, target)

        final, allowed = ExportFolder(folder, files), iter([True] * renames)
        with final.draft() as draft, pytest.MonkeyPatch.context() as patch:
            write_model_files(draft, files | {"model.safetensors": b"weights"}, [])
            patch.setattr(Path, "replace", cut_short)
            with suppress(KeyboardInterrupt):
                final.install(draft, {"step": 1})

    for files, renames in [*earlier, (last, 99)]:
        install(files, renames)
    assert files_of(folder) == last
