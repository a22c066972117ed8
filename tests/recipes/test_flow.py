"""Flows written with the public API alone, against the built-in algorithms and against themselves."""

import math
import multiprocessing
import os
import runpy
import signal
import subprocess
import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import psutil
import pytest
import torch
import torch.nn.functional as F

import syncline
from syncline.algorithms.own_loss import OwnLoss
from syncline.driver import budget
from syncline.runtime.state import NAME, dump_state, read_state
from syncline.stopping import stop_requests, stop_signal
from tests import stock, tiny
from tests.recipes import plain, runs
from tests.recipes.runs import column

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")
FLOW = "algorithm.name=flow"
EXAMPLE = Path(__file__).parents[2] / "examples/flow.py"


def train(config, flow, **arguments):
    syncline.train(config, flow=flow, **arguments)
    return config


def assert_same_policy(config, expected):
    stock.assert_same_update(
        tiny.final_weights(config), expected, stock.weights(stock.load(config.model.path))
    )


def reinforce(groups, context):
    for group in groups:
        for sample in group:
            sample.advantage = sample.reward - fmean(other.reward for other in group)
    samples = [sample for group in groups for sample in group]
    context.step(samples, lambda logprobs, sample, entropies: -sample.advantage * logprobs - 0.1 * entropies)


def test_a_flow_can_be_grpo_over_episodes(quick_config):
    nagging = Path(__file__).with_name("patchy_reward.py")
    shared = [
        "max_steps=2",
        "rollout.max_completion_length=50",
        f"episodes.environment_factory={nagging}:Nagging",
    ]
    config = train(quick_config("flow", FLOW, *shared), reinforce)
    grpo = train(
        quick_config("grpo", "algorithm.scale_rewards=none", "algorithm.entropy_coef=0.1", *shared), None
    )
    assert_same_policy(config, tiny.final_weights(grpo))
    ours, theirs = (
        [(s["step"], s["advantage"]) for s in tiny.read_log(c, "samples")] for c in (config, grpo)
    )
    assert ours == [pytest.approx(entry) for entry in theirs]
    assert 0 < max(column(config, "sampling/sampling_logp_difference/max")) < 1e-4


def test_a_flow_can_be_online_dpo_and_stops_at_max_steps(quick_config):
    def loss(logprobs, pair):
        chosen, rejected = ((own - s.data["ref"]).sum() for own, s in zip(logprobs, pair, strict=True))
        return -F.logsigmoid(0.1 * (chosen - rejected))

    def flow(groups, context):
        pairs = [tuple(pick(group, key=lambda s: s.reward) for pick in (max, min)) for group in groups]
        sides = [sample for pair in pairs for sample in pair]
        for sample, logprobs in zip(sides, context.forward(sides, "reference"), strict=True):
            sample.data["ref"] = logprobs
        made.extend(context.step(pairs, loss, divisor=len(pairs)) for _ in range(3))

    made = []
    config = train(quick_config("run", FLOW, "roles.reference={}", "trainer.micro_batch_tokens=60"), flow)
    built_in = quick_config("run", "algorithm.name=online_dpo", "algorithm.num_iterations=3")
    model, losses = plain.online_dpo(built_in, tiny.read_log(config, "samples"))
    assert_same_policy(config, stock.weights(model))
    assert column(config, "loss") == pytest.approx(losses, abs=1e-5)
    made.clear()
    train(quick_config("short", FLOW, "roles.reference={}", "max_steps=2"), flow)
    assert made == [True, True, False]


def test_the_examples_memory_and_a_trained_model_survive_a_resume_on_another_layout(quick_config):
    example = runpy.run_path(str(EXAMPLE))["flow"]

    def flow(groups, context):
        samples = [sample for group in groups for sample in group]
        for _ in range(2):
            context.step(samples, lambda values, sample: (values - sample.reward).square(), "judge")
        context.log("guess", torch.cat(context.forward(samples, "judge")).mean())
        example(groups, context)

    judge = "roles.extra.judge={head: values, optimizer: {learning_rate: 0.001, eps: 0.0001}}"
    shared = [FLOW, "roles.reference={}", judge]
    unbroken = train(quick_config("unbroken", *shared), flow)
    train(quick_config("run", *shared, "max_steps=2"), flow)
    resumed = train(quick_config("run", *shared, "trainer.dp=2"), flow)
    assert_same_policy(resumed, tiny.final_weights(unbroken))
    memory = column(resumed, "flow/memory")
    assert memory[0] < memory[1] < memory[2]
    for name in ["flow/memory", "flow/guess", "judge/loss", "loss"]:
        assert column(resumed, name) == pytest.approx(column(unbroken, name), abs=1e-5), name
    assert len(EXAMPLE.read_text().splitlines()) < 60


def test_a_failure_in_the_middle_of_a_batch_saves_no_half_changed_state(quick_config):
    def flow(groups, context):
        context.state["batches"] = context.state.get("batches", 0) + 1
        if context.steps_done == 1:
            context.forward(groups[0], "teacher")
        reinforce(groups, context)

    config = quick_config("run", FLOW)
    with pytest.raises(
        syncline.InputError, match=r'no model "teacher"; found policy. Set roles.extra.teacher'
    ):
        train(config, flow)
    assert runs.saved_steps(config) == []


@pytest.mark.parametrize("layout", ["trainer.dp=1", "trainer.dp=2"])
def test_a_flow_that_catches_the_error_of_its_loss_goes_on_as_if_it_had_not_called_it(quick_config, layout):
    def broken(logprobs, sample):
        return 1e3 * logprobs * (1 / sample.data.get("share", 1))

    def flow(groups, context):
        samples = [replace(sample, data={}) for group in groups for sample in group]
        # The shortest comes last, when other micro-batches have left their gradient.
        min(samples, key=lambda sample: len(sample.prompt_ids + sample.completion_ids)).data["share"] = 0
        with pytest.raises(Exception, match="division by zero"):
            context.step(samples, broken)
        reinforce(groups, context)

    shared = [FLOW, "max_steps=2", "trainer.micro_batch_tokens=64"]
    caught = train(quick_config("caught", *shared, layout), flow)
    calm = train(quick_config("calm", *shared), reinforce)
    assert tiny.sampled_tokens(caught) == tiny.sampled_tokens(calm)
    assert column(caught, "loss") == pytest.approx(column(calm, "loss"), abs=1e-6)
    assert_same_policy(caught, tiny.final_weights(calm))


def test_a_run_that_idle_batches_end_counts_no_batch_twice(quick_config, monkeypatch):
    def flow(groups, context):
        context.state["rows"] = context.state.get("rows", 0) + 1
        context.log("rows", context.state["rows"])
        if not (is_broken and context.steps_done):
            reinforce(groups, context)

    monkeypatch.setattr(budget, "MAX_IDLE_BATCHES", 2)
    config, is_broken = quick_config("run", FLOW, "max_steps=2", "batch_size=1", "checkpoint.every=9"), True
    with pytest.raises(syncline.RunError, match="did not step the policy"):
        train(config, flow)
    is_broken = False
    train(config, flow)
    assert column(config, "flow/rows")[-1] == tiny.read_log(config, "samples")[-1]["group"] + 1


def test_an_advantage_for_each_token_is_logged_as_its_mean(quick_config):
    def flow(groups, context):
        for sample in groups[0]:
            sample.advantage = torch.arange(len(sample.logprobs))
        context.step(groups[0], lambda logprobs, sample: -sample.advantage * logprobs)

    samples = tiny.read_log(train(quick_config("run", FLOW, "max_steps=1", "batch_size=1"), flow), "samples")
    assert [s["advantage"] for s in samples] == [(len(s["completion_ids"]) - 1) / 2 for s in samples]


def terminate_children():
    """The exit codes of a fork and of a program that get SIGTERM as soon as they exist."""
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=(10,))
    fork.start()
    fork.terminate()
    program = subprocess.Popen(["sleep", "10"])
    program.terminate()
    fork.join()
    return [fork.exitcode, program.wait()]


def test_a_flows_children_can_be_terminated_and_that_is_no_stop(capfd):
    with stop_requests():
        assert terminate_children() == [-signal.SIGTERM] * 2
        assert stop_signal() is None and "Stopping" not in capfd.readouterr().err
        signal.raise_signal(signal.SIGTERM)
        assert stop_signal() == signal.SIGTERM


def test_the_children_of_a_loss_can_be_terminated_though_its_rank_cannot():
    def loss(outputs, item):
        os.kill(os.getpid(), signal.SIGTERM)
        return outputs * torch.tensor(terminate_children())

    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        assert OwnLoss.of(loss)._call(torch.ones(2, requires_grad=True), None).tolist() == [-15, -15]
    finally:
        assert signal.signal(signal.SIGTERM, before) == signal.SIG_IGN


def test_a_flows_processes_last_between_calls_and_end_even_if_it_raises(quick_config):
    def flow(groups, context):
        assert all(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE for pid in pids)
        pids.append(os.posix_spawnp("sleep", ["sleep", "100"], os.environ))
        return 1 / 0 if context.steps_done else reinforce(groups, context)

    pids = []
    with pytest.raises(ZeroDivisionError):
        train(quick_config("run", FLOW, "batch_size=1"), flow)
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def changing(**fields):
    return lambda groups, context: context.forward([replace(groups[0][0], **fields)])


def test_state_comes_back_with_its_types_and_bits(tmp_path):
    tensors = [
        torch.randn(2, 3),
        torch.randn(2).bfloat16(),
        torch.tensor(7),
        torch.zeros(0, 4),
        torch.ones(1) > 0,
    ]
    plain_values = {(1, "a"): [math.inf, None, True, 2**70], 3: deque([{"tuple": ()}], maxlen=2)}
    sample = syncline.Sample(
        prompt="Hi",
        columns={"answer": "a"},
        prompt_ids=[1],
        completion_ids=[5, 2],
        logprobs=torch.randn(2),
        reward=1.0,
    )
    (tmp_path / NAME).write_bytes(dump_state({"t": tensors, "p": plain_values, "s": sample})[NAME])
    state = read_state(tmp_path)
    torch.testing.assert_close(state["t"], tensors, rtol=0, atol=0)
    assert repr(state["p"]) == repr(plain_values)
    assert repr(state["s"]) == repr(sample)


@pytest.mark.parametrize(
    ("overrides", "flow", "message"),
    [
        ([], reinforce, "Set algorithm.name=flow"),
        ([FLOW], None, "needs its function"),
        ([FLOW, "max_steps=null"], reinforce, "needs max_steps"),
        (
            [FLOW],
            lambda groups, context: context.state.update(seen=[set()]),
            r"state\['seen'\]\[0\] is of type",
        ),
        ([FLOW], lambda groups, context: context.step(groups, min), "a list where a Sample belongs"),
        (
            [FLOW],
            lambda groups, context: context.step(groups[0], lambda *_: 0.5),
            "gave 0.5, which has no gradient",
        ),
        ([FLOW], lambda groups, context: context.forward(groups[0], "reference"), "Set roles.reference="),
        ([FLOW, "roles.reference={}"], lambda groups, c: c.step(groups[0], min, "reference"), "is frozen"),
        (
            [FLOW, "roles.critic={}"],
            lambda groups, c: c.step(groups[0], lambda values, sample, entropies: values, "critic"),
            "have no entropies",
        ),
        ([FLOW], changing(completion_ids=[5, -100]), r"completion_ids is \[5, -100\].* from 0 to 258"),
        ([FLOW], changing(prompt_ids=[259]), r"prompt_ids is \[259\]"),
        ([FLOW], changing(prompt_ids=[]), "one or more"),
        ([FLOW], changing(completion_ids=[5], sampled=[0, 1]), "sampled is .* from 0 to 0"),
    ],
)
def test_mistakes_are_named(quick_config, overrides, flow, message):
    with pytest.raises(syncline.InputError, match=message):
        train(quick_config("run", *overrides), flow)
