"""A model with code of its own, which runs only if it is trusted."""

import json
import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

import syncline
from syncline.checkpoint.convert import convert
from syncline.config.inputs import ModelConfig
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.models.classifier import find_classifier
from syncline.models.finding import find_model
from syncline.recipes.commands import evaluate
from syncline.runtime.loading import model_weights
from tests import stock, tiny
from tests.models.folders import edit_json, read_all, weights_in
from tests.recipes.lessons import offline_config

TRUST = "model.trust_remote_code=true"
TEXT = "Twenty-five letters here."
CODE = {
    "settings.py": """
import os, pathlib, transformers

pathlib.Path(os.environ["OWN_CODE_RAN"]).touch()

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
""",
    "bend.py": "def bend(logits):\n    return 3 * logits.tanh()\n",
    "network.py": """
import torch, transformers
from .bend import bend
from .settings import OwnConfig

class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.register_forward_hook(lambda module, inputs, output: bend(output))

class OwnForSequenceClassification(transformers.LlamaForSequenceClassification):
    config_class = OwnConfig

    def __init__(self, config):
        transformers.PreTrainedModel.__init__(self, config)
        self.num_labels, self.model = config.num_labels, OwnForCausalLM(config).model
        self.score = torch.nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()
""",
    "words.py": """
import transformers

class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    vocab_files_names = {"tokenizer_file": "tokenizer.json", "merges_file": "own_words.txt"}
""",
    "own_words.txt": "",
}
AUTO_MAP = {
    "AutoConfig": "settings.OwnConfig",
    "AutoModelForCausalLM": "network.OwnForCausalLM",
    "AutoModelForSequenceClassification": "network.OwnForSequenceClassification",
}


@pytest.fixture
def ran(tmp_path, monkeypatch):
    """Appears once the code has run."""
    monkeypatch.setenv("OWN_CODE_RAN", str(tmp_path / "ran"))
    monkeypatch.setenv("HF_MODULES_CACHE", cache := str(tmp_path / "modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", cache)
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it prompted"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "ran"
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.fixture
def folder(tiny_model, tmp_path, ran):
    folder = shutil.copytree(tiny_model(num_hidden_layers=1), tmp_path / "own")
    for name, text in (CODE | {"notes.py": "TOKEN = 'not for an export'"}).items():
        (folder / name).write_text(text)
    edit_json(folder / "config.json", model_type="own", architectures=["OwnForCausalLM"], auto_map=AUTO_MAP)
    tokenizer = {
        "tokenizer_class": "OwnTokenizer",
        "auto_map": {"AutoTokenizer": [None, "words.OwnTokenizer"]},
    }
    edit_json(folder / "tokenizer_config.json", **tokenizer)
    return folder


def find(path, trust=True):
    return find_model(ModelConfig(path=str(path), trust_remote_code=trust))


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, dtype=torch.float32
    )


def test_without_trust_nothing_runs(folder, tmp_path, ran):
    with pytest.raises(InputError, match=TRUST):
        find(folder, trust=False)
    with pytest.raises(InputError, match="trust_remote_code=true"):
        find_classifier("rewards[0]", ModelConfig(path=str(folder)), None)
    edit_json(folder / "config.json", model_type="llama")
    assert find(folder, trust=False).general is None
    with pytest.raises(InputError, match=f"its tokenizer needs code.*{TRUST}"):
        find(folder, trust=False).load_tokenizer()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    syncline.train(offline_config(folder, tmp_path / "run", "sft", "max_steps=1"))
    assert not ran.exists()
    assert find(folder).general and ran.exists()


@pytest.mark.usefixtures("new_ranks", "no_report")
def test_it_trains_on_ranks_in_other_processes_and_leaves_with_its_code(folder, tmp_path):
    keys = [
        TRUST,
        "max_steps=1",
        "batch_size=2",
        "trainer.dp=2",
        "optimizer.max_grad_norm=null",
        "data.eval=null",
    ]
    syncline.train(
        config := offline_config(folder, tmp_path / "run", "sft", *keys, rows=[{"text": TEXT}] * 2)
    )
    model, token_ids = load(folder), find(folder).load_tokenizer()(TEXT + "<|im_end|>")["input_ids"]
    (-stock.logprobs(model, token_ids[:1], token_ids[1:]).mean()).backward()
    torch.optim.SGD(model.parameters(), 0.02).step()
    convert(tmp_path / "run/checkpoints/step-000001", tmp_path / "converted", "hf")
    for written in (tmp_path / "run/final", tmp_path / "converted"):
        own = [*written.glob("*.py"), *written.glob("*.txt")]
        assert {path.name: path.read_text() for path in own} == CODE
        exported = load(written)
        assert type(exported).__name__ == "OwnForCausalLM"
        torch.testing.assert_close(exported.state_dict(), model.state_dict())
        assert type(find(written).load_tokenizer()).__name__ == "OwnTokenizer"

    (folder / "bend.py").write_text(CODE["bend.py"].replace("3", "4"))
    with pytest.raises(InputError, match="its own code has changed"):
        syncline.train(load_config(config, ["max_steps=2"]))


def test_code_from_the_hub_is_that_of_the_revision(folder, hub):
    first = hub.commit_model(files := {path.name: path.read_bytes() for path in folder.iterdir()})
    hub.commit_model(files | {"bend.py": b"raise SystemExit"})
    spec = find_model(ModelConfig(path="owner/model", revision=first, trust_remote_code=True))
    assert spec.code.digest == find(folder).code.digest
    torch.testing.assert_close(read_all(model_weights(spec)), weights_in(folder))


def test_code_in_another_repository_is_refused(folder):
    edit_json(folder / "config.json", auto_map=AUTO_MAP | {"AutoConfig": "other/model--settings.OwnConfig"})
    with pytest.raises(InputError, match="takes code from other/model.*write settings.OwnConfig"):
        find(folder)


def test_an_adapters_base_is_trusted_with_it(folder, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    edit = {"peft_type": "LORA", "base_model_name_or_path": str(folder)}
    (adapter / "adapter_config.json").write_text(json.dumps(edit))
    with pytest.raises(InputError, match=TRUST):
        find(adapter, trust=False)
    assert type(find(adapter).skeleton).__name__ == "OwnForCausalLM"


def test_a_reward_model(folder, run_config):
    save_file(weights_in(folder) | {"score.weight": torch.ones(1, 48)}, folder / "model.safetensors")
    edit_json(folder / "config.json", architectures=["OwnForSequenceClassification"], id2label={"0": "score"})
    reward = f"rewards=[{{name: {folder}, args: {{trust_remote_code: true}}}}]"
    syncline.train(config := run_config("run", "max_steps=1", reward))
    assert len({sample["reward"] for sample in tiny.read_log(config, "samples")}) > 1


def test_a_reward_model_made_from_it_loads_with_its_own_classifier(folder, tmp_path):
    config = offline_config(folder, tmp_path / "run", "reward_model", TRUST, "max_steps=1")
    syncline.train(config)
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "run/final", trust_remote_code=True, output_loading_info=True
    )
    assert type(model).__name__ == "OwnForSequenceClassification" and not any(report.values())
    causal = {name: each for name, each in AUTO_MAP.items() if "Classification" not in name}
    edit_json(folder / "config.json", model_type="llama", auto_map=causal)
    with pytest.raises(InputError, match="no sequence classifier"):
        syncline.train(load_config(config, [f"output_dir={tmp_path / 'other'}"]))


def test_a_dpo_runs_result_is_evaluated_against_its_source(folder, tmp_path):
    config = offline_config(folder, tmp_path / "run", "dpo", TRUST, "max_steps=1")
    syncline.train(config)
    found = evaluate(load_config(config, [f"model.path={tmp_path / 'run/final'}"]), None)
    logged = next(line for line in reversed(tiny.read_log(config, "metrics")) if "eval/loss" in line)
    assert found["eval/loss"] == pytest.approx(logged["eval/loss"], rel=1e-5)
