from collections import Counter
from datetime import timedelta
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from syncline.config.trainer import PipelineConfig
from syncline.errors import RunError
from syncline.pipeline.executor import execute
from syncline.pipeline.graph import Task
from syncline.pipeline.schedules import make_schedule, resolve_chunks
from tests.groups import start_group

NAMES = ["gpipe", "1f1b", "interleaved", "zero_bubble"]
WIDTH = 5


def make_layers(stages):
    torch.manual_seed(0)
    return [nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH)) for _ in range(stages)]


def make_batches(count, replica):
    generator = torch.Generator().manual_seed(replica)
    return [torch.randn(1 + (3 * index + replica) % 7, WIDTH, generator=generator) for index in range(count)]


def plain_autograd(stages, micro_batches, replicas):
    """The loss and each stage's gradients, from one batch in one process."""
    layers = make_layers(stages)
    rows = torch.cat([rows for replica in range(replicas) for rows in make_batches(micro_batches, replica)])
    loss = nn.Sequential(*layers)(rows).square().sum()
    loss.backward()
    return loss.detach(), [[weight.grad for weight in layer.parameters()] for layer in layers]


class MlpWork:
    """A small MLP as stages. It watches the storage of its tensors to see how many are alive at once."""

    def __init__(self, schedule, stages, own_stages, batches, dp_group=None):
        self.schedule, self.last, self.batches, self.dp_group = schedule, stages - 1, batches, dp_group
        self.layers = {stage: layer for stage, layer in enumerate(make_layers(stages)) if stage in own_stages}
        self.saved, self.loss, self.gradients = {}, torch.zeros(()), None
        self.watched, self.most_alive = {"hidden": [], "buffer": [], "sent": []}, Counter()

    def watch(self, role, tensor):
        self.watched[role].append(StorageWeakRef(tensor.untyped_storage()))
        alive = sum(not storage.expired() for storage in self.watched[role])
        self.most_alive[role] = max(self.most_alive[role], alive)
        return tensor

    def forward(self, stage, micro_batch, inputs):
        assert (inputs is None) == (stage == 0)
        inputs = self.batches[micro_batch] if inputs is None else inputs.requires_grad_()
        with torch.set_grad_enabled(any(self.schedule.peak_slots)):
            outputs = self.layers[stage][2](self.watch("hidden", self.layers[stage][:2](inputs)))
            if stage == self.last:
                outputs = outputs.square().sum()
                self.loss += outputs.detach()
        if any(self.schedule.peak_slots):
            self.saved[stage, micro_batch] = inputs, outputs
        if self.dp_group is not None:  # as tensor parallelism and FSDP do, while transfers are in flight
            dist.all_reduce(torch.zeros(1), group=self.dp_group)
        return None if stage == self.last else self.watch("sent", outputs)

    def backward(self, stage, micro_batch, grad):
        assert (grad is None) == (stage == self.last)
        inputs, outputs = self.saved.pop((stage, micro_batch))
        if not self.schedule.splits_backward:
            outputs.backward(grad)
        else:
            self.saved[stage, micro_batch] = outputs, grad
            if stage > 0:
                outputs.backward(grad, inputs=[inputs], retain_graph=True)
        # Column-major, because gloo can't send a tensor that is not contiguous.
        return self.watch("sent", inputs.grad).T.contiguous().T if stage > 0 else None

    def weight_gradient(self, stage, micro_batch):
        outputs, grad = self.saved.pop((stage, micro_batch))
        outputs.backward(grad, inputs=list(self.layers[stage].parameters()))

    def reduce_gradients(self):
        if self.dp_group is not None:
            for layer in self.layers.values():
                for weight in layer.parameters():
                    dist.all_reduce(weight.grad, group=self.dp_group)
        self.gradients = {s: [w.grad.clone() for w in layer.parameters()] for s, layer in self.layers.items()}

    def buffer(self, producer):
        return self.watch("buffer", torch.full_like(self.batches[producer.micro_batch], torch.nan))


class Worker:
    """One of four ranks: all in one pipeline, or in two pipelines whose ranks are not neighbours."""

    def __init__(self, rank):
        self.index = rank.index
        self.pp_groups = {4: dist.group.WORLD, 2: dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]}
        self.dp_groups = {4: None, 2: dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])[0]}

    def step(self, config, ranks, micro_batches, forward_only=False):
        rank, replica = divmod(self.index, 4 // ranks)
        stages = ranks * resolve_chunks(config, ranks)
        schedule = make_schedule(config, ranks, micro_batches, forward_only=forward_only)
        batches = make_batches(micro_batches, replica)
        work = MlpWork(schedule, stages, range(rank, stages, ranks), batches, self.dp_groups[ranks])
        events = execute(schedule, work, rank, self.pp_groups[ranks], trace=True)
        assert not work.saved
        return {"rank": rank, "events": events} | {
            name: getattr(work, name) for name in ("loss", "gradients", "most_alive")
        }

    def wait_for_a_silent_peer(self):
        dist.barrier()  # connecting has the same short timeout
        group = dist.new_group([0, 1], timeout=timedelta(seconds=2))
        message = None
        if self.index == 1:
            schedule = make_schedule(PipelineConfig(), 2, 1)
            try:
                execute(schedule, MlpWork(schedule, 2, [1], make_batches(1, 0)), 1, group)
            except RunError as error:
                message = str(error)
        dist.barrier()
        return message


@pytest.fixture(scope="module")
def workers():
    with start_group(Worker, 4, "cpu") as group:
        yield group


@pytest.mark.parametrize(
    ("ranks", "micro_batches", "slots"),
    [(2, 1, "auto"), (2, 5, "auto"), (2, 5, 2), (4, 3, "auto"), (4, 9, "auto"), (4, 7, 3)],
)
@pytest.mark.parametrize("name", NAMES)
def test_gradients_match_plain_autograd_within_the_slots(workers, name, ranks, micro_batches, slots):
    config = PipelineConfig(schedule=name, num_slots=slots)
    stages = ranks * resolve_chunks(config, ranks)
    _, gradients = plain_autograd(stages, micro_batches, replicas=4 // ranks)
    planned = make_schedule(config, ranks, micro_batches).peak_slots
    for result in workers.call(Worker.step, config, ranks, micro_batches):
        rank = result["rank"]
        assert_close(result["gradients"], {stage: gradients[stage] for stage in range(rank, stages, ranks)})
        assert result["most_alive"]["hidden"] == planned[rank]
        assert slots == "auto" or result["most_alive"]["hidden"] <= slots


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("name", ["1f1b", "interleaved"])
def test_forward_only_gives_the_loss_and_keeps_nothing(workers, name, ranks):
    config = PipelineConfig(schedule=name)
    results = workers.call(Worker.step, config, ranks, 5, True)
    loss, _ = plain_autograd(ranks * resolve_chunks(config, ranks), 5, replicas=4 // ranks)
    assert_close(sum(result["loss"] for result in results), loss)
    assert [result["gradients"] for result in results] == [None] * 4


@pytest.mark.parametrize("forward_only", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_sent_and_received_tensors_do_not_pile_up(workers, name, forward_only):
    config = PipelineConfig(schedule=name, num_slots=4)
    few, many = (workers.call(Worker.step, config, 4, count, forward_only) for count in (16, 32))
    assert [result["most_alive"] for result in few] == [result["most_alive"] for result in many]


def test_a_trace_shows_each_task_after_the_one_it_waited_for(workers):
    config = PipelineConfig(schedule="zero_bubble")
    traces = [result["events"] for result in workers.call(Worker.step, config, 4, 3)]
    for events, actions in zip(traces, make_schedule(config, 4, 3).actions, strict=True):
        assert [event.task for event in events] == [action for action in actions if isinstance(action, Task)]
    by_task = {event.task: event for events in traces for event in events}
    path = [Task("forward", stage, 2) for stage in range(4)] + [Task("backward", 3 - n, 2) for n in range(4)]
    assert all(by_task[before].end_s <= by_task[after].start_s for before, after in pairwise(path))


def test_a_wait_that_times_out_names_its_transfer(workers):
    message = workers.call(Worker.wait_for_a_silent_peer)[1]
    assert "rank 0 did not send the result of the forward of micro-batch 0 on stage 0" in message


def test_one_rank_needs_no_process_group():
    schedule = make_schedule(PipelineConfig(), 1, 3)
    work = MlpWork(schedule, 1, [0], make_batches(3, 0))
    events = execute(schedule, work, 0, None)
    assert_close(work.gradients[0], plain_autograd(1, 3, replicas=1)[1][0])
    assert events == []


def send_one_row_short(rank):
    schedule = make_schedule(PipelineConfig(), 2, 1)
    work = MlpWork(schedule, 2, [rank.index], make_batches(1, 0))
    work.buffer = lambda micro_batch: torch.empty(2, WIDTH)
    execute(schedule, work, rank.index, dist.group.WORLD)


def test_a_tensor_shorter_than_its_buffer_is_refused():
    with (
        start_group(lambda rank: rank, 2, "cpu") as group,
        pytest.raises(RunError, match=r"returned torch.float32 \[1, 5\].*expects torch.float32 \[2, 5\]"),
    ):
        group.call(send_one_row_short)
