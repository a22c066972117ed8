"""Entropies from the head, and their gradient, against stock transformers'."""

import pytest

from syncline.models.layers import head
from tests import ranks, stock, tiny

EXAMPLES = stock.ragged_examples()


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("llama", {}, ""),
        ("gemma2", {"head_dim": 8, "final_logit_softcapping": 2.0}, ""),
        ("llama", {}, "trainer.tp=2"),
    ],
)
def test_a_loss_on_entropies_has_the_stock_gradient(tiny_model, family, changes, layout, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 10 * tiny.VOCAB_SIZE)
    monkeypatch.setattr(head, "KEPT_LOGITS", 30 * tiny.VOCAB_SIZE)

    def loss(logprobs, sample, entropies):
        return (entropies.square() - 0.3 * logprobs).sum()

    model = stock.load(folder := tiny_model(family, **changes))
    for example in EXAMPLES:
        rows = stock.distributions(model, example.prompt_ids, example.completion_ids, 0.7)
        loss(rows[range(len(rows)), example.completion_ids], [], -(rows.exp() * rows).sum(1)).backward()
    with ranks.start(folder, layout) as run:
        found = run.gradients(EXAMPLES, 0.7, loss, 1)
    ranks.assert_shards_match(found, {name: weight.grad for name, weight in model.named_parameters()})
