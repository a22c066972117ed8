"""Where ranks meet to form a process group: a file on one machine, the controller's store on several."""

from dataclasses import dataclass, field
from datetime import timedelta

import torch.distributed as dist

from syncline.cluster.store import StoreClient

# The controller ends every wait for a lost rank. A wait for a live one may be as long as that rank's work.
PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Rendezvous:
    """A meeting point, good for one process group. It holds the run's secret, so only calls may carry it."""

    name: str
    secret: bytes = field(repr=False)
    place: str  # the path of a file in a private folder, or with `port` a host
    port: int | None = None
    cancel_key: str = "cancelled"  # set once the meeting, or the group that came of it, is off

    def connect(self) -> dist.Store:
        """Keep the store for as long as a process group that was given it."""
        if self.port is None:
            store: dist.Store = dist.FileStore(self.place)
        else:
            store = StoreClient(self.place, self.port, self.secret)
        store.set_timeout(PATIENCE)
        return _PrefixStore(self.name, store)


class _PrefixStore(dist.PrefixStore):
    def __init__(self, prefix: str, store: dist.Store) -> None:
        super().__init__(prefix, store)
        self._store = store  # torch keeps only the C++ half of a store that is written in Python
