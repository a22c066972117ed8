"""Models on a hub, which is on loopback."""

import json

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save

from syncline.config.inputs import ModelConfig
from syncline.errors import InputError
from syncline.models.classifier import find_classifier
from syncline.models.finding import find_model
from tests.data.hub import Handler
from tests.models.folders import our_tensors, save_adapter, spec_of

NAME = "owner/model"
UNUSED = {"onnx/config.json": b"{}", "consolidated.safetensors": b"stale", "pytorch_model.bin": b"stale"}


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def files(tiny_model):
    files, tensors = files_of(tiny_model()), load_file(tiny_model() / "model.safetensors")
    del files["model.safetensors"]
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, "parts/[1].safetensors")}
    weights = {
        "model.safetensors.index.json": json.dumps(index).encode(),
        "parts/[1].safetensors": save(tensors),
    }
    return files | weights | {"LICENSE": b"Free", "params.json": b"{}"}


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_only_what_is_used_is_downloaded_and_then_needs_no_network(hub, files, tiny_model, monkeypatch):
    hub.commit_model(files | UNUSED)
    folder = spec_of(NAME).weights_folder
    assert {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} == set(files)
    go_offline(monkeypatch)
    for name in ("LICENSE", "params.json"):  # which from_pretrained wouldn't have cached
        (folder / name).unlink()
    torch.testing.assert_close(our_tensors(NAME), our_tensors(tiny_model()))
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(InputError, match="only a part of it.*Fetch it again.*chat_template.jinja"):
        spec_of(NAME)


def test_a_cache_with_only_the_tokenizer_says_to_fetch_it_again(hub, files, monkeypatch):
    hub.commit_model(files)
    find_model(ModelConfig(path=NAME))
    go_offline(monkeypatch)
    with pytest.raises(InputError, match="weights is incomplete. Fetch it again"):
        spec_of(NAME)


def test_a_damaged_file_in_the_cache_gets_the_command_that_replaces_it(hub, files):
    commit = hub.commit_model(files)
    (spec_of(NAME).weights_folder / "parts/[1].safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match=f"hf download {NAME} --revision {commit} --force-download"):
        spec_of(NAME)


def test_an_adapter_on_the_hub(hub, tiny_model, tmp_path):
    save_adapter(tiny_model(), tmp_path / "adapter")
    commit = hub.commit_model(files_of(tmp_path / "adapter"))
    assert spec_of(NAME).commit == commit
    torch.testing.assert_close(our_tensors(NAME), our_tensors(tmp_path / "adapter"))


@pytest.mark.parametrize("find", [find_model, lambda source: find_classifier("rewards[0]", source, None)])
def test_a_gated_model_says_to_accept_its_licence(hub, files, monkeypatch, find):
    answer = Handler.do_GET

    def gated(handler):
        """The hub lists a gated model's files, and gives its licence."""
        if "/resolve/" in handler.path and not handler.path.endswith("LICENSE"):
            return handler.send(403, b"", {"X-Error-Code": "GatedRepo"})
        return answer(handler)

    for method in ("do_GET", "do_HEAD"):
        monkeypatch.setattr(Handler, method, gated)
    hub.commit_model(files)
    for _ in range(2):  # the first try leaves a part of it in the cache
        with pytest.raises(InputError, match=f"gated. Accept its licence at https://huggingface.co/{NAME}"):
            find(ModelConfig(path=NAME))
