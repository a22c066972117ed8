"""A failed allocation in each phase of a run."""

import pytest
import torch

import syncline
from syncline.errors import RunError


def too_much(*arguments, **options):
    return torch.empty(2**58)


def loop(config, folder):
    with syncline.Runtime(config) as runtime:
        (samples,) = runtime.sample(["Hi"], n=2, max_tokens=2)
        runtime.forward(samples, model="reference")
        runtime.forward_backward(samples, lambda logprobs, sample: -logprobs)
        runtime.optim_step()
        runtime.save(folder / "saved")
        runtime.export(folder / "exported")


@pytest.mark.parametrize(
    ("place", "phase", "setting"),
    [
        ("trainer.trainer.Optimizer", "making room for the weights", "optimizer.offload=true"),
        ("checkpoint.source.Source.read_into", "loading the weights", "lora"),
        ("sync.weights.WeightSync.run", "in the weight sync", "sync.bucket_mb from 64"),
        ("rollout.cache.KVCache.grow_to", "while sampling", "rollout.kv_cache_mb"),
        ("models.layers.head.head_logits", "in a forward-only pass", "trainer.micro_batch_tokens"),
        ("models.layers.head.logits_gradient", "in a training step", "trainer.activation_checkpointing=true"),
        ("trainer.optimizer.adamw", "in the optimizer's step", "optimizer.offload=true"),
        ("checkpoint.writer.ShardWriter.save", "while saving a checkpoint", "checkpoint.every"),
        ("runtime.worker.write_weights", "while exporting", "optimizer.offload=true"),
    ],
)
def test_the_error_names_the_phase_and_a_setting(tiny_model, tmp_path, monkeypatch, place, phase, setting):
    monkeypatch.setattr(f"syncline.{place}", too_much)
    config = {"model": str(tiny_model()), "device": "cpu", "algorithm": {"beta": 0.1}}
    with pytest.raises(RunError, match=f"^The host ran out of memory [^.]*{phase}.*{setting}"):
        loop(config, tmp_path)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "The GPU ran out of memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), "The GPU ran out of memory"),
        (MemoryError(), "The host ran out of memory"),
        (RuntimeError("shapes differ"), "^(?!.*out of memory).*shapes differ"),
    ],
)
def test_what_counts_as_out_of_memory(tiny_model, tmp_path, monkeypatch, error, message):
    def fail(*arguments):
        raise error

    monkeypatch.setattr("syncline.trainer.trainer.Optimizer", fail)
    with pytest.raises(RunError, match=message):
        loop({"model": str(tiny_model()), "device": "cpu"}, tmp_path)
