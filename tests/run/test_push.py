"""`export.push_to_hub`, through the real client, against a hub on loopback."""

import json
import shutil
import threading
from html.parser import HTMLParser
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
from markdown_it import MarkdownIt

import syncline
from syncline.config.load import load_config
from syncline.config.outputs import ExportConfig
from syncline.run.model_card import is_unedited, model_card
from syncline.run.push import push_result, require_access
from tests import stock, tiny
from tests.recipes.runs import evaluations
from tests.run.upload_hub import TOKEN, Hub, Repository

pytestmark = pytest.mark.usefixtures("no_report")
PUSH = "export.push_to_hub=ada/tiny"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        yield hub
        hub.shutdown()


def test_a_failed_push_is_tried_again_and_what_is_the_users_stays(hub, project, tmp_path):
    config = project.config(tmp_path / "run", PUSH, "max_steps=1", "lora={rank: 2}")
    hub.failing, final = ["/commit/"], tmp_path / "run/final"
    with pytest.raises(syncline.RunError, match=r"push to ada/tiny failed.*Out of order.*same command"):
        syncline.train(config)
    repository = hub.repositories["ada/tiny"]
    assert repository.private and not repository.files

    written = {str(path.relative_to(final)): path.read_bytes() for path in final.rglob("[!.]*.*")}
    (final / "notes.txt").write_text("not for the hub")
    repository.files |= dict.fromkeys(["model-00001-of-00002.safetensors", "adapter_config.json"], b"stale")
    repository.files["demo/config.json"] = b"mine"
    adapter = json.loads(written.pop("adapter/adapter_config.json"))
    assert adapter["base_model_name_or_path"] == config.model.path
    hub.failing = ()
    assert syncline.train(config) == {}
    card = repository.files["README.md"].decode()
    pushed = dict(repository.files)
    assert not any(str(tmp_path.parent).encode() in data for data in pushed.values())
    assert json.loads(pushed.pop("adapter/adapter_config.json")) == adapter | {
        "base_model_name_or_path": None
    }
    assert pushed == written | {"demo/config.json": b"mine", "README.md": card.encode()}
    first, last = (f"{line['eval/reward']:.4g}" for line in evaluations(config))
    assert f"| `eval/reward` | {first} | {last} |" in card and "| `lora.rank` | `2` |" in card
    assert "| `eval.max_completion_length` | `4` |" in card and "| `algorithm.beta` | `0.05` |" in card
    assert "sapo" not in card and "reward_std" not in card
    assert "GRPO with LoRA" in card and "`train.jsonl` (local)" in card and "Rewards: `letters`" in card
    assert str(tmp_path.parent) not in card and str(Path(__file__).parents[1]) not in card

    ids = torch.tensor([[5, 7, 9]])
    adapted = peft.PeftModel.from_pretrained(stock.load(config.model.path), "ada/tiny", subfolder="adapter")
    torch.testing.assert_close(adapted(ids).logits, stock.load("ada/tiny")(ids).logits, rtol=0, atol=1e-4)

    repository.files["README.md"] = edited = card.replace("Method", "How").encode()
    syncline.train(config)
    assert repository.files["README.md"] == edited and repository.commits == 1
    (final / "README.md").write_text("# Mine")
    syncline.train(config)
    assert repository.files["README.md"] == b"# Mine"


@pytest.mark.exhaustive
def test_a_longer_run_replaces_the_model_and_its_card(hub, project, tmp_path):
    for steps in (1, 2):
        config = project.config(tmp_path / "run", PUSH, "export.private=false", f"max_steps={steps}")
        syncline.train(config, dataset=tiny.ROWS)
    repository = hub.repositories["ada/tiny"]
    assert not repository.private and repository.commits == 2
    assert repository.files["model.safetensors"] == (tmp_path / "run/final/model.safetensors").read_bytes()
    card = repository.files["README.md"].decode()
    assert "| Step 0 | Step 2 |" in card and "Data: rows given from Python" in card


def test_a_result_of_the_first_release_goes_up_whole_and_with_no_path(hub, tmp_path):
    run = shutil.copytree(Path(__file__).with_name("version-1") / "run", tmp_path / "run")
    names = {file.name for file in run.glob("final/[!.]*")}
    kept = {"_name_or_path": "org/base", "eos_token": "/end"}
    local = {"tokenizer_file": "C:\\Users\\ada\\t.json", "text_config": {"_name_or_path": "/home/ada/base"}}
    (run / "final/config.json").write_text(json.dumps(kept | local))
    (run / "final/notes.txt").write_text("not for the hub")
    push_result(load_config({"model": "org/base"}, [PUSH]), run, ())
    files = hub.repositories["ada/tiny"].files
    assert files.keys() == {*names, "README.md"}
    blanked = {"tokenizer_file": None, "text_config": {"_name_or_path": None}}
    assert json.loads(files["config.json"]) == kept | blanked


def test_a_push_that_cannot_succeed_is_refused_before_training(hub, project, tmp_path, monkeypatch, caplog):
    hub.repositories |= {"ada/open": Repository(private=False), "bob/read-only": Repository(private=True)}
    for name, fault in [
        ("ada/open", "is public, and export.private is true"),
        ("bob/new", "may not write there"),
        ("bob/read-only", "may not write there"),
    ]:
        with pytest.raises(syncline.InputError, match=fault):
            require_access(ExportConfig(push_to_hub=name), is_under_way=True)
    hub.failing, export = ["/api/"], ExportConfig(push_to_hub="ada/tiny")
    with pytest.raises(syncline.InputError, match="Out of order"):
        require_access(export, is_under_way=False)
    require_access(export, is_under_way=True)
    assert "The run goes on" in caplog.text
    hub.failing = ()
    monkeypatch.setenv("HF_TOKEN", "hf_expired")
    with pytest.raises(syncline.InputError, match="doesn't accept your token"):
        require_access(export, is_under_way=False)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(syncline.InputError, match="aren't logged in"):
        project.train(tmp_path / "run", PUSH)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["tiny", "a/b/c", "https://huggingface.co/a/b", "a/..", "a/b.git", "a/b\n"])
def test_a_repository_is_named_by_its_owner_and_name(name):
    with pytest.raises(syncline.InputError, match="must be OWNER/NAME"):
        load_config({"model": "a/b", "export": {"push_to_hub": name}})


def test_the_card_keeps_text_as_text_and_holds_no_secret_or_path(tmp_path):
    odd = "a|b` <img src=x> [c](d) *e* \\| www.f.org"
    config = {
        "model": {"path": "org/base", "revision": "abc123"},
        "data": {
            "train": ["org/sums:main@train", str(tmp_path / f"{odd}.jsonl")],
            "system_prompt": "Private.",
        },
        "rewards": [{"name": f"{tmp_path}/judge.py:score", "args": {"api_key": "sk-0123456789abcdefXYZ"}}],
        "lora": {"adapter": str(tmp_path / "earlier")},
        "export": {"push_to_hub": "ada/tiny"},
    }
    log = [{"step": 0, f"eval/{odd}\n# x": 0.25}, {"step": 1, "loss": 1.0, f"rewards/{odd}/mean": 0.5}]
    card = model_card(load_config(config), log, ())
    assert is_unedited(card) and not is_unedited(card + "More.") and not is_unedited("# Mine")
    assert not any(text in card for text in (str(tmp_path), "sk-01", "Private."))
    parsed = huggingface_hub.ModelCard(card)
    assert (parsed.data.base_model, parsed.data.datasets) == ("org/base", ["org/sums"])

    page, tags, texts = HTMLParser(), set(), []
    page.handle_starttag, page.handle_data = lambda tag, _: tags.add(tag), texts.append
    page.feed(MarkdownIt().enable("table").render(parsed.text))
    assert tags <= {"h1", "h2", "p", "ul", "li", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert {odd, f"{odd}.jsonl", f"eval/{odd}\\n# x", "0.25", "earlier"} <= set(texts)
