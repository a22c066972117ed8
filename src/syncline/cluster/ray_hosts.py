"""What the hosts of an existing Ray cluster have. The controller's own host may have none of it."""

import os
from collections.abc import Sequence
from typing import Any

import ray
from ray._private.accelerators import get_accelerator_manager_for_resource
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from syncline.cluster.machine import Machine, this_machine
from syncline.cluster.ray_session import connected
from syncline.config.cluster import ClusterConfig
from syncline.errors import InputError, RunError

MIN_START_S = 120.0  # of a process on another host


def live_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def wait_for_hosts(bundles: Sequence[dict[str, float]], wait_s: float) -> None:
    """Until the cluster has room for these. An autoscaler takes the waiting placement group as an order."""
    placement = ray.util.placement_group(list(bundles), "PACK")
    try:
        placement.wait(wait_s)
    finally:
        ray.util.remove_placement_group(placement)


def survey(config: ClusterConfig, device: str) -> list[Machine]:
    """The hosts that could take a rank: unless `device` is cpu, those with GPUs, if there are any."""
    with connected(config.address, 0, 0, config.timeout_s):
        if config.wait_s and not _offering("CPU", *["GPU"] * (device == "cuda")):
            wait_for_hosts([{"CPU": 1, "GPU": 1} if device == "cuda" else {"CPU": 1}], config.wait_s)
        with_gpus = [] if device == "cpu" else _offering("CPU", "GPU")
        return _look_at(with_gpus or _offering("CPU"), bool(with_gpus), max(config.timeout_s, MIN_START_S))


def _offering(*kinds: str) -> list[dict[str, Any]]:
    return [node for node in live_nodes().values() if all(node["Resources"].get(k, 0) >= 1 for k in kinds)]


def _look_at(nodes: Sequence[dict[str, Any]], at_gpus: bool, timeout_s: float) -> list[Machine]:
    # It takes no resources, so a busy host answers too. Its process has started CUDA, and is not used again.
    task: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_look)
    asked = [
        task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(
            int(node["Resources"]["GPU"]) if at_gpus else 0
        )
        for node in nodes
    ]
    ray.wait(asked, num_returns=len(asked), timeout=timeout_s)
    machines, failure = [], None
    for node, reference in zip(nodes, asked, strict=True):
        host = node["NodeManagerAddress"]
        try:
            machines.append(ray.get(reference, timeout=0)._replace(claims_gpus=at_gpus, address=host))
        except RayError as error:  # it matters only if a rank comes to be placed there, which then says so
            failure = import_fault(host, error) or RunError(f"Host {host} didn't say what it has: {error}")
    if failure and not machines:
        raise failure
    return machines


def import_fault(host: str, error: RayError) -> InputError | None:
    if "ModuleNotFoundError" not in str(error):
        return None
    return InputError(
        f"Host {host} can't import syncline. Install the same version in the Python that runs Ray on every "
        f"host.\n\n{error}"
    )


def _look(gpus: int) -> Machine:
    # Under RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO, Ray has hidden the host's GPUs from a task that took none.
    variable = _gpu_manager().get_visible_accelerator_ids_env_var()
    if gpus and os.getenv(variable) == "":
        ids = ray._private.worker.global_worker.original_visible_accelerator_ids.get("GPU")
        os.environ[variable] = ",".join(ids or map(str, range(gpus)))
    return this_machine(gpus)


def own_gpu() -> int | None:
    """In an actor: torch's index for the GPU that Ray gave it.

    The index is 0 unless RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES leaves the host's other GPUs in view.
    """
    if not (given := ray.get_gpu_ids()):
        return None
    name, visible = str(given[0]), _gpu_manager().get_current_process_visible_accelerator_ids()
    return int(name) if visible is None else visible.index(name)


def _gpu_manager() -> Any:
    return get_accelerator_manager_for_resource("GPU")
