import pytest
import torch

from syncline.models.layers.rounding import rounded
from syncline.trainer import sharding
from tests import ranks


def keeps_copies(worker, trains, free_gradients):
    """On a GPU that has that many times the gradient's size free."""
    trainer = worker.trainers["policy"]
    size = sum(each.nbytes for each in trainer.decoder.parameters())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharding, "spare_gpu_bytes", lambda device: free_gradients * size)
        patch.setattr(trainer._replicas, "_device", torch.device("cuda"))
        with trainer._replicas.during_call(trains):
            matrices = trainer.decoder.matrices()
            return any(rounded(each, torch.bfloat16) is rounded(each, torch.bfloat16) for each in matrices)


def test_rounded_weights_leave_a_gpu_room_for_the_gradients(tiny_model):
    with ranks.start(tiny_model(), "dtype=bfloat16", publish=False) as run:
        found = [run.trainers.call(keeps_copies, *each)[0] for each in [(True, 1), (True, 7), (False, 1)]]
    assert found == [False, True, True]
