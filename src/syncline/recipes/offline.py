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
from syncline.recipes.objectives import Objective, prepare
from syncline.run.run import Run
from syncline.runtime.runtime import Runtime
from syncline.samples import OfflineExample, of_source
from syncline.stopping import raise_if_overdue
from syncline.trainer.work import Loss


def offline(runtime: Runtime, run: Run, own_loss: OwnLoss | None) -> None:
    for batch in run.batches():
        step = prepare(runtime, batch.examples, own_loss, runtime.forward)
        outputs = runtime.forward_backward(step.batch, step.loss)
        metrics = runtime.optim_step(divisor=step.divisor) | step.metrics(outputs)
        # A user's loss is called once for each sample, and a divergence doesn't follow from the log-probs.
        has_loss = own_loss is None and run.config.algorithm.name != "distill"
        batch.log_step(metrics | _by_source(step, outputs[None], run.driver.stream.listed, has_loss))


def held_out_metrics(
    runtime: Runtime, examples: Sequence[OfflineExample], own_loss: OwnLoss | None, listed: Sequence[str]
) -> dict[str, float]:
    """Worked out over all the rows at once, so that they don't depend on the batch size, and over each `listed` set."""
    size = runtime.config.batch_size

    def forward(batch: PackedBatch, model: str) -> np.ndarray:
        return _in_parts(partial(runtime.forward, model=model), batch, size)

    step = prepare(runtime, examples, own_loss, forward)
    if step.loss.needs_entropy:
        outputs = _in_parts(runtime.model("policy").forward_with_entropies, step.batch, size)
    else:
        outputs = forward(step.batch, "policy")[None]
    return _figures(step, outputs) | _by_source(step, outputs, listed)


def _figures(step: Objective, outputs: np.ndarray, has_loss: bool = True) -> dict[str, float]:
    """`outputs` is [figures, targets]."""
    loss = (
        {"loss": _value(step.loss, step.batch, torch.from_numpy(outputs)) / step.divisor} if has_loss else {}
    )
    return loss | step.metrics(outputs[0])


def _by_source(
    step: Objective, outputs: np.ndarray, names: Sequence[str], has_loss: bool = True
) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for name in names:
        if len(chosen := np.flatnonzero([source == name for source in step.sources])):
            own = outputs[:, step.batch.target_places(chosen)]
            metrics |= of_source(name, _figures(step.take(chosen), own, has_loss))
    return metrics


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
