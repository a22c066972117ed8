import numpy as np
import pytest

from syncline.algorithms.advantages import (
    generalized_advantages,
    group_advantages,
    leave_one_out_advantages,
    whiten,
)


def test_an_unscored_sample_has_no_advantage_and_no_part_in_the_mean():
    assert group_advantages([[1, None, 0]], "none") == [[0.5, 0, -0.5]]


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
@pytest.mark.parametrize("rewards", [[1, None, None, None], [None] * 4, [0.35] * 8, [0.1] * 3])
def test_a_group_with_nothing_to_compare_gets_exactly_zero(rewards, scale):
    assert group_advantages([rewards, [0, 1]], scale)[0] == [0] * len(rewards)


@pytest.mark.parametrize(("scale", "stds"), [("group", (1, 2)), ("batch", (2.3**0.5,) * 2)])
def test_scaling_is_by_the_sample_standard_deviation(scale, stds):
    first, second = group_advantages([[0, 1, 2], [0, 2, 4]], scale)
    assert first == pytest.approx([x / (stds[0] + 1e-4) for x in (-1, 0, 1)])
    assert second == pytest.approx([x / (stds[1] + 1e-4) for x in (-2, 0, 2)])


def test_leave_one_out_compares_with_the_scored_rest_of_the_group():
    groups = [[1, None, 0, 5], [1, None], [0.35] * 8]
    assert leave_one_out_advantages(groups, False) == [[-1.5, 0, -3, 4.5], [0, 0], [0] * 8]


def gae(rewards, values, gamma, lam, lengths=None):
    arrays = np.array(rewards, float), np.array(values, float), np.array(lengths or [len(rewards)])
    return generalized_advantages(*arrays, gamma, lam).tolist()


@pytest.mark.parametrize(("gamma", "returns"), [(1, [1, 1, 1, 1]), (0.5, [0.125, 0.25, 0.5, 1])])
def test_gae_with_zero_values_gives_the_discounted_return(gamma, returns):
    assert gae([0, 0, 0, 1], [0] * 4, gamma, 1) == returns


def test_gae_worked_by_hand():
    # The errors are 1 + 0.5 * 4 - 2 = 1 and 3 - 4 = -1.
    assert gae([1, 3], [2, 4], 0.5, 0.5) == [0.75, -1]


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (0.99, 0.9), (0.7, 0), (0, 1)])
@pytest.mark.parametrize("lengths", [[1], [16], [1, 1, 2], [17, 1, 64, 3, 300, 8]])
def test_gae_over_many_episodes_is_the_plain_loop_over_each(gamma, lam, lengths):
    rewards, values = np.random.default_rng(0).normal(size=(2, sum(lengths)))
    expected = np.empty_like(rewards)
    for stop, length in zip(np.cumsum(lengths), lengths, strict=True):
        advantage = next_value = 0
        for t in reversed(range(stop - length, stop)):
            expected[t] = advantage = rewards[t] + gamma * next_value - values[t] + gamma * lam * advantage
            next_value = values[t]
    assert gae(rewards, values, gamma, lam, lengths) == pytest.approx(expected, abs=1e-12)


def test_whitening_is_to_the_sample_variance_and_never_nan():
    assert whiten(np.array([0.0, 2, 4])) == pytest.approx([-1, 0, 1])
    assert whiten(np.array([3.0])).tolist() == [0]
    assert whiten(np.array([3.0, 3])).tolist() == [0, 0]
