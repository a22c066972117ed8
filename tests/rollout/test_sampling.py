"""The sampler's log-probs and the trainer's, against values worked by hand."""

import math

import pytest
import torch

from syncline.models.layers.head import Targets, head_logits, target_logprobs
from syncline.models.layers.linear import Embedding
from syncline.parallel.mesh import Axis
from syncline.rollout.sampling import kept_buffer, sample
from syncline.sampling import Sampling

DRAWS = 512


@pytest.mark.parametrize(
    ("logits", "sampling", "drawn", "expected"),
    [
        ([2, 1, 0], Sampling(0.5), {0, 1, 2}, [-0.14293, -2.14293, -4.14293]),
        # Not renormalised over the top two, which would make the importance ratio 0.8.
        ([math.log(p) for p in (0.5, 0.3, 0.2)], Sampling(top_k=2), {0, 1}, [-0.69315, -1.20397]),
    ],
)
def test_both_sides_give_a_token_the_same_logprob(logits, sampling, drawn, expected):
    head = Embedding(3, 1, None, Axis())
    head.weight = torch.nn.Parameter(torch.tensor(logits).float()[:, None], requires_grad=False)
    hidden, rows = torch.ones((1, 1)), torch.zeros(DRAWS, dtype=torch.long)
    scores = head_logits(hidden, head.weight, head.cap)
    tokens, sampled, _ = sample(scores, head, [0] * DRAWS, range(DRAWS), [0] * DRAWS, [sampling] * DRAWS).T
    tokens = tokens.long()
    trained = target_logprobs(hidden, head, Targets(rows[:1], rows, tokens, sampling.temperature))
    assert set(tokens.tolist()) == drawn
    wanted = pytest.approx([expected[token] for token in tokens], abs=1e-5)
    assert sampled.tolist() == wanted and trained.tolist() == wanted


@pytest.mark.parametrize(
    ("sampling", "shares", "is_renormalised"),
    [
        (Sampling(), [0.5, 0.3, 0.2], False),
        (Sampling(0), [1, 0, 0], False),
        (Sampling(top_k=2), [0.625, 0.375, 0], False),
        (Sampling(top_p=0.7, reports_kept=True), [0.625, 0.375, 0], True),
    ],
)
@pytest.mark.parametrize("lead", [0, 300])
def test_a_barred_token_is_never_drawn_and_counts_in_the_softmax(sampling, shares, is_renormalised, lead):
    """With a lead of 0 it has half of the softmax. With one of 300 the others' odds are 0 in float32."""
    logits, samplings = torch.tensor([[*map(math.log, (0.5, 0.3, 0.2)), lead]]), [sampling] * DRAWS
    kept, draws = kept_buffer(samplings, 4, logits.device), ([0] * DRAWS, range(DRAWS), [0] * DRAWS)
    tokens, logprobs, entropies = sample(
        logits, Embedding(4, 1, None, Axis()), *draws, samplings, kept, [3]
    ).T
    assert (tokens.long().bincount() / DRAWS).tolist() == pytest.approx([*filter(None, shares)], abs=0.06)
    odds, offset = (shares, 0) if is_renormalised else ([0.5, 0.3, 0.2], lead or math.log(2))
    assert logprobs.tolist() == pytest.approx(
        [math.log(odds[int(each)]) - offset for each in tokens], abs=1e-5
    )
    assert entropies.tolist() == pytest.approx([0 if lead else 1.20797] * DRAWS, abs=1e-5)
    assert kept is None or set(kept[:, 0].tolist()) == {0b011}
