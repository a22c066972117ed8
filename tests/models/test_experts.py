"""Mixtures of experts on every layout, against stock transformers and against one process."""

import shutil
from functools import cache

import pytest
import torch

import syncline
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.models.layers import grouped
from syncline.recipes.plan import make_plan
from syncline.runtime.inputs import read_model
from tests import ranks, stock, tiny
from tests.matrix import case
from tests.models.families import TINY, as_saved, read_files
from tests.ranks import depth, trainer_keys

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")

EXAMPLES = stock.ragged_examples(groups=3)
# Two tokens, so some experts get none.
SHORT = [syncline.Sample(prompt_ids=[7, 9], completion_ids=[2], advantage=0.5)]
COEF = 5.0  # so that the balance loss's gradient is as large as the policy's


@pytest.fixture
def model_of(tiny_model):
    return lambda family, **changes: tiny_model(family, **{**TINY[family], **changes})


def routed(model, examples):
    """Stock's outputs on one padded batch. A sample's last token is only predicted, and meets no router."""
    rows = [torch.tensor(e.prompt_ids + e.completion_ids)[:-1] for e in examples]
    pad = torch.nn.utils.rnn.pad_sequence
    mask = pad([torch.ones_like(row) for row in rows], batch_first=True)
    return model(
        pad(rows, batch_first=True), attention_mask=mask, output_router_logits=True, use_cache=False
    ), mask


@cache
def expected(folder, coef=0.0, short=False):
    model, examples = stock.load(folder), SHORT if short else EXAMPLES
    loss = stock.policy_loss(model, examples)
    (loss + coef * routed(model, examples)[0].aux_loss if coef else loss).backward()
    return as_saved(model, lambda parameter: parameter.grad)


def norm(gradients):
    return torch.cat([tensor.flatten() for tensor in gradients.values()]).double().norm().item()


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("mixtral", "dp=2 ep=2 stage=0"),
        ("qwen3_moe", "dp=2 ep=2 tp=2 stage=3 num_micro_batches=2"),
        ("mixtral", "dp=3 ep=3 stage=2 activation_checkpointing=true"),  # 2, 1 and 1 experts
        ("mixtral", "dp=2 ep=2 stage=3 micro_batch_tokens=20"),  # only some ranks have too many tokens
        case("mixtral", "dp=4 ep=2 stage=0 reduce_avg=false num_micro_batches=2", always=False),
        ("qwen3_moe", "dp=4 ep=2 stage=1 num_micro_batches=2"),
        ("mixtral", "dp=4 ep=2 stage=2 group_size=2 num_micro_batches=2"),
        ("mixtral", "dp=4 ep=2 stage=3 micro_batch_tokens=20 reduce_avg=false"),
        ("mixtral", "dp=3 stage=3"),  # FSDP cuts through experts
        case("qwen3_moe", "dp=4 ep=2 pp=2 schedule=zero_bubble", always=False),
        ("gpt_oss", "dp=3 stage=3"),  # and through stacked ones
        case("gpt_oss", "dp=4 ep=2 tp=2 stage=2 num_micro_batches=2", always=False),
        case("glm4_moe", "dp=2 ep=2 pp=2 tp=2", always=False),
        case("gemma4_text", "dp=4 ep=2 pp=2 schedule=interleaved chunks=2", always=False),
    ],
)
def test_gradients_and_their_norm(model_of, family, layout):
    folder = model_of(family, **depth(layout))
    with ranks.start(folder, trainer_keys(layout)) as run:
        _, (found,) = run.accumulate(EXAMPLES)  # forward only, and all ranks but one have no sample
        ranks.assert_shards_match(run.models["policy"].gradients(), expected(folder))
        ranks.assert_shards_match(run.gradients(SHORT), expected(folder, short=True))
        assert run.step(EXAMPLES, 0.0)["grad_norm"] == pytest.approx(norm(expected(folder)), rel=1e-4)
    wanted = stock.logprobs(stock.load(folder), EXAMPLES[0].prompt_ids, EXAMPLES[0].completion_ids)
    assert found.tolist() == pytest.approx(wanted.tolist(), abs=1e-4)
    by_expert = (t.flatten(-2) for name, t in expected(folder, short=True).items() if ".experts." in name)
    assert any(not each.any(-1).all() for each in by_expert)


@pytest.mark.parametrize("layout", ["dp=2 ep=2", "dp=4 ep=2 stage=3 activation_checkpointing=true"])
def test_ranks_whose_experts_get_no_token_at_all(model_of, layout, tmp_path):
    original = model_of("qwen3_moe", num_experts=2, num_experts_per_tok=1, num_hidden_layers=2)
    folder, model = shutil.copytree(original, tmp_path / "model"), stock.load(original)
    for layer in model.model.layers[1::2]:
        layer.mlp.gate.weight.data.zero_()  # every token ties, and so takes the same expert
    model.save_pretrained(folder)
    with ranks.start(folder, trainer_keys(layout)) as run:
        ranks.assert_shards_match(run.gradients(EXAMPLES), expected(folder))
        assert run.step(EXAMPLES, 0.0)["experts/idle_ratio"] == 0.5


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("mixtral", ""),
        ("gpt_oss", ""),
        ("qwen3_5_moe_text", ""),
        ("qwen3_moe", "micro_batch_tokens=1"),  # each sample runs alone, and layers are recomputed
        ("mixtral", "dp=2 ep=2 tp=2 stage=3 num_micro_batches=2"),  # some micro-batches are empty
        ("qwen3_moe", "dp=2 ep=2 pp=2 schedule=zero_bubble activation_checkpointing=true"),
    ],
)
def test_the_balance_loss_and_the_load_are_stocks_on_the_whole_step(model_of, family, layout):
    folder, lengths = model_of(family, **depth(layout)), [len(example.completion_ids) for example in EXAMPLES]
    with ranks.start(folder, f"{trainer_keys(layout)} algorithm.router_aux_loss_coef={COEF}") as run:
        run.fail(EXAMPLES[:3], culprit=1)
        # A divisor halves the policy's part of the gradient, and leaves the balance loss's alone.
        halved = {name: gradient / 2 for name, gradient in expected(folder, 2 * COEF).items()}
        ranks.assert_shards_match(run.accumulated_gradients(EXAMPLES, 2 * sum(lengths)), halved)
        update = run.step(EXAMPLES, 0.0)
    assert update["grad_norm"] == pytest.approx(norm(expected(folder, COEF)), rel=1e-4)
    outputs, mask = routed(stock.load(folder), EXAMPLES)
    chosen = [logits[mask.flatten() == 1].topk(2).indices.flatten() for logits in outputs.router_logits]
    experts = outputs.router_logits[0].shape[1]
    busiest = [layer.bincount().max().item() * experts / len(layer) for layer in chosen]
    idle = sum(experts - len(layer.unique()) for layer in chosen) / experts / len(chosen)
    assert {name: update[name] for name in update if name.startswith(("aux_", "experts/"))} == pytest.approx(
        {
            "aux_loss": outputs.aux_loss.item(),
            "experts/busiest_load/mean": sum(busiest) / len(busiest),
            "experts/busiest_load/max": max(busiest),
            "experts/idle_ratio": idle,
        },
        rel=1e-5,
    )
    policy = stock.policy_loss(stock.load(folder), EXAMPLES).item()
    assert update["loss"] == pytest.approx(policy + COEF * outputs.aux_loss.item(), rel=1e-5)


def test_samples_without_an_advantage_still_train_the_balance(model_of, run_config):
    folder = model_of("mixtral")
    config = run_config("run", f"model={folder}", "max_steps=1", f"algorithm.router_aux_loss_coef={COEF}")
    syncline.train(config, rewards=[lambda completions, **_: [1.0] * len(completions)])
    model = stock.load(folder)
    examples = [
        syncline.Sample(prompt_ids=s["prompt_ids"], completion_ids=s["completion_ids"])
        for s in tiny.read_log(config, "samples")
    ]
    aux_loss = routed(model, examples)[0].aux_loss
    (COEF * aux_loss).backward()
    stepped = as_saved(model, lambda p: p if p.grad is None else p - 0.1 * p.grad)
    torch.testing.assert_close(tiny.final_weights(config), stepped, rtol=0, atol=1e-6)
    assert tiny.step_metrics(config)[0]["aux_loss"] == pytest.approx(aux_loss.item(), rel=1e-5)


@pytest.mark.parametrize("family", ["qwen3_moe", case("mixtral", always=False)])
def test_a_run_at_ep_2_with_tp_and_pp_is_one_processes_run(model_of, run_config, family):
    common = [
        f"model={model_of(family)}",
        "max_steps=2",
        "rollout.max_completion_length=6",
        "optimizer.learning_rate=0.3",  # a rarely chosen expert must move by more than its weights' rounding
        "algorithm.beta=0.1",
        "algorithm.router_aux_loss_coef=0.1",
    ]
    alone = run_config("alone", *common)
    split = run_config(
        "split", *common, *trainer_keys("dp=2 ep=2 tp=2 pp=2").split(), "rollout.tp=3", "rollout.dp=auto"
    )
    for config in (alone, split):
        syncline.train(config)
    assert tiny.sampled_tokens(split) == tiny.sampled_tokens(alone)
    stock.assert_same_update(
        tiny.final_weights(split), tiny.final_weights(alone), read_files(model_of(family))
    )


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [("mixtral", "dp=2 ep=2", "dp=3 ep=3"), case("phi3", "tp=3", "dp=2 tp=2", always=False)],
)
def test_resuming_on_another_layout(model_of, run_config, family, first, second):
    folder = model_of(family, num_hidden_layers=2)
    # A large eps, or Adam would blow up the rounding in gradients near zero.
    common = [
        f"model={folder}",
        "rollout.max_completion_length=6",
        "optimizer.name=adamw",
        "optimizer.eps=1e-3",
        "optimizer.learning_rate=0.01",
    ]
    whole = run_config("whole", *common, "max_steps=2")
    stopped = run_config("parts", *common, "max_steps=1", *trainer_keys(first).split())
    resumed = run_config("parts", *common, "max_steps=2", *trainer_keys(second).split())
    for config in (whole, stopped, resumed):
        syncline.train(config)
    assert tiny.sampled_tokens(resumed) == tiny.sampled_tokens(whole)
    stock.assert_same_update(tiny.final_weights(resumed), tiny.final_weights(whole), read_files(folder))


def state_of(worker):
    trainer = worker.trainers["policy"]
    shards = [*trainer.weights, *(shard for moment in trainer.optimizer.moments.values() for shard in moment)]
    # By storage, since a view could hide the other half behind it.
    storages = {s.tensor.untyped_storage().data_ptr(): s for s in shards if ".experts." in s.spec.name}
    return (
        sum(shard.tensor.untyped_storage().nbytes() for shard in storages.values()),
        sum(shard.tensor.nbytes for shard in shards),
    )


@pytest.mark.parametrize("stage", [0, 3])
def test_at_ep_2_a_rank_holds_half_of_the_experts_state_as_planned(model_of, stage):
    folder = model_of("qwen3_moe")
    with ranks.start(folder, trainer_keys(f"dp=2 ep=2 stage={stage}")) as run:
        run.step(EXAMPLES, 0.01)
        experts, totals = zip(*run.trainers.call(state_of), strict=True)
    files = read_files(folder)
    # With two moments.
    whole = 3 * sum(tensor.nbytes for name, tensor in files.items() if ".experts." in name)
    assert experts == (whole // 2, whole // 2)
    plan = make_plan(run.config)
    assert tuple(rank.trainer_state for rank in plan.ranks) == totals
    assert plan.parameters == sum(tensor.numel() for tensor in files.values())


def test_bfloat16_experts_have_float32_gradients_near_the_reference(model_of):
    # Every token takes every expert, so that rounding can't change the router's choice.
    folder = model_of("mixtral", num_local_experts=2, num_hidden_layers=2)
    with ranks.start(folder, f"dtype=bfloat16 {trainer_keys('dp=2 ep=2 tp=2 num_micro_batches=2')}") as run:
        found = run.gradients(EXAMPLES)
    assert {shard.tensor.dtype for shards in found for shard in shards} == {torch.float32}
    ranks.assert_shards_match(found, expected(folder), tolerance=0.15)


@pytest.mark.parametrize(("family", "changes"), [("qwen3_moe", {}), ("gpt_oss", {"intermediate_size": 24})])
def test_torchs_grouped_kernel_gives_the_same(model_of, family, changes, monkeypatch):
    monkeypatch.setattr(grouped, "has_kernel", lambda rows: True)
    folder = model_of(family, **changes)
    with ranks.start(folder) as run:
        ranks.assert_shards_match(run.gradients(EXAMPLES), expected(folder))
        ranks.assert_shards_match(run.gradients(SHORT), expected(folder, short=True))


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("mixtral", "trainer.ep=2", "trainer.ep=2 does not divide trainer.dp=1"),
        ("mixtral", "trainer.dp=5 trainer.ep=5", "has 4 experts a layer. Use 4 or fewer"),
        ("glm4_moe", "algorithm.router_aux_loss_coef=0.1", "defines no balance loss for GLM-4 MoE"),
        ("llama", "trainer.dp=2 trainer.ep=2", "trainer.ep=2, but the model has no experts"),
        ("llama", "algorithm.router_aux_loss_coef=0.1", "router_aux_loss_coef has no effect"),
    ],
)
def test_refusals(model_of, family, overrides, message):
    with pytest.raises(InputError, match=message):
        read_model(load_config({"model": str(model_of(family))}, overrides.split()))
