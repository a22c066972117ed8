"""Each algorithm's run against TRL's trainer or a plain reference, on the samples that the run logged."""

import math
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import syncline
from syncline.config.load import load_config
from tests import stock, tiny
from tests.recipes import plain, runs
from tests.recipes.runs import column, keys, train
from tests.recipes.trl_runs import trained_on_samples

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("reused_ranks", "no_report")]

# A large eps, or Adam would turn the rounding in a gradient near zero into a full-size update.
ADAMW = "optimizer.name=adamw optimizer.learning_rate=0.001 optimizer.eps=1e-4 optimizer.max_grad_norm=1"
PATCHY_FILE = Path(__file__).with_name("patchy_reward.py")
PATCHY = f"{PATCHY_FILE}:patchy"
CLIP_RATIOS = ["clip_ratio/low_mean", "clip_ratio/high_mean"]


@pytest.fixture(scope="module")
def tiny_model(tiny_model):
    return partial(tiny_model, num_hidden_layers=2)


def relay(run_config, *overrides):
    """A batch of two steps under dp, then a resume for one under tp, and another for one under pp."""
    for steps, layout in ((2, "dp"), (4, "tp"), (6, "pp")):
        stage = [f"max_steps={steps}", f"trainer.{layout}=2", "algorithm.num_iterations=2", "rollout.dp=1"]
        config = train(run_config("run", *ADAMW.split(), *overrides, *stage))
    return config


def assert_same_policy(config, model):
    start = stock.weights(stock.load(config.model.path))
    stock.assert_same_update(tiny.final_weights(config), stock.weights(model), start, 3e-4)


def assert_trl_agrees(config, names):
    algorithm = config.algorithm
    own = {"grpo": "loss_type importance_sampling_level entropy_coef", "rloo": "normalize_advantages"}
    shared = "num_generations num_iterations beta epsilon epsilon_high"
    given = {key: getattr(algorithm, key) for key in f"{shared} {own[algorithm.name]}".split()}
    trainer = trained_on_samples(config, **given)
    assert_same_policy(config, trainer.model)
    for name in ["loss", "grad_norm", *names]:
        theirs = {i: line[name] for i, line in enumerate(trainer.state.log_history) if name in line}
        ours = column(config, name)
        assert len(theirs) >= config.max_steps / algorithm.num_iterations
        assert {i: ours[i] for i in theirs} == pytest.approx(theirs, rel=1e-3, abs=1e-4), name


@pytest.mark.parametrize("algorithm", ["name=grpo entropy_coef=0.05", "name=rloo"])
def test_trl_makes_the_same_steps_as_a_run_resumed_under_dp_tp_and_pp(run_config, algorithm):
    config = relay(run_config, *keys(f"{algorithm} beta=0.3 epsilon=0.1"), "rollout.temperature=0.7")
    assert_trl_agrees(config, ["kl", *CLIP_RATIOS])
    assert all(max(column(config, name)) > 0 for name in CLIP_RATIOS)


@pytest.mark.parametrize(
    "algorithm",
    [
        "importance_sampling_level=sequence loss_type=grpo beta=0.1 entropy_coef=0.1 epsilon_high=0.3",
        "name=rloo normalize_advantages=true",
    ],
)
def test_trl_makes_the_same_steps_with_other_keys_and_unscored_samples(run_config, tiny_model, algorithm):
    # No sample of this model has its group's mean reward. TRL would round that advantage to -1e-8, and clip it.
    overrides = [f"model={tiny_model(num_hidden_layers=4)}", *keys(f"{algorithm} num_iterations=3")]
    config = run_config("run", "max_steps=3", "optimizer.learning_rate=0.01", *overrides)
    assert_trl_agrees(train(config, rewards=[PATCHY]), CLIP_RATIOS)
    assert None in [sample["reward"] for sample in tiny.read_log(config, "samples")]
    assert 0 < max(column(config, "clip_ratio/region_mean")) < 1


def assert_online_dpo_agrees(config):
    model, losses = plain.online_dpo(config, tiny.read_log(config, "samples"))
    assert_same_policy(config, model)
    assert column(config, "loss") == pytest.approx(losses, abs=1e-4)
    assert losses[0] == pytest.approx(math.log(2))


def test_online_dpo_resumed_under_dp_tp_and_pp(run_config):
    assert_online_dpo_agrees(relay(run_config, *keys("name=online_dpo num_generations=2")))


def test_online_dpo_pairs_best_with_worst_and_leaves_out_ties_and_unscored_samples(run_config):
    overrides = "batch_size=4 max_steps=4 data.shuffle=false rollout.temperature=0.7"
    config = run_config("run", *overrides.split(), *keys("name=online_dpo num_minibatches=2"))
    train(config, rewards=[PATCHY], dataset=[{**row, "tie": i == 1} for i, row in enumerate(tiny.ROWS)])
    assert column(config, "pairs") == [1, 2, 2, 2]
    assert_online_dpo_agrees(config)


def test_a_batch_of_ties_is_a_step_that_changes_nothing(run_config):
    config = run_config("run", "max_steps=1", "algorithm.name=online_dpo")
    train(config, rewards=[lambda completions, **_: [1] * len(completions)])
    assert column(config, "pairs") == column(config, "grad_norm") == [0]


@pytest.fixture(scope="module")
def critic(tiny_model, tmp_path_factory):
    """An override that gives PPO a critic with weights unlike the policy's."""
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path_factory.mktemp("critic") / "model")
    torch.manual_seed(1)
    transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).save_pretrained(
        folder
    )
    return f"roles.critic.model={folder}"


def assert_ppo_agrees(config):
    policy, critic, losses = plain.ppo(config, tiny.read_log(config, "samples"))
    assert_same_policy(config, policy)
    saved, start = (
        runs.read_tensors(runs.checkpoint(config, config.max_steps)),
        plain.value_model(config.roles.critic.model.path),
    )
    found = {name: saved[f"roles.critic.{name}"] for name in stock.weights(critic)}
    stock.assert_same_update(found, stock.weights(critic), stock.weights(start), 3e-4)
    names = ["loss", "critic/loss", "critic/explained_variance"]
    for name, expected in zip(names, zip(*losses, strict=True), strict=True):
        assert column(config, name) == pytest.approx(expected, rel=1e-4, abs=1e-4), name
    assert max(column(config, "critic/clip_ratio")) > 0 < max(column(config, "clip_ratio/region_mean"))


def test_ppo_and_its_critic_resumed_under_dp_tp_and_pp(run_config, critic):
    overrides = keys("name=ppo num_generations=1 beta=0.2 gamma=0.9 lam=0.8")
    own = "roles.critic.optimizer={learning_rate: 0.002, eps: 0.0001}"
    assert_ppo_agrees(relay(run_config, critic, own, *overrides, "batch_size=6", "rollout.temperature=0.7"))


@pytest.mark.exhaustive
def test_ppo_with_its_critic_and_reference_under_cp(run_config, critic):
    overrides = keys("name=ppo num_generations=1 beta=0.2 num_iterations=2 entropy_coef=0.1")
    config = run_config(
        "run", *ADAMW.split(), critic, *overrides, "max_steps=4", "batch_size=6", "trainer.cp=2"
    )
    assert_ppo_agrees(train(config))


def test_in_ppo_a_group_that_failed_whole_does_no_better_than_a_wrong_answer(run_config):
    rows = [{"prompt": "Go", "score": score} for score in ("1", "-1", "nan")]
    config = run_config("run", "max_steps=1", *keys("name=ppo num_generations=1 beta=0 gamma=1 lam=1"))
    syncline.train(config, rewards=[lambda score, **_: [float(score[0])]], dataset=rows)
    right, wrong, failed = (
        s["advantage"] for s in sorted(tiny.read_log(config, "samples"), key=lambda s: s["row"])
    )
    assert right > wrong == pytest.approx(failed)


def test_ppo_whitens_over_the_batch_less_unscored_and_truncated_samples(run_config, critic):
    overrides = keys(
        "name=ppo num_minibatches=2 num_iterations=2 mask_truncated_completions=true entropy_coef=0.1"
    )
    config = run_config("run", critic, "max_steps=4", "optimizer.learning_rate=0.01", *overrides)
    assert_ppo_agrees(train(config, rewards=[PATCHY]))
    samples = tiny.read_log(config, "samples")
    assert None in [s["reward"] for s in samples] and "length" in [s["finish_reason"] for s in samples]


@pytest.mark.parametrize(
    ("algorithm", "assert_agrees"),
    [
        ("name=ppo gamma=0.8", assert_ppo_agrees),
        ("name=online_dpo", assert_online_dpo_agrees),
        ("importance_sampling_level=sequence entropy_coef=0.1", partial(assert_trl_agrees, names=["kl"])),
    ],
)
def test_an_environments_tokens_are_in_no_loss_penalty_return_or_count(
    run_config, critic, algorithm, assert_agrees
):
    overrides = ["max_steps=2", "optimizer.learning_rate=0.01", "rollout.max_completion_length=60"]
    overrides += [*keys(f"{algorithm} beta=0.2 num_iterations=2"), *([critic] if "ppo" in algorithm else [])]
    config = train(run_config("run", *overrides), environment_factory=f"{PATCHY_FILE}:Nagging")
    assert any("01" in "".join(map(str, s["tool_mask"])) for s in tiny.read_log(config, "samples"))
    assert_agrees(config)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("name=rloo loss_type=grpo scale_rewards=none", "loss_type, algorithm.scale_rewards have no effect"),
        ("name=ppo importance_sampling_level=sequence", "importance_sampling_level has no effect"),
        ("name=online_dpo epsilon=0.1", "epsilon has no effect"),
        ("name=flow beta=0.1", "beta has no effect"),
        ("gamma=0.9", "gamma has no effect with algorithm.name=grpo"),
        ("name=online_dpo beta=0", "no gradient"),
        ("name=online_dpo num_minibatches=9", "has 8 pairs"),
        ("name=rloo num_generations=1", "Use 2 or more"),
    ],
)
def test_keys_that_an_algorithm_cannot_use_are_refused(overrides, message):
    with pytest.raises(syncline.InputError, match=message):
        load_config({"model": "a/b"}, keys(overrides))
