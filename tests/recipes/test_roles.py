"""A run's other models through checkpoints, lost workers, `plan` and `check`."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from typer.testing import CliRunner

import syncline
from syncline.checkpoint.convert import convert
from syncline.checkpoint.verify import verify
from syncline.cli import checkpoint as commands
from syncline.errors import InputError, RunError
from syncline.shards.box import Shard
from syncline.trainer.trainer import Trainer
from tests import command, faults, tiny
from tests.driver import faults as losses
from tests.recipes.runs import (
    Project,
    assert_same_bits,
    assert_same_run,
    checkpoint,
    read_tensors,
    saved_steps,
)

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")


@pytest.fixture(scope="module")
def tiny_model(tiny_model):
    return partial(tiny_model, num_hidden_layers=2)


@pytest.fixture(scope="module")
def ppo(tiny_model, tmp_path_factory):
    project = Project(tiny_model(), tmp_path_factory.mktemp("ppo"))
    del project.base["eval"], project.base["data"]["eval"]
    project.base["algorithm"] |= {"name": "ppo", "num_generations": 2}
    critic = {
        "model": str(tiny_model("qwen3")),
        "optimizer": {"learning_rate": 1e-3, "eps": 1e-5},
    }
    project.base["roles"] = {"critic": critic}
    return project


def of_critic(tensors):
    return {
        name.removeprefix("roles.critic."): t
        for name, t in tensors.items()
        if name.startswith("roles.critic.")
    }


def test_a_resume_is_exact(ppo, tmp_path):
    config = ppo.stopped_at(3, tmp_path / "run")
    syncline.train(config)
    assert_same_run(config, ppo.unbroken)
    assert_same_bits(read_tensors(checkpoint(config, 6)), read_tensors(ppo.checkpoint(6)))
    assert of_critic(read_tensors(ppo.checkpoint(6)))["model.norm.weight@exp_avg"].any()


def test_each_role_resumes_on_a_layout_of_its_own_beside_a_sampler(ppo, tmp_path):
    layouts = ["roles.critic.trainer={dp: 2}", "roles.reference.trainer.pp=2", "driver.mode=disaggregated"]
    config = ppo.stopped_at(4, tmp_path / "run", *layouts)
    syncline.train(config)
    assert tiny.sampled_tokens(config) == tiny.sampled_tokens(ppo.unbroken)
    torch.testing.assert_close(
        read_tensors(checkpoint(config, 6)), read_tensors(ppo.checkpoint(6)), rtol=1e-3, atol=2e-5
    )


def test_a_lost_rank_costs_the_critic_nothing_with_lora_too(ppo, tmp_path, caplog, new_ranks):
    keys = ["max_steps=3", "lora.rank=2", "roles.critic.trainer.tp=2"]
    calm, disturbed = ppo.train(tmp_path / "calm", *keys), ppo.config(tmp_path / "disturbed", *keys)
    assert "error" not in losses.train(disturbed, "trainer killed in a step")
    assert "restart 1 of 2" in caplog.text
    saved = read_tensors(checkpoint(disturbed, 3))
    assert_same_bits(saved, read_tensors(checkpoint(calm, 3)))
    assert not [name for name in of_critic(saved) if "lora" in name]
    assert all("lora" in name for name in saved if not name.startswith("roles."))


def test_a_failure_after_only_one_model_has_stepped_saves_nothing(ppo, tmp_path, monkeypatch):
    optim_step = syncline.Runtime.optim_step

    def failing(self, model="policy", *args, **kwargs):
        if model == "critic" and self.steps_done == 3:
            raise RunError("planted")
        return optim_step(self, model, *args, **kwargs)

    monkeypatch.setattr(syncline.Runtime, "optim_step", failing)
    config = ppo.config(tmp_path / "run", "checkpoint.every=auto")
    with pytest.raises(RunError, match="planted"):
        syncline.train(config)
    assert saved_steps(config) == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("roles.critic.model=null", "roles.critic.model"),
        ("roles.reference.model=OTHER", "roles.reference.model"),
        ("roles.critic.optimizer={name: sgd, eps: 1e-8}", "roles.critic.optimizer.name is now 'sgd'"),
    ],
)
def test_another_model_or_optimizer_makes_another_run(override, message, ppo, tiny_model, tmp_path):
    config = ppo.stopped_at(3, tmp_path / "run", override.replace("OTHER", str(tiny_model("qwen3"))))
    with pytest.raises(InputError, match=f"(?s)belongs to another run.*{message}"):
        syncline.train(config)


def test_load_from_takes_the_critic_only_if_the_run_has_one(ppo, tmp_path):
    saved, keys = (
        read_tensors(ppo.checkpoint(6)),
        ["max_steps=1", f"checkpoint.load_from={ppo.checkpoint(6)}"],
    )
    still = ["optimizer.learning_rate=0", "roles.critic.optimizer.learning_rate=0"]
    found = read_tensors(checkpoint(ppo.train(tmp_path / "ppo", *keys, *still), 1))
    weights = [name for name in saved if "@" not in name]
    assert_same_bits([found[name] for name in weights], [saved[name] for name in weights])
    grpo = ppo.train(tmp_path / "grpo", *keys, "algorithm.name=grpo", "roles.critic=null")
    assert not of_critic(read_tensors(checkpoint(grpo, 1)))


def test_the_commands_know_the_critic(ppo, tmp_path):
    saved = read_tensors(ppo.checkpoint(6))
    shown = CliRunner().invoke(commands.app, ["inspect", str(ppo.checkpoint(6))]).output
    assert "critic steps     6" in shown and "critic moments   50 tensors" in shown

    convert(ppo.checkpoint(6), tmp_path / "dcp", "dcp")
    convert(tmp_path / "dcp", tmp_path / "flex", "flex")
    assert_same_bits(read_tensors(tmp_path / "flex"), saved)
    convert(tmp_path / "flex", tmp_path / "critic", "hf", role="critic")
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "critic")
    assert_same_bits(critic.state_dict(), {n: t for n, t in of_critic(saved).items() if "@" not in n})
    convert(tmp_path / "flex", tmp_path / "policy", "hf")
    assert_same_bits(read_tensors(tmp_path / "policy"), tiny.final_weights(ppo.unbroken))

    (tmp_path / "flex/roles/critic/config.json").write_text("{}")
    with pytest.raises(InputError, match=r"roles/critic/config\.json"):
        verify(tmp_path / "flex")
    with pytest.raises(InputError, match="holds only: policy, critic"):
        convert(ppo.checkpoint(6), tmp_path / "none", "hf", role="teacher")


def test_plan_counts_every_model(ppo, tmp_path):
    convert(ppo.checkpoint(6), tmp_path / "judge", "hf", role="critic")
    config = ppo.config(tmp_path / "run", f"rewards={tmp_path}/judge", "roles.critic.trainer.pp=2")
    planned = json.loads(command.syncline("plan", config, "--json").out.splitlines()[-1])
    policy, critic = (
        sum(tensor.numel() for tensor in tensors.values())
        for tensors in (tiny.final_weights(ppo.unbroken), read_tensors(tmp_path / "judge"))
    )
    assert [model["name"] for model in planned["other_models"]] == ["reference", "critic", "rewards/judge"]
    assert len(planned["ranks"]) == 2
    assert sum(rank["trainer_state"] for rank in planned["ranks"]) == (12 + 4) * (policy + critic)


def gradients_are_a_thousandth_too_large():
    sound = Trainer.gradients
    Trainer.gradients = lambda *args: [Shard(s.spec, 1.001 * s.tensor) for s in sound(*args)]


def test_check_finds_a_fault_that_only_the_critics_layout_has(ppo, tmp_path, monkeypatch):
    config = ppo.config(tmp_path / "run", "roles.critic.trainer.tp=2", "rollout.max_completion_length=3")
    ended = command.syncline("check", config)
    assert ended.status == 0 and "critic (dp=1 tp=2 pp=1), its gradient" in ended.out
    faults.plant(monkeypatch, gradients_are_a_thousandth_too_large)
    ended = command.syncline("check", config)
    assert [line.split()[1] for line in ended.out.splitlines() if line.startswith("DIFFERS")] == ["critic"]


def test_a_reference_of_its_own_is_the_one_that_dpo_uses(run_config, tiny_model):
    row = {"prompt": "Go", "chosen": " on", "rejected": " off"}
    other = tiny_model("qwen3")
    base = {
        "model": str(tiny_model()),
        "output_dir": run_config("run").output_dir,
        "max_steps": 1,
        "device": "cpu",
    }
    config = {**base, "algorithm": {"name": "dpo"}, "lora": {}, "roles": {"reference": {"model": str(other)}}}
    metrics = syncline.train(config, dataset=[row])

    def chosen_logprob(folder):
        ids = transformers.AutoTokenizer.from_pretrained(folder)(
            "Go on<|im_end|>", return_tensors="pt"
        ).input_ids
        logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, 1:-1]
        return logits.log_softmax(-1).gather(1, ids[0, 2:, None]).sum().item()

    expected = 0.1 * (chosen_logprob(tiny_model()) - chosen_logprob(other))
    assert metrics["rewards/chosen"] == pytest.approx(expected, abs=1e-4)


def test_a_model_with_other_tokens_is_refused(ppo, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "other")
    text = (folder / "tokenizer.json").read_text()
    (folder / "tokenizer.json").write_text(text.replace("<|im_start|>", "<|begin|>"))
    with pytest.raises(
        InputError, match=r"roles\.critic\.model: .* doesn't have the policy's token '<\|im_start"
    ):
        ppo.train(tmp_path / "run", f"roles.critic.model={folder}")
