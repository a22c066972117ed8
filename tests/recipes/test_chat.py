"""`syncline chat`, and what a run's system prompt and template arguments reach."""

import io
import json
import os
import pty
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import syncline
from syncline.cli.main import main
from syncline.cli.served import config_of
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.report.scrubbing import inert
from syncline.runtime.export_folder import MARKER
from tests import stock, tiny
from tests.recipes import runs

TEMPLATE = "{{ mood }}" + tiny.CHAT_TEMPLATE
GREEDY = ("--temperature", "0", "--max-tokens", "40")


@pytest.fixture(scope="module")
def run(project, tiny_model):
    """A LoRA run of one large step."""
    (data := project.folder / "texts.jsonl").write_text('{"prompt": "Hi", "answer": "a"}\n' * 3)
    return project.train(
        project.folder / "chatty",
        f"model={tiny_model(num_hidden_layers=2)}",
        *(f"data.{split}={data}" for split in ("train", "eval")),
        *("max_steps=1", "lora={rank: 2}", "optimizer.learning_rate=0.1", "optimizer.schedule=constant"),
        f"model.chat_template={json.dumps(TEMPLATE)}",
        "data.system_prompt=Be brief.",
        "data.chat_template_kwargs={mood: Calm}",
    )


@pytest.fixture
def chat(monkeypatch, capsys):
    def chat(typed, *arguments):
        data = typed if isinstance(typed, bytes) else typed.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
        monkeypatch.setattr(sys, "argv", ["syncline", "chat", *map(str, arguments)])
        with mock.patch.dict(os.environ), pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return chat


def generated(folder, texts, system=None, **arguments):
    """What stock transformers says to each in turn."""
    model, tokenizer = stock.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    messages, said = [{"role": "system", "content": system}] * bool(system), ""
    for text in texts:
        messages.append({"role": "user", "content": text})
        asked = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **arguments)["input_ids"]
        ids = model.generate(torch.tensor([asked]), do_sample=False, max_new_tokens=40)[
            0, len(asked) :
        ].tolist()
        reply = tokenizer.decode(ids[:-1] if ids[-1] in tiny.END_TOKENS else ids)
        messages.append({"role": "assistant", "content": reply})
        said += inert(reply) + "\n"
    return said


def test_greedy_turns_are_those_of_transformers(tiny_model, chat):
    model = tiny_model(num_hidden_layers=1)
    typed = "Hi\r\n\r\nName\\\r\na çat.\r\nWhy?\r\n/clear\r\nGo\r\n/exit\r\nUnread"
    expected = generated(model, ["Hi", "Name\na çat.", "Why?"]) + generated(model, ["Go"])
    assert "\\x" in expected  # it writes control characters
    for encoding in ("utf-8-sig", "utf-16"):
        assert chat(typed.encode(encoding), model, *GREEDY)[:2] == (0, expected)


def test_all_that_a_run_wrote_talks_as_it_was_trained(run, chat, tmp_path):
    folder = Path(run.output_dir)
    expected = generated(folder / "final", ["Hi"], "Be brief.", mood="Calm")
    assert expected != generated(run.model.path, ["Hi"], "Be brief.", mood="Calm", chat_template=TEMPLATE)
    assert expected != generated(folder / "final", ["Hi"], "Be brief.")
    unfinished = shutil.copytree(folder, tmp_path / "unfinished", ignore=shutil.ignore_patterns("final"))
    for source in (folder, folder / "final/adapter", runs.checkpoint(run, 1), unfinished):
        status, out, err = chat("Hi", source, *GREEDY)
        assert (status, out) == (0, expected), (source, err)
    assert "has not finished, so this is its checkpoint of step 1" in err
    other = chat("Hi", folder, *GREEDY, "--system", "Say: no\x7f\x85 # 1", "data.chat_template_kwargs={}")[1]
    assert other == generated(folder / "final", ["Hi"], "Say: no\x7f\x85 # 1")


def test_an_old_final_and_another_trainers_checkpoints_are_passed_over(run, tmp_path):
    longer = shutil.copytree(run.output_dir, tmp_path / "longer")
    (longer / "final" / MARKER).write_text('{"step": 0}')
    assert Path(config_of(str(longer))["checkpoint"]["load_from"]).parent == longer / "checkpoints"
    (model := shutil.copytree(run.model.path, tmp_path / "model")).joinpath("checkpoints").mkdir()
    assert config_of(str(model)) == {"model": str(model)}


def test_training_and_a_runtime_show_them_and_a_resume_keeps_them(run):
    tokenizer = transformers.AutoTokenizer.from_pretrained(Path(run.output_dir, "final"))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, mood="Calm")["input_ids"]
    assert all(line["prompt_ids"] == expected for line in tiny.read_log(run, "samples"))
    with syncline.Runtime({"model": run.model, "data": run.data, "device": "cpu"}) as runtime:
        assert runtime.sample(["Hi"], max_tokens=1)[0][0].prompt_ids == expected
    for change in ("data.system_prompt=null", "data.chat_template_kwargs={}"):
        with pytest.raises(InputError, match=f"another run:\n  {change.partition('=')[0]} was"):
            syncline.train(load_config(run, ["max_steps=2", change]))


def test_a_seed_repeats_and_the_options_steer(tiny_model, chat, tmp_path):
    model = tiny_model(num_hidden_layers=1)
    (config := tmp_path / "a.yaml").write_text(f"model: {model}\nalgorithm: {{name: sft}}")
    said = [chat("Hi", config, "--max-tokens", 40, "--seed", seed)[1] for seed in (1, 1, 2)]
    assert said[0] == said[1] != said[2]
    for option in ("--top-k=1", "--top-p=1e-9"):
        assert chat("Hi", config, "--max-tokens", 40, option)[1] == generated(model, ["Hi"])


def test_what_cannot_be_talked_to_is_refused(tiny_model, chat, tmp_path):
    model = tiny_model(num_hidden_layers=1)
    base = shutil.copytree(model, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    for typed, *arguments, words in [
        ("Hi", base, "base has no chat template"),
        ("Hi", model, "data.chat_template_kwargs={mood: a}", "data.chat_template_kwargs sets 'mood'"),
        ("Hi", model, "optimizer.learning_rate=1", "has no effect on a chat"),
        ("Hi", model, "--top-p=0", "is not a share"),
        ("a" * 50, model, "data.max_length=50", "leaves no room to answer"),
        (b"ba\xfeka", model, "not Unicode"),
    ]:
        status, out, err = chat(typed, *arguments)
        assert (status, out) == (2, "") and words in err


def test_at_a_terminal_a_fault_costs_only_its_turn(tiny_model, monkeypatch, capsys):
    model = tiny_model(num_hidden_layers=1)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"a" * 99 + b"\nHi\n\x04")
    monkeypatch.setattr(sys, "argv", ["syncline", "chat", str(model), *GREEDY, "data.max_length=99"])
    with (
        open(keyboard),
        open(terminal) as typed,
        mock.patch.dict(os.environ),
        pytest.raises(SystemExit) as ending,
    ):
        monkeypatch.setattr(sys, "stdin", typed)
        main()
    out, err = capsys.readouterr()
    assert (ending.value.code, out) == (0, generated(model, ["Hi"])) and "no room to answer" in err


def test_reasoning_stays_out_of_the_answer(tiny_model, chat):
    template = tiny.CHAT_TEMPLATE.replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    model = tiny_model(num_hidden_layers=2)
    thought = generated(model, ["Hi"], chat_template=template).strip()
    status, out, err = chat("Hi", model, *GREEDY, f"model.chat_template={json.dumps(template)}")
    assert thought and (status, out) == (0, "\n") and f"(reasoning) {thought}\n" in err
