"""The findings of `syncline check`: how far two results are apart, and whether that is too far."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from syncline.samples import Completion
from syncline.shards.box import Shard, ShardSpec

GRADIENT_TOLERANCE = 1e-4  # of each tensor's norm
LOGPROB_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Finding:
    passed: bool
    text: str


def compare_gradients(
    found: Sequence[Sequence[Shard]], expected: Sequence[Shard], subject: str = "gradient"
) -> Finding:
    """Every rank's every shard, replicas included."""
    wholes = _joined(expected)
    if missing := wholes.keys() - {shard.spec.name for shards in found for shard in shards}:
        return Finding(False, f"{subject}: no rank holds {min(missing)}")
    norms = {name: shard.tensor.norm().item() for name, shard in wholes.items()}
    floor = 1e-3 * max(norms.values())  # a gradient that is zero but for rounding has no scale of its own
    errors = [
        (
            (shard.tensor - wholes[shard.spec.name].view(shard.spec.box)).norm().item()
            / max(norms[shard.spec.name], floor),
            shard.spec.name,
            rank,
        )
        for rank, shards in enumerate(found)
        for shard in shards
    ]
    error, name, rank = next((entry for entry in errors if entry[0] != entry[0]), max(errors))  # NaN first
    text = f"{subject}: relative difference {error:.1e} at most, in {name} on rank {rank}"
    return Finding(error <= GRADIENT_TOLERANCE, f"{text} (limit {GRADIENT_TOLERANCE:.0e})")


def _joined(shards: Sequence[Shard]) -> dict[str, Shard]:
    """One process may hold a tensor in several parts."""
    wholes = {shard.spec.name: shard for shard in shards if shard.spec.box.shape == shard.spec.shape}
    for shard in (shard for shard in shards if shard.spec.box.shape != shard.spec.shape):
        name, shape, box = shard.spec
        if name not in wholes:
            wholes[name] = Shard(ShardSpec.whole(name, shape), torch.zeros(shape))
        wholes[name].view(box).copy_(shard.tensor)
    return wholes


def compare_greedy(found: Sequence[Completion], expected: Sequence[Completion]) -> Finding:
    """Two outputs may part at a near-tie: there the tokens differ and the log-probs don't."""
    gap, parted = 0.0, 0
    for ours, theirs in zip(found, expected, strict=True):
        for position, (token, other) in enumerate(zip(ours.token_ids, theirs.token_ids, strict=False)):
            gap = max(gap, abs(ours.logprobs[position] - theirs.logprobs[position]))
            if token != other:
                parted += 1
                break
    text = f"greedy outputs: {len(found) - parted} of {len(found)} equal, log-probs within {gap:.1e}"
    passed = gap <= LOGPROB_TOLERANCE and 2 * parted <= len(found)
    return Finding(passed, f"{text} (limit {LOGPROB_TOLERANCE:.0e})")


def compare_outputs(found: Sequence[Tensor], expected: Sequence[Tensor], subject: str) -> Finding:
    gap = (torch.cat([*found]) - torch.cat([*expected])).abs().max().item()
    return Finding(gap <= LOGPROB_TOLERANCE, f"{subject} within {gap:.1e} (limit {LOGPROB_TOLERANCE:.0e})")
