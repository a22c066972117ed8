"""data.chat, on rows shaped like GSM8K's, and what a run does to chat templates."""

import copy
from datetime import datetime

import pytest

from syncline.config.load import load_config
from syncline.episodes.call_format import ToolCallFormat
from syncline.errors import InputError
from syncline.run.task import tokenised
from syncline.runtime.inputs import read_model
from tests import tiny
from tests.command import syncline
from tests.rows import read_rows

ROW = {"question": "2 + 2?", "answer": "It is <<2+2=4>>4.\n#### 4", "wrong": "5"}
ASKED = "<|im_start|>user\n2 + 2?<|im_end|>\n<|im_start|>assistant\n"
TURNS = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]


@pytest.fixture
def read(tiny_model):
    def read(row, algorithm, columns, *overrides):
        values = {"model": str(tiny_model()), "algorithm": {"name": algorithm}, "data": {"columns": columns}}
        config = load_config(values, overrides)
        inputs, rows = read_model(config), read_rows(config, "train", None, [row])
        for _ in ("train", "eval"):
            inputs.suggest_chat(rows)
            data = inputs.prompts(rows) if algorithm == "grpo" else tokenised(inputs, rows)
        return data[0], inputs.tokenizer.decode

    return read


def test_a_text_prompt_becomes_a_user_s_turn(read, caplog):
    prompt, decode = read(ROW, "grpo", {"prompt": "question"}, "data.chat=true")
    assert decode(prompt.token_ids) == ASKED and prompt.content == TURNS[:1]
    assert not caplog.records


@pytest.mark.parametrize(
    ("algorithm", "columns", "answers"),
    [
        ("sft", {"completion": "answer"}, [ROW["answer"]]),
        ("dpo", {"chosen": "answer", "rejected": "wrong"}, [ROW["answer"], "5"]),
    ],
)
def test_text_answers_become_the_assistant_s(read, algorithm, columns, answers):
    example, decode = read(ROW, algorithm, {"prompt": "question", **columns}, "data.chat=true")
    assert [(decode(side.prompt_ids), decode(side.completion_ids)) for side in example.sequences] == [
        (ASKED, f"{answer}<|im_end|>" + "\n" * (algorithm == "dpo")) for answer in answers
    ]


@pytest.mark.parametrize(
    ("row", "algorithm", "overrides", "warnings"),
    [
        ({"prompt": "2 + 2?"}, "grpo", [], 1),
        ({"prompt": "2 + 2?", "completion": "4"}, "sft", [], 1),
        ({"prompt": "2 + 2?"}, "grpo", ["data.chat=false"], 0),
        ({"prompt": ASKED}, "grpo", [], 0),
        ({"prompt": TURNS[:1]}, "grpo", [], 0),
        ({"prompt": "2 + 2?", "messages": TURNS}, "sft", [], 0),
        ({"prompt": "2 + 2?", "chosen": TURNS, "rejected": TURNS}, "dpo", [], 0),
        ({"text": "2 + 2 = 4"}, "sft", [], 0),
    ],
)
def test_the_key_is_suggested_once_where_it_would_change_the_tokens(
    read, caplog, row, algorithm, overrides, warnings
):
    read(row, algorithm, {}, *overrides)
    assert caplog.text.count("data.chat=true") == warnings


@pytest.mark.parametrize(
    ("row", "expected"),
    [({"text": "a"}, 'needs a "prompt"'), ({"prompt": " ", "completion": "a"}, "is empty")],
)
def test_rows_that_can_t_be_chats_are_refused(read, row, expected):
    with pytest.raises(InputError, match=f"index 0: .*{expected}"):
        read(row, "sft", {}, "data.chat=true")


@pytest.mark.parametrize("command", ["train", "eval"])
def test_the_commands_suggest_it(run_config, tmp_path, command):
    (rows := tmp_path / "rows.csv").write_text("prompt\n2 + 2?")
    config = run_config("run", "max_steps=1", f"data.train={rows}", f"data.eval={rows}")
    assert syncline(command, config).err.count("rows.csv, line 2: the prompt is plain text") == 1


def with_template(tiny_model, template, **options):
    model = {"path": str(tiny_model()), "chat_template": template}
    config = load_config({"model": model, "algorithm": {"name": "sft"}})
    rows = read_rows(config, "train", None, [{"prompt": TURNS[:1], "completion": "4"}])
    return read_model(config, **options), rows


def test_every_template_of_a_run_gets_the_moment_that_it_started(tiny_model):
    dated = tiny.CHAT_TEMPLATE.replace("{{ m.role }}", "{# when #}{{ strftime_now('%d %b %Y, %H:%M') }}")
    inputs, rows = with_template(tiny_model, dated, started=datetime(2001, 2, 3, 4, 5))
    today, _ = with_template(tiny_model, dated)
    asked, decode = ASKED.replace("user", "03 Feb 2001, 04:05"), inputs.tokenizer.decode
    assert decode(inputs.prompts(rows)[0].token_ids) == asked
    assert decode(tokenised(inputs, rows)[0].sequences[0].prompt_ids).startswith(asked[:30])
    call_format = ToolCallFormat(inputs.tokenizer, inputs.end_token_ids, [])
    reply = call_format.between_turns(
        call_format.chat(inputs.prompts(rows)[0].columns), TURNS[:1], is_closed=True
    )
    assert decode(reply) == "\n" + asked
    assert f"{today.started:%d %b %Y, %H:%M}" in decode(today.prompts(rows)[0].token_ids)
    assert today.started.year > 2001


def test_the_tokenizer_s_files_don_t_change(tiny_model, tmp_path):
    inputs, rows = with_template(tiny_model, tiny.CHAT_TEMPLATE)
    inputs.prompts(rows)
    copy.deepcopy(inputs.tokenizer).save_pretrained(tmp_path / "ours")
    inputs.spec.load_tokenizer().save_pretrained(tmp_path / "stock")
    ours, stock = (
        {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("ours", "stock")
    )
    assert ours == stock and "chat_template.jinja" in ours


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'x' * 10**11 }}",
        "{% for i in range(10**5) %}{% for j in range(10**5) %}{{ 'x' * 10**5 }}{% endfor %}{% endfor %}",
    ],
)
def test_a_template_may_write_only_so_much(tiny_model, template):
    inputs, rows = with_template(tiny_model, template)
    with pytest.raises(
        InputError, match="index 0: the chat template .* over 16,777,216 characters, the limit"
    ):
        inputs.prompts(rows)
