import math

import numpy as np
import pytest
import torch

from syncline.algorithms.entropy import top_entropy_mask
from syncline.algorithms.off_policy import Correction
from syncline.algorithms.policy_loss import PolicyBatch, PolicyLoss, kl_estimate
from syncline.config.algorithm.policy import GrpoKeys
from syncline.pictures import Picture
from syncline.placeholders import Shown


def one_sample(tokens, advantage, scored=None, **more):
    advantages = np.full(len(scored) if scored else tokens, advantage)
    return PolicyBatch.of([([1], [2] * tokens, scored)], advantages=advantages, **more)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss", "gradient", "clipped"),
    [
        (1.25, 2, -2.5, -2.5, (0, 0)),
        (1.5, 2, -2.6, 0, (0, 1)),
        (1.5, -2, 3, 3, (0, 0)),
        (0.75, -2, 1.6, 0, (1, 0)),
        (0.5, 2, -1, -1, (0, 0)),
    ],
)
def test_clipping_worked_by_hand(ratio, advantage, loss, gradient, clipped):
    logprobs = torch.tensor([math.log(ratio) - 1], requires_grad=True)
    batch, objective = one_sample(1, advantage, old_logprobs=np.array([-1.0])), PolicyLoss(0.2, 0.3, 0)
    (found := objective(logprobs, batch)).backward()
    assert (found.item(), logprobs.grad.item()) == pytest.approx((loss, gradient))
    sums = objective.metrics(logprobs.detach().numpy(), batch)
    assert (sums["clip_ratio/low_mean"], sums["clip_ratio/high_mean"]) == clipped


@pytest.mark.parametrize(("loss_type", "expected"), [("dapo", 1), ("grpo", 2), ("dr_grpo", 0.2)])
def test_one_token_of_loss_4_and_three_of_loss_0_in_two_micro_batches(loss_type, expected):
    loss = PolicyLoss(0.2, 0.2, loss_type=loss_type, max_completion_length=10)
    batches = [one_sample(n, advantage, step_tokens=4, step_samples=2) for n, advantage in [(1, -4), (3, 0)]]
    total = sum(loss(torch.zeros(len(batch.targets)), batch) / loss.divisor(batch) for batch in batches)
    assert total.item() == pytest.approx(expected)


def test_the_kl_estimate_has_the_value_and_the_gradient_of_the_kl_on_average():
    logits = torch.tensor([2.0, 1.0, 0.0], requires_grad=True)
    policy, reference = logits.log_softmax(0), torch.tensor([0.2, 0.3, 0.5]).log()
    exact = (policy.exp() * (policy - reference)).sum()
    estimate = (policy.detach().exp() * kl_estimate(policy, reference, policy - policy.detach())).sum()
    torch.testing.assert_close(estimate, exact)
    torch.testing.assert_close(
        *(torch.autograd.grad(kl, logits, retain_graph=True) for kl in (estimate, exact))
    )


def test_under_one_ratio_for_a_completion_each_token_keeps_its_own_importance_weight():
    logprobs = torch.tensor([0.2, 0.4]).log().requires_grad_()
    batch = one_sample(3, 2.0, scored=[0, 2], sampler_logprobs=np.log([0.4, 0.1]))
    PolicyLoss(0.2, 0.2, 0, Correction(per_sequence=False, masks=False, cap=3), "product", "grpo")(
        logprobs, batch
    ).backward()
    assert logprobs.grad.tolist() == pytest.approx([-2 * 0.5, -2 * 3])


@pytest.mark.parametrize("masks", [False, True])
@pytest.mark.parametrize("advantage", [2.0, -2.0])
def test_vespo_takes_the_importance_weights_into_its_product_as_trl_does(masks, advantage):
    import trl

    logprobs = torch.tensor([0.3, 0.4, 0.5]).log().requires_grad_()
    old, sampler = np.log([0.4, 0.4, 0.6]), np.log([0.5, 0.1, 0.5])
    batch = one_sample(3, advantage, old_logprobs=old, sampler_logprobs=sampler)
    PolicyLoss(0.2, 0.2, 0, Correction(False, masks, cap=2), loss_type="vespo")(logprobs, batch).backward()
    weights = torch.tensor([[0.8, 0 if masks else 2, 1.2]])
    log_ratio = logprobs.detach() - torch.tensor(old)
    phi = trl.GRPOTrainer.get_gamma_weights(torch.tensor([[advantage]]), log_ratio, weights > 0, weights)
    assert logprobs.grad.tolist() == pytest.approx((-phi * advantage * (weights > 0))[0].tolist(), rel=1e-5)


def test_the_off_policy_mask_goes_by_the_sampler_and_by_a_whole_episode():
    gaps, advantages = np.array([0.9, 0.2, 0.4, 0.9]), np.array([-1.0, -1.0, -1.0, 1.0])
    batch = PolicyBatch.of([([1], [2], None)] * 4, advantages=advantages, sampler_logprobs=gaps - 1)
    batch.indices, batch.step_samples = np.array([0, 0, 1, 2]), 3
    loss = PolicyLoss(0.2, 0.2, keys=GrpoKeys(off_policy_mask_threshold=0.5))
    loss(logprobs := torch.full([4], -1.0, requires_grad=True), batch).backward()
    assert loss.pools and logprobs.grad.tolist() == [0, 0, 1, -1]
    assert loss.metrics(np.full(4, -1.0), batch)["sampling/off_policy_masked_ratio"] == 1 / 3


def test_rounding_never_parts_the_entropies_of_tokens_that_follow_the_same_text():
    sequences = [([1], [2, 3, 4], None), ([1], [2, 5, 4], None), ([1, 2], [6], None), ([2, 1], [6], None)]
    entropies = np.array([1, 3, 0, 1, 3 + 1e-7, 0.5, 3 - 1e-7, 2.9999])
    mask = top_entropy_mask(PolicyBatch.of(sequences, advantages=np.zeros(8)), entropies, 0.1)
    assert np.flatnonzero(mask).tolist() == [1, 4, 6]


def test_the_same_words_with_other_pictures_do_not_tie_in_entropy():
    shown = [Shown(Picture(b"", digest, (1, 1)), 9, 1) for digest in "abcd"]
    batch = PolicyBatch.of([([9, 1], [2], None, (each,)) for each in shown], advantages=np.zeros(4))
    assert top_entropy_mask(batch, np.array([0.1, 0.4, 0.2, 0.3]), 0.25).tolist() == [
        False,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("loss_type", "advantage", "delta", "expected"),
    [("grpo", 1, None, -1.2), ("grpo", 0, None, 0), ("grpo", -1, 3, 3), ("sapo", 1, None, -4)],
)
def test_a_clipped_ratio_that_float32_cannot_hold_has_no_gradient(loss_type, advantage, delta, expected):
    batch = one_sample(4000, advantage, old_logprobs=np.full(4000, -1.03))
    loss = PolicyLoss(0.2, 0.2, ratio="product", loss_type=loss_type, keys=GrpoKeys(delta=delta))
    (value := loss(logprobs := torch.full([4000], -1.0, requires_grad=True), batch)).backward()
    assert value.item() == pytest.approx(expected) and not logprobs.grad.any()
