import pytest

from syncline.errors import InputError
from syncline.rewards.entries import read_entries
from syncline.run.code_digest import code_digest
from tests.rewards import kit


@pytest.mark.parametrize("function", [kit.meets, kit.meets_later])
def test_calls_run_side_by_side(scoring, tmp_path, function):
    score = scoring(
        {"name": function, "args": {"folder": str(tmp_path), "count": 3}, "workers": 3}, kit.run_code
    )
    assert score(["1", "22", "333"], ["4444", "5"]) == [[2, 24, 336], [4448, 6]]
    assert len(list(tmp_path.iterdir())) == 3


def test_workers_give_the_scores_and_failures_of_one(scoring):
    rows = [["1", "os._exit(1)", "-2"], ["3", "4"], ["nan", "5"], ["6"], ["7", "sys.exit()"]]
    score = scoring({"name": kit.run_code, "workers": 3})
    assert score(*rows) == [[1, -2, -2], [3, 4], [0, 5], [6], [7, 0]]
    assert score.metrics == {"rewards/run_code/failed": 3}
    with pytest.raises(InputError, match="line 2: it raised ZeroDivisionError"):
        score(["1"], ["1 / 0"], ["2"], ["3"])
    assert score(["8"], ["9"]) == [[8], [9]]


def test_a_reward_model_refuses_workers():
    with pytest.raises(InputError, match=r"rewards\[0\].workers has no effect on a reward model"):
        read_entries([{"name": "someone/model", "workers": 2}])


def test_other_workers_are_no_change_to_a_run():
    entry = {"name": kit.run_code}
    assert code_digest(entry, runs_here=False) == code_digest(entry | {"workers": 4}, runs_here=False)
