"""Only what knows a run's secret can use its store, be one of its ranks, or have a message unpickled."""

import pickle
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from syncline import peers
from syncline.cluster.actor import listen_on
from syncline.cluster.group import call_together
from syncline.cluster.rendezvous import Rendezvous
from syncline.cluster.start import open_cluster
from syncline.cluster.store import StoreClient, StoreServer
from syncline.config.cluster import ClusterConfig
from syncline.errors import RunError
from syncline.parallel.bridge import Bridge
from syncline.parallel.mesh import Layout, make_mesh
from syncline.parallel.transfer import World
from tests.groups import start_group

SECRET, OTHER = b"s" * 32, b"o" * 32


class Marker:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def meeting():
    with closing(StoreServer(listen_on("127.0.0.1"), SECRET)) as server:
        yield Rendezvous("meeting", SECRET, "127.0.0.1", server.port)


def test_the_store_answers_as_torchs_does(meeting):
    def use(store):
        store.set("a", b"\x00\xff")
        store.set("empty", "")
        store.wait(["a", "empty"])
        with pytest.raises(RuntimeError):
            store.wait(["missing"], timedelta(milliseconds=1))
        counts = [store.add("n", step) for step in (0, 2, 3)]
        checks = [store.check(keys) for keys in (["empty"], ["a", "missing"])]
        return counts, checks, store.get("n"), store.multi_get(["a", "empty"]), store.clone().get("a")

    assert use(meeting.connect()) == use(dist.PrefixStore("meeting", dist.HashStore()))
    assert "sss" not in repr(meeting)


def test_ranks_form_a_bridge_through_the_store(meeting, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo,lo")

    def join(index):
        return Bridge(meeting, index, 3, torch.device("cpu")).all_gather("x" * index)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(join, range(3))) == [["", "x", "xx"]] * 3


def test_the_store_refuses_a_caller_without_the_secret(meeting, tmp_path):
    meeting.connect().set("address", "ours")
    with pytest.raises(RunError, match="different secrets"):
        StoreClient(meeting.place, meeting.port, OTHER)
    with Connection(socket.create_connection((meeting.place, meeting.port)).detach()) as caller:
        caller.recv_bytes()
        caller.send_bytes(peers.signed(("set", ["meeting/address"], b"theirs"), SECRET))  # as if overheard
        assert caller.recv_bytes() == b"#FAILURE#"
    admitted = StoreClient(meeting.place, meeting.port, SECRET)
    admitted._secret = OTHER
    with pytest.raises(dist.DistNetworkError):
        admitted.set("meeting/address", Marker(tmp_path / "ran"))
    assert meeting.connect().get("address") == b"ours" and not (tmp_path / "ran").exists()


def test_only_a_signed_message_is_unpickled(tmp_path):
    marker = Marker(tmp_path / "ran")
    good = peers.signed(marker, SECRET)
    for bad in (b"", pickle.dumps(marker), peers.signed(marker, OTHER), good + b"."):
        with pytest.raises(RunError, match="not signed with this run's secret"):
            peers.verified(bad, SECRET)
    assert not marker.path.exists()
    peers.verified(good, SECRET)
    assert marker.path.exists()


def forget_the_secret(rank):
    if rank.index == 1:
        peers._secret = OTHER
    return rank


def test_a_rank_without_the_secret_gets_into_no_subgroup_and_has_nothing_unpickled(tmp_path):
    def attempt(rank):
        with pytest.raises(RunError, match=f"connected as rank {1 - rank.index} .* doesn't know"):
            make_mesh(Layout(tp=2), rank.index)
        with pytest.raises(RunError, match="not signed"):
            World().all_gather(Marker(tmp_path / f"from-{rank.index}") if rank.index else None)
        return rank.index

    with start_group(forget_the_secret, 2, "cpu") as group:
        assert group.call(attempt) == [0, 1]
    assert not list(tmp_path.iterdir())


def test_a_rank_of_another_run_gets_onto_no_bridge():
    def join(rank, meeting, index):
        with pytest.raises(RunError, match="doesn't know this run's secret"):
            Bridge(meeting, index, 2, rank.device)
        return index

    with open_cluster(ClusterConfig(), "cpu", 2) as ours, open_cluster(ClusterConfig(), "cpu", 2) as theirs:
        groups = [cluster.start(lambda rank: rank, range(1)) for cluster in (ours, theirs)]
        meeting = ours.rendezvous(groups[0])
        assert stat.S_IMODE(Path(meeting.place).parent.stat().st_mode) == 0o700
        assert call_together(*((g, join, (meeting, i)) for i, g in enumerate(groups))) == [[0], [1]]
        assert meeting.secret not in Path(meeting.place).read_bytes()
