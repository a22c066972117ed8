"""The micro-batches that a plan assumes, against those that the trainer cuts from such a batch."""

import pytest

from syncline.packed import PackedBatch
from syncline.topology.workload import Workload
from syncline.trainer.sharing import Budget, share_out
from syncline.trainer.tree import Tree


@pytest.mark.parametrize(
    ("prompt", "completion", "group", "dp", "budget", "at_least"),
    [
        (20, 100, 1, 2, 50, 1),
        (20, 100, 1, 1, 400, 1),
        (20, 100, 1, 1, None, 4),
        (4, 100, 4, 2, 250, 1),
        (20, 100, 4, 1, 900, 1),
        (500, 40, 8, 2, 100, 1),
        (500, 10, 8, 1, 200, 1),
    ],
)
def test_the_largest_micro_batch_and_the_held_prompt(prompt, completion, group, dp, budget, at_least):
    batch = PackedBatch.of(([i // group] * prompt, [100 + i] * completion, None) for i in range(16))
    share = share_out(batch, dp, Budget(budget, recomputes=True), at_least)[0]
    prefix = max((each.tokens for each in share.prefixes), default=0)
    largest = max(Tree(batch.take(each)).size for each in share.micro_batches) - prefix
    workload = Workload(prompt, completion, group, 1, 16, 16, prompt + completion)
    planned = workload.micro_batches(dp, Budget(budget, recomputes=True), at_least)
    assert (planned.passes, planned.prefix) == (len(share.micro_batches), prefix)
    assert largest < planned.tokens <= largest + 16  # a sample's last token is no input
