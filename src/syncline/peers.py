"""How a rank knows that a peer, or a message, belongs to its run: both come with an HMAC under the run's secret.

The secret belongs to the process, as the default process group does.
"""

import hmac
import os
import pickle
import secrets
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from syncline.errors import RunError

_TAG_BYTES = 32
_PROOF_TIMEOUT = timedelta(minutes=5)  # counted from when every rank has connected

_secret, _meeting = secrets.token_bytes(32), ""  # until it joins a run, a process trusts only itself


class Stranger(RunError):
    """Something that doesn't know the run's secret has taken a rank's place, or changed a message."""


def join_run(secret: bytes, meeting: str) -> None:
    """`meeting` tells this process's default group from the run's other ones."""
    global _secret, _meeting
    _secret, _meeting = secret, meeting


def signed(value: Any, secret: bytes | None = None) -> bytes:
    pickled = pickle.dumps(value)
    return _tag(b"message", pickled, secret) + pickled


def verified(message: bytes, secret: bytes | None = None) -> Any:
    """The value that was `signed`. Nothing is unpickled unless it was."""
    tag, pickled = message[:_TAG_BYTES], message[_TAG_BYTES:]
    if not hmac.compare_digest(tag, _tag(b"message", pickled, secret)):
        raise Stranger("A message between ranks is not signed with this run's secret, so it was not read.")
    return pickle.loads(pickled)


def check_members(group: Any, meeting: str | None = None) -> None:
    """Every rank of a new gloo group must call this, before anything else is sent over it.

    gloo takes whoever connects first for the rank that it expects. So each rank sends each other a proof
    that holds for only that direction, in only that group. A bridge gives the name of its own `meeting`.
    """
    name, own = meeting or f"{_meeting}/{group.group_name}", group.rank()

    def proofs(pairs: list[tuple[int, int]]) -> torch.Tensor:
        tags = b"".join(_tag(b"member", f"{name}/{giver}/{taker}".encode()) for giver, taker in pairs)
        return torch.frombuffer(bytearray(tags), dtype=torch.uint8).view(len(pairs), _TAG_BYTES)

    given = proofs([(own, peer) for peer in range(group.size())])
    expected = proofs([(peer, own) for peer in range(group.size())])
    options = dist.AllToAllOptions()
    options.timeout = _PROOF_TIMEOUT
    # gloo connects once for each interface, and its collectives take them in turn.
    for _ in os.getenv("GLOO_SOCKET_IFNAME", "").split(","):
        group.alltoall_base(taken := torch.zeros_like(given), given, [], [], options).wait()
        for peer in (taken != expected).any(1).nonzero().flatten().tolist():
            raise Stranger(
                f"What connected as rank {peer} of a process group doesn't know this run's secret, so it was "
                "sent nothing. Find out what else connects to this host's ports, and run again."
            )


def _tag(purpose: bytes, data: bytes, secret: bytes | None = None) -> bytes:
    return hmac.digest(secret or _secret, purpose + b":" + data, "sha256")
