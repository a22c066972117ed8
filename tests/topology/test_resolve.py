"""The models beside the policy, against stock transformers."""

import pytest
import torch
import transformers

from syncline import Sample
from syncline.config.load import load_config
from syncline.errors import InputError
from syncline.runtime.inputs import read_model
from syncline.runtime.role_models import find_models
from syncline.topology.resolve import resolve_topology
from syncline.topology.topology import Hardware
from syncline.trainer.memory import token_size
from tests import ranks

pytestmark = pytest.mark.usefixtures("reused_ranks")

EXAMPLES = [
    Sample(prompt_ids=[5, 6, 7], completion_ids=[8, 9, 10, 2], temperature=0.7),
    Sample(prompt_ids=[5, 6, 7], completion_ids=[8, 11]),
    Sample(prompt_ids=[12], completion_ids=[13, 14, 15]),
]


def squares(values, sample):
    return (values - 1).square().sum()


def stock_values(model, example):
    ids = torch.tensor([example.prompt_ids + example.completion_ids])
    return model.score(model.model(ids).last_hidden_state)[0, len(example.prompt_ids) - 1 : -1, 0]


@pytest.mark.parametrize("layout", ["{}", "{tp: 2, pp: 2}", "{dp: 2}"])
def test_a_critic_on_a_layout_of_its_own_gives_stock_values_and_gradients(layout, tiny_model, tmp_path):
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(
        tiny_model(num_hidden_layers=2), num_labels=1
    )
    stock.save_pretrained(tmp_path / "critic")
    transformers.AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(tmp_path / "critic")
    overrides = [
        f"roles.critic.model={tmp_path / 'critic'}",
        f"roles.critic.trainer={layout}",
        "rollout.dp=1",
    ]
    expected = [stock_values(stock, example) for example in EXAMPLES]
    (squares(torch.cat(expected), None) / 9).backward()

    with ranks.start(tiny_model(), overrides) as run:
        values = run.forward(EXAMPLES, "critic")
        for part in (EXAMPLES[:2], EXAMPLES[2:]):
            run.forward_backward(part, squares, "critic")
            assert len(run.forward(EXAMPLES)) == len(EXAMPLES)
        gradients = run.models["critic"].gradients()

    torch.testing.assert_close(values, expected, rtol=1e-4, atol=1e-5)
    wholes = {name: parameter.grad for name, parameter in stock.named_parameters()}
    shards = [shard for shards in gradients for shard in shards]
    assert {shard.spec.name for shard in shards} == wholes.keys()
    for shard in shards:
        index = tuple(map(slice, *shard.spec.box))
        torch.testing.assert_close(shard.tensor, wholes[shard.spec.name][index], rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["roles.critic.trainer.dp=2"], "roles.critic has no effect with algorithm.name=grpo"),
        (["roles.reference.trainer.dp=2"], "roles.reference has no effect with algorithm.beta=0"),
        (["roles.extra.teacher.head=values"], "only a flow or a Runtime can call it"),
        (["roles.critc.model=x"], "critic"),
        (["algorithm.beta=1", "roles.reference.optimizer.name=sgd"], "roles.reference.optimizer"),
        (
            ["algorithm.beta=1", "roles.reference.trainer.pp=5"],
            "roles.reference.trainer.pp=5, but the model has 4",
        ),
        (
            ["algorithm.beta=1", "roles.reference.model=/no/such"],
            "roles.reference.model: /no/such is not a folder",
        ),
    ],
)
def test_a_role_that_cannot_work_is_refused(overrides, message, run_config):
    with pytest.raises(InputError, match=message):
        read_model(run_config("run", *overrides))


def test_an_evaluation_through_vllm_holds_no_critic_or_reference(run_config):
    config = run_config("run", "algorithm.name=ppo", "algorithm.beta=0.1", "rollout.engine=vllm")
    assert list(read_model(config).topology.roles) == ["policy", "reference", "critic"]
    assert list(read_model(config, trains=False).topology.roles) == ["policy"]


def test_a_cpus_memory_decides_what_is_recomputed_and_held_but_not_the_token_budget(tiny_model):
    def policy(host_bytes, keys=""):
        config = load_config({"model": str(tiny_model()), "device": "cpu"}, keys.split())
        return resolve_topology(config, find_models(config, []), Hardware(None, host_bytes)).roles["policy"]

    small, large = policy(2**36), policy(2**40)
    assert small.token_budget == large.token_budget
    per_token = 4 * token_size(large.spec, 1).layers
    assert large.kept_tokens * per_token == pytest.approx(2**39, rel=0.01)
    assert large.budget.longest_prefix == pytest.approx(16 * small.budget.longest_prefix, rel=0.01)
    assert large.budget.longest_prefix > large.kept_tokens
    keeps_all = policy(2**40, "trainer.activation_checkpointing=false")
    assert keeps_all.budget.longest_prefix == large.budget.longest_prefix
    assert policy(2**40, "trainer.dp=2").kept_tokens == pytest.approx(large.kept_tokens / 2, rel=0.01)
    assert policy(2**40, "trainer.micro_batch_tokens=100").kept_tokens == 100
