"""Runs from folders whose config.json doesn't tell the whole story."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import syncline
from syncline.checkpoint.source import Source
from syncline.config.inputs import ModelConfig
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.models.classifier import find_classifier
from syncline.models.finding import find_model
from syncline.pretrained.frozen_head import frozen_head
from syncline.recipes.plan import make_plan
from syncline.run.task import tokenised
from syncline.run.untrained import refuse_untrained_ends, refuse_untrained_tokens
from syncline.runtime.inputs import read_model
from syncline.runtime.loading import (
    model_weights,
    require_trained,
    starting_weights,
)
from syncline.runtime.role_models import require_every_id
from tests import stock, tiny
from tests.models.folders import (
    assert_same_logits,
    edit_json,
    edit_weights,
    ours,
    read_all,
    save_adapter,
    spec_of,
)
from tests.recipes.lessons import ROWS, offline_config
from tests.rows import read_rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied embeddings
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TEXT = "Twenty-five letters here."  # with its end token, 26 tokens
LORA = "lora={rank: 2, alpha: 40}"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def give_own_head(folder):
    edit_weights(folder, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].flip(0)}))


def on_text(model, run, *overrides):
    return offline_config(model, run, "sft", "max_steps=1", "batch_size=1", *overrides, rows=[{"text": TEXT}])


def assert_first_loss_is_stocks(config, tokenizer_folder):
    model = stock.load(config.model.path)
    token_ids = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)(TEXT + "<|im_end|>")["input_ids"]
    assert len(token_ids) == 26
    loss = -stock.logprobs(model, token_ids[:1], token_ids[1:]).mean()
    assert tiny.step_metrics(config)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    return model, loss


def test_a_stored_head_that_differs_is_trained_and_exported_untied(folder, tmp_path):
    give_own_head(folder)
    syncline.train(config := on_text(folder, tmp_path / "run", "optimizer.max_grad_norm=null"))
    model, loss = assert_first_loss_is_stocks(config, folder)
    loss.backward()
    final = stock.load(tmp_path / "run/final")
    assert not final.config.tie_word_embeddings
    for name in (HEAD, EMBEDDING):
        before = model.get_parameter(name)
        torch.testing.assert_close(final.get_parameter(name), before - 0.02 * before.grad)


def test_such_a_head_elsewhere(folder, tiny_model, run_config):
    give_own_head(folder)
    inputs = read_model(run_config("run", f"roles.reference.model={folder}", "algorithm.beta=1"))
    assert HEAD in starting_weights(inputs).sources["reference"][0].tensors
    with pytest.raises(InputError, match="load_from.*an lm_head of its own"):
        config = run_config("run", f"checkpoint.load_from={folder}", "checkpoint.load_state=weights")
        starting_weights(read_model(config))
    # A checkpoint of the first release has only the embedding, which served as both.
    saved = Source(folder, "flex", model_weights(spec_of(tiny_model())).tensors)
    resumed = read_all(require_trained(saved, spec_of(folder)))
    assert torch.equal(resumed[HEAD], resumed[EMBEDDING])
    (folder / "model.safetensors").unlink()
    assert make_plan(run_config("run", f"model={folder}")).parameters


def test_yarn_lengthens_the_context_and_a_long_row_is_learnt_whole(folder, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    edit_json(folder / "config.json", max_position_embeddings=16, rope_scaling=rope)
    assert spec_of(folder).context_length == 64
    syncline.train(config := on_text(folder, tmp_path / "run"))
    assert_first_loss_is_stocks(config, folder)


LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8}


@pytest.mark.parametrize(
    ("family", "rope", "expected"),
    [
        ("qwen2", {"type": "yarn"}, 64),
        ("qwen2", {"type": "yarn", "original_max_position_embeddings": 4}, 16),  # already in the config's
        ("llama", {"type": "linear"}, 64),
        ("llama", {"type": "dynamic"}, 16),
        ("llama", {"rope_type": "llama3", **LLAMA3}, 16),
        ("gemma3_text", {"rope_type": "linear"}, 16),
        ("gemma3_text", {"rope_type": "yarn"}, 64),
    ],
)
def test_the_context_of_each_rope_type(tmp_path, family, rope, expected):
    config = {"model_type": family, "max_position_embeddings": 16, "rope_scaling": rope | {"factor": 4.0}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert find_model(ModelConfig(path=str(tmp_path))).context_length == expected


@pytest.mark.parametrize("size", [259, 261])
def test_a_teacher_that_lacks_ids_which_the_policy_can_sample_is_refused(tiny_model, run_config, size):
    """With 261 rows it has all of the tokenizer's tokens and some padding, as Qwen2.5's small models have."""
    smaller = tiny_model(vocab_size=size)
    keys = [f"model={tiny_model(vocab_size=270)}", "algorithm.name=ppo", "algorithm.beta=0.1", "max_steps=1"]
    with pytest.raises(InputError, match=f"roles.reference.model: .* vocab_size of {size}.* 270 ids"):
        syncline.train(run_config("run", *keys, f"roles.reference.model={smaller}"))
    inputs = read_model(run_config("run", *keys, f"roles.critic.model={smaller}"))
    require_every_id(inputs.topology.companions.values(), inputs.spec)


def test_dpo_needs_only_the_tokenizers_ids_and_the_same_ones(tiny_model, folder, tmp_path):
    edit_json(folder / "config.json", vocab_size=tiny.VOCAB_SIZE + 5)
    config = offline_config(folder, tmp_path / "run", "dpo", f"roles.reference.model={tiny_model()}")
    read_model(config)
    (folder / "tokenizer.json").write_text(
        (folder / "tokenizer.json").read_text().replace("im_start", "other")
    )
    with pytest.raises(InputError, match=r"roles.reference.model: .* token '<\|other\|>' as id 1"):
        read_model(config)


@pytest.mark.parametrize(
    "layout", [[], pytest.param(["trainer={tp: 2, pp: 2}"], marks=pytest.mark.exhaustive)]
)
def test_lora_on_an_adapter_and_everything_that_it_writes_is_a_model_again(tiny_model, tmp_path, layout):
    save_adapter(tiny_model(), tmp_path / "adapter", use_rslora=True, modules_to_save=["lm_head"])
    syncline.train(config := on_text(tmp_path / "adapter", tmp_path / "run", LORA, *layout))
    before, _ = assert_first_loss_is_stocks(config, tiny_model())
    final = stock.load(tmp_path / "run/final")
    with pytest.raises(AssertionError):
        assert_same_logits(final, before)
    assert_same_logits(stock.load(tmp_path / "run/final/adapter"), final)
    for written in ("final/adapter", "checkpoints/step-000001"):
        assert_same_logits(ours(tmp_path / "run" / written), final)


def test_an_adapter_serves_as_a_reward_model(tiny_model, tmp_path):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tiny_model(), num_labels=1)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    model.save_pretrained(tmp_path)
    classifier = find_classifier("rewards[0]", ModelConfig(path=str(tmp_path)), None)
    assert classifier.load_tokenizer().eos_token == "<|im_end|>"
    torch.testing.assert_close(
        read_all(model_weights(classifier.decoder)), model.merge_and_unload().state_dict()
    )


def leave_untrained(folder, *tokens):
    """They get nearly the row of <|im_end|>, which the template ends turns with. The EOS is another token."""

    def copy_row(tensors):
        tensors[EMBEDDING][2] = tensors[EMBEDDING][3].flip(0)
        tensors[EMBEDDING][list(tokens)] = tensors[EMBEDDING][2] * 1.001

    edit_weights(folder, copy_row)
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")


def check_rows(config):
    inputs = read_model(config)
    refuse_untrained_tokens(inputs, tokenised(inputs, read_rows(config, "train", None)))


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_lora_on_an_untrained_end_token_is_refused_with_a_fix_that_works(folder, tmp_path, algorithm):
    leave_untrained(folder, 1, 258)
    config = offline_config(folder, tmp_path / "run", algorithm, LORA, "max_steps=1")
    with pytest.raises(InputError, match=r"lora: .*<\|im_end\|>.* 33%\..*chat_template.*<\|endoftext\|>"):
        syncline.train(config)
    for fix in ('model.add_tokens=["<|im_end|>"]', "lora.modules_to_save=[lm_head]"):
        check_rows(load_config(config, [fix]))
    (tmp_path / "mended.jinja").write_text(tiny.CHAT_TEMPLATE.replace("<|im_end|>", "<|endoftext|>"))
    syncline.train(load_config(config, [f"model.chat_template={tmp_path / 'mended.jinja'}"]))
    assert Path(config.output_dir, "final/adapter").is_dir()


@pytest.mark.parametrize(
    "odd", [ROWS["sft"][0], {"text": "Hi<|im_end|>"}, {"input_ids": [5, 2]}], ids=["chat", "spelled", "ids"]
)
def test_one_row_among_many_that_needs_it_is_found(folder, tmp_path, odd):
    leave_untrained(folder, 1, 258)
    rows = [{"text": TEXT}] * 200
    check_rows(offline_config(folder, tmp_path / "run", "sft", LORA, rows=rows))
    with pytest.raises(InputError, match="never trained to write"):
        check_rows(offline_config(folder, tmp_path / "run", "sft", LORA, rows=[rows[0], odd, *rows]))


def test_distillation_finds_it_in_a_later_window_of_a_text(folder, tmp_path):
    leave_untrained(folder, 1, 258)
    keys = LORA, "algorithm.on_policy=false", f"roles.teacher.model={folder}", "data.max_length=16"
    config = offline_config(folder, tmp_path / "run", "distill", *keys, rows=[{"text": TEXT + "<|im_end|>"}])
    with pytest.raises(InputError, match="never trained to write"):
        check_rows(config)


def test_new_rows_that_start_near_the_end_token_dont_hold_it_back(folder, tmp_path):
    """The padding token's row is zero, and so nearly is the mean."""
    check_rows(offline_config(folder, tmp_path / "run", "sft", LORA, 'model.add_tokens=["<a>", "<b>"]'))


@pytest.mark.parametrize("scale", [1, 30])
def test_rows_that_are_only_near_count_as_far_as_the_norm_can_part_them(folder, scale):
    def drift(tensors):
        tensors[EMBEDDING][258] = tensors[EMBEDDING][2] + 0.005  # the padding token's row is zero
        tensors["model.norm.weight"] *= scale

    edit_weights(folder, drift)
    model, spec = stock.load(folder), spec_of(folder)
    rows, norm = model.lm_head.weight[[2, 258]], model.model.norm
    best = norm(1e4 * (rows[0] - rows[1]) * norm.weight)
    highest = (rows @ best).softmax(0)[0].item()
    found = frozen_head(spec, model_weights(spec).tensors).untrained([1, 2], [2])
    assert found == ({2: pytest.approx(highest, abs=1e-3)} if scale == 1 else {})
    assert (highest > 0.99) == (scale == 30)


def test_an_end_token_with_the_row_of_another_end_token_will_do(folder, tmp_path):
    leave_untrained(folder, 0)
    check_rows(offline_config(folder, tmp_path / "run", "sft", LORA))


def test_rl_with_lora_needs_one_way_to_end(folder, run_config):
    leave_untrained(folder, 1, 258)
    (folder / "generation_config.json").unlink()
    config = run_config("run", f"model={folder}", LORA)
    refuse_untrained_ends(read_model(config))
    edit_json(folder / "tokenizer_config.json", eos_token="<|im_end|>")
    with pytest.raises(InputError, match=r"lora: .*end with <\|im_end\|>.* 33%\..*rollout.stop"):
        syncline.train(config)
    refuse_untrained_ends(read_model(load_config(config, ["rollout.stop=a"])))


def test_a_layer_that_the_config_leaves_out_is_left_out_with_a_warning(folder, tmp_path, caplog):
    edit_json(folder / "config.json", num_hidden_layers=3)
    syncline.train(config := on_text(folder, tmp_path / "run"))
    assert "doesn't use model.layers.3.input_layernorm.weight or 8 other" in caplog.text
    model, _ = assert_first_loss_is_stocks(config, folder)
    assert tiny.final_weights(config).keys() == dict(model.named_parameters()).keys()
