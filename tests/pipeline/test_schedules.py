import random
from collections import Counter
from itertools import product

import pytest

from syncline.config.trainer import PipelineConfig
from syncline.errors import InputError
from syncline.pipeline.actions import Receive, Send
from syncline.pipeline.graph import Task
from syncline.pipeline.schedules import make_schedule, resolve_chunks

NAMES = ["gpipe", "1f1b", "interleaved", "zero_bubble"]


def random_cases(name, count=120):
    """(config, ranks, micro-batches): tight slots, fewer micro-batches than ranks, and remainders."""
    rng = random.Random(name)
    for _ in range(count):
        ranks = rng.randint(1 if name in ("gpipe", "1f1b") else 2, 6)
        chunks = rng.randint(2, 4) if name == "interleaved" else 1
        slots = rng.choice(["auto", chunks, rng.randint(chunks, 2 * ranks * chunks)])
        yield PipelineConfig(schedule=name, chunks=chunks, num_slots=slots), ranks, rng.randint(1, 14)


def tensor_source(task, stages):
    """The task whose result `task` takes from another stage, if any."""
    if task.kind == "forward" and task.stage > 0:
        return task._replace(stage=task.stage - 1)
    if task.kind == "backward" and task.stage < stages - 1:
        return task._replace(stage=task.stage + 1)
    return None


def play(actions, stages):
    """Run the ranks on the strictest channel: a transfer stops both ends until each has reached it.

    There are no tags, so a send pairs with whatever receive its peer is at. Returns the tasks as run.
    """
    queues = [list(reversed(own)) for own in actions]
    done, arrived, latest = [], {}, {}
    while any(queues):
        before = sum(map(len, queues))
        for rank, queue in enumerate(queues):
            while queue and isinstance(queue[-1], Task):
                latest[rank] = task = queue.pop()
                assert arrived.pop(task, None) == tensor_source(task, stages)
                done.append((rank, task))
            if queue and isinstance(send := queue[-1], Send):
                other = queues[send.peer]
                if other and isinstance(other[-1], Receive) and other[-1].peer == rank:
                    assert queue.pop().producer == latest[rank]
                    arrived[other.pop().consumer] = latest[rank]
        assert sum(map(len, queues)) < before, f"deadlock at {[queue[-1:] for queue in queues]}"
    assert not arrived
    return done


def most_at_once(changes):
    held = peak = 0
    for change in changes:
        held += change
        peak = max(peak, held)
    return peak


@pytest.mark.parametrize("forward_only", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_every_task_runs_once_after_its_inputs_with_rendezvous_sends(name, forward_only):
    kinds = ["forward", "backward", "weight_gradient"][: 1 if forward_only else 2 + (name == "zero_bubble")]
    for config, ranks, micro_batches in random_cases(name):
        schedule = make_schedule(config, ranks, micro_batches, forward_only=forward_only)
        assert schedule.splits_backward == (len(kinds) == 3)
        stages = ranks * config.chunks
        done = play(schedule.actions, stages)
        ending = [] if forward_only else ["reduce_gradients"]
        expected = [Task(*task) for task in product(kinds, range(stages), range(micro_batches))]
        expected += [Task(*task) for task in product(ending, range(ranks))]
        assert Counter(done) == Counter((task.stage % ranks, task) for task in expected)
        place = {task: index for index, (_, task) in enumerate(done)}
        for stage, micro_batch in product(range(stages), range(micro_batches)):
            places = [place[Task(kind, stage, micro_batch)] for kind in kinds]
            assert places == sorted(places)
        for rank, own in enumerate(schedule.actions):
            assert list(own[len(own) - len(ending) :]) == [Task(kind, rank) for kind in ending]


def test_the_channel_model_catches_two_ranks_that_both_send_first():
    schedule = make_schedule(PipelineConfig(), 2, 4)
    receive_late = [[] for _ in schedule.actions]
    for own, late in zip(schedule.actions, receive_late, strict=True):
        receives = {action.consumer: action for action in own if isinstance(action, Receive)}
        for action in own:
            if not isinstance(action, Receive):
                late += [receives[action], action] if action in receives else [action]
    with pytest.raises(AssertionError, match="deadlock"):
        play(receive_late, 2)


@pytest.mark.parametrize("name", NAMES)
def test_held_activations_never_pass_num_slots(name):
    last = "weight_gradient" if name == "zero_bubble" else "backward"
    for config, ranks, micro_batches in random_cases(name):
        schedule = make_schedule(config, ranks, micro_batches)
        kinds = [[action.kind for action in own if isinstance(action, Task)] for own in schedule.actions]
        peaks = [most_at_once((kind == "forward") - (kind == last) for kind in own) for own in kinds]
        assert schedule.peak_slots == peaks
        assert config.num_slots == "auto" or max(peaks) <= config.num_slots


@pytest.mark.parametrize("forward_only", [False, True])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_receive_buffers_do_not_pile_up(name, ranks, forward_only):
    def posted(micro_batches):
        schedule = make_schedule(
            PipelineConfig(schedule=name), ranks, micro_batches, forward_only=forward_only
        )
        consumers = {a.consumer for own in schedule.actions for a in own if isinstance(a, Receive)}
        return [
            most_at_once(isinstance(a, Receive) - (a in consumers) for a in own) for own in schedule.actions
        ]

    assert posted(24) == posted(96)


def test_a_receive_is_posted_while_the_task_before_its_consumer_runs():
    middle = make_schedule(PipelineConfig(), 3, 4, forward_only=True).actions[1]
    posted = {action.consumer: index for index, action in enumerate(middle) if isinstance(action, Receive)}
    for index in range(3):
        assert posted[Task("forward", 1, index + 1)] < middle.index(Task("forward", 1, index))


@pytest.mark.parametrize(
    ("name", "chunks", "gain"),
    [("gpipe", 1, 1), ("1f1b", 1, 1), ("interleaved", 2, 2), ("interleaved", 3, 3), ("zero_bubble", 1, 3)],
)
def test_bubbles_equal_the_closed_forms(name, chunks, gain):
    config = PipelineConfig(schedule=name, chunks=chunks)
    for p in (2, 3, 4, 6):
        for m in range(1 if gain == 1 else p, 15):
            assert make_schedule(config, p, m).bubble == pytest.approx((p - 1) / (gain * m + p - 1))
            forward = make_schedule(config, p, m, forward_only=True)
            assert forward.bubble == pytest.approx((p - 1) / (chunks * m + p - 1))
            assert forward.peak_slots == [0] * p


@pytest.mark.parametrize(
    ("name", "peaks"),
    [("gpipe", [8] * 4), ("1f1b", [4, 3, 2, 1]), ("interleaved", [8, 7, 6, 5]), ("zero_bubble", [4] * 4)],
)
def test_peak_slots_without_a_cap(name, peaks):
    assert make_schedule(PipelineConfig(schedule=name), 4, 8).peak_slots == peaks


def test_gpipe_with_few_slots_works_in_waves():
    schedule = make_schedule(PipelineConfig(schedule="gpipe", num_slots=2), 3, 5)
    for own in schedule.actions:
        assert "".join(action.kind[0] for action in own if isinstance(action, Task)) == "ffbbffbbfbr"


def test_one_rank_is_plain_gradient_accumulation():
    schedule = make_schedule(PipelineConfig(), 1, 3)
    assert "".join(action.kind[0] for action in schedule.actions[0]) == "fbfbfbr"
    assert (schedule.bubble, schedule.peak_slots) == (0, [1])


def test_a_large_schedule_is_made_once():
    schedule = make_schedule(PipelineConfig(schedule="interleaved"), 16, 256)
    assert schedule.bubble == pytest.approx(15 / (2 * 256 + 15))
    assert make_schedule(PipelineConfig(schedule="interleaved"), 16, 256) is schedule


def test_only_interleaved_has_several_chunks():
    assert [resolve_chunks(PipelineConfig(schedule=name), 2) for name in NAMES] == [1, 1, 2, 1]


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        ({"chunks": 2}, 2, "chunks=2 has no effect.*schedule=interleaved"),
        ({"schedule": "interleaved"}, 1, "no effect with trainer.pp=1.*schedule=1f1b"),
        ({"schedule": "zero_bubble"}, 1, "no effect with trainer.pp=1.*schedule=1f1b"),
        ({"schedule": "interleaved", "chunks": 1}, 2, "chunks=1.*Use 2 or more"),
        ({"schedule": "interleaved", "chunks": 3, "num_slots": 2}, 2, "num_slots=2.*Use 3 or more"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_ones_that_can(settings, ranks, message):
    with pytest.raises(InputError, match=message):
        resolve_chunks(PipelineConfig(**settings), ranks)
