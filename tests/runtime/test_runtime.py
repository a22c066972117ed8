"""`syncline.Runtime`, through the names that the manual shows, against transformers in one process."""

import math
import multiprocessing
import os
import re
import signal
import sys
import threading
from dataclasses import dataclass, replace
from types import ModuleType

import psutil
import pytest
import torch

import syncline
from syncline import InputError, RunError, Sample
from syncline.errors import WorkerLost
from tests import faults, stock
from tests.runtime.loops import PROMPTS, exported, policy_gradient

pytestmark = pytest.mark.usefixtures("reused_ranks")

RATE, TEMPERATURE = 0.1, 0.7
SGD = {"name": "sgd", "learning_rate": RATE, "max_grad_norm": None}
LAYOUTS = {
    "one": {},
    "dp2-stage3": {"trainer": {"dp": 2, "sharding": {"stage": 3}}},
    "dp2-pp2-tp3": {"trainer": {"dp": 2, "pp": 2}, "rollout": {"tp": 3}},
}
BY_HAND = Sample(prompt_ids=[0, 7], completion_ids=[8, 9, 1], advantage=0.5)


def open_runtime(folder, **keys):
    return syncline.Runtime({"model": folder, "device": "cpu", "optimizer": SGD, **keys})


def expected_logprobs(model, sample):
    return stock.logprobs(model, sample.prompt_ids, sample.completion_ids, sample.temperature or 1.0)


def assert_logprobs(found, model, samples):
    with torch.no_grad():
        expected = [expected_logprobs(model, sample) for sample in samples]
    torch.testing.assert_close(list(found), expected, atol=1e-4, rtol=0)


def fails_on_the_last(logprobs, sample):
    return -logprobs * (1 / (sample.advantage != 0.5))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_in_two_calls_is_the_references_step_and_the_next_sample_uses_it(layout, tiny_model, tmp_path):
    model, start = stock.load(tiny_model()), stock.load(tiny_model())
    with open_runtime(tiny_model(), roles={"reference": {}}, **LAYOUTS[layout]) as runtime:
        groups = runtime.sample(PROMPTS[:3], n=4, max_tokens=9, temperature=TEMPERATURE)
        drawn = [sample for group in groups for sample in group]
        assert [len(group) for group in groups] == [4] * 3 and {s.temperature for s in drawn} == {TEMPERATURE}
        assert_logprobs([sample.logprobs for sample in drawn], model, drawn)
        for index, sample in enumerate(drawn):
            sample.advantage = math.sin(index)
        samples = [*drawn, BY_HAND]  # which has the config's temperature

        # A step that is dropped leaves nothing behind, not even what earlier calls added.
        runtime.forward_backward(drawn, lambda logprobs, sample: 100 * logprobs)
        with pytest.raises(
            RunError, match=r"(?s)ZeroDivisionError.*step under way was dropped.*in fails_on_the_last"
        ):
            runtime.forward_backward(samples, fails_on_the_last)

        assert_logprobs(runtime.forward_backward(samples[:5], policy_gradient), model, samples[:5])
        assert_logprobs(runtime.forward(samples), model, samples)
        runtime.forward_backward(samples[5:], policy_gradient)
        metrics = runtime.optim_step()

        loss = sum(-s.advantage * expected_logprobs(model, s).sum() for s in samples)
        (loss := loss / sum(len(sample.completion_ids) for sample in samples)).backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        torch.optim.SGD(model.parameters(), RATE).step()
        expected = {"step": 1, "loss": loss.item(), "grad_norm": norm.item(), "learning_rate": RATE}
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        stock.assert_same_update(exported(runtime, tmp_path), stock.weights(model), stock.weights(start))

        (after,) = runtime.sample(PROMPTS[:1], n=4, max_tokens=9, temperature=TEMPERATURE)
        assert_logprobs([sample.logprobs for sample in after], model, after)
        assert_logprobs(runtime.forward(after, model="reference"), start, after)
        with pytest.raises(AssertionError):
            assert_logprobs([sample.logprobs for sample in after], start, after)
        if layout == "dp2-stage3":
            assert_unsendable_losses_cost_nothing(runtime)


def assert_unsendable_losses_cost_nothing(runtime):
    module, lock = ModuleType("known_only_here"), threading.Lock()
    module.weight = 2
    runtime.forward_backward([BY_HAND], policy_gradient)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        for loss, words in [
            (lambda logprobs, _: logprobs * lock.locked(), "can't be sent to the ranks.*pickle"),
            (lambda logprobs, _: logprobs * module.weight, "can't be sent to the ranks.*known_only_here"),
            (lambda logprobs, _: logprobs * runtime.steps_done, "the loss uses the runtime"),
        ]:
            with pytest.raises(InputError, match=words):
                runtime.forward_backward([BY_HAND], loss)
    (logprobs,) = runtime.forward([BY_HAND])
    assert runtime.optim_step()["loss"] == pytest.approx(-0.5 * logprobs.mean().item())


@pytest.fixture(scope="module")
def runtime(tiny_model):
    """Its weights never change."""
    optimizer = SGD | {"learning_rate": 0}
    with open_runtime(tiny_model(), optimizer=optimizer, roles={"reference": {}, "critic": {}}) as runtime:
        yield runtime


def test_prompts_are_texts_messages_or_rows_as_the_tokenizer_reads_them(runtime):
    tokenizer, row = runtime.tokenizer, {"prompt": PROMPTS[1], "answer": "red"}
    text, chat, with_columns = (
        group[0] for group in runtime.sample(["2 + 2 =", PROMPTS[0], row], max_tokens=3)
    )
    assert (text.prompt, text.prompt_ids) == ("2 + 2 =", tokenizer("2 + 2 =").input_ids)
    assert chat.prompt_ids == tokenizer.apply_chat_template(PROMPTS[0], add_generation_prompt=True).input_ids
    assert (with_columns.prompt, with_columns.columns) == (PROMPTS[1], {"answer": "red"})
    assert runtime.sample([]) == [] and runtime.forward([]) == []


def test_each_call_has_its_own_settings_and_its_own_noise(runtime, tiny_model):
    model = stock.load(tiny_model())
    greedy, top = (
        runtime.sample(["Go"], max_tokens=8, **keys)[0][0] for keys in ({"temperature": 0}, {"top_k": 1})
    )
    ids = torch.tensor([greedy.prompt_ids])
    expected = model.generate(ids, do_sample=False, max_new_tokens=8)[0, ids.shape[1] :].tolist()
    assert greedy.completion_ids == top.completion_ids == expected
    assert_logprobs([greedy.logprobs, *runtime.forward([greedy])], model, [greedy] * 2)
    first, second = (
        [s.completion_ids for s in runtime.sample(["Go"], n=4, max_tokens=8)[0]] for _ in range(2)
    )
    assert first != second and len(set(map(tuple, first))) > 1
    stopped = runtime.sample(["Go"], n=8, max_tokens=40, stop=[*"0123456789"])[0]
    digits = [re.search("[0-9].*", sample.completion, re.DOTALL) for sample in stopped]
    assert {len(found[0]) for found in digits if found} == {1}


def test_the_divisor_and_the_rate_can_be_given(runtime):
    runtime.forward_backward([BY_HAND], policy_gradient)
    usual = runtime.optim_step()
    runtime.forward_backward([BY_HAND], policy_gradient)
    given = runtime.optim_step(divisor=torch.tensor(6), learning_rate=0.0)
    assert (given["loss"], given["grad_norm"]) == pytest.approx((usual["loss"] / 2, usual["grad_norm"] / 2))
    assert given["step"] == usual["step"] + 1 == runtime.steps_done


@pytest.mark.parametrize("has_gradient", [False, True])
def test_a_step_with_no_gradient_or_none_that_is_finite_changes_nothing_and_says_so(
    has_gradient, runtime, caplog
):
    steps, before = runtime.steps_done, runtime.forward([BY_HAND])
    if has_gradient:
        runtime.forward_backward([replace(BY_HAND, advantage=math.nan)], policy_gradient)
    metrics = runtime.optim_step(learning_rate=1.0)
    assert metrics["step"] == steps and math.isnan(metrics["grad_norm"]) == has_gradient
    assert 'The model "policy" did not change' in caplog.text
    torch.testing.assert_close(runtime.forward([BY_HAND]), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda r: r.sample("Hi"), "Put a single one in a list"),
        (lambda r: r.sample(PROMPTS[0]), "Put a single one in a list"),
        (lambda r: r.sample(["Hi"], n=0), r"sample\(\) got n=0"),
        (lambda r: r.sample(["Hi"], temperature=-1), "temperature=-1"),
        (lambda r: r.sample(["Hi"], top_p=1.5), r"top_p=1\.5"),
        (lambda r: r.sample(["Hi"] * 9000, n=9000), "the limit is"),
        (lambda r: r.sample([5, 7]), "each a text, a list of messages or of token ids"),
        (lambda r: r.sample(["Hi", [5, 700]]), "prompts, index 1: the row has the id 700"),
        (lambda r: r.sample(["Hi", "x" * 9000]), "prompts, index 1: the prompt leaves no room"),
        (lambda r: r.forward(BY_HAND), "Put it in a list"),
        (lambda r: r.forward([[BY_HAND]]), "Pass a flat list"),
        (lambda r: r.forward([replace(BY_HAND, completion_ids=[-100])]), "from 0 to 258"),
        (lambda r: r.forward([replace(BY_HAND, temperature=math.nan)]), "temperature is nan"),
        (
            lambda r: r.forward([BY_HAND], model="teacher"),
            r"found policy, reference, critic. Set roles\.extra",
        ),
        (lambda r: r.forward_backward([BY_HAND], None), "Give a function"),
        (lambda r: r.forward_backward([BY_HAND], torch.mul), "Give a function"),
        (lambda r: r.forward_backward([BY_HAND], policy_gradient, model="reference"), "frozen"),
        (lambda r: r.forward_backward([BY_HAND], lambda v, s, entropies: v, model="critic"), "no entropies"),
        (lambda r: r.optim_step("reference"), "frozen"),
        (lambda r: r.optim_step(divisor=0), "divisor=0"),
        (lambda r: r.optim_step(learning_rate=math.inf), "learning_rate=inf"),
        (lambda r: r.save("unused"), "in the middle of a step"),
    ],
)
def test_a_bad_call_is_refused_and_keeps_the_step_under_way(call, words, runtime):
    (logprobs,) = runtime.forward_backward([BY_HAND], policy_gradient)
    with pytest.raises(InputError, match=words):
        call(runtime)
    assert runtime.optim_step()["loss"] == pytest.approx(-0.5 * logprobs.mean().item())


def bad_backward(logprobs, sample):
    odds = logprobs.exp()
    return odds.mul_(2)


@pytest.mark.parametrize(
    ("make_loss", "words"),
    [
        (lambda _: lambda logprobs, sample: 1.0, "which has no gradient"),
        (lambda _: lambda logprobs, sample: sys.exit(3), "SystemExit"),
        (lambda _: lambda logprobs: logprobs, "TypeError"),
        (lambda _: bad_backward, "inplace operation"),
        (lambda _: lambda logprobs, sample: pytest.fail("not an Exception"), "not an Exception"),
        (
            lambda r: lambda logprobs, sample: logprobs - r.forward([sample], "reference")[0],
            "can't call a model",
        ),
    ],
)
def test_every_kind_of_fault_in_a_loss_costs_only_its_step(make_loss, words, runtime):
    runtime.forward_backward([BY_HAND], policy_gradient)
    with pytest.raises(syncline.SynclineError, match=f"(?s){words}.*gradient is zero again"):
        runtime.forward_backward([BY_HAND], make_loss(runtime))
    runtime.forward_backward([], policy_gradient)
    assert runtime.optim_step()["grad_norm"] == 0


def test_a_loss_may_change_what_it_is_given_and_no_change_comes_back(runtime):
    @dataclass(kw_only=True)
    class Unhashable(Sample):
        pass

    class InPlace(torch.nn.Module):
        def forward(self, logprobs, item, entropies):
            assert item is sample  # as it is on other ranks, which get the two in one pickle
            item.advantage *= 2
            item.data["weights"] *= 3
            item.completion_ids.pop()
            return logprobs.mul_(-item.advantage * item.data["weights"]) + entropies.zero_()

    sample = Unhashable(**vars(BY_HAND) | {"data": {"weights": torch.ones(3)}})
    for _ in range(2):
        logprobs, _ = runtime.forward_backward([sample, sample], InPlace())
        assert runtime.optim_step()["loss"] == pytest.approx(-3 * logprobs.mean().item())


@pytest.mark.parametrize("mode", [torch.inference_mode(), torch.autocast("cpu"), torch.device("meta")])
def test_the_mode_that_the_caller_has_put_torch_in_changes_nothing(mode, runtime):
    def step():
        (samples,) = runtime.sample(["Go"], max_tokens=2, temperature=0)
        samples[0].advantage = runtime.forward(samples)[0]
        runtime.forward_backward(samples, lambda logprobs, s: logprobs * s.advantage * s.logprobs)
        return runtime.optim_step()["grad_norm"]

    expected = step()
    with mode:
        assert step() == expected


def test_ctrl_c_lets_the_call_end_and_the_runtime_live(runtime):
    def interrupted(logprobs, sample):
        signal.raise_signal(signal.SIGINT)
        return -logprobs

    with pytest.raises(KeyboardInterrupt):
        runtime.forward_backward([BY_HAND], interrupted)
    assert runtime.optim_step()["loss"] == pytest.approx(-runtime.forward([BY_HAND])[0].mean().item())


def test_a_request_that_the_cache_cannot_hold_ends_nothing(tiny_model):
    with open_runtime(tiny_model(), rollout={"kv_cache_mb": 0.05}) as runtime:
        with pytest.raises(InputError, match="kv_cache_mb"):
            runtime.sample(["Go"], max_tokens=4000)
        assert runtime.sample(["Go"], max_tokens=2)[0][0].completion_ids
    with pytest.raises(RunError, match="has been closed"):
        runtime.forward([BY_HAND])


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"driver": {"mode": "async"}}, "driver.mode has no effect on a Runtime"),
        ({"driver": {"dynamic_sampling": True}}, "driver.dynamic_sampling has no effect"),
        ({"sync": {"every": 2}}, "sync.every has no effect"),
        ({"episodes": {"tools": ["math:sqrt"]}}, "episodes.tools has no effect"),
    ],
)
def test_keys_that_would_change_what_sample_gives_are_refused(keys, words, tiny_model):
    with pytest.raises(InputError, match=words):
        open_runtime(tiny_model(), **keys)


def test_a_training_config_serves_too_with_its_schedule_and_a_word_on_what_is_not_read(run_config, caplog):
    config = run_config("run", "optimizer.schedule=linear", "max_steps=4")
    with syncline.Runtime(config) as runtime:
        assert "A Runtime doesn't read log.samples_per_step" in caplog.text
        assert max(len(s.completion_ids) for s in runtime.sample(PROMPTS[:1], n=16)[0]) == 12
        rates = [
            runtime.forward_backward([], policy_gradient) or runtime.optim_step()["learning_rate"]
            for _ in "ab"
        ]
    assert rates == pytest.approx([0.1, 0.075]) and not os.path.exists(config.output_dir)


def test_an_offline_config_has_no_sampler_and_a_schedule_needs_its_end(tiny_model):
    with open_runtime(tiny_model(), algorithm={"name": "sft"}, optimizer={"schedule": "cosine"}) as runtime:
        with pytest.raises(InputError, match="there is no sampler"):
            runtime.sample(["Go"])
        runtime.forward_backward([BY_HAND], policy_gradient)
        with pytest.raises(InputError, match="Set max_steps"):
            runtime.optim_step()
        assert runtime.optim_step(learning_rate=1e-3)["step"] == 1


def test_a_runtime_names_the_keys_of_a_source_and_of_a_role_s_schedule(tiny_model, caplog):
    keys = {"data": {"train": [{"path": "owner/set", "system_prompt": "Be brief."}]}}
    keys |= {"roles": {"extra": {"second": {"optimizer": {"warmup_ratio": 0.1}}}}}
    with open_runtime(tiny_model(), **keys) as runtime:
        assert "A Runtime doesn't read data.train.0.system_prompt" in caplog.text
        with pytest.raises(InputError, match="^roles.extra.second.optimizer.warmup_ratio=0.1 needs"):
            runtime.optim_step("second")


def test_a_sampler_with_the_wrong_weights_is_caught_though_its_checksums_agree(tiny_model, monkeypatch):
    faults.plant(monkeypatch, faults.sampler_lists_gate_as_up)
    with (
        open_runtime(tiny_model(), rollout={"tp": 2}) as runtime,
        pytest.raises(RunError, match="log-probs differ"),
    ):
        runtime.sample(["Go"])


def test_a_sampler_that_a_later_sync_missed_is_caught(tiny_model, monkeypatch):
    with open_runtime(tiny_model(), rollout={"dtype": "bfloat16"}) as runtime:
        (samples,) = runtime.sample(["Go"], n=4, max_tokens=8)
        runtime.forward_backward(samples, lambda logprobs, _: logprobs)
        runtime.optim_step(learning_rate=1.0)
        monkeypatch.setattr(runtime.workers, "sync", lambda version: 0)
        with pytest.raises(RunError, match="log-probs differ"):
            runtime.forward_backward(runtime.sample(["Go"], n=4, max_tokens=8)[0], policy_gradient)


def test_a_lost_sampler_is_replaced_and_a_lost_trainer_is_named(tiny_model, caplog, new_ranks):
    with open_runtime(tiny_model(), driver={"mode": "disaggregated"}) as runtime:
        (fork := multiprocessing.get_context("fork").Process(target=runtime.close)).start()  # ends nothing
        fork.join()
        (before,) = runtime.sample(["Go"], max_tokens=8, temperature=0)[0]
        psutil.Process(*runtime.workers.sampler.workers.call(lambda _: os.getpid())).kill()
        (after,) = runtime.sample(["Go"], max_tokens=8, temperature=0)[0]
        assert after.completion_ids == before.completion_ids and "restart 1 of 2" in caplog.text
        psutil.Process(*runtime.workers.trainers.call(lambda _: os.getpid())).kill()
        with pytest.raises(WorkerLost, match="trainer rank 0"):
            runtime.forward([BY_HAND])
