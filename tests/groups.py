from syncline.cluster.start import open_cluster
from syncline.config.cluster import ClusterConfig


def start_group(factory, size, device_type, preload=()):
    """A lone group on this machine: in this process if `size` is 1."""
    return open_cluster(ClusterConfig(), device_type, size).start(factory, range(size), preload)
