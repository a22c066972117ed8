from dataclasses import replace

from syncline.runtime.inputs import read_model
from syncline.topology import resolve
from syncline.vllm.settings import vllm_settings

GIB = 2**30


def settings_of(config):
    return vllm_settings(config, read_model(config).topology)


def as_on_a_shared_gpu(monkeypatch, on_freeing=lambda: None):
    """For a colocated trainer in this process. Its GPU has 50 of 80 GiB free."""
    sampler = resolve._sampler
    monkeypatch.setattr(
        resolve,
        "_sampler",
        lambda config, *rest: replace(sampler(config, *rest), sleeps=config.driver.mode == "colocated"),
    )
    monkeypatch.setattr(
        "syncline.runtime.worker.free_cached_memory", lambda _: on_freeing() or (50 * GIB, 80 * GIB)
    )
