"""Models as entries of `rewards`, against stock transformers' scores."""

import json
import os
import shutil
import signal
import string
from datetime import datetime

import pytest
import torch
import transformers

import syncline
from syncline.config.load import load_config
from syncline.episodes.toolbox import Toolbox
from syncline.errors import InputError
from syncline.recipes.commands import evaluate
from syncline.recipes.score import Trial, score
from syncline.rewards.entries import read_entries
from syncline.run.task import tokenised
from syncline.runtime.inputs import read_model
from tests import tiny
from tests.driver import faults
from tests.rows import read_rows

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")
SHORT = ["max_steps=2", "rollout.max_completion_length=8"]
APART = "\ufdd2"  # what is on either side of it is tokenised apart


@pytest.fixture(scope="module")
def trained(tiny_model, tmp_path_factory):
    """A reward model's final/, whose padding token is not its end token."""
    folder = tmp_path_factory.mktemp("reward")
    base = shutil.copytree(tiny_model(num_hidden_layers=2), folder / "base")
    transformers.AutoTokenizer.from_pretrained(base, pad_token="<|endoftext|>").save_pretrained(base)
    config = {"model": base, "output_dir": folder, "max_steps": 1, "algorithm": {"name": "reward_model"}}
    syncline.train(
        {**config, "device": "cpu"}, dataset=[{"prompt": "Go", "chosen": " on", "rejected": " off"}]
    )
    return folder / "final"


def save_bert(folder, **changes):
    letters = [*string.ascii_lowercase, *string.digits]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters)]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(words), initializer_range=0.5, **{"num_labels": 1, **sizes, **changes}
    )
    torch.manual_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
    return folder


def stock(folder, texts, label=0, **options):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, truncation_side="left")
    rows = [[i for part in text.split(APART) for i in tokenizer.encode(part, **options)] for text in texts]
    scores = [model(torch.tensor([row])).logits[0, label].item() for row in rows]
    assert len(set(scores)) > 2
    return torch.tensor(scores)


def spelt(completion):
    """A marker that the model wrote is text to a reward model, and can't end a turn there."""
    return completion.replace("<|", f"<{APART}|")


def conversations(config, write=str):
    lines = tiny.read_log(config, "samples")
    return [
        [*tiny.ROWS[line["row"]]["prompt"], {"role": "assistant", "content": write(line["completion"])}]
        for line in lines
    ]


def templated(folder, config):
    return transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        conversations(config, spelt), tokenize=False
    )


def assert_rewards(config, expected):
    found = torch.tensor([line["reward"] for line in tiny.read_log(config, "samples")])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("is_encoder", [False, True])
def test_given_completions_are_scored_without_the_policys_weights(
    is_encoder, trained, quick_config, tmp_path
):
    model, texts = save_bert(tmp_path / "bert") if is_encoder else trained, ["a", "no", "yes 2"]
    bare = tmp_path / "bare"
    shutil.copytree(quick_config("run").model.path, bare, ignore=shutil.ignore_patterns("*.safetensors"))
    (rows := tmp_path / "one.jsonl").write_text(json.dumps(tiny.ROWS[0]))
    config = quick_config(
        "run", f"model={bare}", f"data.train={rows}", f"rewards=[{model}]", "rollout.engine=vllm"
    )
    (group,) = score(config, Trial("train", 1, 0, texts, [])).groups
    chats = [[*tiny.ROWS[0]["prompt"], {"role": "assistant", "content": text}] for text in texts]
    if is_encoder:
        expected = stock(model, ["\n".join(each["content"] for each in chat) for chat in chats])
    else:
        written = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(chats, tokenize=False)
        expected = stock(model, written, add_special_tokens=False)
    found = torch.tensor([each.reward for each in group.completions])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["roles.reward_model.trainer={tp: 2, pp: 2}"],
        ["roles.reward_model.trainer.dp=2", "driver.mode=async"],
        ["roles.reward_model.trainer={dp: 2, micro_batch_tokens: 8}"],  # prompts run apart
    ],
)
def test_a_trained_reward_model_and_an_encoder_score_as_in_transformers(
    overrides, trained, quick_config, tmp_path
):
    entries = [{"name": str(trained), "weight": 2}]
    if not any("tp" in override or "tokens" in override for override in overrides):
        entries.append(str(save_bert(tmp_path / "bert")))
    config = quick_config("run", *SHORT, f"rewards={json.dumps(entries)}", *overrides)
    metrics = syncline.train(config)

    expected = 2 * stock(trained, templated(trained, config), add_special_tokens=False)
    if len(entries) == 2:
        expected += stock(
            entries[1], ["\n".join(m["content"] for m in chat) for chat in conversations(config)]
        )
    assert_rewards(config, expected)
    assert metrics["rewards/final/truncated"] == 0


def test_plain_text_gets_the_end_token_that_training_gave_it(trained, quick_config):
    config, prompts = quick_config("run", *SHORT), ["Go", "Name a cat."]
    syncline.train(config, rewards=[trained], dataset=[{"prompt": prompt} for prompt in prompts])
    texts = [
        prompts[line["row"]] + spelt(line["completion"]) + "<|im_end|>"
        for line in tiny.read_log(config, "samples")
    ]
    assert_rewards(config, stock(trained, texts))


def test_a_long_text_loses_its_start_and_a_label_picks_the_output(quick_config, tmp_path):
    bert = save_bert(
        tmp_path / "bert", num_labels=2, id2label={0: "bad", 1: "good"}, max_position_embeddings=12
    )
    config, prompt = quick_config("run", *SHORT), "Count from one to ten"
    entries = [{"name": bert, "args": {"label": "good"}}]
    metrics = syncline.train(config, rewards=entries, dataset=[{"prompt": prompt}])
    texts = [prompt + line["completion"] for line in tiny.read_log(config, "samples")]
    assert_rewards(config, stock(bert, texts, label=1, truncation=True, max_length=12))
    assert metrics["rewards/bert/truncated"] == 1


def test_eval_scores_with_a_model_named_relative_to_the_config(trained, quick_config, tmp_path):
    shutil.copytree(trained, tmp_path / "judge")
    config = quick_config("run", "max_steps=1", f"data.eval={tmp_path}/train.jsonl", f"rewards={trained}")
    syncline.train(config)
    (tmp_path / "eval.yaml").write_text(
        f"model: {config.model.path}\ndevice: cpu\ndata: {{eval: train.jsonl}}\nrewards: [judge]\n"
        "rollout: {max_completion_length: 5}"
    )
    metrics = evaluate(load_config(tmp_path / "eval.yaml"), 0)
    assert metrics["eval/rewards/judge/mean"] == tiny.read_log(config, "metrics")[0]["eval/reward"]
    assert "eval/pass@1" not in metrics


@pytest.mark.parametrize(
    ("entry", "override", "message"),
    [
        ("{name: POLICY}", "seed=0", "not a sequence classifier"),
        ("{name: /no/such}", "seed=0", r'rewards\[1\], "/no/such": there is no such folder'),
        ("{name: BERT}", "seed=0", "it has 2 outputs. Set args.label"),
        ("{name: BERT, args: {label: 2}}", "seed=0", "no label 2"),
        ("{name: BERT, args: {lable: 1}}", "seed=0", "no args.lable"),
        ("{name: BERT, timeout_s: 5}", "seed=0", "timeout_s has no effect"),
        ("{name: BERT, args: {label: 1}}", "roles.reward_model.trainer.tp=2", "Set only dp"),
        ("exact_match", "roles.reward_model.trainer.dp=2", "names no model"),
    ],
)
def test_a_model_that_cannot_score_is_refused(entry, override, message, quick_config, tiny_model, tmp_path):
    entry = entry.replace("POLICY", str(tiny_model())).replace(
        "BERT", str(save_bert(tmp_path / "b", num_labels=2))
    )
    with pytest.raises(InputError, match=message):
        syncline.train(quick_config("run", f"rewards=[exact_match, {entry}]", override))
    assert not (tmp_path / "run").exists()


def test_a_classifier_with_an_untrained_head_is_refused(quick_config, tmp_path):
    bert = save_bert(tmp_path / "bert")
    config = (bert / "config.json").read_text()
    transformers.AutoModel.from_pretrained(bert).save_pretrained(bert)
    (bert / "config.json").write_text(config)
    with pytest.raises(InputError, match=r"lack classifier\.bias"):
        syncline.train(quick_config("run"), rewards=[bert])


def test_a_rank_lost_while_it_scores_changes_nothing(new_ranks, trained, quick_config, caplog):
    keys = ["max_steps=4", f"rewards={trained}", "driver.mode=one_step_off", "checkpoint.every=1"]
    calm, disturbed = quick_config("calm", *keys), quick_config("disturbed", *keys)
    syncline.train(calm)

    def doom(worker):
        worker.trainers["rewards/final"].forward = lambda job: os.kill(os.getpid(), signal.SIGKILL)

    assert "error" not in faults.train(disturbed, lambda workers: workers.trainers.call(doom))
    assert "restart 1 of 2" in caplog.text
    assert tiny.read_log(disturbed, "samples") == tiny.read_log(calm, "samples")


def with_template(tiny_model, folder, template, **options):
    (save_bert(folder) / "chat_template.jinja").write_text(template)
    config = load_config({"model": str(tiny_model()), "rewards": [str(folder)]})
    return read_model(config, read_entries(config.rewards), **options)


def test_its_template_gets_the_moment_that_the_run_started(tiny_model, tmp_path):
    inputs = with_template(tiny_model, tmp_path, "{{ strftime_now('%Y') }}", started=datetime(2001, 2, 3))
    (transcriber,) = inputs.transcribers.values()
    assert transcriber.tokenizer.apply_chat_template(tiny.ROWS[0]["prompt"], tokenize=False) == "2001"


def test_a_row_that_only_its_template_refuses_is_found_at_the_start(tiny_model, tmp_path):
    inputs = with_template(
        tiny_model, tmp_path, "{{ messages }}{{ raise_exception('no') if 'brief' in messages[0].content }}"
    )
    config = inputs.config
    rows = read_rows(config, "train", None, [{"prompt": tiny.ROWS[0]["prompt"][1:]}, tiny.ROWS[0]])
    with pytest.raises(InputError, match=r"on dataset, index 1: its chat template failed on this row \(no\)"):
        tokenised(inputs, rows, Toolbox(config))
