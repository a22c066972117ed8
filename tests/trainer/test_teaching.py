"""The divergence from a teacher, and its gradient, against stock transformers over the whole vocabulary."""

import numpy as np
import pytest
import torch

from syncline.algorithms.distill_loss import DistillLoss
from syncline.models.layers import head
from syncline.packed import PackedBatch
from tests import ranks, stock, tiny

pytestmark = pytest.mark.usefixtures("reused_ranks")

EXAMPLES = stock.ragged_examples()
SHARES = {"reverse_kl": 1.0, "forward_kl": 0.0, "jsd": 0.3}
# Narrower, with a head of its own that has rows to spare.
TEACHER = {"hidden_size": 36, "num_hidden_layers": 2, "vocab_size": tiny.VOCAB_SIZE + 5}
CAPPED = {"head_dim": 8, "final_logit_softcapping": 2.0, "num_hidden_layers": 2}


def assert_matches_stock(student, teacher, layout, names=("jsd",)):
    model, taught_by = stock.load(student), stock.load(teacher)
    batch = PackedBatch.of(stock.sequences(EXAMPLES), 0.7)
    with ranks.start(student, [f"roles.teacher.model={teacher}", *layout.split()], publish=False) as run:
        policy = run.models["policy"]
        for name in names:
            model.zero_grad()
            expected = torch.cat(
                [
                    stock.divergences(model, taught_by, each.prompt_ids, each.completion_ids, name, 0.3, 0.7)
                    for each in EXAMPLES
                ]
            )
            expected.mean().backward()
            found = policy.divergences(batch, run.models["teacher"], SHARES[name])
            np.testing.assert_allclose(found, expected.detach(), rtol=1e-4, atol=1e-5)
            run.forward_backward(batch, DistillLoss(SHARES[name]))
            gradients = {key: weight.grad for key, weight in model.named_parameters()}
            ranks.assert_shards_match(policy.gradients(), gradients)


def test_each_divergence_with_the_teacher_at_tp_2_and_the_student_at_pp_2(tiny_model):
    layout = "trainer.pp=2 roles.teacher.trainer.tp=2"
    assert_matches_stock(tiny_model(), tiny_model("qwen3", **TEACHER), layout, SHARES)


def test_chunks_that_are_kept_and_recomputed_under_soft_caps(tiny_model, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 20 * tiny.VOCAB_SIZE)
    monkeypatch.setattr(head, "KEPT_LOGITS", 60 * tiny.VOCAB_SIZE)
    teacher = tiny_model("gemma2", **CAPPED | TEACHER | {"final_logit_softcapping": 3.0})
    assert_matches_stock(tiny_model("gemma2", **CAPPED), teacher, "", SHARES)


@pytest.mark.parametrize(
    "layout",
    [
        "trainer.tp=2 roles.teacher.trainer.dp=2 roles.teacher.trainer.micro_batch_tokens=40",
        *(
            pytest.param(each, marks=pytest.mark.exhaustive)
            for each in [
                "trainer.tp=2",
                "trainer.tp=3 roles.teacher.trainer.pp=2",
                "trainer.dp=2 trainer.sharding.stage=3 trainer.micro_batch_tokens=30",
                "trainer.dp=3 roles.teacher.trainer.cp=2",
                "trainer.cp=2 trainer.tp=2",
                "trainer.pp=2 trainer.dp=2 trainer.pipeline.schedule=zero_bubble",
                "trainer.pp=2 trainer.pipeline.schedule=interleaved roles.teacher.trainer={}",
                "roles.teacher.trainer.tp=2 roles.teacher.trainer.pp=2",
            ]
        ),
    ],
)
def test_any_two_layouts(tiny_model, layout):
    tied = tiny_model("llama", **TEACHER)
    assert_matches_stock(tiny_model("qwen3"), tied, layout)


@pytest.mark.parametrize(
    ("student", "teacher", "layout"),
    [
        ("gptj", "gpt2", ""),  # GPT-J's head has a bias
        ("gpt2", "gptj", ""),
        pytest.param("gptj", "gptj", "trainer.dp=2", marks=pytest.mark.exhaustive),
        pytest.param(
            "llama", "gptj", "trainer.tp=2 roles.teacher.trainer.dp=2", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_the_general_path(tiny_model, student, teacher, layout, monkeypatch):
    monkeypatch.setattr("syncline.models.general.logits.CHUNK_LOGITS", 20 * tiny.VOCAB_SIZE)
    sizes = {"num_hidden_layers": 2, "max_position_embeddings": 64, "rotary_dim": 4}
    assert_matches_stock(tiny_model(student, **sizes), tiny_model(teacher, **sizes | TEACHER), layout)


@pytest.mark.exhaustive
def test_a_teacher_with_experts(tiny_model):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 12}
    teacher = tiny_model("qwen3_moe", **experts | TEACHER)
    assert_matches_stock(tiny_model(), teacher, "roles.teacher.trainer.dp=2 roles.teacher.trainer.ep=2")
