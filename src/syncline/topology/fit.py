"""Whether a topology fits its hardware."""

from collections.abc import Sequence
from dataclasses import dataclass

from syncline.errors import InputError
from syncline.topology.advice import Need, advice
from syncline.topology.memory import RankPlan, fullest_ranks, plan_ranks
from syncline.topology.topology import Topology
from syncline.trainer.memory import recomputes

_ROOMY_SHARE = 0.9  # where there is a choice, this leaves room for the estimate's error
_PROCESS_BYTES = 2**28  # Python and torch, less what CPU ranks share
_OF_LAYOUTS = ("set trainer.", "raise trainer.", "split ", "give it GPUs")  # advice that a search has tried


@dataclass(frozen=True)
class Verdict:
    """In bytes of the fullest GPU, or on CPUs of all ranks together."""

    capacity: int
    needed: int  # an estimate, for the workload
    least_weights: int  # as in `RankPlan`
    least_step: int
    kv_missing: int
    need: Need  # what takes too much, if anything does

    @property
    def fits(self) -> bool:
        return self.needed <= self.capacity and not self.kv_missing

    @property
    def is_roomy(self) -> bool:
        return self.needed <= _ROOMY_SHARE * self.capacity


def judge(topology: Topology, ranks: Sequence[RankPlan] | None = None) -> Verdict:
    """`ranks` are all of the topology's, if they have been planned already."""
    hardware, devices = topology.hardware, topology.devices
    if ranks is None:
        chosen = fullest_ranks(topology) if hardware.gpu_bytes else range(devices)
        ranks = plan_ranks(topology, [rank for rank in chosen if rank < devices])
    ranks, over = ranks[:devices], max if hardware.gpu_bytes else sum
    beside = 0 if hardware.gpu_bytes else sum(rank.host_copies + _PROCESS_BYTES for rank in ranks)
    capacity, fullest = hardware.capacity, max(ranks, key=lambda rank: rank.peak)
    least_step = over(rank.least_step for rank in ranks)
    need: Need = "step" if fullest.activations > fullest.step_buffers / 4 else "weights"
    if least_step > capacity:
        need = "weights"
    elif fullest.kv_cache and fullest.peak == fullest.held + fullest.kv_cache:
        need = "cache"
    return Verdict(
        capacity,
        over(rank.peak for rank in ranks) + beside,
        over(rank.least_weights for rank in ranks),
        least_step,
        max(rank.kv_missing for rank in ranks),
        need,
    )


def explain(topology: Topology, verdict: Verdict, is_searched: bool = False) -> str:
    """The figures and, if it doesn't fit, what to change. With `is_searched`, no other layout fits either."""
    figures = f"{_who(topology)} about {size_text(verdict.needed)} of {_whose(topology, verdict)}."
    if verdict.needed > verdict.capacity:
        need: Need = "weights" if is_searched and verdict.need == "cache" else verdict.need
        return f"{figures} {advice(topology, need, moot=_OF_LAYOUTS if is_searched else _moot(topology))}"
    if verdict.kv_missing:
        assert topology.sampler is not None
        is_set = topology.sampler.kv_cache_mb is not None or topology.device_type == "cpu"
        more = "Raise rollout.kv_cache_mb" if is_set else "Raise rollout.tp"
        section = "rollout" if topology.workload.of_sampler == topology.workload else "eval"
        return (
            f"The KV cache lacks {size_text(verdict.kv_missing)} to hold one sample. {more}, or lower "
            f"{section}.max_completion_length or data.max_length."
        )
    return figures


def _moot(topology: Topology) -> tuple[str, ...]:
    """What would help with shorter samples, but changes nothing for those that are planned for."""
    if (role := topology.roles.get("policy")) is None:
        return ()
    cut, workload = role.micro_batches(topology.workload), topology.workload
    is_recomputed = recomputes(role.trainer, cut.tokens, role.kept_tokens)
    is_alone = cut.targets <= workload.bundle * workload.completion_tokens
    return ("set trainer.activation_checkpointing",) * is_recomputed + ("set trainer.micro_batch",) * is_alone


def require_fit(topology: Topology, makes_steps: bool) -> Verdict | None:
    """Refuses only on what the run is certain to hold. There is no verdict where the memory's size is a guess."""
    if topology.hardware.is_assumed:
        return None
    verdict = judge(topology)
    least = verdict.least_step if makes_steps else verdict.least_weights
    if least > verdict.capacity + (0 if topology.hardware.gpu_bytes else topology.hardware.swap_bytes):
        trains = makes_steps and topology.trained_roles
        raise InputError(
            f"This run doesn't fit. {_who(topology)} {size_text(least)} for "
            f"{'weights, gradients and optimizer state' if trains else 'its models'} alone, more than "
            f"{_whose(topology, verdict)}. {advice(topology, 'weights')} `syncline plan CONFIG --gpus N` finds a "
            "layout for N GPUs."
        )
    return verdict


def _who(topology: Topology) -> str:
    if topology.devices == 1:
        return "It needs"
    return "The fullest rank needs" if topology.hardware.gpu_bytes else f"Its {topology.devices} ranks need"


def _whose(topology: Topology, verdict: Verdict) -> str:
    hosts = "the hosts'" if topology.hardware.other_hosts_bytes else "the host's"
    return ("a GPU's" if topology.hardware.gpu_bytes else hosts) + f" {size_text(verdict.capacity)}"


def size_text(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:,.2f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:,.1f} MiB"
