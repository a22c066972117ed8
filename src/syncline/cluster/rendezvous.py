"""Where ranks meet to form a process group: a file on one machine, the controller's store on several."""

from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

# The controller ends every wait for a lost rank. A wait for a live one may be as long as that rank's work.
PATIENCE = timedelta(days=7)


class Rendezvous(NamedTuple):
    """A meeting point, good for one process group."""

    name: str
    place: str  # a file's path, or with `port` a host
    port: int | None = None
    cancel_key: str = "cancelled"  # set once the meeting, or the group that came of it, is off

    def connect(self) -> dist.Store:
        if self.port is None:
            store: dist.Store = dist.FileStore(self.place)
        else:
            store = dist.TCPStore(self.place, self.port, wait_for_workers=False)
        store.set_timeout(PATIENCE)
        return dist.PrefixStore(self.name, store)
