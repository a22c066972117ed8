"""Entries that make their function from `args`."""

import pytest

from syncline.errors import InputError
from syncline.rewards.scorer import Scorer

SOURCE = """
from collections.abc import Callable
from .units import UNIT

def get_scaled(scale: float = 1.0, negate: bool = False):
    def scaled_length(completions, **kwargs):
        return [(-scale if negate else scale) * UNIT * len(c) + kwargs["scale"][0] for c in completions]
    return scaled_length

def get_over(limit):
    return lambda solution_str: {"score": len(solution_str) > limit}

def get_open(**options):
    async def judged(solution_str):
        return {"score": options["score"], "sure": 1}
    return judged

class Counter:
    def __init__(self, start):
        self.count = start

    def __call__(self, solution_str):
        self.count += 1
        return self.count

def get_counter(start, **unused) -> Callable:
    return Counter(start)

def from_kwargs(**kwargs):
    def one(solution_str):
        return len(solution_str)
    return [one(each) for each in kwargs["completions"]]

def handing_on(**kwargs):
    def inner(completions, **_):
        return [4] * len(completions)
    return inner(**kwargs)

def all_optional(prompts=None, scale=None):
    return [5] * len(prompts)

def hidden(**options):
    return Counter(0)

def constant():
    return 1
"""


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "src" / "json").mkdir(parents=True)  # a name that is taken
    (folder / "__init__.py").touch()
    (folder / "units.py").write_text("UNIT = 10")
    (folder / "mine.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)


def entry(function, **args):
    return {"name": f"src/json/mine.py:{function}", "args": args}


def test_factories_and_classes_get_args_and_name_their_metrics(scoring):
    score = scoring(
        *(entry("get_scaled"), entry("get_scaled", scale=2, negate="yes"), entry("get_over", limit=2)),
        *(entry("get_open", score=7), entry("Counter", start=10), entry("get_counter", start=20)),
        *(entry("from_kwargs"), entry("handing_on"), entry("all_optional")),
    )
    score({"texts": ["a", "bcd"], "scale": 0.5})  # a column, which the factory's argument doesn't hide
    assert score.completions[1].scores == {
        **{"scaled_length": 30.5, "scaled_length_2": -59.5, "get_over": 1, "judged": 7},
        **{"Counter": 12, "Counter_2": 22, "from_kwargs": 3, "handing_on": 4, "all_optional": 5},
    }
    assert score.metrics["rewards/judged/sure"] == 1


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (entry("get_over"), r"needs args.limit"),
        (entry("Counter"), r"needs args.start"),
        (entry("get_scaled", scael=1), r"args.scael is not one of its parameters. It takes scale, negate"),
        (entry("constant"), "called as a factory, and returned 1"),
    ],
)
def test_a_factory_that_cannot_make_a_function_is_refused(bad, message):
    with pytest.raises(InputError, match=message):
        Scorer([bad])


def test_a_factory_that_passes_for_a_function_is_told_how_not_to(scoring):
    with pytest.raises(InputError, match="If it is a factory, name its parameters"):
        scoring(entry("hidden"))(["a"])
