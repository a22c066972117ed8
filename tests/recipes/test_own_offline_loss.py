"""A user's loss in place of an offline algorithm's, with the run's data, evaluation and resume kept."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import syncline
from syncline.config.load import load_config
from syncline.recipes.check import check
from syncline.recipes.commands import evaluate
from tests import stock, tiny
from tests.matrix import case
from tests.recipes.lessons import PAIRS, ROWS, offline_config

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")


def sft(logprobs, sample):
    return -logprobs


def dpo(logprobs, pair):
    chosen, rejected = (
        (own - each.data["ref_logprobs"]).sum() for own, each in zip(logprobs, pair, strict=True)
    )
    return -F.logsigmoid(pair[0].data["beta"] * (chosen - rejected))


def kto(logprobs, sample):
    gain = sample.data["beta"] * ((logprobs - sample.data["ref_logprobs"]).sum() - sample.data["kl"])
    return 1 - torch.sigmoid(gain if sample.data["label"] else -gain)


def reward_model(scores, pair):
    return -F.logsigmoid(scores[0] - scores[1] - pair[0].data["margin"])


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(num_hidden_layers=2)


@pytest.mark.parametrize(
    "loss", [case(each, always=each in (dpo, kto)) for each in (sft, dpo, kto, reward_model)]
)
def test_the_algorithm_s_loss_written_by_hand_makes_the_same_run(loss, model, tmp_path):
    rows = [{**row, "margin": index / 4} for index, row in enumerate(ROWS[loss.__name__])]
    built_in, own = (
        offline_config(model, tmp_path / name, loss.__name__, "max_steps=2", rows=rows) for name in ("a", "b")
    )
    expected, found = syncline.train(built_in), syncline.train(own, loss=loss)
    for name in expected.keys() - {"step_time", "time/update"}:
        assert found[name] == pytest.approx(expected[name], rel=1e-4, abs=1e-5), name
    torch.testing.assert_close(tiny.final_weights(own), tiny.final_weights(built_in))


SIMPO = """
import torch.nn.functional as F

def margin(logprobs):
    return logprobs[0].mean() - logprobs[1].mean()

def simpo(logprobs, pair, entropies):
    assert not pair[0].data and pair[0].completion.startswith(pair[0].columns["chosen"][0]["content"])
    return -F.logsigmoid(2 * margin(logprobs) - pair[0].columns["gap"]) - 0.1 * entropies[0].mean()
"""


def test_a_loss_that_the_config_names_needs_no_reference_and_resumes_on_another_layout(model, tmp_path):
    (tmp_path / "losses.py").write_text(SIMPO)
    rows = [{**row, "gap": index / 4} for index, row in enumerate(PAIRS[:3])]
    keys = [f"algorithm.loss={tmp_path}/losses.py:simpo", "algorithm.beta=0", "optimizer.max_grad_norm=null"]
    config = offline_config(model, tmp_path / "run", "dpo", *keys, "max_steps=1", rows=rows)
    syncline.train(config)
    last = syncline.train(load_config(config, ["max_steps=2", "trainer.dp=2"]))

    policy, start = stock.load(model), stock.weights(stock.load(model))
    tokenizer, optimizer = (
        transformers.AutoTokenizer.from_pretrained(model),
        torch.optim.SGD(policy.parameters(), 0.02),
    )

    def by_hand(row):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        chosen, rejected = (
            tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"][len(prompt) :]
            for side in ("chosen", "rejected")
        )
        margin = (
            stock.logprobs(policy, prompt, chosen).mean() - stock.logprobs(policy, prompt, rejected).mean()
        )
        everything = stock.distributions(policy, prompt, chosen)
        return -F.logsigmoid(2 * margin - row["gap"]) + 0.1 * (everything.exp() * everything).sum(-1).mean()

    for _ in range(2):
        (sum(map(by_hand, rows)) / 3).backward()
        optimizer.step()
        optimizer.zero_grad()
    stock.assert_same_update(tiny.final_weights(config), stock.weights(policy), start, 3e-4)
    assert last["eval/loss"] == pytest.approx(sum(map(by_hand, rows)).item() / 3, rel=1e-4)
    assert "logps/margins" in last and "rewards/margins" not in last
    again = evaluate(load_config(config, [f"model={config.output_dir}/final"]), None)
    assert again["eval/loss"] == pytest.approx(last["eval/loss"], rel=1e-5)
    (tmp_path / "losses.py").write_text(SIMPO.replace("2 *", "3 *"))
    with pytest.raises(syncline.InputError, match=r"code or the arguments of algorithm\.loss have changed"):
        syncline.train(load_config(config, ["max_steps=2"]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("keys", [[], [f"algorithm.loss={__file__}:kto"]])
def test_check_passes_with_kto_and_with_a_loss_of_one_s_own(keys, model, tmp_path):
    findings = check(offline_config(model, tmp_path / "run", "kto", "trainer.dp=2", *keys), None)
    assert len(findings) > 3 and all(each.passed for each in findings)


@pytest.mark.parametrize("held_out", [[], ["data.eval=null"]])
def test_a_loss_that_raises_stops_the_run_with_its_line(held_out, model, tmp_path):
    config = offline_config(model, tmp_path / "run", "sft", *held_out)
    with pytest.raises(syncline.RunError, match=r"(?s)the loss failed with KeyError.*test_own_offline_loss"):
        syncline.train(config, loss=lambda logprobs, sample: sample.columns["absent"])


@pytest.mark.parametrize(
    ("keys", "loss", "message"),
    [
        ({"name": "grpo"}, sft, "In place of grpo, write a flow"),
        ({"name": "dpo", "loss_type": "ipo"}, dpo, "loss_type has no effect with a loss of your own"),
        ({"name": "kto", "desirable_weight": 2}, kto, "desirable_weight has no effect with a loss"),
        ({"name": "reward_model"}, lambda scores, pair, entropies: 0, "scores have no entropies"),
        ({"name": "sft"}, "sft", "Give a function"),
        ({"name": "dpo", "loss": "ipo"}, None, "must be FILE.py:NAME"),
        ({"name": "sft", "loss": "absent.py:loss"}, None, "algorithm.loss: there is no file"),
    ],
)
def test_a_loss_that_cannot_be_used_is_refused(keys, loss, message, tmp_path):
    with pytest.raises(syncline.InputError, match=message):
        syncline.train({"model": "a/b", "output_dir": str(tmp_path), "algorithm": keys}, loss=loss)
