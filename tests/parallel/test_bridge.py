from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import get_ident

import torch

from syncline.cluster.actor import listen_on
from syncline.cluster.rendezvous import Rendezvous
from syncline.cluster.store import StoreServer
from syncline.parallel.bridge import Bridge
from syncline.parallel.transfer import Transfer
from syncline.shards.box import Shard
from syncline.shards.planner import plan
from tests.parallel.test_transfer import RANKS, part, split, whole_tensors


class AsNccl:
    """A gloo group under ProcessGroupNCCL's rules: a batch belongs to one thread, only its end gives a work, and it
    is over before the next begins. A send outside one would open a communicator for its pair of ranks."""

    supports_coalescing = True

    def __init__(self, group):
        self._group, self._batches, self.launches = group, {}, 0

    def _start_coalescing(self):
        self._batches[get_ident()] = []

    def send(self, *arguments):
        self._batches[get_ident()].append((self._group.send, arguments))

    def recv(self, *arguments):
        self._batches[get_ident()].append((self._group.recv, arguments))

    def _end_coalescing(self):
        for work in [start(*arguments) for start, arguments in self._batches.pop(get_ident())]:
            work.wait()
        self.launches += 1
        return self

    def wait(self, timeout):
        return True


def test_every_transfer_over_a_bridge_is_batched_and_ends_in_any_direction(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rows, columns = split(range(RANKS), lambda _: 0), split([2, 0, 3], lambda shape: len(shape) - 1)
    truth, moves = whole_tensors(), plan(rows, columns, same_holders=True)
    found = {name: torch.full_like(tensor, torch.nan) for name, tensor in truth.items()}

    def move(index):
        bridge = Bridge(meeting, index, RANKS, torch.device("cpu"))
        group = bridge._group = AsNccl(bridge._group)
        sources = [Shard(spec, part(truth, spec)) for spec in rows[index]]
        targets = [Shard(spec, part(found, spec)) for spec in columns[index]]
        Transfer(moves, index, 60_000, bridge).run(sources, targets, torch.float32)
        return group

    with closing(StoreServer(listen_on("127.0.0.1"), b"s" * 32)) as server, ThreadPoolExecutor(RANKS) as pool:
        meeting = Rendezvous("meeting", b"s" * 32, "127.0.0.1", server.port)
        assert all(group.launches > 2 for group in list(pool.map(move, range(RANKS))))
    torch.testing.assert_close(found, truth, rtol=0, atol=0)
