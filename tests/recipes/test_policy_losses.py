"""GRPO's losses, masks and bonuses against TRL's trainer, on the samples that a run logged."""

import json
import math
from pathlib import Path

import pytest
import torch

import syncline
from syncline.config.algorithm.policy import GrpoKeys
from syncline.config.load import load_config
from tests import stock, tiny
from tests.episodes.agents import kit
from tests.recipes.patchy_reward import patchy, sparse
from tests.recipes.runs import column, keys
from tests.recipes.trl_runs import trained_on_samples

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("reused_ranks", "no_report")]

REWARDS = Path(__file__).with_name("patchy_reward.py")
TWO_REWARDS = "rewards=" + json.dumps(
    [{"name": f"{REWARDS}:patchy"}, {"name": f"{REWARDS}:sparse", "weight": -0.4}]
)
ADAPTIVE = "use_adaptive_entropy=true entropy_coef=0.2 entropy_coef_delta=0.1 entropy_coef_max=0.45"
MASKS = (
    f"loss_type=vespo top_entropy_quantile=0.6 off_policy_mask_threshold=0.1 {ADAPTIVE} entropy_target=5.13"
)
TRL_METRICS = "loss grad_norm kl cispo_clip_ratio clip_ratio/low_mean clip_ratio/high_mean"


@pytest.fixture
def train(quick_config):
    """Three steps on one batch, at a rate that takes the ratios well away from 1."""

    def run(algorithm, *overrides, name="run", **arguments):
        common = "algorithm.num_iterations=3", "optimizer.learning_rate=0.1"
        config = quick_config(name, *common, *keys(algorithm), *overrides)
        syncline.train(config, **arguments)
        return config

    return run


def assert_trl_agrees(config, scorers=None):
    """Returns TRL's lines of metrics."""
    algorithm = config.algorithm
    # Only those that were set, so that the defaults are compared too.
    given = {key: getattr(algorithm, key) for key in algorithm.changed(*GrpoKeys.model_fields)}
    weights = scorers and [reward.weight for reward in config.rewards]
    trainer = trained_on_samples(config, scorers, reward_weights=weights, **given)
    start = stock.weights(stock.load(config.model.path))
    stock.assert_same_update(tiny.final_weights(config), stock.weights(trainer.model), start, 3e-4)
    lines = trainer.state.log_history[: config.max_steps]
    for name in lines[0].keys() & {*TRL_METRICS.split(), *["entropy_coef"] * algorithm.use_adaptive_entropy}:
        theirs = [line[name] for line in lines]
        assert column(config, name) == pytest.approx(theirs, rel=1e-3, abs=1e-4), name
    return lines


@pytest.mark.parametrize(
    ("algorithm", "shares"),
    [
        ("loss_type=bnpo delta=1.25", "clip_ratio/low_mean clip_ratio/high_mean clip_ratio/delta_mean"),
        ("loss_type=cispo", "cispo_clip_ratio"),
        ("loss_type=sapo beta=0.3 use_bias_correction_kl=false", "kl"),
        ("loss_type=luspo importance_sampling_level=sequence", "clip_ratio/region_mean"),
        ("loss_type=vespo", "vespo/phi_seq_mean"),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("loss_type=cispo epsilon_high=1.2 importance_sampling_level=sequence", "cispo_clip_ratio"),
                ("loss_type=sapo sapo_temperature_pos=2 sapo_temperature_neg=4 beta=0.2", ""),
                ("loss_type=sapo importance_sampling_level=sequence entropy_coef=0.1", ""),
                ("loss_type=luspo beta=0.1 entropy_coef=0.1", "clip_ratio/region_mean"),
                ("loss_type=vespo vespo_k_pos=1 vespo_lambda_pos=0.5 vespo_k_neg=0.3 vespo_lambda_neg=0", ""),
                ("loss_type=dr_grpo off_policy_mask_threshold=0.3", "sampling/off_policy_masked_ratio"),
                ("loss_type=grpo top_entropy_quantile=0", ""),
            ]
        ),
    ],
)
def test_each_loss_makes_trls_steps(train, algorithm, shares):
    config = train(algorithm)
    assert_trl_agrees(config)
    for name in shares.split():
        assert any(0 < share < 1 for share in column(config, name)), name


def test_masks_bonus_and_rewards_one_by_one_make_trls_steps_when_resumed_under_dp_tp_and_pp(
    train, tiny_model
):
    algorithm = f"{MASKS} multi_objective_aggregation=normalize_then_sum num_iterations=2 beta=0.1"
    shared = TWO_REWARDS, f"model={tiny_model(num_hidden_layers=2)}", "trainer.micro_batch_tokens=64"
    for steps, layout in ((2, "dp"), (4, "tp"), (6, "pp")):
        config = train(algorithm, *shared, f"max_steps={steps}", f"trainer.{layout}=2", "rollout.dp=1")
    lines = assert_trl_agrees(config, [patchy, sparse])
    assert column(config, "policy_entropy") == pytest.approx([line["entropy"] for line in lines], rel=1e-4)
    assert column(config, "entropy_coef") == pytest.approx([0.3, 0.4, 0.45, 0.45, 0.35, 0.25])
    assert None in [sample["reward"] for sample in tiny.read_log(config, "samples")]
    assert max(column(config, "sampling/off_policy_masked_ratio")) > 0


def test_the_entropy_quantile_takes_in_the_samples_that_have_no_gradient(train):
    rows = [{**row, "tie": index == 1} for index, row in enumerate(tiny.ROWS[:3])]
    config = train(
        "top_entropy_quantile=0.3", "trainer.micro_batch_tokens=64", rewards=[patchy], dataset=rows
    )
    assert column(config, "frac_reward_zero_std")[0] > 0
    assert_trl_agrees(config)


def test_rewards_one_by_one_are_filtered_one_by_one_and_failures_count_as_the_worst(train):
    scores = {  # of the first reward, the second, and one of weight 0
        "cancel": ([2, 0, 0, 0], [0, 1, 1, 1], [0] * 4),
        "flat": ([1, 1, None, 1], [3] * 4, [0, 1, 2, 3]),
        "failed": ([1, 1, 1, math.nan], [None] * 4, [0] * 4),
    }
    rewards = [
        {"name": lambda mark, index=index, **_: scores[mark[0]][index], "weight": weight}
        for index, weight in enumerate([1, 2, 0])
    ]
    algorithm = "multi_objective_aggregation=normalize_then_sum"
    overrides = "max_steps=1 batch_size=2 driver.dynamic_sampling=true data.shuffle=false"
    rows = [{"prompt": "Go", "mark": mark} for mark in scores]
    config = train(algorithm, *overrides.split(), rewards=rewards, dataset=rows)
    samples = tiny.read_log(config, "samples")
    assert [sample["reward"] for sample in samples] == [2, 2, 2, 2, 1, 1, 1, 0]
    by_hand = [-1.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, -1.5]  # whose variance is 6/7
    assert [s["advantage"] * math.sqrt(6 / 7) for s in samples] == pytest.approx(by_hand, rel=1e-3)
    assert (column(config, "dropped_uniform"), column(config, "frac_reward_zero_std")) == ([1], [0])


@pytest.mark.exhaustive
def test_an_environments_tokens_are_in_no_quantile_or_product(train):
    environment = {"environment_factory": f"{REWARDS}:Nagging"}
    config = train(MASKS, "rollout.max_completion_length=60", "optimizer.learning_rate=0.01", **environment)
    assert any("01" in "".join(map(str, s["tool_mask"])) for s in tiny.read_log(config, "samples"))
    assert_trl_agrees(config)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("shared", "layout"),
    [
        (f"episodes.agent={kit.__file__}:wandering rewards=[]", "trainer.micro_batch_tokens=16"),
        ("algorithm.num_minibatches=2", "trainer.cp=2"),
        ("lora={} driver.mode=one_step_off algorithm.num_iterations=1", "trainer.dp=2"),
    ],
    ids=["agent", "cp", "stale-lora"],
)
def test_no_layout_changes_the_masks(train, shared, layout):
    whole, split = train(MASKS, *shared.split()), train(MASKS, *shared.split(), layout, name="split")
    for found, expected in zip(tiny.step_metrics(split), tiny.step_metrics(whole), strict=True):
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)
    torch.testing.assert_close(tiny.final_weights(split), tiny.final_weights(whole), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("loss_type=cispo epsilon=0.1", "epsilon has no effect with algorithm.loss_type=cispo"),
        ("loss_type=cispo delta=3", "delta has no effect with algorithm.loss_type=cispo"),
        ("loss_type=cispo epsilon_high=0.28", "the largest ratio itself"),
        ("loss_type=sapo epsilon_high=0.28", "epsilon_high has no effect with algorithm.loss_type=sapo"),
        ("loss_type=vespo importance_sampling_level=sequence", "importance_sampling_level has no effect"),
        ("loss_type=vespo off_policy_correction=sequence_mask", "Use token_truncate or token_mask"),
        ("sapo_temperature_neg=2", "sapo_temperature_neg has no effect with algorithm.loss_type=dapo"),
        ("use_bias_correction_kl=false", "use_bias_correction_kl has no effect with algorithm.beta=0"),
        ("loss_type=sapo vespo_k_pos=1", "vespo_k_pos has no effect"),
        ("delta=0.5", "algorithm.delta"),
        ("off_policy_mask_threshold=0", "algorithm.off_policy_mask_threshold"),
        ("top_entropy_quantile=20", "algorithm.top_entropy_quantile"),
        ("entropy_target=1", "entropy_target has no effect without algorithm.use_adaptive_entropy"),
        ("use_adaptive_entropy=true entropy_coef_min=2", "above algorithm.entropy_coef_max"),
        ("use_adaptive_entropy=true entropy_coef_delta=0", "stays at 0"),
        ("multi_objective_aggregation=normalize_then_sum scale_rewards=none", "scale_rewards has no effect"),
        ("name=rloo sapo_temperature_pos=2", "has no effect with algorithm.name=rloo"),
        ("name=ppo use_adaptive_entropy=true", "has no effect with algorithm.name=ppo"),
    ],
)
def test_keys_without_an_effect_or_a_meaning_are_refused(overrides, message):
    with pytest.raises(syncline.InputError, match=message):
        load_config({"model": "a/b"}, keys(overrides))
