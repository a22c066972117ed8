"""SFT, DPO, KTO and reward models, which learn from rows as they are and start no sampler."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncline.algorithms.own_loss import OwnLoss
from syncline.errors import InputError, RunError
from syncline.packed import PackedBatch
from syncline.processes.user_code import describe
from syncline.recipes.objectives import prepare
from syncline.run.run import Run
from syncline.runtime.runtime import Runtime
from syncline.samples import OfflineExample
from syncline.stopping import raise_if_overdue
from syncline.trainer.work import Loss


def offline(runtime: Runtime, run: Run, own_loss: OwnLoss | None) -> None:
    for batch in run.batches():
        step = prepare(runtime, batch.examples, own_loss, runtime.forward)
        outputs = runtime.forward_backward(step.batch, step.loss)
        batch.log_step(runtime.optim_step(divisor=step.divisor) | step.metrics(outputs))


def held_out_metrics(
    runtime: Runtime, examples: Sequence[OfflineExample], own_loss: OwnLoss | None
) -> dict[str, float]:
    """Worked out over all the rows at once, so that they don't depend on the batch size."""
    size = runtime.config.batch_size

    def forward(batch: PackedBatch, model: str) -> np.ndarray:
        return _in_parts(partial(runtime.forward, model=model), batch, size)

    step = prepare(runtime, examples, own_loss, forward)
    if step.loss.needs_entropy:
        outputs = _in_parts(runtime.model("policy").forward_with_entropies, step.batch, size)
    else:
        outputs = forward(step.batch, "policy")[None]
    loss = _value(step.loss, step.batch, torch.from_numpy(outputs))
    return {"loss": loss / step.divisor, **step.metrics(outputs[0])}


def _in_parts(forward: Callable[[PackedBatch], np.ndarray], batch: PackedBatch, bundles: int) -> np.ndarray:
    """With so many bundles at a time, a pass is no larger than a step."""
    outputs = []
    for part in np.split(np.arange(len(batch)), np.flatnonzero(np.diff(batch.bundles // bundles)) + 1):
        raise_if_overdue()
        outputs.append(forward(batch.take(part)))
    return np.concatenate(outputs, -1)


@torch.enable_grad()
def _value(loss: Loss, batch: Any, outputs: Tensor) -> float:
    """`outputs` is [figures, targets]. A user's loss gets them as it does in training."""
    if not isinstance(loss, OwnLoss):
        return loss(outputs[0], batch).item()
    logprobs, *entropies = outputs.float().requires_grad_()
    try:
        return loss(logprobs, batch, *entropies).item()
    except InputError:
        raise
    except Exception as error:
        raise RunError(f"On data.eval, the loss failed with {describe(error)}") from error
