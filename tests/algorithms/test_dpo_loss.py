import numpy as np
import pytest
import torch

from syncline.algorithms.dpo_loss import PairBatch, PairLoss
from syncline.config.algorithm import AlgorithmConfig
from syncline.packed import PackedBatch


@pytest.mark.parametrize(
    ("keys", "log_ratios", "expected", "gradient"),
    [
        ({"f_divergence_type": "forward_kl"}, [0, -800], 0, [0, 0]),
        ({"loss_type": "discopop"}, [-8000, 0], 800, [-0.1, 0.1]),
    ],
)
def test_a_long_pair_s_log_ratios_do_not_overflow(keys, log_ratios, expected, gradient):
    loss, packed = PairLoss(AlgorithmConfig(name="dpo", **keys)), PackedBatch.of([([1], [2], None)] * 2)
    batch = loss.prepare(PairBatch.against(-1.0 - np.array(log_ratios), packed), None)
    (value := loss(logprobs := torch.full([2], -1.0, requires_grad=True), batch)).backward()
    assert [value.item(), *logprobs.grad.tolist()] == pytest.approx([expected, *gradient])
