import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from syncline.config.checkpoint import CheckpointConfig
from syncline.config.load import load_config, load_rules
from syncline.config.schema import Config
from syncline.errors import InputError
from tests.configs import dump_config


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def load(text, *overrides):
    Path("project/run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_config("project/run.yaml", overrides)


def refusal(text, *overrides):
    with pytest.raises(InputError) as caught:
        load(text, *overrides)
    return str(caught.value).replace("project/", "")


def test_paths_in_a_file_are_relative_to_it_except_output_dir(here):
    (here / "project/base").mkdir()
    config = load("""
        model: {path: base, chat_template: chat.jinja}
        output_dir: runs/a
        data: {train: shards/*.jsonl, eval: ../test.csv}
        rewards: [exact_match, "rewards.py:brevity", "package.module:score"]
    """)
    assert config.model.path == f"{here}/project/base"
    assert config.model.chat_template == f"{here}/project/chat.jinja"
    assert config.output_dir == f"{here}/runs/a"
    assert (config.data.train, config.data.eval) == (f"{here}/project/shards/*.jsonl", f"{here}/test.csv")
    names = ["exact_match", f"{here}/project/rewards.py:brevity", "package.module:score"]
    assert [reward.name for reward in config.rewards] == names


def test_paths_in_overrides_are_relative_to_the_current_folder(here):
    config = load(
        "model: ./base\ndata: {train: a.jsonl}\nrewards: a.py:f",
        *("model.revision=v2", "data.eval=b.jsonl", "rewards.0.weight=2", "rewards.1=b.py:g"),
    )
    assert (config.model.path, config.model.revision) == (f"{here}/project/base", "v2")
    assert (config.data.train, config.data.eval) == (f"{here}/project/a.jsonl", f"{here}/b.jsonl")
    rewards = [(f"{here}/project/a.py:f", 2), (f"{here}/b.py:g", 1)]
    assert [(reward.name, reward.weight) for reward in config.rewards] == rewards


def test_a_dict_or_a_config_loads_and_is_left_unchanged(here):
    source = {"model": "a/b", "data": {"train": Path("a.jsonl")}}
    config = load_config(source, ["data.shuffle=false"])
    assert (config.data.train, config.data.shuffle) == (f"{here}/a.jsonl", False)
    assert source == {"model": "a/b", "data": {"train": Path("a.jsonl")}}
    assert load_config(config) == config
    assert load_config(config, ["sync.validate=false"]).sync.validate_ is False


@pytest.mark.parametrize("data", ["openai/gsm8k", "openai/gsm8k:main@test[:20]", "owner/set-v0.1"])
def test_hub_ids_and_inline_templates_are_not_paths(data):
    config = load("model: {path: Qwen/Qwen2.5-0.5B, chat_template: '{{ x }}'}", f"data.train={data}")
    assert (config.model.path, config.model.chat_template) == ("Qwen/Qwen2.5-0.5B", "{{ x }}")
    assert config.data.train == data


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("optimizer.learning_rate=2e-5", {"optimizer": {"learning_rate": 0.00002}}),
        ("optimizer.betas.1=0.95", {"optimizer": {"betas": [0.9, 0.95]}}),
        ("trainer.sharding={stage: 3}", {"trainer": {"sharding": {"stage": 3}}}),
        ("data.columns.prompt=question", {"data": {"columns": {"prompt": "question"}}}),
        ("model.revision=1.10", {"model": {"path": "a/b", "revision": "1.10"}}),
        ("seed=010", {"seed": 10}),
        ("eval=", {}),
        ("rewards=", {}),
        ("rollout.stop='a=b'", {"rollout": {"stop": ["a=b"]}}),
        (
            "rewards.0={name: f, args: {a: 1e3, b: 007, c: 1:30, d: 2024-01-02, on: 1}}",
            {
                "rewards": [
                    {"name": "f", "args": {"a": 1000, "b": "007", "c": "1:30", "d": "2024-01-02", "on": 1}}
                ]
            },
        ),
    ],
)
def test_override_equals_the_value_written_out(override, expected):
    assert load("model: a/b", override) == Config.model_validate({"model": "a/b", **expected})


def test_an_empty_section_is_its_defaults():
    assert load("model: a/b\neval:\ntrainer:\n  sharding:\n") == Config(model="a/b")


def test_an_override_changes_one_use_of_an_anchor():
    config = load(
        "model: a/b\ntrainer: &layout {tp: 2, pp: 2}\nrollout: {<<: *layout, pp: 1}", "trainer.tp=4"
    )
    assert (config.trainer.tp, config.rollout.tp, config.rollout.pp) == (4, 2, 1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_encodings_and_line_ends(encoding):
    config = load("model: a/b\r\nrollout:\r\n  stop: café\r\n".encode(encoding))
    assert config.rollout.stop == ("café",)


def test_a_no_break_space_is_named_though_the_fault_shows_lines_later():
    with pytest.raises(InputError, match=r"no-break space \(U\+00A0\) after model:"):
        load("model:\xa0a/b\n# A comment\ndata:\n  shuffle: false")


def test_a_config_that_is_not_unicode_is_refused():
    with pytest.raises(InputError, match="run.yaml, line 2: not valid UTF-8 text. Save the file as UTF-8"):
        load("model: a/b\n# café".encode("cp1252"))


def test_no_in_a_reward_s_args_is_text_and_for_a_switch_is_false():
    words = ["no", "NO", "Yes", "on", "off", "12:30", "1:30.5", "010", "2024-01-02", "2024-01-02 03:04:05"]
    config = load(
        f"model: a/b\nrewards: [{{name: 'a:b', args: {{words: [{', '.join(words)}], no: False, on: true}}}}]\n"
        "data: {shuffle: no, chat: Yes}\ntrainer: {activation_checkpointing: off}\nrollout: {stop: [no]}"
    )
    assert config.rewards[0].args == {"words": words, "no": False, "on": True}
    assert (config.data.shuffle, config.data.chat) == (False, True)
    assert (config.trainer.activation_checkpointing, config.rollout.stop) == (False, ("no",))
    assert load_config(config, ["rewards.0.args.answer=no"]).rewards[0].args["answer"] == "no"
    assert load(dump_config(config)) == config


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("max_step: 3", 'line 2: unknown key "max_step". Did you mean max_steps?'),
        (
            "trainer:\n  learning_rate: 1",
            'line 3: unknown key "trainer.learning_rate". Did you mean optimizer.l',
        ),
        ("num_train_epochs: 1", "Did you mean epochs?"),
        ("data: {max_response_length: 9}", "Did you mean rollout.max_completion_length?"),
        ("sync: {validat: false}", "Did you mean sync.validate?"),
        (
            "rewards:\n- name: f\n  wieght: 1",
            'line 4: unknown key "rewards.0.wieght". Did you mean rewards.0.weight',
        ),
        ("optimizer.name: sgd", "nest each name"),
        ("trainer: {micro_batch_tokens: big}", 'tokens="big" must be a whole number (at least 1) or "auto".'),
        ("trainer: {micro_batch_tokens: true}", 'tokens=true must be a whole number (at least 1) or "auto".'),
        ("rollout: {top_p: 2}", "rollout.top_p=2 must be a number (above 0 and at most 1)."),
        ("optimizer: {schedule: cosin}", 'Did you mean "cosine"?'),
        ("rollout: {stop: [false]}", "put text in quotes"),
        ("optimizer: {betas: [0.9, 2]}", "optimizer.betas.1=2 must be"),
        ("rewards: [{weight: 1}]", "line 2: rewards.0.name is missing"),
        ("seed: 1\nseed: 2", "line 3: seed is given twice, first on line 2."),
        ("data:\n\ttrain: a.csv", "line 3: not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "seed=[] must be"),
        ("seed: \x00", "line 2: YAML does not allow the character U+0000"),
        ("seed: &loop [*loop]", "32 levels"),
        ("seed: " + "[" * 2000, "32 levels"),
        (
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)),
            "20,000 values",
        ),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_is_one_line_with_its_place(text, expected):
    message = refusal(f"model: a/b\n{text}")
    assert message.startswith("run.yaml") and expected in message and "\n" not in message


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("seed", "key.path=value"),
        ("seed=x", 'seed="x" must be a whole number'),
        ("seed.x=1", "seed has no keys inside it"),
        ("optimiser.name=sgd", "Did you mean optimizer?"),
        ("--seed=1", "Did you mean seed?"),
        ("rewards.2.weight=1", 'rewards is a list of 1, so it has no "2"'),
        ("rollout.stop=###", "# starts a comment"),
        ("rollout.stop=[a", "not valid YAML"),
    ],
)
def test_a_bad_override_is_named(override, expected):
    message = refusal("model: a/b\nrewards: [f]", override)
    assert message.startswith(f"override {override}: ") and expected in message


def test_a_rule_across_keys_names_both_places():
    assert refusal("model: a/b\nmax_steps: 3", "epochs=1").startswith(
        "run.yaml, line 2 and override epochs=1: "
    )


def test_a_new_section_needs_nothing_but_its_schema(monkeypatch, here):
    class Extended(Config):
        checkpoint: CheckpointConfig = CheckpointConfig()

    for module in ("load", "faults", "overrides", "suggest"):
        monkeypatch.setattr(f"syncline.config.{module}.Config", Extended)
    text = "model: a/b\ncheckpoint:\n  load_from: old\n  remap:\n  - {rename: a, to: b}\n"
    assert load(text).checkpoint.load_from == f"{here}/project/old"
    assert refusal(text + "  - {rename: a}\n  - {x: 1}\nsave_steps: 1").splitlines() == [
        "run.yaml, line 6: checkpoint.remap.1.to is missing. Set it to text (not empty).",
        'run.yaml, line 7: checkpoint.remap.2={"x": 1}: a rule has one of the keys rename, split, merge, '
        "transpose, cast, drop, keep.",
        'run.yaml, line 8: unknown key "save_steps". Did you mean checkpoint.every?',
    ]


def test_every_fault_is_listed_at_once():
    lines = refusal("sed: 1\nbatch_size: 0\nbatch_size: -1", "oops", "device=gpu").splitlines()
    places = [
        "override device=gpu",
        "override oops",
        "run.yaml",
        "run.yaml, line 1",
        *["run.yaml, line 3"] * 2,
    ]
    assert sorted(line.partition(": ")[0] for line in lines) == places


def test_a_missing_file_or_one_that_is_no_mapping():
    with pytest.raises(InputError, match="nope.yaml: can't be read"):
        load_config("nope.yaml")
    assert "key: value" in refusal("- a\n- b")
    Path("project/config.yaml").touch()
    with pytest.raises(InputError, match="project is a folder. Did you mean project/config.yaml"):
        load_config("project")


def test_a_config_may_be_json():
    assert load(json.dumps({"model": "a/b", "rollout": {"stop": "\U0001f600"}})).rollout.stop == (
        "\U0001f600",
    )


def test_limits_on_size():
    assert "over 1 MiB" in refusal("#" * (2**20 + 1))
    assert "line 1: a config may have" in refusal("seed: [" + "1," * 500_000)  # before the missing ] is met
    assert refusal("".join(f"k{n}: 1\n" for n in range(99))).splitlines()[30:] == ["... and more."]


def test_a_file_of_remap_rules_is_read_as_a_config_is():
    def rules(text, encoding="utf-8"):
        Path("rules.yaml").write_text(text, encoding=encoding)
        return [rule.model_dump() for rule in load_rules("rules.yaml")]

    assert rules("# café\r\n- {rename: 0, to: 1.10}", "utf-16") == [{"rename": "0", "to": "1.10"}]
    for text, expected in [
        ("- rename: a\n  to: b\n  to: c", "line 3: checkpoint.remap.0.to is given twice"),
        ("- drop: a\n- drop: *", "line 2: not valid YAML"),
        ("- &loop [*loop]", "32 levels"),
        ("drop: a", "not a list of remap rules"),
        ("", "not a list of remap rules"),
    ]:
        with pytest.raises(InputError, match=f"^rules.yaml.*{expected}"):
            rules(text)


def test_a_dump_is_plain_yaml_by_alias():
    dumped = yaml.safe_load(dump_config(load("model: a/b\noptimizer: {learning_rate: 2e-5}")))
    assert dumped["sync"]["validate"] is True and dumped["optimizer"]["learning_rate"] == 0.00002


def test_configs_and_data_import_nothing_heavy():
    code = "import sys, syncline.config.load, syncline.data.stream; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "pyarrow", "datasets"} & set(modules.split())
