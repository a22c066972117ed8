import json
import shutil
import sys

import pytest
import torch

from tests import tiny
from tests.models import every_type
from tests.models.general import own_code


@pytest.fixture(scope="session")
def any_model(tmp_path_factory):
    """any_model(model_type, **config) -> the folder of a tiny random model."""
    made = {}

    def make(name, **changes):
        if (key := repr((name, changes))) not in made:
            made[key] = every_type.save_model(tmp_path_factory.mktemp(name), name, **changes)
        return made[key]

    return make


@pytest.fixture
def own_model(tmp_path, monkeypatch, new_ranks):
    """own_model(fault) -> a folder with its own code, and the model in it."""
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def make(fault=None):
        torch.manual_seed(0)
        model, folder = own_code.SparseForCausalLM(own_code.SparseConfig(fault=fault)), tmp_path / "own"
        model.save_pretrained(folder)
        tiny.save_tokenizer(folder)
        shutil.copy(own_code.__file__, folder)
        classes = {
            "AutoConfig": "own_code.SparseConfig",
            "AutoModelForCausalLM": "own_code.SparseForCausalLM",
        }
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"auto_map": classes}))
        return folder, model

    yield make
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
