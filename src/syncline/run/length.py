"""How long a run is, and what it takes for a checkpoint to count as its end."""

import math
from collections.abc import Sequence
from typing import Any

from syncline.config.schema import Config
from syncline.data.stream import PromptStream
from syncline.errors import InputError
from syncline.run.callbacks import Callback, stays_stopped
from syncline.run.resume import RunState, Start
from syncline.runtime.export_folder import ExportFolder, read_marker


def early_end(config: Config, start: Start, callbacks: Sequence[Callback]) -> tuple[str, str] | None:
    """If the run was stopped early and would be again: why, and how to go on."""
    if verdict := start.state.watched.verdict(config.eval.early_stopping):
        return f": {verdict}", "raise eval.early_stopping.patience"
    if stays_stopped(start, callbacks):
        cause = f': the callback "{start.state.stopped_by}" stopped it'
        return cause, "leave that callback out or change max_steps or epochs"
    return None


def refuse_if_unanswered(
    config: Config, start: Start, stream: PromptStream[Any], final: ExportFolder, way_on: str
) -> None:
    """With no step left to make, the checkpoint becomes the result, so it must be this config's."""
    state = start.state
    if not start.resumed:
        raise InputError(
            f"checkpoint.load_state=all starts at step {state.step}, which leaves nothing to do. "
            "Raise max_steps or epochs, or use load_state=weights."
        )
    path, epochs = start.resumed, epochs_of(config)
    if (config.max_steps or math.inf) < state.step or stream.end < state.stream["position"]:
        asked = f"max_steps={config.max_steps}" if config.max_steps else f"epochs={epochs:g}"
        raise InputError(
            f"{asked}, but {path} is past that, at step {state.step} and epoch {stream.epoch:.4g}. To take it as "
            f"it is, set max_steps={state.step} epochs=null. For a shorter run, choose another output_dir."
        )
    # What failed in the closing evaluation may be mended.
    is_mending = state.fault_position is not None and read_marker(final.path).get("step") != state.step
    steering = start.changes.steering.items()
    if changes := [
        text for key, text in steering if not (is_mending and key.startswith(("rewards", "episodes.")))
    ]:
        raise InputError(
            f"{path} ends a run that was trained otherwise:\n  " + "\n  ".join(changes) + "\n"
            f"Choose another output_dir, {way_on} to go on with the change, or undo it."
        )


def epochs_of(config: Config) -> float | None:
    return config.epochs or (None if config.max_steps else 1)


def total_steps(config: Config, draws: float, stream: PromptStream[Any], state: RunState) -> int:
    if config.max_steps:
        return config.max_steps
    per_batch = config.algorithm.steps_per_batch
    # Before a resume, batches may have been smaller: the last of an epoch, or under another batch_size.
    left = stream.most_draws(state.stream["position"]) + len(state.pending)
    return max(
        state.stage_step + math.ceil(draws / config.batch_size) * per_batch,
        state.step + math.ceil(left / config.batch_size) * per_batch,
    )
