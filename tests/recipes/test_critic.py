"""PPO's critic: its weight, its warm-up and its adapters."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import syncline
from syncline.algorithms.value_loss import explained_variance
from syncline.checkpoint.convert import convert
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.run.first_release import without_newer_defaults
from syncline.run.provenance import pins_of
from tests import command, stock, tiny
from tests.recipes import plain, runs
from tests.recipes.test_roles import of_critic

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("reused_ranks", "no_report")]


@pytest.fixture(scope="module")
def tiny_model(tiny_model):
    return partial(tiny_model, num_hidden_layers=2)


@pytest.fixture(scope="module")
def reward_model(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model("qwen2"), tmp_path_factory.mktemp("reward") / "model")
    torch.manual_seed(1)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def ppo(tiny_model, tmp_path_factory):
    """Both models have adapters, the critic's head is new, and the sampler is a batch ahead."""
    project = runs.Project(tiny_model(), tmp_path_factory.mktemp("ppo"))
    del project.base["eval"], project.base["data"]["eval"]
    project.base["algorithm"] |= {"name": "ppo", "num_generations": 2, "critic_warmup": 3}
    project.base["optimizer"] |= {"schedule": "linear", "warmup_steps": 1}
    project.base |= {"lora": {"rank": 2}, "roles": {"critic": {"lora": {"rank": 3, "alpha": 6}}}}
    project.base["driver"] = {"mode": "one_step_off"}
    return project


def column(config, name):
    return [line[name] for line in tiny.read_log(config, "metrics")]


def test_explained_variance_by_hand():
    returns = np.array([0.0, 0.0, 1.0, 1.0])
    assert explained_variance(returns / 2 + 7, returns) == pytest.approx(0.75)
    assert explained_variance(-returns, returns) == pytest.approx(-3)
    assert explained_variance(returns[:3], np.full(3, 0.1)) is None  # whose variance rounds to more than 0
    assert explained_variance(returns[:0], returns[:0]) is None


def test_a_lora_critic_with_a_weight_and_a_warm_up_updates_as_pefts_does(run_config, reward_model, tmp_path):
    import peft

    keys = "name=ppo num_generations=2 beta=0.1 lam=0.8 num_iterations=2 critic_warmup=3 vf_coef=0.3"
    keys = [f"algorithm.{key}" for key in keys.split()]
    keys += [f"roles.critic.model={reward_model}", "roles.critic.lora={rank: 2, alpha: 4}"]
    still = run_config("still", *keys, "max_steps=1", "optimizer.learning_rate=0")
    config = run_config("run", *keys, "max_steps=6", "optimizer.learning_rate=0.01")
    for each in (still, config):
        syncline.train(each)
        convert(runs.checkpoint(each, each.max_steps), tmp_path / str(each.max_steps), "hf", role="critic")

    def load(steps):
        base = plain.value_model(reward_model)
        return peft.PeftModel.from_pretrained(base, tmp_path / str(steps), is_trainable=True).base_model.model

    def trained(model):
        return {name: each.detach() for name, each in model.named_parameters() if each.requires_grad}

    policy, critic, figures = plain.ppo(config, tiny.read_log(config, "samples"), load(1))
    stock.assert_same_update(trained(load(6)), trained(critic), trained(load(1)), 2e-3)
    start = stock.weights(stock.load(config.model.path))
    stock.assert_same_update(tiny.final_weights(config), stock.weights(policy), start, 3e-4)
    found = zip(
        *(column(config, name) for name in ("loss", "critic/loss", "critic/explained_variance")), strict=True
    )
    torch.testing.assert_close(torch.tensor([*found]), torch.tensor(figures), rtol=1e-4, atol=1e-4)
    assert column(config, "learning_rate") == [0] * 4 + [0.01] * 2  # the warm-up ends with its batch


def test_under_adam_the_weight_scales_the_critics_step_too(run_config):
    keys = ["algorithm.name=ppo", "max_steps=1", "optimizer.name=adamw", "optimizer.learning_rate=0.01"]
    syncline.train(config := run_config("run", *keys, "algorithm.vf_coef=0.25"))
    head = of_critic(runs.read_tensors(runs.checkpoint(config, 1)))["score.weight"]
    assert head.abs().median() == pytest.approx(0.0025, rel=1e-3)  # Adam's first step is its rate


def test_centring_keeps_the_level_of_the_rewards_from_both_models(run_config):
    def trained(level):
        config = run_config(f"run-{level}", "algorithm.name=ppo", "max_steps=2")
        syncline.train(
            config, rewards=[lambda completions, **_: [level + len(c) % 3 for c in map(str, completions)]]
        )
        return runs.read_tensors(runs.checkpoint(config, 2))

    torch.testing.assert_close(trained(1e6 + 0.3), trained(0), rtol=0, atol=1e-5)


def test_the_policy_its_schedule_and_the_sampler_wait_for_the_warm_up(ppo):
    config = ppo.unbroken
    assert column(config, "step") == [1, 2, 3, 4, 5, 6]
    assert column(config, "learning_rate") == pytest.approx([0, 0, 0, 0, 3e-3, 1.5e-3])
    assert column(config, "critic/learning_rate") == pytest.approx([0, 3e-3, 2.4e-3, 1.8e-3, 1.2e-3, 6e-4])
    assert [bool(moved) for moved in column(config, "sync/bytes")] == [False] * 3 + [True] * 3
    assert {s["step"]: s["versions"][0] for s in tiny.read_log(config, "samples")} == {
        **dict.fromkeys(range(1, 6), 0),
        6: 1,
    }
    saved = runs.read_tensors(ppo.checkpoint(3))
    assert not any(saved[name].any() for name in saved if name.startswith("model.") and "@" in name)
    assert all("lora" in name or name.startswith("score.") for name in of_critic(saved))
    assert all(each.any() for each in of_critic(saved).values() if each.shape[-1] == 3)  # every B


@pytest.mark.parametrize("step", [2, 4])
def test_a_resume_in_or_after_the_warm_up_is_exact(ppo, step, tmp_path):
    syncline.train(config := ppo.stopped_at(step, tmp_path / "run"))
    runs.assert_same_run(config, ppo.unbroken)
    runs.assert_same_bits(*(runs.read_tensors(runs.checkpoint(each, 6)) for each in (config, ppo.unbroken)))


@pytest.mark.parametrize(
    "layout", ["tp", *(pytest.param(axis, marks=pytest.mark.exhaustive) for axis in ("dp", "pp", "cp"))]
)
def test_a_lora_critic_resumes_on_another_layout(ppo, layout, tmp_path):
    syncline.train(config := ppo.stopped_at(2, tmp_path / "run", f"roles.critic.trainer.{layout}=2"))
    found, expected = (runs.read_tensors(runs.checkpoint(each, 6)) for each in (config, ppo.unbroken))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-5)


def test_other_adapters_on_the_critic_are_refused(ppo, tmp_path):
    with pytest.raises(InputError, match=r"(?s)belongs to another run.*roles\.critic\.lora was"):
        syncline.train(ppo.stopped_at(2, tmp_path / "run", "roles.critic.lora.rank=4"))
    convert(ppo.checkpoint(6), tmp_path / "copy", "flex")
    for change, was in [("roles.critic.lora.alpha=7", "lora.alpha=6"), ("roles.critic.lora=null", "lora")]:
        with pytest.raises(InputError, match=f"its critic was trained with roles.critic.{was}. Set"):
            ppo.train(tmp_path / "new", f"checkpoint.load_from={tmp_path / 'copy'}", change)


def test_a_lora_critics_rows_are_not_loaded_as_other_tokens(ppo, tmp_path):
    keys = "lora=null", "max_steps=1"
    saved = runs.checkpoint(ppo.train(tmp_path / "old", *keys, "model.add_tokens=[<|im_end|>]"), 1)
    with pytest.raises(InputError, match=r"its critic was trained with model.add_tokens for the ids \[\d+\]"):
        ppo.train(tmp_path / "new", *keys, "model.add_tokens=[<|im_start|>]", f"checkpoint.load_from={saved}")


def test_a_dcp_copy_has_each_optimizers_own_count_and_goes_on(ppo, tmp_path):
    import torch.distributed.checkpoint as dcp

    convert(ppo.checkpoint(5), tmp_path / "copy", "dcp")
    names = "model.layers.0.mlp.up_proj.lora_A.weight", "roles.critic.score.weight"
    counts = {f"optimizer.state.{name}.step": torch.zeros(()) for name in names}
    dcp.load(counts, checkpoint_id=tmp_path / "copy", no_dist=True)
    assert [*counts.values()] == [2, 5]
    keys = f"checkpoint.load_from={tmp_path / 'copy'}", "checkpoint.load_state=all"
    assert column(ppo.train(tmp_path / "run", *keys), "learning_rate") == pytest.approx([1.5e-3])


def test_plan_counts_moments_only_for_what_trains(ppo, tmp_path):
    config = ppo.config(tmp_path / "run")
    planned = json.loads(command.syncline("plan", config, "--json").out.splitlines()[-1])
    saved = runs.read_tensors(ppo.checkpoint(6))
    model = stock.load(config.model.path)
    frozen = model.num_parameters() + model.base_model.num_parameters()
    state = sum(rank["trainer_state"] for rank in planned["ranks"])
    assert state == 4 * (frozen + sum(each.numel() for each in saved.values()))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("roles.critic.lora.adapter=any", "Give it as roles.critic.model"),
        ("roles.critic.lora.target_modules=[fc]", r"roles\.critic\.lora\.target_modules has 'fc'"),
        ("algorithm.vf_coef=0", "critic_warmup has no effect with algorithm.vf_coef=0"),
        ("trainer.pipeline.timeline_step=4 algorithm.num_iterations=2", "critic_warmup, which lasts 4 steps"),
    ],
)
def test_refusals(ppo, keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        ppo.train(tmp_path / "run", *keys.split())


def test_a_warm_up_whose_last_batch_ends_the_run_is_warned_of(ppo, tmp_path, caplog):
    ppo.train(tmp_path / "run", "max_steps=2", "algorithm.critic_warmup=1", "algorithm.num_iterations=2")
    assert "the policy won't train" in caplog.text


def test_a_run_of_the_first_release_stays_uncentred_at_every_resume():
    config = load_config(load_config({"model": "any", "algorithm": {"name": "ppo"}}), ["max_steps=2"])
    first = {"fingerprints": {}}
    states = {}, first, {"pins": pins_of(first).model_dump(mode="json")}
    assert [without_newer_defaults(config, each).algorithm.center_values for each in states] == [
        True,
        False,
        False,
    ]
    with pytest.raises(InputError, match="center_values=true, but the run .* began without it"):
        without_newer_defaults(load_config(config, ["algorithm.center_values=true"]), first)
