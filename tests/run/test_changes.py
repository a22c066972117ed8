"""Between a stop and a resume, whatever would alter the run is named, and whatever wouldn't is allowed."""

import json
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

import syncline
from syncline.run import provenance
from syncline.run.changes import Changes, add_content_changes
from syncline.run.code_digest import code_digest
from syncline.run.run import Run
from syncline.runtime.saved_state import Identity
from tests import tiny
from tests.recipes import runs
from tests.recipes.lessons import ROWS, offline_config

pytestmark = pytest.mark.usefixtures("no_report")


def edit_json(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def nudge_a_weight(model, file="model.safetensors"):
    weights = load_file(model / file)
    weights[max(weights, key=lambda name: weights[name].numel())].view(-1)[-3] += 1e-3
    save_file(weights, model / file)


def swap_two_tokens(values):
    vocab = values["model"]["vocab"]
    vocab["y"], vocab["z"] = vocab["z"], vocab["y"]


def shard(model):
    """Into files that only the index names."""
    weights = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == file}, model / file)
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.fixture(scope="module")
def stopped(tiny_model, tmp_path_factory):
    """A LoRA run, whose checkpoint holds none of the model."""
    folder = tmp_path_factory.mktemp("stopped") / "run"
    syncline.train(offline_config(tiny_model(num_hidden_layers=1), folder, "sft", "max_steps=1", "lora={}"))
    return folder


@pytest.fixture
def resume(stopped, tiny_model, tmp_path):
    shutil.copytree(stopped, tmp_path / "run")
    model = shutil.copytree(tiny_model(num_hidden_layers=1), tmp_path / "model")

    def train(*overrides, rows=None):
        return syncline.train(
            offline_config(model, tmp_path / "run", "sft", "lora={}", *overrides, rows=rows)
        )

    return train


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            lambda m: edit_json(m / "config.json", lambda c: c.update(hidden_act="gelu")),
            "hidden_act .*'silu'.*'gelu'",
        ),
        (
            lambda m: edit_json(m / "config.json", lambda c: c["rope_parameters"].update(rope_theta=5)),
            "rope_theta",
        ),
        (lambda m: edit_json(m / "tokenizer.json", swap_two_tokens), "its tokenizer has changed"),
        (
            lambda m: edit_json(m / "tokenizer.json", lambda t: t.update(normalizer={"type": "Lowercase"})),
            "tokenizer",
        ),
        (
            lambda m: edit_json(m / "generation_config.json", lambda c: c.update(eos_token_id=9)),
            r"now \[2, 9\]",
        ),
        (nudge_a_weight, "its weights have changed"),
        (lambda m: (shard(m), nudge_a_weight(m, "part-1.safetensors")), "its weights have changed"),
    ],
)
def test_another_model_is_refused_with_what_changed(resume, tmp_path, change, named):
    change(tmp_path / "model")
    with pytest.raises(syncline.InputError, match=f"(?s)another run.*model: .*{named}"):
        resume()


def test_adapters_are_not_merged_into_a_base_that_changed_under_the_run(resume, tmp_path, monkeypatch):
    finish = Run._finish
    monkeypatch.setattr(Run, "_finish", lambda run: (nudge_a_weight(tmp_path / "model"), finish(run)))
    with pytest.raises(syncline.RunError, match="changed while the run was training"):
        resume("max_steps=2")
    assert runs.saved_steps(offline_config("any", tmp_path / "run", "sft")) == [1, 2]


def test_the_same_model_and_rows_in_other_files_resume(resume, tmp_path, caplog):
    shard(tmp_path / "model")
    edit_json(tmp_path / "model/config.json", lambda c: c.update(transformers_version="9", use_cache=False))
    edit_json(tmp_path / "model/tokenizer.json", lambda _: None)

    def reordered(value):
        if isinstance(value, dict):
            return {key: reordered(value[key]) for key in reversed(value)}
        return [reordered(item) for item in value] if isinstance(value, list) else value

    rows = [reordered({"question": row["prompt"], "completion": row["completion"]}) for row in ROWS["sft"]]
    assert resume("data.columns.prompt=question", rows=rows)["step"] == 3
    assert "Resuming with a change" not in caplog.text


def test_an_encoding_counts_by_the_rows_that_it_gives(tiny_model, tmp_path, caplog):
    def train(steps, stored, named):
        (tmp_path / "a.csv").write_text("prompt,completion\n1+1,başka\n", stored)
        data = [f"data.train={tmp_path / 'a.csv'}", "data.eval=null", f"data.encoding={named}"]
        return syncline.train(
            offline_config(
                tiny_model(num_hidden_layers=1), tmp_path / "run", "sft", f"max_steps={steps}", *data
            )
        )

    train(1, "cp1254", "cp1254")
    with pytest.raises(syncline.InputError, match="(?s)data.encoding was 'cp1254'.*a.csv, line 2"):
        train(2, "cp1254", "cp1252")
    assert train(2, "utf-8", "null")["step"] == 2 and "Resuming with a change" not in caplog.text


def test_another_row_is_refused_by_its_line(resume):
    with pytest.raises(syncline.InputError, match="rows of data.train have changed: run.jsonl, line 9"):
        resume(rows=[*ROWS["sft"][:8], ROWS["sft"][0]])


def test_another_start_is_refused_and_one_that_has_moved_is_not(tiny_model, tmp_path):
    def train(start, steps):
        overrides = [f"checkpoint.load_from={start}", f"max_steps={steps}", "data.eval=null"]
        return syncline.train(
            offline_config(tiny_model(num_hidden_layers=1), tmp_path / "run", "sft", *overrides)
        )

    train(start := tiny_model(num_hidden_layers=1, initializer_range=0.1), 1)
    with pytest.raises(syncline.InputError, match="(?s)another run.*checkpoint.load_from was"):
        train(tiny_model(num_hidden_layers=1), 2)
    assert train(shutil.copytree(start, tmp_path / "moved"), 2)["step"] == 2


def test_another_reward_model_is_refused_and_one_that_has_moved_is_not(quick_config, tiny_model, tmp_path):
    judge = shutil.copytree(tiny_model(num_hidden_layers=1), tmp_path / "judge")
    transformers.AutoModelForSequenceClassification.from_pretrained(judge, num_labels=1).save_pretrained(
        judge
    )
    syncline.train(quick_config("run", f"rewards=[{judge}]", "max_steps=1"))
    moved = shutil.copytree(judge, tmp_path / "moved")
    nudge_a_weight(judge)
    for other in (judge, shutil.copytree(judge, tmp_path / "renamed")):
        with pytest.raises(
            syncline.InputError, match=f'the reward model "{other.name}": its weights have changed'
        ):
            syncline.train(quick_config("run", f"rewards=[{other}]", "max_steps=2"))
    assert syncline.train(quick_config("run", f"rewards=[{moved}]", "max_steps=1")) == {}


def test_a_bad_row_that_stopped_the_run_can_be_mended(quick_config):
    def share(completion_ids, parts, **_):
        return [sum(ids) % 7 / parts[0] for ids in completion_ids]

    def train(name, parts):
        config = quick_config(name, "batch_size=1", "max_steps=4", "data.shuffle=false")
        syncline.train(config, rewards=[share], dataset=[{"prompt": "Go", "parts": each} for each in parts])
        return config

    with pytest.raises(syncline.InputError, match="index 2.*ZeroDivisionError"):
        train("run", [1, 2, 0, 0])
    with pytest.raises(syncline.InputError, match="have changed: dataset, index 0"):
        train("run", [5, 2, 3, 4])
    with pytest.raises(syncline.InputError, match="had 4 rows and now has 2. Mend a bad row in its place"):
        train("run", [1, 2])
    runs.assert_same_run(train("run", [1, 2, 3, 4]), train("whole", [1, 2, 3, 4]))


def test_a_saved_lookahead_is_scored_by_the_reward_as_it_is_now(quick_config, tmp_path, caplog):
    def train(steps, score):
        reward = tmp_path / "reward.py"
        reward.write_text(f"def score(completions, **_):\n    return [{score}] * len(completions)\n")
        config = quick_config(
            "run", "driver.mode=one_step_off", f"max_steps={steps}", f"rewards=['{reward}:score']"
        )
        syncline.train(config)
        return config

    assert (runs.checkpoint(train(1, 1), 1) / "lookahead.jsonl").exists()
    lines = tiny.read_log(train(2, 22), "samples")
    assert {(line["step"], line["versions"][0], line["reward"]) for line in lines} == {(1, 0, 1), (2, 0, 22)}
    assert all(line["scores"] == {"score": line["reward"]} for line in lines)
    assert "the code or the arguments of rewards have changed" in caplog.text


def test_a_template_keeps_the_date_on_which_the_run_began(quick_config, monkeypatch, tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny.CHAT_TEMPLATE)

    class LastYear(datetime):
        @classmethod
        def now(cls):
            return datetime(2001, 2, 3) + timedelta(hours=4)

    def train(steps):
        config = quick_config("run", f"model.chat_template={tmp_path}/dated.jinja", f"max_steps={steps}")
        syncline.train(config)
        return config

    with monkeypatch.context() as patch:
        patch.setattr(provenance, "datetime", LastYear)
        train(1)
    config = train(2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.model.path)
    prompts = {
        (line["step"], tokenizer.decode(line["prompt_ids"])[:11]) for line in tiny.read_log(config, "samples")
    }
    assert prompts == {(1, "03 Feb 2001"), (2, "03 Feb 2001")}


def test_a_resume_uses_the_hub_commits_that_the_run_began_with(hub, tiny_model, tmp_path):
    def publish(model, answer):
        files = {path.name: path.read_bytes() for path in model.iterdir()}
        row = json.dumps({"prompt": "Say", "completion": answer}).encode()
        return hub.commit_model(files), hub.commit({"train.jsonl": row})

    def train(name, steps, *overrides):
        on_the_hub = ["data.train=owner/set", "data.eval=null", f"max_steps={steps}", "batch_size=1"]
        config = offline_config("owner/model", tmp_path / name, "sft", *on_the_hub, *overrides)
        syncline.train(config)
        return config

    first = shutil.copytree(tiny_model(num_hidden_layers=1), tmp_path / "first")
    shard(first)
    commits = publish(first, " yes")
    train("run", 1)
    publish(tiny_model(num_hidden_layers=1, initializer_range=0.1), " no")
    resumed = train("run", 2)
    assert all(commit in Path(resumed.output_dir, "config.yaml").read_text() for commit in commits)
    runs.assert_same_run(
        resumed, train("pinned", 2, f"model.revision={commits[0]}", f"data.revision={commits[1]}")
    )


@pytest.mark.parametrize("agent", [None, edit_json])
def test_a_checkpoint_from_before_agents_had_none(agent):
    was = Identity(models={}, reward_models={}, code={"rewards": []})
    now = was.model_copy(
        update={"code": was.code | {"episodes.agent": [code_digest(agent, runs_here=False)]}}
    )
    add_content_changes(changes := Changes(), was, now)
    assert list(changes.steering) == ["episodes.agent"] * bool(agent)
