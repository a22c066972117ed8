"""A weight sync to vLLM: pause, load, clear the prefix cache, compare checksums, resume."""

import logging
from functools import partial

from syncline.errors import RunError
from syncline.vllm.sampler import Replica, VllmSampler, on_each
from syncline.vllm.transport import Delivery, Transport

logger = logging.getLogger(__name__)


class VllmSync:
    def __init__(self, sampler: VllmSampler, transport: Transport, validate: bool) -> None:
        self._sampler, self._transport, self._validate = sampler, transport, validate
        self._has_warned = False

    def publish(self, version: int) -> int:
        """Returns the bytes that the servers took in. One that fails is left paused."""
        replicas = self._sampler.replicas
        with self._transport.offer() as delivery:
            on_each(replicas, partial(self._update, delivery, version))
            return delivery.bytes_per_server * len(replicas)

    def _update(self, delivery: Delivery, version: int, replica: Replica) -> None:
        server = replica.server
        server.call("/pause?mode=keep&clear_cache=true")
        delivery.load(server)
        # A load keeps the old weights' keys and values. Unfinished sequences lose theirs too, and redo them.
        if not server.call("/reset_prefix_cache?reset_running_requests=true")["success"]:
            raise RunError(f"Weight sync: {server.name} could not clear its prefix cache.")
        if self._validate:
            self._compare(delivery, replica)
        server.call("/update_weight_version", {"new_version": replica.label(version)})
        server.call("/resume")

    def _compare(self, delivery: Delivery, replica: Replica) -> None:
        server = replica.server
        checksums = server.call("/weight_checker", {"action": "checksum"})["checksums"]
        found = delivery.compare(checksums, replica.settings.tp)
        if found.faults:
            raise RunError(
                f"Weight sync: {server.name} {found.faults[0]}. Tensors that differ: {len(found.faults)} of "
                f"{max(len(checksums), len(found.faults))}."
            )
        if found.packed and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "%s keeps %d of its %d tensors in a layout of its kernels' own, so their checksums can't be "
                "compared. Only the comparison of log-probs covers those.",
                server.name,
                found.packed,
                len(checksums),
            )
