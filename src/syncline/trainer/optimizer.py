"""AdamW and SGD over one rank's shards, and the learning-rate schedule."""

import math
import tempfile
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from syncline.config.trainer import OptimizerConfig
from syncline.shards.box import Shard

MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ()}


def learning_rate(config: OptimizerConfig, steps_done: int, total_steps: int) -> float:
    """The rate of the next step, by the formulas of transformers' schedules."""
    peak, floor = float(config.learning_rate), config.min_learning_rate  # a role's is never `auto`
    warmup = config.warmup_steps or math.ceil(total_steps * config.warmup_ratio)
    if steps_done < warmup:
        return peak * steps_done / warmup
    progress = min(1.0, (steps_done - warmup) / max(1, total_steps - warmup))
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return floor + (peak - floor) * factors[config.schedule]


def _offloaded_zeros(like: Tensor) -> Tensor:
    """Off the device: in pinned host memory for a GPU, and for a CPU in a file that the system can page out."""
    if not like.is_cpu or not like.numel():
        return torch.zeros(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)
    with tempfile.NamedTemporaryFile(prefix="syncline-moments-") as file:  # the mapping outlives the name
        return torch.from_file(file.name, shared=True, size=like.numel(), dtype=like.dtype).view(like.shape)


def _decays(weight: Shard) -> bool:
    """As in transformers and TRL, biases and norm weights don't. Nor does any other vector."""
    return len(weight.spec.shape) > 1 and "bias" not in weight.spec.name.rpartition(".")[2]


class Optimizer:
    """Its state is plain shards with the weights' boxes, so that any other layout can load it."""

    def __init__(self, config: OptimizerConfig, weights: Sequence[Shard]) -> None:
        self.config, self.weights = config, weights
        self.steps = 0
        zeros = _offloaded_zeros if config.offload else torch.zeros_like
        self.moments = {
            moment: [
                Shard(weight.spec._replace(name=f"{weight.spec.name}@{moment}"), zeros(weight.tensor))
                for weight in weights
            ]
            for moment in MOMENTS[config.name]
        }

    def step(self, grads: Sequence[Tensor], scale: float, grad_norm: float, rate: float) -> None:
        """`grads` times `scale` are a part of the whole model's gradient, whose norm is `grad_norm`."""
        limit = self.config.max_grad_norm
        shrink = (1.0 if limit is None else max(1.0, (grad_norm + 1e-6) / limit)) / scale
        update = self._adamw if self.config.name == "adamw" else self._sgd
        for decays, decay in ((True, self.config.weight_decay), (False, 0.0)):
            chosen = [
                i for i, each in enumerate(self.weights) if _decays(each) == decays and grads[i].numel()
            ]
            if chosen:
                update(chosen, [grads[i] for i in chosen], shrink, rate, decay)
        self.steps += 1

    def _sgd(self, chosen: list[int], grads: list[Tensor], shrink: float, rate: float, decay: float) -> None:
        for index, grad in zip(chosen, grads, strict=True):
            weight = self.weights[index].tensor
            if decay:
                weight.mul_(1 - rate * decay)
            weight.add_(grad, alpha=-rate / shrink)

    def _adamw(
        self, chosen: list[int], grads: list[Tensor], shrink: float, rate: float, decay: float
    ) -> None:
        if not self.config.offload:
            moments = [[shards[index].tensor for index in chosen] for shards in self.moments.values()]
            self._adamw_in_place(chosen, grads, moments, shrink, rate, decay)
            return
        # A tensor at a time, so the device never has them all.
        for index, grad in zip(chosen, grads, strict=True):
            stored = [shards[index].tensor for shards in self.moments.values()]
            moments = [[tensor.to(grad.device, copy=True)] for tensor in stored]
            self._adamw_in_place([index], [grad], moments, shrink, rate, decay)
            for tensor, (updated,) in zip(stored, moments, strict=True):
                tensor.copy_(updated)

    def _adamw_in_place(
        self,
        chosen: list[int],
        grads: list[Tensor],
        moments: list[list[Tensor]],
        shrink: float,
        rate: float,
        decay: float,
    ) -> None:
        def scalar(value: float) -> Tensor:
            return grads[0].new_full((), value)

        adamw(
            [self.weights[i].tensor for i in chosen],
            grads,
            moments[0],
            moments[1],
            [],
            [scalar(self.steps) for _ in chosen],
            fused=True,
            grad_scale=None if shrink == 1 else scalar(shrink),
            amsgrad=False,
            beta1=self.config.betas[0],
            beta2=self.config.betas[1],
            lr=rate,
            weight_decay=decay,
            eps=self.config.eps,
            maximize=False,
        )
