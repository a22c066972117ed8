"""Faults to plant on the ranks of a run with several. A run in one process stays sound."""

from syncline.algorithms.policy_loss import PolicyLoss
from syncline.cluster.local import LocalCluster
from syncline.cluster.process import RankProcess
from syncline.models.decoder import Decoder
from syncline.shards.box import Shard


def plant(monkeypatch, fault):
    """Each rank calls `fault` before it builds its worker."""
    sound = LocalCluster.start

    def faulty(cluster, factory, seats, *args, **kwargs):
        def build(rank):
            fault()
            return factory(rank)

        return sound(cluster, build if len(seats) > 1 else factory, seats, *args, **kwargs)

    monkeypatch.setattr(LocalCluster, "start", faulty)
    # A reused rank would keep the fault.
    monkeypatch.setattr("syncline.cluster.local.RankProcess", RankProcess)


def sampler_lists_gate_as_up():
    """Checksums are read through the same list, and so agree."""
    sound = Decoder.shards

    def swapped(name):
        return name.replace("gate_", "up_") if "gate_" in name else name.replace("up_", "gate_")

    Decoder.shards = lambda self: [
        Shard(s.spec._replace(name=swapped(s.spec.name)), s.tensor) for s in sound(self)
    ]


def loss_is_a_thousandth_too_large():
    sound = PolicyLoss.__call__
    PolicyLoss.__call__ = lambda *args: 1.001 * sound(*args)
