"""The `cluster` section: where the ranks run, and what happens when one is lost."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from syncline.config.fields import NonNegative, Number, Section, Text, Whole


class ClusterConfig(Section):
    backend: Literal["local", "ray"] = "local"
    """Processes on this host, or a Ray cluster."""
    address: Text | None = None
    """`auto` or the Ray head's `HOST:PORT`. Without it, `ray` starts a private cluster."""
    max_restarts: Whole = 2
    """How many [lost groups](cluster.md#when-a-rank-is-lost) a run replaces before it fails."""
    timeout_s: Annotated[Number, Field(ge=1)] = 60.0
    """How long a rank may be stopped or out of reach. It doesn't limit a step."""
    wait_s: NonNegative = 0.0
    """How long to wait for hosts to join the cluster at `address`, as under an autoscaler, if it is too small."""

    @model_validator(mode="after")
    def _address_is_usable(self) -> Self:
        if self.address is None:
            if self.wait_s:
                raise ValueError("cluster.wait_s has no effect without cluster.address. Remove it.")
            return self
        if self.backend != "ray":
            raise ValueError(
                "cluster.address has no effect with cluster.backend=local. Remove it, or use cluster.backend=ray."
            )
        if "://" in self.address or self.address == "local":
            raise ValueError(
                f"cluster.address={self.address} is not supported. Start the run on one of the cluster's hosts, "
                "or with `ray job submit`, and give auto or the head's HOST:PORT."
            )
        return self
