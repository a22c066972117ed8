"""Callbacks and early stopping: what they see, where the run ends, and what the same call does afterwards."""

import math
import random
import signal
import sys
from types import SimpleNamespace

import pytest
import transformers

import syncline
from syncline.config.outputs import EarlyStopping
from syncline.run.early_stopping import Watched
from tests import tiny
from tests.recipes.runs import assert_same_bits, assert_same_run, evaluations, files_in, saved_steps

pytestmark = pytest.mark.usefixtures("no_report")
exhaustive = lambda *values: pytest.param(*values, marks=pytest.mark.exhaustive)  # noqa: E731


def stops_at_its_third_step(event):
    event.state["steps"] = event.state.get("steps", 0) + (event.kind == "step")
    if event.state["steps"] == 3:
        event.stop()


def test_callbacks_see_the_log_stop_the_run_and_lose_nothing_by_raising(project, tmp_path, capsys):
    config, seen = project.config(tmp_path, "checkpoint.every=100"), []

    def raises(event):
        if (event.kind, event.step) == ("step", 2):
            raise ZeroDivisionError("mine")

    with pytest.raises(ZeroDivisionError, match="mine"):
        syncline.train(config, callbacks=[seen.append, raises])
    assert saved_steps(config) == [2]

    def counts_on(event):
        event.state["steps"] = event.state.get("steps", 2)

    callbacks = [seen.append, counts_on, stops_at_its_third_step]
    metrics = syncline.train(config, callbacks=callbacks)
    assert [event.metrics for event in seen] == tiny.read_log(config, "metrics")
    order = ["evaluation 0", "step 1", "step 2", "evaluation 2", "step 3", "evaluation 3"]
    assert [f"{event.kind} {event.step}" for event in seen] == order
    assert metrics["step"] == 3 and saved_steps(config) == [2, 3]

    before = files_in(config)
    assert syncline.train(config, callbacks=callbacks) == {} and files_in(config) == before
    assert 'at step 3: the callback "stops_at_its_third_step" stopped it' in capsys.readouterr().out

    states = []
    syncline.train(config, callbacks=lambda event: states.append(dict(event.state)))
    assert states[0] == {"steps": 3}
    assert_same_run(config, project.unbroken)


@pytest.mark.parametrize(
    "driver", ["sync.every=2", exhaustive("driver.mode=one_step_off"), exhaustive("driver.mode=async")]
)
def test_a_stopped_run_is_one_that_was_that_short(project, tmp_path, driver):
    steady = (driver, "optimizer.schedule=constant", "eval.every=null")
    config = project.config(tmp_path / "stopped", *steady)
    syncline.train(config, callbacks=[stops_at_its_third_step])
    assert saved_steps(config)[-1] == 3
    if "async" not in driver:
        assert_same_run(config, project.train(tmp_path / "short", *steady, "max_steps=3"))


@pytest.mark.exhaustive
def test_a_stop_before_the_first_step_exports_the_model_as_it_came(project, tmp_path):
    config = project.config(tmp_path)
    syncline.train(config, callbacks=[syncline.Event.stop])
    stock = transformers.AutoModelForCausalLM.from_pretrained(config.model.path).state_dict()
    found = tiny.final_weights(config)
    assert_same_bits(found, {name: stock[name] for name in found})
    syncline.train(config)
    assert_same_run(config, project.unbroken)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("step", "kind"), [(0, "evaluation"), (3, "step"), (2, "evaluation")])
def test_a_state_that_cannot_be_saved_loses_no_step(project, tmp_path, step, kind):
    def spoils(event):
        event.state["last"] = object() if (event.step, event.kind) == (step, kind) else event.step

    config = project.config(tmp_path, "max_steps=3", "checkpoint.every=100")
    with pytest.raises(syncline.InputError, match=r"state\['last'\] is of type builtins.object"):
        syncline.train(config, callbacks=[spoils])
    assert saved_steps(config) == [step] * bool(step)
    syncline.train(config)
    assert [line["step"] for line in evaluations(config)] == [0, 2, 3]


@pytest.mark.exhaustive
def test_an_exit_at_the_closing_evaluation_loses_no_step(project, tmp_path):
    config = project.config(tmp_path, "max_steps=1", "checkpoint.every=100")
    with pytest.raises(SystemExit):
        syncline.train(
            config, callbacks=[lambda event: "eval/reward" in event.metrics and event.step and sys.exit(3)]
        )
    assert saved_steps(config) == [1]
    assert syncline.train(config) == {} and tiny.final_weights(config)


async def waits(event): ...


@pytest.mark.parametrize(
    ("callback", "fault"),
    [
        (
            transformers.EarlyStoppingCallback(),
            "EarlyStoppingCallback, is a TrainerCallback.*eval.early_stopping",
        ),
        (transformers.PrinterCallback, "PrinterCallback, is a TrainerCallback"),
        (SimpleNamespace, "is a class"),
        (lambda step, metrics: None, "can't be called with one argument"),
        ("hooks.py:watch", "can't be called"),
        (waits, "would never run"),
    ],
)
def test_what_is_no_callback_is_refused_by_name(project, tmp_path, callback, fault):
    with pytest.raises(syncline.InputError, match=rf"callbacks\[1\].*{fault}"):
        syncline.train(project.config(tmp_path), callbacks=[print, callback])


def test_early_stopping_ends_where_that_of_transformers_does():
    noise = random.Random(0)
    for _ in range(200):
        mode, patience = noise.choice(["max", "min"]), noise.randint(1, 3)
        rule = EarlyStopping(metric="eval/x", mode=mode, patience=patience, threshold=noise.choice([0, 1, 2]))
        stock, watched = transformers.EarlyStoppingCallback(patience, rule.threshold), Watched()
        settings = SimpleNamespace(metric_for_best_model="x", greater_is_better=mode == "max")
        state, control = transformers.TrainerState(), transformers.TrainerControl()
        values = []
        while not control.should_training_stop:
            values.append(value := noise.randint(-9, 9))
            stock.on_evaluate(settings, state, control, {"eval_x": value})
            state.best_metric = max(values) if mode == "max" else min(values)
            watched = watched.after(rule, len(values), {"eval/x": value})
            assert bool(watched.verdict(rule)) == control.should_training_stop


def test_a_value_that_is_not_finite_is_no_improvement_and_an_unknown_metric_is_refused():
    rule, watched = EarlyStopping(metric="eval/loss", patience=2), Watched()
    with pytest.raises(syncline.InputError, match="Use one of eval/reward"):
        watched.after(rule, 0, {"eval/reward": 1})
    for step, value in enumerate([2.0, -math.inf, math.nan]):
        watched = Watched.model_validate_json(
            watched.after(rule, step, {"eval/loss": value}).model_dump_json()
        )
    assert watched.verdict(rule) == "eval/loss has not improved in 2 evaluations (its best was 2, at step 0)"


def test_a_mistyped_metric_gets_a_guess_and_each_set_is_named_once():
    given = [
        f"eval/{of}{name}" for of in ("", "sources/a/", "sources/sums/") for name in ("reward", "pass@1")
    ]
    assert EarlyStopping(metric="eval/sums/reward").alternatives(given) == (
        "Did you mean eval/sources/sums/reward? "
        "Use one of eval/pass@1, eval/reward, or one under eval/sources/NAME/ for a or sums."
    )


@pytest.mark.parametrize("driver", ["colocated", exhaustive("one_step_off"), exhaustive("async")])
def test_early_stopping_counts_on_across_a_resume(project, tmp_path, driver, capsys, monkeypatch):
    endings = []
    monkeypatch.setattr("syncline.report.monitor.write_report", lambda _, __, ending: endings.append(ending))
    rule = "eval.early_stopping={metric: eval/reward, patience: 2, threshold: 10}"
    keys = (rule, f"driver.mode={driver}", "optimizer.schedule=constant")
    project.train(tmp_path, *keys, "max_steps=3")  # its closing evaluation mustn't count
    config = project.train(tmp_path, *keys)
    assert [line["step"] for line in evaluations(config)] == [0, 2, 4] and saved_steps(config)[-1] == 4
    assert "Stopping early at step 4: eval/reward has not improved by more than 10" in capsys.readouterr().out
    assert endings[0] is None and endings[1].startswith("The run stopped early at step 4: eval/reward has")
    assert syncline.train(project.config(tmp_path, *keys, "max_steps=9")) == {}
    assert "Raise eval.early_stopping.patience to go on" in capsys.readouterr().out
    longer = project.train(tmp_path, *keys, "max_steps=9", "eval.early_stopping.patience=3")
    assert saved_steps(longer)[-1] == 6


@pytest.mark.exhaustive
@pytest.mark.parametrize("driver", ["driver.mode=colocated", "sync.every=3", "driver.mode=one_step_off"])
def test_signals_change_nothing_in_a_run_that_stops_early(project, tmp_path, driver):
    """Each comes as an epoch ends, so the resume makes the evaluation, and the last resume makes no step."""
    rule = "eval.early_stopping={metric: eval/reward, patience: 2, threshold: 10}"
    keys = (rule, driver, "eval.every=epoch", "checkpoint.every=epoch", "max_steps=9")
    config = project.config(tmp_path / "broken", *keys)

    def signals(event):
        if event.kind == "step" and event.step in (3, 5):
            signal.raise_signal(signal.SIGTERM)

    for _ in range(2):
        with pytest.raises(SystemExit):
            syncline.train(config, callbacks=[signals])
    syncline.train(config)
    assert_same_run(config, project.train(tmp_path / "whole", *keys))
    assert saved_steps(config)[-1] == (6 if "sync" in driver else 5)


@pytest.mark.exhaustive
def test_a_flow_and_a_callback_each_keep_their_state(quick_config):
    def flow(groups, context):
        context.state["steps"] = context.state.get("steps", 10) + 1
        context.log("count", context.state["steps"])
        context.step(groups[0], lambda logprobs, sample: -logprobs)

    for steps in (2, 9):
        config = quick_config("run", "algorithm={name: flow, num_generations: 2}", f"max_steps={steps}")
        metrics = syncline.train(config, flow=flow, callbacks=[stops_at_its_third_step])
    assert (metrics["step"], metrics["flow/count"]) == (3, 13)
