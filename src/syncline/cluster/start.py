"""Chooses a home for a run's workers."""

from importlib.util import find_spec

from syncline.cluster.base import Cluster
from syncline.cluster.local import LocalCluster
from syncline.cluster.machine import Machine
from syncline.config.cluster import ClusterConfig
from syncline.errors import InputError


def open_cluster(config: ClusterConfig, device_type: str, ranks: int) -> Cluster:
    """The seats of a run that uses `ranks` ranks in all. Use it in a `with`, which ends every group."""
    if config.backend == "local":
        return LocalCluster(device_type, ranks, config.timeout_s)
    _require_ray()
    from syncline.cluster.ray_cluster import RayCluster

    return RayCluster(config, device_type, ranks)


def survey_cluster(config: ClusterConfig, device: str) -> list[Machine]:
    """The hosts at `config.address` that could take a rank."""
    _require_ray()
    from syncline.cluster.ray_hosts import survey

    return survey(config, device)


def _require_ray() -> None:
    if find_spec("ray") is None:
        raise InputError(
            "cluster.backend=ray, but Ray is not installed. Run `pip install '.[ray]'` in syncline's folder, "
            "or use cluster.backend=local."
        )
