import json
import shutil

import pytest

from syncline.config.inputs import ModelConfig
from syncline.errors import InputError
from syncline.models.finding import find_model
from tests import tiny


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


def find(folder, **keys):
    return find_model(ModelConfig(path=str(folder), **keys))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "encoder-decoder"),
        ({"model_type": "bart"}, "encoder-decoder"),
        ({"model_type": "vit"}, "family 'vit', which has no causal model"),
        ({"model_type": "bert"}, "bert without is_decoder"),
        ({"model_type": "paligemma"}, "paligemma, whose text model"),
        ({"model_type": "own"}, "family 'own', which transformers .* doesn't know"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "trust_remote_code=true"),
        ({"model_type": None}, "family None"),
        ({"model_type": ["llama"]}, "family \\['llama'\\]"),
        ({"hidden_size": "wide"}, "config.json isn't valid"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
    ],
)
def test_a_model_that_cannot_be_trained_is_refused_from_its_config_alone(
    tiny_model, tmp_path, changes, message
):
    config = json.loads((tiny_model() / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(InputError, match=message):
        find(tmp_path)


def test_folders_that_hold_no_model(tmp_path):
    with pytest.raises(InputError, match="is not a folder"):
        find(tmp_path / "missing")
    with pytest.raises(InputError, match="has no config.json"):
        find(tmp_path)
    with pytest.raises(InputError, match="model.revision has no effect"):
        find(tmp_path, revision="main")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match="config.json can't be read"):
        find(tmp_path)


def test_a_folder_without_a_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        find(folder).load_tokenizer()


def test_end_tokens_come_from_the_config_the_generation_config_and_the_tokenizer(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": [0, 9]}))
    spec = find(folder)
    assert spec.end_token_ids(spec.load_tokenizer()) == {0, 9, *tiny.END_TOKENS}
    (folder / "generation_config.json").unlink()
    assert spec.end_token_ids(spec.load_tokenizer()) == {0, 9, 2}


def test_a_chat_template_is_text_or_a_file(folder):
    (folder / "mine.txt").write_text(template := "<{{ messages[0].content }}>")
    for given in (template, str(folder / "mine.txt")):
        tokenizer = find(folder, chat_template=given).load_tokenizer()
        assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "<Hi>"


def test_a_mistral_folder_keeps_its_template_where_mistral_common_is_installed(
    tiny_model, tmp_path, monkeypatch
):
    from transformers.integrations.mistral import tokenizer as mistral

    shutil.copytree(tiny_model("mistral"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "tekken.json").write_text("{}")
    monkeypatch.setattr(
        mistral, "resolve_mistral_format", lambda *_, **__: pytest.fail("it looked for tekken.json")
    )
    assert find(tmp_path).load_tokenizer().chat_template == tiny.CHAT_TEMPLATE
