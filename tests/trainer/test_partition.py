import random

import pytest

from syncline.packed import PackedBatch
from syncline.trainer.partition import partition, partition_padded
from tests import stock


def packed_tokens(examples, indices):
    sequences = [examples[i][0] + examples[i][1] for i in indices]
    return len({tuple(ids[:stop]) for ids in sequences for stop in range(1, len(ids))})


def groups(count, size):
    return PackedBatch.of(([g] * 30, [i] * 5, None) for g in range(count) for i in range(size))


def test_every_example_is_placed_once_within_the_budget_and_ranks_move_in_step():
    for seed in range(200):
        rng = random.Random(seed)
        examples = stock.sequences(stock.ragged_examples(rng.randint(0, 5), rng.choice([4, 40]), seed))
        ranks, budget, at_least = rng.randint(1, 5), rng.choice([None, 1, 25, 60, 200]), rng.randint(1, 4)
        shares = partition(PackedBatch.of(examples), ranks, budget, at_least)
        batches = [batch for share in shares for batch in share]
        assert sorted(i for batch in batches for i in batch) == list(range(len(examples)))
        assert [len(share) for share in shares] == [
            max(at_least, len(shares[0])) if budget else at_least
        ] * ranks
        assert all(len(b) < 2 or not budget or packed_tokens(examples, b) <= budget for b in batches)


def test_the_budget_counts_a_shared_prompt_once():
    assert partition(groups(1, 8), 1, 30 + 8 * 4) == [[list(range(8))]]
    assert len(partition(groups(1, 8), 1, 30 + 8 * 4 - 1)[0]) == 2


def test_groups_stay_whole_when_that_balances_the_ranks():
    assert sorted(partition(groups(4, 4), 2, None)) == [[list(range(8))], [list(range(8, 16))]]


def test_a_group_is_split_so_that_no_rank_idles():
    assert [len(share[0]) for share in partition(groups(1, 8), 4, None)] == [2] * 4


def test_ranks_are_balanced_by_tokens_and_not_by_samples():
    examples = PackedBatch.of([([0], [0] * 60, None), *(([i], [0] * 10, None) for i in range(1, 7))])
    assert sorted(partition(examples, 2, None)) == [[[0]], [[1, 2, 3, 4, 5, 6]]]


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_pair_stays_together_and_in_order(ranks):
    examples = [([index % 3, 7], [9 - index] * (index + 1), None) for index in range(10)]
    packed = PackedBatch.of(examples, bundles=[index // 2 for index in range(10)])
    batches = [batch for share in partition(packed, ranks, 12, 2) for batch in share]
    pairs = sorted(batch[start : start + 2] for batch in batches for start in range(0, len(batch), 2))
    assert pairs == [[index, index + 1] for index in range(0, 10, 2)]
    assert all(packed_tokens(examples, batch) <= 12 or len(batch) == 2 for batch in batches)


@pytest.mark.parametrize(("ranks", "limit"), [(1, None), (1, 40), (3, 40), (3, 1), (50, None)])
def test_padded_micro_batches_count_their_padding(ranks, limit):
    lengths = [1 + 7 * index % 19 for index in range(24)]
    batch = PackedBatch.of(
        [([5], [6] * n, None) for n in lengths], bundles=[index // 2 for index in range(24)]
    )
    shares = partition_padded(batch, ranks, limit)
    parts = [part for share in shares for part in share if part]
    assert len(shares) == ranks
    assert len({len(share) for share in shares}) == 1
    assert sorted(index for part in parts for index in part) == list(range(24))
    for part in parts:
        assert [index ^ 1 for index in part[::2]] == part[1::2]
        assert len(part) == 2 or len(part) * max(lengths[index] for index in part) <= (limit or 24 * 19)
    assert limit or len(parts) == min(ranks, 12)
