import json

import pytest

from syncline.data.mixture import Mixture
from syncline.data.prompts import Prompts
from syncline.data.rows import load_rows
from syncline.data.stream import PromptStream
from syncline.errors import InputError


@pytest.fixture
def stream(ascii_tokenizer):
    def build(size, too_long=(), shuffle=True, seed=0, epochs=None):
        rows = [{"prompt": "x" * (20 if index in too_long else 1)} for index in range(size)]
        prompts = Prompts(load_rows(rows, {}, "dataset"), ascii_tokenizer, 10, 4)
        return PromptStream(Mixture([prompts]), shuffle=shuffle, seed=seed, epochs=epochs)

    return build


def rows(taken):
    return [prompt.row for _, prompt in taken]


def test_each_epoch_is_its_own_permutation_whatever_the_batch_size(stream):
    order = rows(stream(20).take(40))
    assert sorted(order[:20]) == sorted(order[20:]) == list(range(20))
    assert order[:20] != order[20:]
    in_eights = stream(20)
    assert [row for _ in range(5) for row in rows(in_eights.take(8))] == order
    assert rows(stream(20, seed=1).take(20)) not in (order[:20], order[20:])


def test_fewer_rows_than_a_batch(stream):
    few = stream(3, shuffle=False)
    assert [(draw, prompt.row) for draw, prompt in few.take(5)] == [(0, 0), (1, 1), (2, 2), (3, 0), (4, 1)]
    assert few.epoch == 5 / 3


@pytest.mark.parametrize(
    ("size", "epochs", "batch", "sizes"),
    [(5, 2, 4, [4, 4, 2, 0]), (3, 1, 8, [3, 0]), (3, 0.01, 8, [1, 0]), (100, 1.1, 100, [100, 10, 0])],
)
def test_the_last_take_is_short_and_then_empty(stream, size, epochs, batch, sizes):
    limited = stream(size, epochs=epochs)
    assert [len(limited.take(batch)) for _ in sizes] == sizes


def test_long_rows_are_passed_over_counted_and_warned_about_once(stream, caplog):
    some = stream(4, too_long=(0, 2), shuffle=False, epochs=2)
    assert [(draw, prompt.row) for draw, prompt in some.take(9)] == [(0, 1), (1, 3), (2, 1), (3, 3)]
    assert some.skipped == 4
    assert len(caplog.messages) == 1 and "index 0" in caplog.text and "data.max_length=10" in caplog.text


@pytest.mark.parametrize("stop", [0, 3, 5, 11])
def test_a_restored_stream_goes_on_as_if_it_had_never_stopped(stream, stop):
    whole, first, second = (stream(7, too_long=(1, 4), epochs=3) for _ in range(3))
    before = first.take(stop)
    second.restore(json.loads(json.dumps(first.state())))
    assert before + second.take(99) == whole.take(99)
    assert (second.skipped, second.epoch) == (6, 3.0)


def test_a_batch_of_almost_nothing_but_repeats_is_refused(stream):
    with pytest.raises(InputError, match="1,000,000 rows at once, and dataset has 2. .* Use 65,538 or less"):
        stream(2).take(10**6)
    assert len(stream(2, epochs=3).take(10**6)) == 6
