"""The bytes of vision towers that are no decoder's parameters: what is frozen, and a picture's passes."""

import torch

from syncline.models.spec import ModelSpec
from syncline.models.tower import KEPT_FEATURE_BYTES
from syncline.parallel.mesh import Layout
from syncline.topology.footprint import TEMPORARIES, footprint
from syncline.topology.topology import Topology


def frozen_towers(topology: Topology, rank: int) -> tuple[int, int]:
    """On the rank's device, and the features that it keeps on the host. Roles that share a tower count once."""
    users = [(role.spec, role.dtype, role.layout, rank) for role in topology.roles.values()]
    if (sampler := topology.sampler) and not sampler.is_vllm:
        users.append((sampler.spec, sampler.dtype, sampler.layout, rank - topology.first_sampler_rank))
    weights, keeping = {}, set()
    for spec, dtype, layout, own in users:
        if (tower := footprint(spec).tower) and _is_first_stage(layout, own):
            weights[tower.key, dtype] = dtype.itemsize * tower.frozen
            if spec.source.tower != "full":
                keeping.add((tower.key, dtype))
    return sum(weights.values()), KEPT_FEATURE_BYTES * len(keeping)


def picture_bytes(
    topology: Topology, spec: ModelSpec, dtype: torch.dtype, layout: Layout, rank: int, trains: bool
) -> int:
    """Pictures are encoded one at a time, and again in the backward pass if the tower trains."""
    if (tower := footprint(spec).tower) is None or not _is_first_stage(layout, rank):
        return 0
    patches, trains = tower.picture_patches(topology.workload.prompt_tokens), trains and tower.trained > 0
    rounded = tower.trained * trains * (dtype != torch.float32)
    return dtype.itemsize * int(patches * (tower.layers * trains + tower.layer * TEMPORARIES) + rounded)


def _is_first_stage(layout: Layout, rank: int) -> bool:
    return 0 <= rank < layout.ranks // layout.pp
