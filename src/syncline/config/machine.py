"""Whether this machine can start a config's processes and open their files."""

import os
import resource

from syncline.config.schema import Config
from syncline.errors import InputError

_LEAST_OPEN_FILES, _OPEN_FILES_PER_RANK = 128, 8
_AMPLE_OPEN_FILES = 65_536
_LOCAL_RANKS = 64  # or one for each core, if that is more


def require_room(config: Config) -> None:
    """Also raises this process's soft limit on open files as far as the hard one allows."""
    rollout, roles = config.rollout, config.roles
    others = [roles.reward_model.trainer, *(each.trainer for each in roles.companions.values())]
    ranks = max(
        config.trainer.ranks,
        (1 if rollout.dp == "auto" or rollout.vllm.urls else rollout.dp) * rollout.tp * rollout.pp,
        *(trainer.ranks for trainer in others if trainer),
    )
    if config.cluster.address is None and ranks > (most := max(_LOCAL_RANKS, os.cpu_count() or 1)):
        raise InputError(
            f"This layout has {ranks:,} ranks, over the limit of {most} on this machine. "
            "Lower dp, cp, tp or pp, or run on a cluster with cluster.backend=ray and cluster.address."
        )
    needed = _LEAST_OPEN_FILES + _OPEN_FILES_PER_RANK * ranks
    if (allowed := raise_open_files()) < min(needed, _AMPLE_OPEN_FILES):
        raise InputError(
            f"The limit on open files (ulimit -n) is {allowed}, and this run needs {needed}. "
            "Raise it, as with `ulimit -n 4096` in a new shell, or in the settings of the job or container."
        )


def raise_open_files() -> int:
    """Returns the limit that then holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _AMPLE_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _AMPLE_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(soft, wanted)
