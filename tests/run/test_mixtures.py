"""Runs on several sources, and with several held-out sets."""

import json
import os
import shutil
from pathlib import Path
from statistics import fmean

import pytest

import syncline
from syncline.config.load import load_config
from syncline.run.provenance import recall
from syncline.run.sources import read_sources
from tests import tiny
from tests.command import syncline as command
from tests.data.test_mixtures import worst_error
from tests.recipes import lessons, runs

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")
RIGHT = f"{Path(__file__).parents[1] / 'recipes/right_reward.py'}:right"
LETTERS = f"{tiny.REWARDS}:letters"
FILES = {
    "math": [{"prompt": f"Sum {row}" * (30 if row == 2 else 1), "answer": "mixed"} for row in range(7)],
    "code": [{"task": f"Code {row}"} for row in range(3)],
    "easy": [{"prompt": f"Easy {row}", "answer": "easy"} for row in range(3)],
    "hard": [{"prompt": "Hard", "answer": "hard"}, {"prompt": "Hard" * 30, "answer": "hard"}],
}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def configure(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    paths = {name: write(folder / f"{name}.jsonl", rows) for name, rows in FILES.items()}
    code = {
        "path": paths["code"],
        "columns": {"prompt": "task"},
        "rewards": [LETTERS],
        "system_prompt": "Code.",
    }
    base = {
        "model": str(tiny_model(num_hidden_layers=1)),
        "device": "cpu",
        "max_steps": 6,
        "batch_size": 3,
        "data": {
            "train": [{"path": paths["math"], "weight": 3}, code],
            "eval": [paths["easy"], paths["hard"], code],
            "chat": False,
            "max_length": 40,
        },
        "rewards": [RIGHT],
        "algorithm": {"num_generations": 4},
        "optimizer": {"name": "sgd", "learning_rate": 0.1},
        "rollout": {"max_completion_length": 2},
        "checkpoint": {"every": 2, "keep": 9, "keep_best": "eval/sources/code/reward"},
        "log": {"samples_per_step": "all"},
    }
    return lambda name, *overrides: load_config({**base, "output_dir": str(folder / name)}, overrides)


@pytest.fixture(scope="module")
def unbroken(configure):
    syncline.train(config := configure("unbroken"))
    return config


def drawn(config):
    groups = {line["group"]: (line["source"], line["row"]) for line in tiny.read_log(config, "samples")}
    return [groups[draw] for draw in sorted(groups)]


def stopped_at(step, unbroken, config):
    later = [f"step-{each:06}" for each in range(step + 1, 7)]
    shutil.copytree(unbroken.output_dir, config.output_dir, ignore=shutil.ignore_patterns("final", *later))
    return config


def test_sources_hold_their_shares_and_have_their_own_columns_rewards_and_metrics(unbroken):
    assert worst_error([name for name, _ in drawn(unbroken)], {"math": 3, "code": 1}) == 0.75
    samples, steps = tiny.read_log(unbroken, "samples"), tiny.step_metrics(unbroken)
    for line in samples:
        reward, prompt = {"math": ("right", "Sum"), "code": ("letters", "Code.\n\nCode")}[line["source"]]
        assert line["scores"] == {reward: line["reward"]} and line["prompt"] == f"{prompt} {line['row']}"
    for step in steps:
        for name in ("math", "code"):
            own = [
                each["reward"] for each in samples if (each["step"], each["source"]) == (step["step"], name)
            ]
            assert step[f"sources/{name}/rows"] == len(own) / 4
            assert step.get(f"sources/{name}/reward") == (fmean(own) if own else None)
    assert steps[-1]["sources/math/skipped_rows"] == steps[-1]["skipped_rows"] >= 2
    assert steps[-1]["sources/code/epoch"] == 4 / 3
    assert Path(unbroken.output_dir, "example.txt").read_text().count("Row: ") == 2


def test_a_flow_is_told_each_sample_s_source(configure):
    seen = set()

    def flow(groups, context):
        seen.update((sample.source, *sample.scores) for group in groups for sample in group)
        context.step(groups[0], lambda logprobs, sample: -logprobs)

    syncline.train(configure("told", "algorithm.name=flow", "max_steps=2"), flow=flow)
    assert seen == {("math", "right"), ("code", "letters")}


def test_held_out_sets_report_apart_and_together(unbroken):
    line = runs.evaluations(unbroken)[-1]
    assert [line[f"eval/sources/{name}/pass@1"] for name in ("easy", "hard")] == [1, 0]
    assert line["eval/pass@1"] == 3 / 4 and "eval/sources/code/pass@1" not in line
    assert line["eval/sources/hard/skipped_rows"] == line["eval/skipped_rows"] == 1
    assert line["eval/reward"] == pytest.approx((3 + 3 * line["eval/sources/code/rewards/letters/mean"]) / 7)


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        pytest.param(["driver.mode=one_step_off"], marks=pytest.mark.exhaustive),
        pytest.param(
            [
                "driver.dynamic_sampling=true",
                "data.pass_rate={min: 0.3}",
                "data.train.1.rewards.0.accuracy=true",
            ],
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_run_that_is_stopped_and_resumed_is_the_unbroken_one(configure, monkeypatch, overrides):
    whole, broken = (configure(f"{name}{len(overrides)}", *overrides) for name in ("whole", "broken"))
    syncline.train(whole)
    monkeypatch.setenv("RIGHT_TRAP", json.dumps({"steps_done": 2, "signal": "SIGTERM", "pid": os.getpid()}))
    with pytest.raises(SystemExit):
        syncline.train(broken)
    assert 2 <= runs.saved_steps(broken)[-1] < 6
    monkeypatch.delenv("RIGHT_TRAP")
    syncline.train(broken)
    runs.assert_same_run(broken, whole)


@pytest.mark.exhaustive
@pytest.mark.parametrize("override", ["trainer.dp=2", "driver.mode=async", "batch_size=5"])
def test_a_resume_on_another_layout_or_driver_draws_the_same_rows(configure, unbroken, override):
    syncline.train(config := stopped_at(2, unbroken, configure(override, override)))
    expected = dict(enumerate(drawn(unbroken)))
    found = {line["group"]: (line["source"], line["row"]) for line in tiny.read_log(config, "samples")}
    assert len(shared := found.keys() & expected) > 12 and all(found[at] == expected[at] for at in shared)


def test_a_resume_refuses_other_rows_and_takes_other_weights(configure, unbroken, tmp_path, caplog):
    stopped_at(4, unbroken, configure("changed"))
    edited = write(tmp_path / "code.jsonl", [*FILES["code"][:2], {"task": "Other"}])
    fewer = write(tmp_path / "math.jsonl", FILES["math"][1:])
    for override, message in {
        f"data.train.1.path={edited}": "the rows of data.train have changed: code.jsonl, line 3",
        f"data.train.0.path={fewer}": "data.train.0 had 7 rows and now has 6",
        "data.train.1.system_prompt=Other": "data.system_prompt of each source was",
        "data.chat=null data.max_length=99": "data.chat=false beside a system prompt was",
    }.items():
        with pytest.raises(syncline.InputError, match=message):
            syncline.train(configure("changed", *override.split()))
    syncline.train(config := configure("changed", "data.train.1.weight=6"))
    assert "Resuming with a change: the weight of each source was [3.0, 1]" in caplog.text
    assert drawn(config)[:12] == drawn(unbroken)[:12]
    assert worst_error([name for name, _ in drawn(config)[12:]], {"math": 1, "code": 2}) < 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["rewards=[]"], "No reward scores data.train.0"),
        ([f"data.train.1.rewards=[{RIGHT}]"], 'needs the column "answer", which data.train.1 lacks'),
        (
            ["data.train.0.rewards=math", "data.eval=null", "checkpoint={}"],
            "rewards has no effect, as each source",
        ),
        (["data.eval=null"], "checkpoint.keep_best has no effect without data.eval"),
        (["data.eval=null", "checkpoint={}", "eval.every=2"], "eval.every has no effect without data.eval"),
        (["algorithm={name: sft}", "rollout={}", "log={}", "rewards=[]"], "data.train.1.rewards.* no effect"),
    ],
)
def test_refusals(configure, overrides, message):
    with pytest.raises(syncline.InputError, match=message):
        syncline.train(configure("refused", *overrides))


def test_rewards_and_flows_see_each_row_as_its_source_has_it(configure):
    def answered(completions, answer=None, **_):
        return [float(answer is not None)] * len(completions)

    def flow(groups, context):
        seen.update((each.source, each.reward) for group in groups for each in group)
        context.step(groups[0], lambda logprobs, sample: -logprobs)

    seen, keys = set(), ["data.eval=null", "checkpoint={}", "max_steps=1", "data.train.1.rewards=null"]
    syncline.train(
        configure("seen", *keys, "algorithm.name=flow", "rewards=[]"), rewards=[answered], flow=flow
    )
    assert seen == {("math", 1), ("code", 0)}


def test_sample_writes_each_row_of_each_source_once(configure, tmp_path):
    assert command("sample", configure("sampled"), str(tmp_path / "out"), "--n", "2").status == 0
    rows = [*map(json.loads, (tmp_path / "out/rows.jsonl").read_text().splitlines())]
    assert [row["source_name"] for row in rows] == ["math"] * 7 + ["code"] * 3
    assert [row["prompt"] for row in rows[6:]] == ["Sum 6", "Code 0", "Code 1", "Code 2"]
    assert [row["pass_rate"] is None for row in rows] == [at == 2 for at in range(10)]


@pytest.mark.exhaustive
def test_the_other_commands_take_lists(configure):
    config = configure("commands")
    assert command("check", config).status == 0
    assert command("plan", config).out.count("Row: ") == 2
    scored = json.loads(
        command("score", config, "--completion", "a", "--rows", "1", "--json").out.splitlines()[-1]
    )
    assert [(each["source"], *each["scores"]) for each in scored["samples"]] == [
        ("math", "right"),
        ("code", "letters"),
    ]
    assert json.loads(command("eval", config, "--json").out.splitlines()[-1])["eval/sources/easy/pass@1"] == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "overrides",
    [
        ["algorithm.name=ppo"],
        ["algorithm.name=rloo", "lora={}"],
        ["algorithm={name: online_dpo, num_generations: 2}"],
        ["algorithm.multi_objective_aggregation=normalize_then_sum"],
    ],
)
def test_other_algorithms_draw_the_same_rows(configure, unbroken, overrides, tmp_path):
    syncline.train(config := configure("other", f"output_dir={tmp_path}/run", "max_steps=2", *overrides))
    assert drawn(config) == drawn(unbroken)[:6] and "sources/math/reward" in tiny.step_metrics(config)[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("on_policy", [True, False])
def test_each_set_has_the_divergence_that_it_has_alone(on_policy, tiny_model, tmp_path):
    def evaluated(name, eval_dataset):
        keys = [f"algorithm={{name: distill, on_policy: {on_policy}}}", f"roles.teacher.model={teacher}"]
        keys += [
            "data={}",
            "max_steps=1",
            *["rollout.max_completion_length=3", "eval.temperature=1"] * on_policy,
        ]
        config = lessons.offline_config(tiny_model(num_hidden_layers=1), tmp_path / name, "sft", *keys)
        syncline.train(config, dataset={"a": rows[:5], "b": rows[5:]}, eval_dataset=eval_dataset)
        return runs.evaluations(config)[-1]

    rows, teacher = lessons.ROWS["sft"], tiny_model("qwen3", num_hidden_layers=2, hidden_size=36)
    both, alone = evaluated("both", {"a": rows[:5], "b": rows[5:]}), evaluated("alone", rows[5:])
    assert both["eval/sources/b/divergence"] == pytest.approx(alone["eval/divergence"], rel=1e-5)
    assert both["eval/divergence"] != both["eval/sources/b/divergence"]


@pytest.mark.exhaustive
def test_a_loss_of_your_own_is_given_for_each_set(tiny_model, tmp_path):
    config = lessons.offline_config(
        tiny_model(num_hidden_layers=1), tmp_path / "run", "sft", "data={}", "max_steps=1"
    )
    sets = {
        name: [row | {"size": size} for row in lessons.ROWS["sft"]] for name, size in [("a", 2), ("b", 5)]
    }
    metrics = syncline.train(
        config,
        dataset=sets,
        eval_dataset=sets,
        loss=lambda logprobs, sample: 0 * logprobs + sample.columns["size"],
    )
    assert [metrics[f"eval/{of}loss"] for of in ("sources/a/", "sources/b/", "")] == [2, 5, 3.5]


@pytest.mark.parametrize(
    "algorithm",
    ["dpo", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in ("sft", "kto", "reward_model"))],
)
def test_offline_sets_from_python_have_the_figures_that_each_has_alone(algorithm, tiny_model, tmp_path):
    def train(name, steps, dataset, eval_dataset, *overrides):
        fixed = ["data={shuffle: false}", f"max_steps={steps}", "eval.every=1", *overrides]
        config = lessons.offline_config(tiny_model(num_hidden_layers=1), tmp_path / name, algorithm, *fixed)
        syncline.train(config, dataset=dataset, eval_dataset=eval_dataset)
        return tiny.step_metrics(config), runs.evaluations(config)

    rows = lessons.ROWS[algorithm]
    more = ["algorithm.loss_type=apo_zero_unpaired"] * (algorithm == "kto")  # KTO's KL is the whole batch's
    sources = {"a": {"dataset": rows[:5], "weight": 2}, "b": rows[5:]}
    best = "checkpoint.keep_best=eval/sources/b/loss"
    steps, evaluations = train("mixed", 2, sources, {"a": rows[:5], "b": rows[5:]}, best, *more)
    # The same rows in the same order.
    plain, alone = train("plain", 2, [rows[at] for at in (0, 5, 1, 2, 6, 3)], rows[5:], *more)
    assert [line["loss"] for line in steps] == [line["loss"] for line in plain]
    assert [(line["sources/a/rows"], line["sources/b/rows"]) for line in steps] == [(2, 1)] * 2
    for line, expected in zip(evaluations, alone, strict=True):
        own = {name.replace("sources/b/", ""): value for name, value in line.items() if "sources/b/" in name}
        assert own | {"step": line["step"]} == pytest.approx(expected, abs=1e-4, rel=1e-5)
    sizes = [steps[1].get(f"sources/{name}/scored_tokens", steps[1][f"sources/{name}/rows"]) for name in "ab"]
    losses = [steps[1][f"sources/{name}/loss"] for name in "ab"]
    assert losses[0] != losses[1] and fmean(losses, sizes) == pytest.approx(steps[1]["loss"], rel=1e-5)


def test_each_source_on_the_hub_is_pinned_and_held_out_slices_are_left_out(hub):
    def files(text):
        return {"train.jsonl": b"".join(b'{"prompt": "%s%d"}\n' % (text, row) for row in range(4))}

    def read(pins):
        provenance = recall(config, {}, pins)
        sources = read_sources(provenance.pinned_config(), "train", None, state={})
        provenance.note_rows(*sources)
        return [[row["prompt"] for row in rows] for rows in sources], {"pins": provenance.pins}

    hub.commit(files(b"a"), "v1")
    hub.commit(files(b"b"))
    train = ["owner/set", {"path": "owner/set", "name": "old", "revision": "v1"}]
    held_out = ["owner/set@train[:1]", {"path": "owner/set@train[2:3]", "name": "third"}]
    config = load_config({"model": "any", "data": {"train": train, "eval": held_out}})
    first, pins = read({})
    hub.commit(files(b"c"), "v1")
    assert first == read(pins)[0] == [["b1", "b3"], ["a1", "a3"]] and read({})[0] == [["c1", "c3"]] * 2


@pytest.mark.exhaustive
def test_a_reward_model_scores_only_its_source_and_an_agent_s_reward_every_source(
    configure, tiny_model, tmp_path
):
    def agent(base_url, api_key, prompt, **_):
        return 0.5

    syncline.train(
        lessons.offline_config(tiny_model(num_hidden_layers=1), tmp_path / "judge", "reward_model")
    )
    keys = ["data.eval=null", "checkpoint={}", "max_steps=1", "data.train.1.system_prompt=null"]
    syncline.train(config := configure("judged", *keys, f"data.train.1.rewards=[{tmp_path}/judge/final]"))
    scored = {(line["source"], *line["scores"]) for line in tiny.read_log(config, "samples")}
    assert scored == {("math", "right"), ("code", "final")}
    with pytest.raises(syncline.InputError, match="data.train.1.system_prompt has no effect with an agent"):
        syncline.train(configure("refused"), agent=agent)
    with pytest.raises(syncline.RunError, match="no optimizer step"):  # it never calls the model
        syncline.train(configure("agent", *keys, "rewards=[]", "data.train.1.rewards=[]"), agent=agent)


def test_a_row_that_stopped_the_run_can_be_mended(configure, monkeypatch, tmp_path):
    rows = [{"prompt": f"More {row}", "answer": "mixed"} for row in range(3)]
    keys = ["data.eval=null", "checkpoint={}", "data.shuffle=false", "max_steps=3", "batch_size=4"]
    config = configure("mended", *keys, f"data.train.1={write(tmp_path / 'more.jsonl', rows)}")
    monkeypatch.setenv("RIGHT_TRAP", json.dumps({"prompt": "More 1"}))
    with pytest.raises(syncline.InputError, match="more.jsonl, line 2"):
        syncline.train(config)
    write(tmp_path / "more.jsonl", [rows[2], rows[1], rows[2]])
    with pytest.raises(syncline.InputError, match="have changed: more.jsonl, line 1"):
        syncline.train(config)
    write(tmp_path / "more.jsonl", [rows[0], rows[2], rows[2]])
    syncline.train(config)
    assert [row for name, row in drawn(config) if name == "more"] == [0, 1, 2]
