import importlib.util
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import syncline
from syncline.models.end_tokens import closing_token_ids
from syncline.run.task import tokenised
from syncline.runtime.inputs import read_model
from tests import stock, tiny
from tests.models.folders import edit_json
from tests.recipes.lessons import offline_config
from tests.rows import read_rows

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CLOSER{% endfor %}"


def closers(folder, template, words=()):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tags = re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|</?(?:end\w*|start_\w+|tool_\w+|function\w+|think)>", template)
    tokenizer.add_tokens([*sorted(set(tags)), *words])
    return set(tokenizer.convert_ids_to_tokens(closing_token_ids(tokenizer)))


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen2_5_base", {"<|im_end|>"}),
        ("qwen3", {"<|im_end|>"}),
        ("llama3_1", {"<|eot_id|>"}),
        ("llama3_1_v2", {"<|eot_id|>"}),  # it always opens another turn
        ("gemma3", {"<end_of_turn>"}),
        ("gemma4", {"<turn|>", "<|tool_response>"}),
        ("phi3", {"<|end|>"}),
        ("mistral", {"</s>"}),
        ("olmo3_instruct", {"</s>", "<|im_end|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),  # <|end|> also closes its reasoning
        ("cohere2", {"<|END_OF_TURN_TOKEN|>"}),
    ],
)
def test_what_closes_a_turn_or_a_call_in_real_templates(tiny_model, family, expected):
    assert closers(tiny_model(), (TEMPLATES / f"{family}.jinja").read_text()) == expected


@pytest.mark.parametrize("closer", ["\n\n", " END\n", "", "{{ raise_exception('no') }}"])
def test_only_a_marker_closes_a_turn(tiny_model, closer):
    assert closers(tiny_model(), TURNS.replace("CLOSER", closer), ["\n\n", "END"]) == set()


WORDS = ["<unk>", "<s>", "</s>", "<user>", "<bot>", "<end>", *"abcdef"]
END, EOS = WORDS.index("<end>"), WORDS.index("</s>")
QUESTION = {"role": "user", "content": "a b"}


def word_tokenizer(adding, closer="<end>"):
    """`adding` is the method by which its tags are added, if they are more than words of the vocabulary."""
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adding:
        getattr(backend, adding)(["<user>", "<bot>", "<end>"])
    template = (
        "{% for m in messages %}{{ '<user>' if m.role == 'user' else '<bot>' }} {{ m.content }} CLOSER "
        "{% endfor %}{% if add_generation_prompt %}<bot> {% endif %}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=template.replace("CLOSER", closer),
    )


@pytest.mark.parametrize(
    ("closer", "expected"),
    [("unknown", set()), ("f", set()), ("<end> {% if loop.last %}</s>{% endif %}", {END})],
)
def test_what_closes_a_turn_among_plain_words(closer, expected):
    assert closing_token_ids(word_tokenizer(None, closer)) == expected


@pytest.mark.parametrize("adding", ["add_special_tokens", "add_tokens", None])
def test_a_base_model_and_its_export_stop_where_the_template_ends_a_turn(
    tiny_model, run_config, tmp_path, adding
):
    folder = shutil.copytree(tiny_model(vocab_size=len(WORDS), num_hidden_layers=1), tmp_path / "base")
    edit_json(folder / "generation_config.json", eos_token_id=EOS)
    (tokenizer := word_tokenizer(adding)).save_pretrained(folder)
    config = run_config("run", f"model={folder}", "max_steps=1")
    syncline.train(config)
    model = stock.load(tmp_path / "run/final")
    torch.manual_seed(0)
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True)["input_ids"]
    generated = [model.generate(torch.tensor([prompt]))[0, len(prompt) :].tolist() for _ in range(8)]
    for answers in ([ids for _, _, ids in tiny.sampled_tokens(config)], generated):
        assert any(ids[-1] == END for ids in answers)
        assert not any({END, EOS}.intersection(ids[:-1]) for ids in answers)

    talk = [QUESTION, {"role": "assistant", "content": "c"}] * 2
    config = offline_config(folder, tmp_path / "sft", "sft", rows=[{"messages": talk}])
    (example,) = tokenised(read_model(config), read_rows(config, "train", None))[0].sequences
    assert tokenizer.convert_ids_to_tokens(example.scored_ids) == ["c", "<end>"] * 2
