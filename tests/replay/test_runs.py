"""Whole runs with replay."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import syncline
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.recipes.plan import make_plan
from syncline.runtime.inputs import read_model
from syncline.topology.memory import plan_ranks
from tests import stock, tiny
from tests.episodes.agents import kit
from tests.matrix import case
from tests.models.families import TINY, as_saved
from tests.replay import by_hand

pytestmark = pytest.mark.usefixtures("no_report", "reused_ranks")
GAP, MISMATCH = "sampling/sampling_logp_difference/max", "experts/replay_mismatch_ratio"
AGENT = [f"episodes.agent={kit.__file__}:wandering", "rollout.max_completion_length=8"]


@pytest.fixture
def mixtral(tiny_model):
    return f"model={tiny_model('mixtral', **TINY['mixtral'], num_hidden_layers=2)}"


def assert_by_hand(config):
    """Steps of GRPO, all on samples of the starting weights, with the off-policy correction."""
    model, start, samples = (
        stock.load(config.model.path),
        stock.load(config.model.path),
        tiny.read_log(config, "samples"),
    )
    assert {version for each in samples for version in each["versions"]} == {0}
    for step in range(1, config.max_steps + 1):
        losses = []
        for each in (each for each in samples if each["step"] == step):
            ids = each["prompt_ids"], each["completion_ids"]
            own = torch.tensor(each.get("tool_mask", [1] * len(ids[1])), dtype=torch.bool)
            if own.any():
                kept, experts = by_hand.choices(start, *ids, top_k=config.rollout.top_k)
                logprobs, old = (by_hand.scored(m, *ids, kept, experts)[0][own] for m in (model, start))
                torch.testing.assert_close(torch.tensor(each["logprobs"])[own], old, atol=1e-4, rtol=0)
                weights = (logprobs - old).detach().exp().clamp(max=config.algorithm.importance_cap)
                losses.append(-each["advantage"] * weights * logprobs)
        model.zero_grad()
        torch.cat(losses).mean().backward()
        torch.optim.SGD(model.parameters(), config.optimizer.learning_rate).step()
    assert_update(config, model, start)


def assert_update(config, model, start):
    found, expected, before = tiny.final_weights(config), as_saved(model), as_saved(start)
    for name in [name for name in expected if torch.equal(expected[name], before[name])]:  # an idle expert
        assert ".experts." in name and torch.equal(found.pop(name), expected.pop(name))
    stock.assert_same_update(found, expected, before)


def test_at_top_k_2_the_update_is_that_of_renormalising_by_hand(quick_config):
    syncline.train(config := quick_config("run", "rollout.top_k=2", "max_steps=1"))
    assert_by_hand(config)


@pytest.mark.parametrize(
    ("episodes", "layout"),
    [
        ([], "trainer.dp=2 trainer.ep=2"),
        case(AGENT, "", always=False),
        case(AGENT, "trainer.pp=2", always=False),
    ],
)
def test_samples_in_a_checkpoint_keep_their_choices(quick_config, mixtral, episodes, layout):
    """The second step's were drawn before the first, which moves the routers."""
    keys = [mixtral, "rollout.top_k=2", "driver.mode=one_step_off", "batch_size=2", *episodes]
    syncline.train(config := quick_config("run", *keys, "max_steps=1"))
    (line,) = Path(config.output_dir, "checkpoints/step-000001/lookahead.jsonl").read_text().splitlines()[:1]
    record = json.loads(line)
    assert episodes or len(record["experts"]) <= 1 + len(record["completions"])  # the prompt's only once
    syncline.train(config := quick_config("run", *keys, "max_steps=2", *layout.split()))
    first, second = tiny.step_metrics(config)
    assert first[GAP] < 1e-4 and first[MISMATCH] == 0 and second[MISMATCH] > 0
    assert_by_hand(config)


def test_every_turn_with_an_environment_is_replayed(quick_config, mixtral, tmp_path):
    (tmp_path / "chat.py").write_text(
        "class Chat:\n    def reset(self, **row): pass\n    def get_reply(self, text): return 'More'"
    )
    keys = [f"episodes.environment_factory={tmp_path}/chat.py:Chat", "episodes.max_tool_calling_iterations=2"]
    keys += [
        "rollout.top_k=40",
        "rollout.max_completion_length=60",
        "sync.every=2",
        "max_steps=2",
        "batch_size=1",
    ]
    syncline.train(config := quick_config("run", mixtral, *keys))
    assert all(line["episodes/mean_turns"] > 1 for line in tiny.step_metrics(config))
    assert [line[MISMATCH] > 0 for line in tiny.step_metrics(config)] == [False, True]
    assert_by_hand(config)


def test_in_distillation_the_student_takes_its_experts_and_the_divergence_no_mask(
    quick_config, mixtral, tiny_model
):
    teacher = tiny_model("mixtral", **TINY["mixtral"], num_hidden_layers=2, hidden_size=36)
    keys = [
        mixtral,
        f"roles.teacher.model={teacher}",
        "algorithm.name=distill",
        "rewards=[]",
        "rollout.top_k=2",
    ]
    syncline.train(config := quick_config("run", *keys, "sync.every=2", "max_steps=2", "batch_size=1"))
    model, start, teacher = stock.load(config.model.path), stock.load(config.model.path), stock.load(teacher)
    for step in (1, 2):
        divergences = []
        for each in (each for each in tiny.read_log(config, "samples") if each["step"] == step):
            prompt_ids, ids = each["prompt_ids"], each["completion_ids"]
            logits, _ = by_hand.run(model, prompt_ids + ids[:-1], by_hand.choices(start, prompt_ids, ids)[1])
            ours = logits[len(prompt_ids) - 1 :].log_softmax(1)
            divergences.append((ours.exp() * (ours - stock.distributions(teacher, prompt_ids, ids))).sum(1))
        model.zero_grad()
        torch.cat(divergences).mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_update(config, model, start)
    first, second = tiny.step_metrics(config)
    assert 0 < first[GAP] < 1e-4 and second[MISMATCH] > 0


def test_a_flow_replays_both(quick_config, mixtral):
    def flow(groups, context):
        for _ in range(2):
            context.step([each for group in groups for each in group], lambda logprobs, sample: -logprobs)

    config = quick_config("run", mixtral, "algorithm.name=flow", "rollout.top_p=0.5", "max_steps=2")
    syncline.train(config, flow=flow)
    first, second = tiny.step_metrics(config)
    assert 0 < first[GAP] < 1e-4 and first[MISMATCH] == 0 and second[MISMATCH] > 0


def test_both_can_be_turned_off(quick_config, mixtral):
    off = ["algorithm.replay_sampling_mask=false", "algorithm.replay_routing=false"]
    config = quick_config("run", mixtral, "rollout.top_k=2", "max_steps=1", *off)
    assert MISMATCH not in syncline.train(config)
    each = tiny.read_log(config, "samples")[0]
    whole = stock.logprobs(stock.load(config.model.path), each["prompt_ids"], each["completion_ids"])
    assert each["logprobs"] == pytest.approx(whole.tolist(), abs=1e-4)


def test_the_plan_counts_the_mask(quick_config):
    plain, masked, unmasked = (
        plan_ranks(read_model(quick_config("run", *keys)).topology, [0])[0].logits
        for keys in ([], ["rollout.top_k=2"], ["rollout.top_k=2", "algorithm.replay_sampling_mask=false"])
    )
    assert masked > plain == unmasked


def test_a_run_of_the_first_release_goes_on_without(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "run/version-1", tmp_path / "project")
    keys = [f"output_dir={folder / 'lora'}", "rollout.top_k=2"]
    with pytest.raises(
        InputError, match="algorithm.replay_sampling_mask=true, but the run in .* began without it"
    ):
        syncline.train(load_config(folder / "lora.yaml", [*keys, "algorithm.replay_sampling_mask=true"]))
    for steps in (3, 4):
        syncline.train(config := load_config(folder / "lora.yaml", [*keys, f"max_steps={steps}"]))
        last = [each for each in tiny.read_log(config, "samples") if each["step"] == steps]
        # Among two, most would be above that.
        assert max(value for each in last for value in each["logprobs"]) < -1


def test_forcing_one_on_where_it_cannot_work_is_refused(quick_config, tiny_model, caplog):
    with pytest.raises(
        InputError, match="algorithm.replay_sampling_mask has no effect without rollout.top_k"
    ):
        quick_config("run", "algorithm.replay_sampling_mask=true")
    with pytest.raises(InputError, match="algorithm.replay_routing has no effect: the model has no experts"):
        make_plan(quick_config("run", "algorithm.replay_routing=true"))
    general = f"model={tiny_model('olmoe', num_hidden_layers=1, num_experts=4, num_experts_per_tok=2)}"
    with pytest.raises(
        InputError, match="algorithm.replay_routing=true can't work: .* takes the general path"
    ):
        make_plan(quick_config("run", general, "algorithm.replay_routing=true"))
    read_model(quick_config("run", general))
    assert "algorithm.replay_routing is off" in caplog.text
