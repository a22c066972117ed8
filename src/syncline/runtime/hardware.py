"""Finds out what the ranks will run on: this machine, or the hosts of the Ray cluster that the config names."""

import logging
from dataclasses import replace

import psutil

from syncline.cluster.machine import this_machine
from syncline.cluster.start import survey_cluster
from syncline.config.cluster import ClusterConfig
from syncline.config.schema import Config
from syncline.errors import InputError, SynclineError
from syncline.topology.topology import Hardware

logger = logging.getLogger(__name__)

_PLAN_TIMEOUT_S = 5.0  # a plan may be made far from its cluster


def card_bytes(gigabytes: float) -> int:
    """What torch finds on a card that is sold as so large: 39.4 GiB on an A100 of 40 GB, 79.2 on an H100 of 80."""
    return int(0.985 * gigabytes * 2**30)


ASSUMED_GPU_BYTES = card_bytes(80)


def find_hardware(config: Config, needs_device: bool) -> Hardware:
    """Without `needs_device`, `device: cuda` needs no GPU and a cluster needn't be up. Sizes are then assumed."""
    if config.cluster.address is None:
        return _local(config.device, needs_device)
    if needs_device:
        return _of_cluster(config.cluster, config.device, needs_device)
    impatient = config.cluster.model_copy(update={"timeout_s": _PLAN_TIMEOUT_S, "wait_s": 0})
    try:
        return _of_cluster(impatient, config.device, needs_device)
    except SynclineError as error:
        logger.warning(
            "The Ray cluster at cluster.address=%s can't be asked from here, so its hosts are taken to be like "
            "this one. device=cuda plans for GPUs in any case. %s",
            config.cluster.address,
            error,
        )
        return replace(_local(config.device, needs_device), is_assumed=True)


def _local(device: str, needs_device: bool) -> Hardware:
    machine = this_machine(gpus=int(device != "cpu"))
    if machine.gpu_bytes or device != "cuda":
        return Hardware(machine.gpu_bytes, machine.host_bytes, swap_bytes=psutil.swap_memory().total)
    if needs_device:
        raise InputError(
            "device=cuda, but torch finds no GPU. Use device=cpu, or install a CUDA build of torch."
        )
    return Hardware(ASSUMED_GPU_BYTES, machine.host_bytes, is_assumed=True)


def _of_cluster(cluster: ClusterConfig, device: str, needs_device: bool) -> Hardware:
    """A rank may be placed on any host, so the smallest counts."""
    machines = survey_cluster(cluster, device)
    host_bytes = min(each.host_bytes for each in machines or [this_machine(gpus=0)])
    if any(each.claims_gpus for each in machines):
        blind = [each.address for each in machines if each.gpu_bytes is None]
        if blind and needs_device:
            raise InputError(
                f"Ray counts GPUs on host {', '.join(blind)}, but torch finds none there. Install a CUDA build of "
                "torch in the Python that runs Ray on that host, or use device=cpu."
            )
        sizes = [each.gpu_bytes for each in machines if each.gpu_bytes]
        return Hardware(min(sizes, default=ASSUMED_GPU_BYTES), host_bytes, is_assumed=not sizes)
    advice = "If hosts with GPUs are still to join, as under an autoscaler, set"
    if device == "cuda":
        if needs_device:
            raise InputError(
                f"device=cuda, but no host of the Ray cluster has a GPU and a CPU. {advice} cluster.wait_s to how "
                f"long that may take (it is {cluster.wait_s:g}). Otherwise use device=cpu."
            )
        return Hardware(ASSUMED_GPU_BYTES, host_bytes, is_assumed=True)
    if device == "auto":
        logger.warning(
            "No host of the Ray cluster has a GPU, so device=auto takes CPUs. %s device=cuda and cluster.wait_s. "
            "Otherwise set device=cpu.",
            advice,
        )
    others = sum(each.host_bytes for each in machines) - host_bytes if machines else 0
    may_grow = bool(cluster.wait_s) or not machines
    return Hardware(None, host_bytes, is_assumed=may_grow, other_hosts_bytes=others)
