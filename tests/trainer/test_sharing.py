import random

import pytest

from syncline.packed import PackedBatch
from syncline.trainer.partition import partition
from syncline.trainer.sharing import Budget, in_step, parts_of, share_out
from tests.trainer.test_partition import packed_tokens


def groups(count, size, prompt, answer, system=0):
    """Each answer adds `answer` tokens to the tree."""
    return [
        ([0] * system + [group + 1] * prompt, [index] * (answer + 1), None)
        for group in range(count)
        for index in range(size)
    ]


def passes(examples, share):
    """The tokens of each prefix and of each micro-batch."""
    behind = {index: tokens for span, tokens in share.prefixes for index in span}
    own = [
        packed_tokens(examples, each) - behind.get(i, 0) for i, each in enumerate(share.micro_batches) if each
    ]
    return [tokens for _, tokens in share.prefixes if tokens], own


def random_examples(rng):
    system, examples = rng.choices(range(3), k=rng.choice([0, 3, 60])), []
    for _ in range(rng.randint(1, 5)):
        prompt = system + rng.choices(range(3), k=rng.choice([1, 10, 80]))
        examples += [
            (prompt, rng.choices(range(3), k=rng.randint(1, 20)), None) for _ in range(rng.randint(1, 8))
        ]
    rng.shuffle(examples)
    return examples


def test_every_bundle_is_placed_once_behind_its_own_prefix_and_ranks_move_in_step():
    shared = 0
    for seed in range(200):
        rng = random.Random(seed)
        examples, size = random_examples(rng), rng.choice([1, 1, 2])
        ranks, tokens, at_least = rng.randint(1, 4), rng.choice([None, 1, 30, 100]), rng.randint(1, 5)
        batch = PackedBatch.of(examples, bundles=[index // size for index in range(len(examples))])
        shares = share_out(batch, ranks, Budget(tokens, recomputes=False), at_least)
        batches = [each for share in shares for each in share.micro_batches]
        assert sorted(index for each in batches for index in each) == list(range(len(examples)))
        assert sum(len({index // size for index in each}) for each in batches) == -(-len(examples) // size)
        [(count, _)] = {
            (len(share.micro_batches), tuple(span for span, _ in share.prefixes)) for share in shares
        }
        assert len(shares) == ranks and (count >= at_least if tokens else count == at_least)
        for share in shares:
            for span, length in share.prefixes:
                members = [
                    examples[i][0] + examples[i][1] for index in span for i in share.micro_batches[index]
                ]
                assert not length or len({tuple(ids[:length]) for ids in members}) == 1
                assert all(len(ids) - 1 > length for ids in members) or not length
                shared += length > 0
            for each in share.micro_batches:
                if tokens and size == 1 and all(len(examples[i][0] + examples[i][1]) <= tokens for i in each):
                    assert packed_tokens(examples, each) <= tokens
    assert shared > 100


@pytest.mark.parametrize(
    ("examples", "prefixes", "own"),
    [
        (groups(1, 8, 1180, 31), [], [1180 + 8 * 31]),  # a pass apart would save nothing
        (groups(1, 8, 5000, 180), [5000], [360] * 4),
        # The prefix and a micro-batch fit the budget together.
        (groups(2, 8, 300, 200), [300, 300], [400] * 8),
        (groups(8, 2, 20, 80, system=3000), [3000], [360] * 4),
        (groups(2, 4, 2000, 190, system=100), [2100, 2100], [380] * 4),
    ],
)
def test_a_long_prefix_runs_once(examples, prefixes, own):
    [share] = share_out(PackedBatch.of(examples), 1, Budget(763, recomputes=True))
    assert passes(examples, share) == (prefixes, own)
    assert in_step([parts_of(share)])[0].micro_batches == share.micro_batches


@pytest.mark.parametrize("examples", [groups(2, 8, 40, 255), groups(4, 8, 150, 15, system=30)])
def test_short_prompts_and_small_groups_take_no_pass_of_their_own(examples):
    batch = PackedBatch.of(examples)
    [share] = share_out(batch, 1, Budget(763, recomputes=True))
    assert [share.micro_batches] == partition(batch, 1, 763) and not share.prefixes


def test_a_budget_that_is_only_for_speed_is_all_left_behind_a_long_prefix():
    examples = groups(1, 8, 5000, 180)
    [share] = share_out(PackedBatch.of(examples), 1, Budget(763, recomputes=True, is_for_speed=True))
    assert passes(examples, share) == ([5000], [720] * 2)


def test_a_prefix_too_long_to_hold_is_computed_in_each_of_fewer_micro_batches(caplog):
    examples = groups(1, 8, 5000, 90)
    for longest in (5000, 4999, 4999):
        [share] = share_out(PackedBatch.of(examples), 1, Budget(763, recomputes=True, longest_prefix=longest))
    assert passes(examples, share) == ([], [5000 + 4 * 90] * 2)
    [warning] = caplog.messages
    assert "a shared prompt of 4999 tokens" in warning


def test_one_group_keeps_every_rank_busy():
    examples = groups(1, 16, 1000, 300)
    shares = share_out(PackedBatch.of(examples), 4, Budget(763, recomputes=True))
    assert [passes(examples, share) for share in shares] == [([1000], [300] * 4)] * 4


@pytest.mark.parametrize("tokens", [None, 10_000])
def test_a_count_of_micro_batches_does_not_repeat_the_prompt(tokens):
    examples = groups(1, 8, 1000, 50)
    [share] = share_out(PackedBatch.of(examples), 1, Budget(tokens, recomputes=True), at_least=4)
    assert passes(examples, share) == ([1000], [100] * 4)
