"""Training on the general path, against stock transformers and PEFT. benchmarks/model_types.py takes every type."""

import shutil
from itertools import chain
from pathlib import Path

import pytest
import torch
import transformers

import syncline
from syncline.config.inputs import ModelConfig
from syncline.errors import InputError
from syncline.models.classifier import find_classifier
from syncline.models.general import logits
from syncline.packed import PackedBatch
from syncline.recipes.plan import make_plan
from syncline.runtime.inputs import read_model
from syncline.sampling import Request, Sampling
from syncline.trainer.memory import token_size
from tests import command, ranks, stock, tiny
from tests.matrix import case
from tests.models import against_stock
from tests.recipes import plain, runs
from tests.recipes.lessons import offline_config

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")

EXAMPLES = stock.ragged_examples(groups=2)
TRUST = "model.trust_remote_code=true"
ZERO3 = ["trainer.dp=2", "trainer.sharding.stage=3"]


def gradients_of(model, temperature=1.0):
    stock.policy_loss(model, EXAMPLES, temperature).backward()
    return {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in model.named_parameters()}


def whole(by_rank):
    tensors = {}
    for shard in (shard for shards in by_rank for shard in shards):
        name, shape, box = shard.spec
        tensors.setdefault(name, torch.zeros(shape))[tuple(map(slice, *box))] = shard.tensor
    return tensors


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        case("nemotron_h", "", always=True),  # a hybrid with experts and a stored buffer
        case("rwkv", "", always=True),
        case("phi3", "", always=True),  # with longrope
        case("gpt2", "lora.rank=3", always=True),
        case(
            "jamba",
            "trainer.dp=2 trainer.sharding.stage=3 trainer.activation_checkpointing=true",
            always=True,
        ),
        case("mamba", "lora.rank=3 trainer.dp=2", always=False),
        case("zamba2", "trainer.dp=2 trainer.sharding.stage=3", always=False),  # its layers share weights
        case("deepseek_v4", "trainer.dp=2", always=False),  # integer buffers
        case("xlm", "trainer.activation_checkpointing=true", always=False),
        *(case(name, "", always=False) for name in ("llama4_text", "moshi", "roberta", "marian", "dory")),
    ],
)
def test_a_grpo_step_is_stocks(any_model, tmp_path, model_type, overrides):
    folder = any_model(model_type)
    config = against_stock.grpo_step(folder, tmp_path, overrides.split())
    against_stock.assert_step_equals_stock(folder, config)


@pytest.mark.parametrize(
    ("model_type", "changes", "form"),
    [
        ("cohere", {}, (0.0625, None)),
        ("vaultgemma", {"final_logit_softcapping": 2.0}, (1, 2)),
        ("gptj", {}, (1, None)),  # with a bias
        ("dory", {}, None),
    ],
)
def test_each_form_of_head_in_chunks_with_entropies(any_model, monkeypatch, model_type, changes, form):
    monkeypatch.setattr(logits, "CHUNK_LOGITS", 10 * tiny.VOCAB_SIZE)
    folder = any_model(model_type, **changes)
    model, total = stock.load(folder), 0
    for each in EXAMPLES:
        logprobs = stock.distributions(model, each.prompt_ids, each.completion_ids, 0.7)
        total += logprobs[range(len(logprobs)), each.completion_ids].sum() + (logprobs.exp() * logprobs).sum()
    total.backward()

    class Loss:
        needs_entropy = True

        def __call__(self, outputs, batch, entropies):
            return (outputs - entropies).sum()

    with ranks.start(folder, publish=False) as run:
        policy = run.models["policy"]
        policy.forward_backward(PackedBatch.of(stock.sequences(EXAMPLES), 0.7), Loss())
        ranks.assert_shards_match(policy.gradients(1), {n: p.grad for n, p in model.named_parameters()})
        (head,) = run.trainers.call(lambda worker: worker.trainers["policy"].decoder.head)
    assert (head and (head.scale, head.cap)) == (form and pytest.approx(form))


@pytest.mark.parametrize("stage", [case(stage, always=stage == 3) for stage in range(4)])
def test_ranks_whose_tokens_go_to_different_experts(own_model, stage):
    folder, model = own_model()
    layout = ranks.trainer_keys(f"dp=2 stage={stage} micro_batch_tokens=40")
    with ranks.start(folder, f"{TRUST} {layout}", publish=False) as run:
        ranks.assert_shards_match(run.accumulated_gradients(EXAMPLES), gradients_of(model))
        run.forward_backward(EXAMPLES[:1], ranks.policy_gradient)  # one rank is idle
        found = run.models["policy"].gradients()
    model.zero_grad()
    stock.policy_loss(model, EXAMPLES[:1]).backward()
    expected = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in model.named_parameters()}
    ranks.assert_shards_match(found, expected)


def test_bfloat16_is_near_stock_and_the_same_with_and_without_fsdp(any_model):
    folder, found = any_model("qwen2_moe"), []
    for layout in ("activation_checkpointing=true", "dp=2 stage=1"):
        with ranks.start(
            folder, f"dtype=bfloat16 {ranks.trainer_keys(layout + ' micro_batch_tokens=1')}"
        ) as run:
            found.append((run.logprobs(EXAMPLES), whole(run.gradients(EXAMPLES))))
            run.generate([Request([1, 5, 9], 8, 0)], Sampling())
            assert all(run.trainers.call(lambda worker: worker.trainers["policy"].decoder.head is not None))
    (logprobs, gradients), (sharded_logprobs, sharded_gradients) = found
    assert [*chain(*logprobs)] == pytest.approx([*chain(*sharded_logprobs)], abs=1e-5)
    model = stock.load(folder)
    wanted = torch.cat([stock.logprobs(model, each.prompt_ids, each.completion_ids) for each in EXAMPLES])
    assert 1e-4 < (torch.tensor([*chain(*logprobs)]) - wanted).abs().mean() < 0.1
    for name, gradient in gradients.items():
        assert (sharded_gradients[name] - gradient).norm() <= 1e-2 * gradient.norm(), name


def test_a_run_that_changes_layout_is_stocks_run(any_model, run_config):
    folder = any_model("gpt_neox")
    common = [f"model={folder}", "max_steps=2", "algorithm.beta=0.5", "rollout.max_completion_length=6"]
    common += ["optimizer={name: adamw, eps: 1e-3, learning_rate: 0.003}"]
    syncline.train(run_config("run", *common, *ZERO3, "max_steps=1"))
    syncline.train(config := run_config("run", *common))
    model, steps = stock.replay(config, tiny.read_log(config, "samples"))
    norms = [line["grad_norm"] for line in tiny.step_metrics(config)]
    assert norms == pytest.approx([norm for _, norm in steps], rel=1e-4)
    ids = torch.arange(3, 40)[None]
    exported = stock.load(Path(config.output_dir, "final"))
    torch.testing.assert_close(exported(ids).logits, model(ids).logits, rtol=0, atol=1e-4)


def test_adapters_reach_an_async_sampler_and_their_base_is_the_reference(any_model, run_config):
    overrides = [f"model={any_model('gpt2')}", "lora={rank: 3}", "algorithm.beta=0.5", "driver.mode=async"]
    syncline.train(config := run_config("run", *overrides, "optimizer.learning_rate=0.03", "max_steps=5"))
    first, *_, last = tiny.step_metrics(config)
    assert first["kl"] == 0 < last["kl"]
    assert max(version for line in tiny.read_log(config, "samples") for version in line["versions"]) > 0


def test_ppo_and_its_critic(any_model, run_config, tmp_path):
    folder = any_model("gpt2")
    critic = shutil.copytree(folder, tmp_path / "critic")
    torch.manual_seed(1)
    transformers.AutoModelForSequenceClassification.from_pretrained(critic, num_labels=1).save_pretrained(
        critic
    )
    overrides = [f"model={folder}", f"roles.critic.model={critic}", "algorithm.name=ppo", "max_steps=2"]
    syncline.train(config := run_config("run", *overrides, "optimizer.learning_rate=0.01"))
    _, trained, losses = plain.ppo(config, tiny.read_log(config, "samples"))
    names = "loss", "critic/loss", "critic/explained_variance"
    found = [[line[name] for name in names] for line in tiny.step_metrics(config)]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(losses), rtol=1e-4, atol=1e-4)
    saved = runs.read_tensors(runs.checkpoint(config, 2))
    for name, weight in stock.weights(trained).items():
        torch.testing.assert_close(saved[f"roles.critic.{name}"], weight, rtol=0, atol=1e-5)


@pytest.mark.parametrize("algorithm", [case("reward_model", always=True), case("dpo", always=False), "sft"])
def test_offline_algorithms_learn_and_export(any_model, tmp_path, algorithm):
    folder = any_model("opt", word_embed_proj_dim=24)
    syncline.train(config := offline_config(folder, tmp_path / "run", algorithm, "max_steps=4"))
    before, *_, after = (
        line["eval/loss"] for line in tiny.read_log(config, "metrics") if "eval/loss" in line
    )
    assert after < before
    kind = transformers.AutoModelForCausalLM
    if algorithm == "reward_model":
        kind = transformers.AutoModelForSequenceClassification
    _, report = kind.from_pretrained(tmp_path / "run" / "final", output_loading_info=True)
    assert not any(report.values())


def test_check_and_plan(any_model, run_config):
    config = run_config(
        "run", f"model={any_model('gpt2')}", "rollout.max_completion_length=4", "lora={rank: 2}"
    )
    assert command.syncline("check", config, *ZERO3).status == 0
    assert "path      general: its family, gpt2" in command.syncline("plan", config).out
    ended = command.syncline("check", config, "--layers=1")
    assert ended.status == 2
    assert "--layers needs the tuned path" in ended.err


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        case("rwkv", {"rescale_every": 1}, always=True),
        case("marian", {}, always=False),
        case("vaultgemma", {"attn_logit_softcapping": 1.0}, always=True),
    ],
)
def test_check_agrees_with_transformers(any_model, run_config, model_type, changes):
    config = run_config("run", f"model={any_model(model_type, **changes)}", "rollout.max_completion_length=4")
    assert (ended := command.syncline("check", config)).status == 0, ended.out


def test_the_plan_has_what_a_rank_holds_under_zero_3(any_model, run_config):
    folder = any_model("gpt2")
    plan = make_plan(run_config("run", f"model={folder}", *ZERO3))
    assert plan.parameters == stock.load(folder).num_parameters()

    def held_bytes(worker):
        return sum(each.to_local().nbytes for each in worker.trainers["policy"].decoder.parameters())

    with ranks.start(folder, ZERO3, publish=False) as run:
        assert run.trainers.call(held_bytes) == [rank.trainer_state for rank in plan.ranks]
    assert plan.ranks[0].trainer_state < 0.51 * 4 * plan.parameters


def test_one_line_says_which_path_it_is(any_model, caplog):
    for _ in range(2):
        ranks.start(any_model("gpt2", n_layer=1), publish=False).close()
    (line,) = [each.getMessage() for each in caplog.records if "general path" in each.getMessage()]
    assert "as its family, gpt2, has no tuned path" in line
    assert "no tp, pp or ep" in line


@pytest.mark.parametrize(
    "setting",
    [
        "trainer.tp=2",
        "trainer.pp=2",
        "trainer.cp=2",
        "trainer.ep=2 trainer.dp=2",
        "rollout.tp=2",
        "rollout.pp=2",
        "rollout.engine=vllm driver.mode=disaggregated",
        "algorithm.router_aux_loss_coef=0.1",
    ],
)
def test_what_needs_the_tuned_path_is_refused_by_name(any_model, run_config, setting):
    with pytest.raises(InputError, match=f"{setting.split('=')[0]}.* needs the tuned path.*qwen2_moe"):
        make_plan(run_config("run", f"model={any_model('qwen2_moe')}", *setting.split()))


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("xlnet", "", "depends on the tokens after it"),
        ("reformer", "", "no backward pass"),
        ("mamba", "lora.target_modules=[dt_proj]", "'dt_proj'.* in_proj, x_proj"),
        ("bert", "algorithm.name=reward_model", "has bert.pooler.*only score.weight"),
        ("xlstm", "dtype=bfloat16", "fails in bfloat16. Set dtype=float32"),
    ],
)
def test_refused_models(any_model, model_type, overrides, message):
    with pytest.raises(InputError, match=message):
        ranks.start(any_model(model_type), overrides)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("capacity", "depend on the other samples"),
        ("no_grad", r"runs layers.0.experts.\d+ without gradients"),
    ],
)
def test_refused_code(own_model, fault, message):
    with pytest.raises(InputError, match=message):
        ranks.start(own_model(fault)[0], TRUST)


def test_a_few_near_ties_in_a_router_refuse_no_model(own_model):
    folder, model = own_model("near_ties")
    with ranks.start(folder, TRUST, publish=False) as run:
        (found,) = run.logprobs(EXAMPLES[:1])
    expected = stock.logprobs(model, EXAMPLES[0].prompt_ids, EXAMPLES[0].completion_ids)
    assert found == pytest.approx(expected.tolist(), abs=1e-4)


def test_code_with_no_base_model_is_no_critic(own_model):
    with pytest.raises(InputError, match="a critic .* its 'layers' gives none"):
        ranks.start(own_model()[0], f"{TRUST} algorithm.name=ppo")


def test_a_reward_models_adapter_reads_no_more_than_its_context(any_model, tmp_path):
    syncline.train(
        offline_config(any_model("phi3"), tmp_path / "run", "reward_model", "lora.rank=1", "max_steps=1")
    )
    classifier = find_classifier("rewards[0]", ModelConfig(path=str(tmp_path / "run/final/adapter")), None)
    assert classifier.transcriber("adapter").max_length == 64


def test_longrope_takes_no_sample_that_would_change_its_batch(any_model):
    with ranks.start(any_model("phi3"), publish=False) as run:
        with pytest.raises(InputError, match="66 tokens, but the context of .* is 64"):
            run.forward([syncline.Sample(prompt_ids=[5] * 60, completion_ids=[6] * 6)])
        assert len(run.forward([syncline.Sample(prompt_ids=[5] * 60, completion_ids=[6] * 4)])[0]) == 4


def test_a_critic_that_lacks_ids_which_the_policy_can_sample_is_refused(any_model, tiny_model, run_config):
    keys = [f"model={tiny_model(vocab_size=270)}", f"roles.critic.model={any_model('gpt2')}"]
    with pytest.raises(InputError, match="roles.critic.model: .* vocab_size of 259.* 270 ids"):
        syncline.train(run_config("run", *keys, "algorithm.name=ppo"))


def test_samples_fit_a_reference_with_a_shorter_context(any_model, run_config):
    keys = [f"roles.reference.model={any_model('phi3')}", "algorithm.beta=0.1"]
    assert read_model(run_config("run", *keys)).max_length == 64
    with pytest.raises(InputError, match="roles.reference.model's context is 64"):
        syncline.train(run_config("run", *keys, "data.max_length=65"))


def test_short_rows_of_a_mamba_2_keep_about_what_their_budget_assumes(any_model):
    folder = any_model("mamba2", chunk_size=256, state_size=64, num_hidden_layers=1)
    token_ids, kept = torch.arange(200).view(5, 40), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with ranks.start(folder, publish=False) as run:
        (decoder,) = run.trainers.call(lambda worker: worker.trainers["policy"].decoder)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            found = decoder.logits(decoder.run(token_ids)[0].flatten(0, 1))
    assert sum(kept.values()) < 2 * 200 * 4 * token_size(decoder.spec, 1).layers
    expected = stock.load(folder)(token_ids).logits.flatten(0, 1)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)
