"""`syncline sample`, against its own lines of samples, and against what SFT makes of its best answers."""

import json
import os
from pathlib import Path

import pytest
import transformers

from syncline.config.load import load_config
from syncline.data.demonstrations import demonstrations
from syncline.data.offline_examples import Demonstrations
from syncline.data.prompts import Prompts
from syncline.data.rows import load_rows
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.driver.groups import make_group
from syncline.run.sample_folder import SampleFiles
from syncline.samples import Completion
from tests import tiny
from tests.command import syncline

pytestmark = pytest.mark.usefixtures("reused_ranks")
RIGHT = f"{Path(__file__).with_name('right_reward.py')}:right"
NAMES = ("samples", "rows", "best")
ROWS = [
    {"question": question, "answer": answer, "tests": ["assert f()"], "label": 0}
    for question, answer in zip("abcdefg", ["easy", "hard", "mixed"] * 3, strict=False)
]
ROWS[5]["question"] = "too long " * 20


def read(out, name):
    return [json.loads(line) for line in (out / f"{name}.jsonl").read_text().splitlines()]


def contents(out):
    return [(out / f"{name}.jsonl").read_bytes() for name in NAMES]


@pytest.fixture(scope="module")
def config(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    data = {
        "train": str(folder / "rows.jsonl"),
        "columns": {"prompt": "question"},
        "chat": True,
        "max_length": 99,
    }
    return load_config(
        {
            "model": str(tiny_model(num_hidden_layers=1)),
            "output_dir": str(folder / "unused"),
            "device": "cpu",
            "batch_size": 2,
            "data": data,
            "rewards": [f"{tiny.REWARDS}:letters", RIGHT],
            "rollout": {"max_completion_length": 8},
        }
    )


def sample(config, out, *arguments):
    return syncline("sample", config, str(out), "--n", "6", *arguments)


@pytest.fixture(scope="module")
def whole(config):
    out = Path(config.output_dir).with_name("whole")
    assert sample(config, out).status == 0
    return out


def test_the_files_agree_with_the_samples(config, whole):
    samples, expected_rows, expected_best = read(whole, "samples"), [], []
    assert [line["row"] for line in samples] == [row for row in (0, 1, 2, 3, 4, 6) for _ in range(6)]
    for index, row in enumerate(ROWS):
        own = [line for line in samples if line["row"] == index]
        right = [line for line in own if line["scores"]["right"]]
        expected_rows.append(row | {"pass_rate": len(right) / 6 if own else None})
        if ended := [line for line in right if line["finish_reason"] == "stop"]:
            expected_best.append(max(ended, key=lambda line: line["reward"])["completion"])
    assert all(line["reward"] == sum(line["scores"].values()) for line in samples)
    assert any(line["scores"]["right"] and line["finish_reason"] == "length" for line in samples)
    assert read(whole, "rows") == expected_rows
    assert [row["completion"] for row in read(whole, "best")] == expected_best != []
    assert not Path(config.output_dir).exists()


@pytest.mark.parametrize("columns", [{}, {"prompt": "question"}])
def test_sft_reads_the_best_answers_after_the_prompts_that_were_sampled(config, whole, columns):
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path)
    rows = load_rows(str(whole / "best.jsonl"), columns, "data.train")
    examples = Demonstrations(rows, tokenizer, 999, frozenset([2]), tiny.VOCAB_SIZE)
    prompts = [line["prompt_ids"] for line in read(whole, "samples")]
    assert all(examples[row].sequences[0].prompt_ids in prompts for row in range(len(rows)))


ASKED = [{"role": "user", "content": "Hi"}]
THINKING = tiny.CHAT_TEMPLATE.replace("assistant\n{%", "assistant\n<think>\n{%")


@pytest.mark.parametrize(
    ("row", "text", "chat_template"),
    [
        ({"prompt": "Hi", "text": "other", "completion": "old", "Weight": 0, "input": "x"}, " you\n", None),
        ({"instruction": "Add", "input": "1 2", "output": "3", "history": [["a", "b"]]}, "three", None),
        ({"prompt": "Hi", "system": "Be brief.", "label": False}, "Hello", None),
        ({"messages": ASKED}, '[{"role": "user", "content": "quoted"}]', None),
        (
            {"prompt": [*ASKED, {"role": "assistant", "content": "He"}], "continue_final_message": True},
            "y",
            None,
        ),
        ({"prompt": ASKED}, "Hm.\n</think>\n\nHello", THINKING),
        ({"prompt": ASKED, "enable_thinking": False}, "Hello", "{{ enable_thinking }}" + tiny.CHAT_TEMPLATE),
    ],
)
def test_a_best_answer_gives_the_tokens_that_were_sampled(config, row, text, chat_template):
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path)
    tokenizer.chat_template = chat_template or tokenizer.chat_template
    prompt, ends = Prompts(load_rows([row], {}, "dataset"), tokenizer, 999, 99)[0], frozenset([2])
    sampled = Completion([*tokenizer.encode(text), 2], finish_reason="stop")
    make_group(0, prompt, [sampled], Detokenizer(tokenizer, ends))
    rows = load_rows(demonstrations(prompt, sampled, {}), {}, "dataset")
    [learnt] = Demonstrations(rows, tokenizer, 999, ends, tiny.VOCAB_SIZE)[0].sequences
    assert learnt.prompt_ids + learnt.completion_ids == prompt.token_ids + sampled.token_ids.tolist()
    assert prompt.continues or learnt.prompt_ids == prompt.token_ids


def test_it_resumes_after_a_stop_a_fault_and_a_torn_write(config, whole, tmp_path, monkeypatch):
    def trap(question, **more):
        monkeypatch.setenv(
            "RIGHT_TRAP", json.dumps({"prompt": [{"role": "user", "content": question}], **more})
        )

    def killed(self, **changes):
        if changes.get("tally") and changes["tally"].rows == 6:
            raise SystemExit(137)
        note(self, **changes)

    trap("a", signal="SIGTERM", pid=os.getpid())
    assert sample(config, tmp_path).status == 143 and len(read(tmp_path, "rows")) == 2
    trap("e")
    assert sample(config, tmp_path).status == 2 and len(read(tmp_path, "rows")) == 4
    monkeypatch.delenv("RIGHT_TRAP")
    with monkeypatch.context() as patch:
        note = SampleFiles.note
        patch.setattr(SampleFiles, "note", killed)
        assert sample(config, tmp_path).status == 137
    os.truncate(tmp_path / "samples.jsonl", (tmp_path / "samples.jsonl").stat().st_size - 9)
    written = (tmp_path / "rows.jsonl").read_bytes()
    (tmp_path / "rows.jsonl").write_bytes(edited := written.replace(b"easy", b"mine"))
    assert "rows.jsonl has been changed" in sample(config, tmp_path).err and contents(tmp_path)[1] == edited
    (tmp_path / "rows.jsonl").write_bytes(written)
    assert sample(config, tmp_path).status == 0 and contents(tmp_path) == contents(whole)


@pytest.mark.exhaustive
def test_another_layout_and_batch_size_give_the_same(config, whole, tmp_path):
    assert sample(config, tmp_path, "trainer.dp=2", "batch_size=3").status == 0
    assert contents(tmp_path)[1:] == contents(whole)[1:]
    found, expected = ([line["completion_ids"] for line in read(out, "samples")] for out in (tmp_path, whole))
    assert found == expected


def test_it_mixes_in_nothing_else(config, whole, tiny_model):
    before = contents(whole)
    others = f"--n 3 seed=1 rollout.top_k=5 data.chat=false model={tiny_model()} rewards=[{RIGHT}]"
    status, _, error = sample(config, whole, *others.split())
    named = [
        "--n was 6",
        "seed was 0",
        "rollout.top_k",
        "rows of data.train",
        "its weights",
        "of rewards have",
    ]
    assert status == 2 and all(words in error for words in named)
    assert sample(config, whole).status == 0 and contents(whole) == before


def test_it_writes_nothing_that_would_be_read_as_its_rows(config, tmp_path):
    (tmp_path / "mine.jsonl").write_text(json.dumps(ROWS[0]))
    for source, out in ((tmp_path, tmp_path / "out"), (tmp_path / "*.jsonl", tmp_path)):
        status, _, error = sample(config, out, f"data.train={source}")
        assert status == 2 and "data.train" in error and "OUT" in error
    assert os.listdir(tmp_path) == ["mine.jsonl"]


def test_it_replaces_no_file_of_the_users_and_takes_no_idle_key(config, tmp_path):
    (tmp_path / "best.jsonl").write_text("mine")
    assert "best.jsonl is not a file that" in sample(config, tmp_path).err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    for key in (
        "algorithm.num_generations=4",
        "eval.temperature=1",
        "data.pass_rate.min=0.1",
        "output_dir=x",
    ):
        assert "has no effect on sampling" in sample(config, tmp_path / "new", key).err
