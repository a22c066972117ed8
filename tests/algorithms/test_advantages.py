import pytest

from syncline.algorithms.advantages import group_advantages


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
