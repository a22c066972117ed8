"""Several sources: their shares of the draws, and how they are named and read."""

import json
from collections import Counter
from fractions import Fraction
from itertools import accumulate, product

import pytest

from syncline.config.inputs import PassRateConfig
from syncline.config.load import load_config
from syncline.data.mixture import Mixture
from syncline.data.prompts import Prompts
from syncline.data.shares import Shares
from syncline.data.stream import PromptStream
from syncline.errors import InputError
from syncline.run.sources import gathered_rewards, read_sources, sources_of

ANY = load_config({"model": "any"})


def worst_error(order, weights):
    """In rows, over every stretch of the order and every source."""
    total, worst = sum(Fraction(str(each)) for each in weights.values()), 0
    for name, weight in weights.items():
        leads = [0, *accumulate((each == name) - Fraction(str(weight)) / total for each in order)]
        worst = max(worst, max(leads) - min(leads))
    return worst


def order_of(weights, count):
    shares, turns, order = Shares(weights), [0] * len(weights), []
    for _ in range(count):
        order.append(shares.next(turns))
        turns[order[-1]] += 1
    return order


@pytest.mark.parametrize(
    "weights", [(3, 1), (1, 1), (0.7, 0.3), (1, 97), (0.618034, 1), (1, 1, 1), (4, 2, 1)]
)
def test_no_stretch_is_off_by_a_row(weights):
    assert worst_error(order_of(weights, 400), dict(enumerate(weights))) < 1


@pytest.mark.parametrize("weights", [(3, 2, 1), (0.5, 0.3, 0.2), (7, 2, 1), (4, 3, 2, 1), (50, 25, 15, 10)])
def test_an_order_within_one_row_is_found_for_more_sources(weights):
    assert worst_error(order_of(weights, 100), dict(enumerate(weights))) == 1


@pytest.mark.parametrize("weights", [(2, 3, 6), (90, 9, 1), (401, 333, 99, 7), (1e-9, 1, 2**0.5, 3, 3)])
def test_other_weights_hold_to_under_two_rows(weights):
    order = order_of(weights, 600)
    assert worst_error(order, dict(enumerate(weights))) < 2
    for source, weight in enumerate(weights):
        assert abs(order.count(source) - 600 * weight / sum(weights)) < 1


def test_the_orders_that_runs_were_begun_with_stay():
    assert order_of((3, 1), 4) == [0, 0, 1, 0] and order_of((3, 2, 1), 6) == [0, 0, 1, 0, 1, 2]


@pytest.fixture
def stream(ascii_tokenizer):
    def build(weights=(3, 1), sizes=(7, 5), too_long=(), epochs=None, shuffle=True, **more):
        given = {
            name: {
                "dataset": [{"prompt": "x" * (20 if (name, row) in too_long else 1)} for row in range(size)]
            }
            | ({"weight": weight} if weight else {})
            for name, size, weight in zip("abc", sizes, weights, strict=False)
        }
        parts = [Prompts(rows, ascii_tokenizer, 10, 4) for rows in read_sources(ANY, "train", None, given)]
        return PromptStream(Mixture(parts), shuffle=shuffle, seed=0, epochs=epochs, **more)

    return build


def places(taken):
    return [(prompt.source, prompt.row) for _, prompt in taken]


def test_a_source_that_runs_out_starts_again_in_another_order(stream):
    drawn = places(stream(weights=(1, 1), sizes=(8, 8)).take(32))
    a, b = ([row for name, row in drawn if name == own] for own in "ab")
    assert sorted(a[:8]) == sorted(a[8:]) == sorted(b[8:]) == [*range(8)] and a[:8] != a[8:] and a != b


def test_shares_hold_when_rows_are_skipped_or_passed_over(stream):
    mixed = stream(too_long=[("a", 0), ("a", 1), ("b", 2)], pass_rate=PassRateConfig(min=0.1))
    taken = []
    for _ in range(100):
        taken += mixed.take(2)
        for _, prompt in taken[-2:]:
            mixed.note_pass_rate(prompt.index, float(prompt.source == "a" or prompt.row == 0))
    assert [draw for draw, _ in taken] == [*range(200)] and mixed.skipped > 50 < mixed.passed_over
    assert worst_error([prompt.source for _, prompt in taken], {"a": 3, "b": 1}) == 0.75
    counts = Counter(places(taken))
    assert counts["b", 0] > 4 * counts["b", 1] > 0 and not counts["b", 2]


def test_an_epoch_is_as_many_rows_as_there_are_and_without_weights_has_each_once(stream):
    weighted = stream(epochs=2)
    assert Counter(name for name, _ in places(weighted.take(99))) == {"a": 18, "b": 6} and weighted.epoch == 2
    assert weighted.source_metrics(["a"])["sources/b/epoch"] == 6 / 5
    plain = stream([None] * 3, (7, 5, 13), too_long=[("b", 1), ("b", 3)], epochs=1)
    every = [(name, row) for name, size in zip("abc", (7, 5, 13), strict=True) for row in range(size)]
    assert sorted(places(plain.take(99))) == [each for each in every if each not in [("b", 1), ("b", 3)]]


@pytest.mark.parametrize(("stop", "weights"), [*product((0, 5, 17), [(5, 3, 2), (2, 3, 6), [None] * 3])])
def test_a_restored_stream_goes_on_as_if_it_had_never_stopped(stream, stop, weights):
    whole, first, second = (stream(weights, (7, 5, 2), [("a", 3), ("c", 0)], epochs=3) for _ in range(3))
    before = first.take(stop)
    second.restore(json.loads(json.dumps(first.state())))
    assert before + second.take(99) == whole.take(99) and second.state() == whole.state()


def test_under_new_weights_each_source_goes_on_from_its_place(stream):
    first, second = stream(shuffle=False), stream((1, 3), shuffle=False)
    first.take(8)
    second.restore(first.state())
    assert sorted(places(second.take(4))) == [("a", 6), ("b", 2), ("b", 3), ("b", 4)]


@pytest.mark.parametrize("weights", [(3, 1), (None, None)])
def test_the_draws_that_are_left_are_counted(stream, weights):
    mixed = stream(weights, epochs=6.5, pass_rate=PassRateConfig(min=0.1))
    for row in (0, 3, 7, 8, 9):
        mixed.rates.note(row, 0.0, -1)
    counts = [mixed.most_draws(0)]
    while mixed.take(1):
        counts.append(mixed.most_draws(mixed.state()["position"]))
    assert counts == [*range(len(counts))][::-1] == [*range(mixed.most_draws(0) + 1)][::-1]
    assert mixed.passed_over > 10


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set").mkdir()
    columns = {"math": "question", "code": "task", "set/a": "prompt", "set/b": "prompt", "set/c": "prompt"}
    for name, column in columns.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({column: name, "key": 1}) + "\n")

    def read(split="train", dataset=None, eval_dataset=None, **data):
        config = load_config({"model": "any", "data": data})
        sources = read_sources(config, split, None, dataset, eval_dataset=eval_dataset)
        return {rows.source.name: list(rows) for rows in sources}

    return read


def test_a_source_s_columns_are_added_to_those_of_the_data_which_need_not_suit_all(read):
    train = ["math.jsonl", {"path": "code.jsonl", "columns": {"prompt": "task"}}, "set/a.jsonl"]
    assert read(train=train, columns={"prompt": "question", "answer": "key"}) == {
        name: [{"prompt": prompt, "answer": 1}]
        for name, prompt in [("math", "math"), ("code", "code"), ("a", "set/a")]
    }


def test_every_held_out_set_stays_out_of_every_source(read):
    assert read(train=["set/*.jsonl"], eval=["set/a.jsonl", "set/c.jsonl"]) == {
        "set": [{"prompt": "set/b", "key": 1}]
    }
    found = read(train="set/*.jsonl", eval="set/a.jsonl", eval_dataset={"b": "set/b.jsonl"})
    assert [row["prompt"] for row in found["set"]] == ["set/c"]


def test_default_names(read):
    paths = [
        "x/math.jsonl.gz",
        "openai/gsm8k:main@test",
        "set",
        "x/train-*.parquet",
        "web/**/*.csv",
        "a&b.csv",
    ]
    names = [
        each.name for each in sources_of(load_config({"model": "any", "data": {"train": paths}}), "train")
    ]
    assert names == ["math", "gsm8k", "set", "train", "web", "a_b"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": ["set/a.jsonl", "a.csv"]}, 'data.train.0 and data.train.1 are both called "a"'),
        ({"train": ["set/a.jsonl", "none.jsonl"]}, "data.train.1.*none.jsonl"),
        ({"train": []}, "data.train=\\[\\] is empty"),
        ({"train": [{"path": "a.csv", "weight": 0}]}, "data.train.0.weight=0 must be a number \\(above 0\\)"),
        ({"train": [{"path": "a.csv", "name": "a/b"}]}, 'data.train.0.name="a/b" must be'),
        ({"eval": [{"path": "a.csv", "weight": 1}]}, "data.eval.0.weight has no effect"),
        ({"train": ["a/b"], "revision": "v1"}, "data.revision has no effect, as data.train is a list"),
        ({"train": [{"path": "set/a.jsonl", "revision": "v1"}]}, "data.train.0.revision has no effect"),
        (
            {"train": [{"path": "set/a.jsonl", "columns": {"answer": "x"}}]},
            "data.train.0.columns.answer=x, but",
        ),
        ({"train": ["set/a.jsonl", "set/b.jsonl"], "columns": {"answer": "x"}}, "data.columns.answer=x, but"),
        (
            {
                "train": [{"path": "math.jsonl", "columns": {"prompt": "question"}}],
                "columns": {"prompt": "x"},
            },
            "data.columns.prompt=x has no effect",
        ),
        ({"dataset": {"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}}, "dataset is a mapping"),
        ({"dataset": {"prompt": ["a", "b"]}}, "dataset is a mapping"),
        ({"dataset": {"a": {"dataset": [{"prompt": "a"}], "wieght": 2}}}, 'has the key "wieght"'),
        ({"dataset": {"a": {"dataset": [{"prompt": "a"}], "weight": -2}}}, "weight.*greater than 0"),
        (
            {"split": "eval", "dataset": {"a": {"dataset": [{"prompt": "a"}], "weight": 2}}},
            'has the key "weight"',
        ),
    ],
)
def test_refusals(read, data, message):
    with pytest.raises(InputError, match=message):
        read(**data)


def test_an_entry_that_sources_share_is_one_reward():
    train = ["a.csv", {"path": "b.csv", "rewards": ["code", "math"]}, {"path": "c.csv", "rewards": "code"}]
    config = load_config({"model": "any", "rewards": ["math"], "data": {"train": train}})
    entries, positions = gathered_rewards(config.rewards, sources_of(config, "train"))
    assert [each.name for each in entries] == ["math", "code"] and [*positions.values()] == [[0], [1, 0], [1]]
