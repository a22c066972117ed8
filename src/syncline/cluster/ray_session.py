"""The controller's connection to Ray."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import ray
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from syncline.cluster.private_ray import private_ray
from syncline.errors import InputError

_TOKEN = "RAY_AUTH_TOKEN"


@contextmanager
def connected(address: str | None, cpus: int, gpus: int, timeout_s: float) -> Iterator[None]:
    """To the cluster at `address`, or without one to a private cluster of the given size."""
    if ray.is_initialized():
        if address is None:
            raise InputError(
                "This process is already connected to Ray, so it can't start a private cluster. "
                "Set cluster.address=auto to use that connection, or call ray.shutdown() first."
            )
        yield
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Ray's C++ takes SIGTERM for a crash, and resets its handler when it shuts down.
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    with ExitStack() as stack:
        if address is None:
            stack.callback(_set_token, os.getenv(_TOKEN))
            _set_token(secrets.token_hex(32))  # keeps this machine's other users out
            address = stack.enter_context(private_ray(cpus, gpus))
            # The head's switch against probing for an address. Ray has read its variable on import.
            stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
            ray_constants.ENABLE_RAY_CLUSTER = False
        stack.callback(ray.shutdown)
        _connect(address, timeout_s)
        yield


def _set_token(token: str | None) -> None:
    if token is None:
        del os.environ[_TOKEN]
    else:
        os.environ[_TOKEN] = token
    AuthenticationTokenLoader.instance().reset_cache()


def _connect(address: str, timeout_s: float) -> None:
    try:
        # Ray itself would go on trying for many minutes, also at the address that a dead cluster has left behind.
        found = services.get_ray_address_from_environment(address, None) if address == "auto" else address
        host, _, port = found.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout_s).close()
        # On the main thread, Ray would set a handler for SIGTERM that exits at once.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(ray.init, address, logging_level=logging.ERROR).result()
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"cluster.address={address}: could not join a Ray cluster there ({error}). Run on one of its hosts "
            "and give auto or the head's HOST:PORT, or remove the key to get a private cluster."
        ) from error
