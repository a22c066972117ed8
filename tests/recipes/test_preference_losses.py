"""Each of DPO's and KTO's losses makes TRL's update, with the policy away from the reference, on any layout."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F

import syncline
from syncline.algorithms.dpo_loss import PAIR_LOSSES
from syncline.config.algorithm import ALGORITHMS
from syncline.config.load import load_config
from syncline.recipes.commands import evaluate
from tests import stock, tiny
from tests.matrix import case
from tests.recipes import plain
from tests.recipes.lessons import LABELLED, PAIRS, TALKS, offline_config
from tests.recipes.test_offline_against_trl import TEXT_PAIRS, TRAINERS, WHOLE_PAIRS, assert_as_trl, run_trl

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")

SMOOTHED = ("robust", "udpo", "exo_pair", "aot", "aot_unpaired")
SPLIT = "trainer={dp: 2, micro_batch_tokens: 40}"  # each pair runs alone
OTHER_LAYOUTS = ("trainer={tp: 2, pp: 2}", "trainer={cp: 2}")
# Between them these have every loss and every kind of reduction. The weights make the gradients alike in size.
WEIGHED = {
    "loss_type": ["sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "udpo", "sft"],
    "loss_weights": [100, 800, 50, 200, 150, 90, 60, 110, 300],
    "label_smoothing": 0.2,
    "discopop_tau": 0.3,
    "f_divergence_type": "js_divergence",
    "use_weighting": True,
}
SORTED = {
    "loss_type": ["aot", "aot_unpaired", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"],
    "loss_weights": [1, 1.1, 0.9, 0.5, 0.03, 1.2, 0.8],
    "label_smoothing": 0.2,
    "ld_alpha": 0.4,
}
SINGLE = [
    {"loss_type": name, **({"label_smoothing": 0.2} if name in SMOOTHED else {})} for name in PAIR_LOSSES
]
SINGLE += [{"loss_type": "udpo"}, {"ld_alpha": 0.0}, {"loss_type": ["sigmoid", "sft"]}]
SINGLE += [{"use_weighting": True, "loss_weights": [100]}, {"f_divergence_type": "js_divergence"}]
SINGLE += [{"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 1.0}]
DIVERGENCES = [
    {"f_divergence_type": "forward_kl"},
    {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.3},
]


@pytest.fixture(scope="module")
def models(tiny_model, tmp_path_factory):
    """A policy, and a reference from which it differs by a few nats an answer."""
    policy = tiny_model(num_hidden_layers=2)
    reference = shutil.copytree(policy, tmp_path_factory.mktemp("reference") / "model")
    model, generator = stock.load(policy), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.015 * torch.randn(parameter.shape, generator=generator)
    model.save_pretrained(reference)
    return policy, reference


@pytest.fixture
def configure(models, tmp_path):
    def make(algorithm, keys, *overrides, name="run", rows=None):
        keys = json.dumps({"name": algorithm, "beta": 0.5, **keys})
        usual = [f"algorithm={keys}", f"roles.reference.model={models[1]}", "batch_size=9", "max_steps=2"]
        usual += ["optimizer.learning_rate=0.004", "optimizer.max_grad_norm=1000"]
        return offline_config(models[0], tmp_path / name, algorithm, *usual, *overrides, rows=rows)

    return make


def assert_trains_as_trl(configure, algorithm, keys, *overrides, rows, layouts=("trainer={}",), names=()):
    expected = run_trl(configure(algorithm, keys, *overrides, rows=rows), rows, beta=0.5, **keys)
    for index, layout in enumerate(layouts):
        syncline.train(
            config := configure(algorithm, keys, *overrides, layout, name=f"run{index}", rows=rows)
        )
        assert_as_trl(config, *expected, [*TRAINERS[algorithm][2], *names])
        first_evaluation, first_step = tiny.read_log(config, "metrics")[:2]
        assert first_evaluation["eval/loss"] == pytest.approx(first_step["loss"], rel=1e-5)
        assert abs(first_step["rewards/margins"]) > 0.01
    return config


def test_the_table_has_every_loss_that_a_config_can_name():
    assert (
        set(PAIR_LOSSES) == set(ALGORITHMS["dpo"].loss_types) == {*WEIGHED["loss_type"], *SORTED["loss_type"]}
    )


@pytest.mark.parametrize(
    "keys", [case(each, always=each in DIVERGENCES) for each in SINGLE + DIVERGENCES], ids=str
)
def test_each_dpo_loss_equals_trl(configure, keys):
    assert_trains_as_trl(configure, "dpo", keys, rows=PAIRS)


@pytest.mark.parametrize("layouts", [case((SPLIT,), always=True), case(OTHER_LAYOUTS, always=False)], ids=str)
@pytest.mark.parametrize("keys", [WEIGHED, SORTED], ids=["weighed", "sorted"])
def test_a_split_step_of_mixed_losses_equals_trl_on_the_whole_batch(configure, keys, layouts):
    config = assert_trains_as_trl(configure, "dpo", keys, rows=PAIRS, layouts=layouts)
    at_start = tiny.read_log(config, "metrics")[0]
    in_twos = evaluate(load_config(config, ["batch_size=2", "trainer={}"]), None)
    assert in_twos["eval/loss"] == pytest.approx(at_start["eval/loss"], rel=1e-5)


@pytest.mark.parametrize("layouts", [case((SPLIT,), always=True), case(OTHER_LAYOUTS, always=False)], ids=str)
def test_a_split_step_of_kto_equals_trl_on_the_whole_batch(configure, layouts):
    keys = {"desirable_weight": 0.7, "undesirable_weight": 1.5}
    config = assert_trains_as_trl(configure, "kto", keys, rows=LABELLED, layouts=layouts, names=["kl"])
    assert all(step["kl"] > 0.1 for step in tiny.step_metrics(config))


TEXTS = [
    {"prompt": asked, "completion": f" {good}", "label": i % 2 == 0}
    for i, (asked, good, _) in enumerate(TALKS)
]


@pytest.mark.parametrize(
    ("keys", "rows"),
    [
        case({"loss_type": "apo_zero_unpaired", "undesirable_weight": 2.0}, LABELLED, always=True),
        case({}, TEXTS, always=False),
    ],
)
def test_kto_s_other_loss_and_rows_of_text_equal_trl(configure, keys, rows):
    assert_trains_as_trl(configure, "kto", keys, rows=rows)


@pytest.mark.parametrize(
    "rows", [case(PAIRS, always=True), case(TEXT_PAIRS, always=False), case(WHOLE_PAIRS, always=False)]
)
def test_kto_unpairs_as_trl_does(configure, rows):
    expected = run_trl(configure("kto", {}, "batch_size=18", rows=rows), rows, beta=0.5)
    syncline.train(config := configure("kto", {}, rows=rows))
    assert_as_trl(config, *expected, ["kl", *TRAINERS["kto"][2]])


def test_a_last_row_alone_is_not_its_own_kl(configure):
    syncline.train(
        config := configure("kto", {}, "batch_size=8", "max_steps=null", "epochs=1", rows=LABELLED)
    )
    last = tiny.step_metrics(config)[-1]
    assert last["kl"] == 0 and last["rewards/chosen"] > 0.1
    assert last["loss"] == pytest.approx(torch.tensor(-last["rewards/chosen"]).sigmoid().item(), rel=1e-4)


def test_kto_s_result_evaluates_against_the_run_s_reference(models, tmp_path):
    config = offline_config(models[0], tmp_path / "run", "kto", "max_steps=1")
    last = syncline.train(config)
    again = evaluate(load_config(config, [f"model={config.output_dir}/final"]), None)
    assert again == pytest.approx({name: last[name] for name in again}, abs=1e-5)
    assert again["eval/rewards/margins"] > 0.01
    assert "--- Desirable" in (tmp_path / "run/example.txt").read_text()


def test_online_dpo_sorts_each_step_s_pairs_and_adds_the_chosen_tokens_likelihood(run_config, models):
    keys = "{name: online_dpo, num_generations: 4, beta: 0.5, loss_type: [aot_unpaired, sft], loss_weights: [1, 0.3]}"
    overrides = [f"model={models[0]}", f"roles.reference.model={models[1]}", f"algorithm={keys}"]
    syncline.train(config := run_config("run", *overrides, "max_steps=1", "trainer.micro_batch_tokens=20"))
    policy, reference = map(plain.language_model, models)
    sides = [[s for s in tiny.read_log(config, "samples") if s["advantage"] == sign] for sign in (1, -1)]
    assert len(sides[0]) > 1

    def logprobs(model, side):
        return [plain.logprobs_and_entropies(model, sample, 1.0)[0] for sample in side]

    chosen, rejected = (
        torch.stack(
            [(p - r.detach()).sum() for p, r in zip(logprobs(policy, s), logprobs(reference, s), strict=True)]
        )
        for s in sides
    )
    loss = -F.logsigmoid(0.5 * (chosen.sort().values - rejected.sort().values)).mean()
    plain.stepper(policy, config.optimizer)(loss - 0.3 * torch.cat(logprobs(policy, sides[0])).mean())
    stock.assert_same_update(
        tiny.final_weights(config), stock.weights(policy), stock.weights(stock.load(models[0]))
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("name: dpo, label_smoothing: 0.1", "label_smoothing has no effect unless .* robust"),
        ("name: dpo, loss_type: robust, label_smoothing: 0.5", "label_smoothing=0.5 must be"),
        ("name: dpo, loss_type: exo_pair", "such as 0.001"),
        ("name: dpo, loss_type: [sigmoid, sft], loss_weights: [1]", "one weight for each"),
        ("name: dpo, loss_weights: [0]", "at least one above 0"),
        ("name: dpo, discopop_tau: 0.1", "discopop_tau has no effect"),
        ("name: dpo, loss_type: sft, ld_alpha: 0.5", "ld_alpha has no effect"),
        ("name: dpo, f_alpha_divergence_coef: 0.1", "f_alpha_divergence_coef has no effect"),
        ("name: dpo, loss_type: [ipo, aot], f_divergence_type: forward_kl", "isn't defined for the loss aot"),
        ("name: dpo, loss_type: aot, use_weighting: true", "take apart"),
        ("name: online_dpo, use_weighting: true", "in online_dpo it has"),
        ("name: dpo, desirable_weight: 2", "no effect with algorithm.name=dpo"),
        ("name: kto, label_smoothing: 0.1", "no effect with algorithm.name=kto"),
        ("name: kto, loss_type: sigmoid", "isn't a loss of kto"),
        ("name: kto, loss_type: KTO", 'Did you mean "kto". Its losses are kto, apo_zero_unpaired.$'),
        ("name: dpo, loss_type: [ipo, simple]", r'^[^\n]*"simple", which .* one of sigmoid, .*, sft.$'),
        ("name: grpo, loss_type: [dapo]", "grpo takes one loss. Use one of dapo, .*, vespo.$"),
        ("name: sft, loss_type: nll", "loss_type has no effect with algorithm.name=sft. Remove it.$"),
        ("name: sft, colour: blue", "The keys of sft are name, loss, router_aux_loss_coef.$"),
        ("name: kto", "batch_size=1, but KTO"),
    ],
)
def test_keys_that_would_do_nothing_or_harm_are_refused(keys, message):
    with pytest.raises(syncline.InputError, match=message):
        load_config({"model": "a/b", "batch_size": 1}, [f"algorithm={{{keys}}}"])


def test_a_config_of_another_algorithm_takes_dpo_s_defaults_when_it_is_renamed():
    config = load_config(load_config({"model": "a/b", "algorithm": {"name": "grpo"}}), ["algorithm.name=dpo"])
    assert (config.algorithm.beta, config.algorithm.loss_type) == (0.1, "sigmoid")
