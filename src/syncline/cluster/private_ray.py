"""A Ray cluster of one run's own: on loopback, asking nothing of the outside, and gone with the controller.

Its head is a child of the ranks' supervisor. In the controller, `ray.init` would move the controller to another
process group, and put Ray's daemons in the way of the signals that ask a run to save and stop.
"""

import logging
import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from syncline.cluster.process import rank_supervisor
from syncline.errors import RunError
from syncline.processes.forkserver import ForkRequest
from syncline.stopping import STOP_SIGNALS

_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes 127.0.0.1, and doesn't probe for its address
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
}
_OBJECT_STORE_BYTES = 2**30  # it carries calls and their results, never weights
_START_TIMEOUT_S = 300.0


@contextmanager
def private_ray(cpus: int, gpus: int) -> Iterator[str]:
    """Yields its address. The head gets this process's environment, with any RAY_AUTH_TOKEN in it."""
    supervisor = rank_supervisor()
    with (
        TemporaryDirectory(dir=supervisor.scratch, prefix="", ignore_cleanup_errors=True) as folder,
        closing(supervisor.fork(ForkRequest.here(f"{__name__}:serve"))) as head,
    ):
        address, fault = None, f"it did not come up within {_START_TIMEOUT_S:g} s"
        try:
            head.channel.send((folder, cpus, gpus))
            if head.channel.poll(_START_TIMEOUT_S):
                address, fault = head.channel.recv()
        except (EOFError, OSError):
            fault = "its process died"
        if address is None:
            raise RunError(f"Could not start a private Ray cluster: {fault}")
        yield address


def serve(channel: Connection) -> None:
    """The head's main."""
    folder, cpus, gpus = channel.recv()
    # Ray's processes set handlers of their own, but they inherit this.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    # Unless its home has this file, Ray asks the clouds' metadata services where it is, statistics or not.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(_SWITCHES, HOME=folder)
    try:
        import ray

        context = ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=gpus,
            object_store_memory=min(_OBJECT_STORE_BYTES, psutil.virtual_memory().available // 8),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _temp_dir=folder,
        )
        channel.send((context.address_info["gcs_address"], None))  # type: ignore[attr-defined]
    except Exception:
        channel.send((None, traceback.format_exc()))
    with suppress(EOFError, OSError):
        channel.recv()
