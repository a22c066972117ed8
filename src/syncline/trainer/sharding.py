"""Data parallelism: where a trainer's weights live, and how its gradients are averaged over dp ranks."""

import logging
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from syncline.config.trainer import TrainerConfig
from syncline.models.general.decoder import GeneralDecoder
from syncline.models.layers.experts import Experts
from syncline.models.layers.placement import Placement, View, in_rows, parameter_shape
from syncline.models.layers.rounding import rounding_once
from syncline.models.paths import AnyDecoder
from syncline.parallel.allocator import release_freed_memory
from syncline.parallel.device import spare_gpu_bytes
from syncline.parallel.mesh import Axis, Layout, Mesh
from syncline.shards.box import Box

logger = logging.getLogger(__name__)

# For rounded weights. Activations may take half of a GPU's spare memory, and the head's temporaries some more.
ROUNDED_SHARE = 0.1


def sharding_stage(config: TrainerConfig) -> int:
    """Stage 1 moves the same bytes as stage 0 and keeps less, so it is the default."""
    return 1 if config.sharding.stage == "auto" else config.sharding.stage


def running_stage(config: TrainerConfig) -> int:
    """A pipeline has many micro-batches in flight, so it gathers and reduces once a call at any stage."""
    return min(1, sharding_stage(config)) if config.pp > 1 else sharding_stage(config)


def trainer_layout(config: TrainerConfig) -> Layout:
    size = config.sharding.group_size
    shard = 1 if sharding_stage(config) == 0 else config.replicas if size == "auto" else size
    return Layout(
        pp=config.pp,
        replicate=config.replicas // shard,
        shard=shard,
        tp=config.tp,
        ep=config.ep,
        cp=config.cp,
    )


def shard_box(box: Box, shard: Axis) -> Box:
    """This rank's rows of `box`. FSDP2 cuts as `torch.chunk` does, so the last ranks may get none."""
    size = -(-box.shape[0] // shard.size)
    start, stop = (min(box.start[0] + index * size, box.stop[0]) for index in (shard.index, shard.index + 1))
    return box.along(0, range(start, stop))


def kept_rows(placements: Sequence[Placement], mesh: Mesh) -> list[tuple[Placement, View]]:
    """What this rank keeps of a parameter, and where in its local tensor."""
    shard = mesh.expert_shard if placements[0].is_expert else mesh.shard
    box = shard_box(Box.whole(parameter_shape(placements)), shard)
    return list(in_rows(placements, range(box.start[0], box.stop[0])))


class Unsharded:
    """One data-parallel rank: nothing to gather or reduce."""

    def __init__(
        self, decoder: AnyDecoder, device: torch.device, dtype: torch.dtype, frozen: torch.dtype
    ) -> None:
        decoder.allocate(device, dtype, frozen)
        self._decoder, self._device = decoder, device

    def during_call(self, trains: bool) -> AbstractContextManager[None]:
        if isinstance(decoder := self._decoder, GeneralDecoder) or self._device.type != "cuda":
            return nullcontext()
        # A step's gradients are only made in its first backward pass.
        unmade = sum(each.nbytes for each in decoder.parameters() if each.requires_grad and each.grad is None)
        room = ROUNDED_SHARE * (spare_gpu_bytes(self._device) - unmade * trains)
        with torch.set_grad_enabled(trains):
            return rounding_once(decoder.matrices(), decoder.dtype, room)

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def before_backward(self, is_last: bool) -> None:
        return None

    def finish_reduction(self) -> None:
        return None

    def release(self) -> None:
        return None


class Sharded:
    """FSDP2, with a unit for each layer and one for the rest. Every dp rank must make the same calls."""

    def __init__(
        self,
        decoder: AnyDecoder,
        config: TrainerConfig,
        device: torch.device,
        dtype: torch.dtype,
        frozen: torch.dtype,
        trains: bool,
    ) -> None:
        mesh = decoder.mesh
        self._pipelined, self._stage = mesh.pp.size > 1, running_stage(config)
        options: dict[str, Any] = {
            "mesh": _device_mesh(mesh.replicate, mesh.shard, device),
            "mp_policy": MixedPrecisionPolicy(decoder.dtype, torch.float32, cast_forward_inputs=False),
        }
        decoder.store_in(dtype, frozen)  # within a unit, FSDP wants one dtype only of what trains
        options["ignored_params"] = self._shard_experts(decoder, device, options["mp_policy"])
        for layer in decoder.units:
            fully_shard(layer, reshard_after_forward=self._stage == 3, **options)
        fully_shard(decoder, reshard_after_forward=False, **options)  # the backward pass starts at the head
        if isinstance(decoder, GeneralDecoder):
            register_fsdp_forward_method(decoder, "call")
        decoder.to_empty(device=device)
        decoder.allocate_buffers(device)
        if device.type == "cpu" and decoder.units:
            decoder.units[0].register_forward_pre_hook(_release_around_layers)
        self._root: Any = decoder
        self._units = [module for module in decoder.modules() if isinstance(module, FSDPModule)]
        if trains and not (config.sharding.reduce_avg and _can_average(mesh, device)):
            for unit in self._units:  # this setting doesn't recurse
                unit.set_force_sum_reduction_for_comms(True)  # FSDP then divides by dp itself, once

    def _shard_experts(
        self, decoder: AnyDecoder, device: torch.device, policy: MixedPrecisionPolicy
    ) -> set[nn.Parameter]:
        """Under ep, a layer's experts are a unit over the ranks that hold the same ones. Gives the parameters
        that no other dp rank has, which FSDP would only make a second copy of."""
        mesh = decoder.mesh
        blocks = [module for module in decoder.modules() if isinstance(module, Experts)]
        if mesh.ep.size == mesh.replicas:
            return {parameter for block in blocks for parameter in block.parameters()}
        if mesh.ep.size > 1:
            ranks = _device_mesh(mesh.expert_replicate, mesh.expert_shard, device)
            for block in blocks:
                fully_shard(block, mesh=ranks, mp_policy=policy, reshard_after_forward=self._stage == 3)
        return set()

    def during_call(self, trains: bool) -> AbstractContextManager[None]:
        return nullcontext()  # FSDP gathers the weights in the compute dtype

    def local(self, tensor: Any) -> Tensor:
        tensor = tensor.detach()
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def before_backward(self, is_last: bool) -> None:
        """Reducing during the last backward pass overlaps the two. A pipeline can't: weight gradients may lag."""
        finish = is_last and not self._pipelined
        self._set(reduce=finish or self._stage >= 2, reshard=finish or self._stage == 3)

    @torch.no_grad()
    def finish_reduction(self) -> None:
        if self._pipelined:
            # The first round widens deferred weight gradients to float32, as the others are by now.
            for reduce in (False, True):
                self._set(reduce=reduce, reshard=reduce)
                # FSDP has no public way to reduce outside a backward pass; this is what ends one.
                self._root._get_fsdp_state()._root_post_backward_final_callback()

    def release(self) -> None:
        """Frees the weights that a forward-only pass gathered."""
        for unit in self._units:
            unit.reshard()

    def _set(self, reduce: bool, reshard: bool) -> None:
        self._root.set_requires_gradient_sync(reduce)
        self._root.set_reshard_after_backward(reshard)


def _release_around_layers(first: nn.Module, inputs: tuple[Any, ...]) -> None:
    """The buffers that gather and reduce the embeddings are too large for the gaps that the layers leave in the heap.
    If both were kept, a rank would grow to 1.7 times what it uses."""
    release_freed_memory()
    if inputs and isinstance(inputs[0], Tensor) and inputs[0].requires_grad:
        inputs[0].register_hook(lambda _: release_freed_memory())


def _device_mesh(replicate: Axis, shard: Axis, device: torch.device) -> DeviceMesh:
    groups: list[Any] = [replicate.group, shard.group]
    if replicate.size == 1:
        return DeviceMesh.from_group(groups[1], device.type)
    me = shard.ranks[shard.index]
    grid = [[row + column - me for column in shard.ranks] for row in replicate.ranks]
    return DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=("replicate", "shard"))


def _can_average(mesh: Mesh, device: torch.device) -> bool:
    """Tries the collectives that FSDP will use. A back end without AVG refuses on all ranks, before sending."""
    ones = torch.ones(mesh.shard.size, device=device)
    try:
        if mesh.shard.size > 1:
            dist.reduce_scatter(ones[:1].clone(), list(ones.split(1)), dist.ReduceOp.AVG, mesh.shard.group)
        mesh.replicate.all_reduce(ones, dist.ReduceOp.AVG)
    except (RuntimeError, ValueError) as error:
        if mesh.everyone.index == 0:
            logger.warning(
                "trainer.sharding.reduce_avg: the %s back end has no AVG reduction (%s). Gradients are summed "
                "and scaled instead, with the same result. Set reduce_avg=false to hide this warning.",
                dist.get_backend(),
                str(error).splitlines()[0],
            )
        return False
    return True
